// Scores windows of bases on the GPU.
#pragma once

#include <string>

#include "splice/model.hpp"
#include "splice/scan.hpp"

namespace splice_tool {

struct scorer_options {
  std::string precision = "fp32";  // or tf32, fp16, bf16
  float threshold = 0.5F;
  bool both_strands = false;
  tw::index_t longest_window = 0;
};

struct scorer {
  window_scorer score;
  tw::path path;  ///< Of the longest window.
};

/// Uploads the model, and allocates all that windows of up to `longest_window` bases need.
scorer make_scorer(const model& host, const scorer_options& options);

}  // namespace splice_tool
