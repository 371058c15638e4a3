// A part of the card, with a stream that may use only that.
#pragma once

#include <cuda.h>

#include "support/graph.hpp"

namespace support {

class green_context {
 public:
  /// On Hopper, a multiple of 8 multiprocessors holds clusters of 8, and any other count only clusters of 2.
  explicit green_context(unsigned multiprocessors);

  cudaStream_t stream() const { return stream_.get(); }

 private:
  std::shared_ptr<CUgreenCtx_st> context_;
  unique_stream stream_{nullptr, cudaStreamDestroy};
};

}  // namespace support
