// A trained SpliceAI model as the stages of a `dilated_conv_stack`.
#pragma once

#include <tileweld/dilated_conv.cuh>

#include <vector>

#include "common/example.hpp"
#include "common/safetensors.hpp"

namespace splice_tool {

inline constexpr int input_channels = 4;  // A, C, G, T
inline constexpr int classes = 3;         // none, acceptor, donor

struct model {
  std::vector<tw::dilated_conv_stage> stages;
  /// How many bases on either side of a position its scores depend on.
  tw::index_t reach = 0;
};

/// Checks every name and shape. The weights are host views into `file`.
model read_model(const example::safetensors& file);

/// The same stages, with their weights on the device.
std::vector<tw::dilated_conv_stage> upload_stages(const model& host, example::device_memory& memory);

}  // namespace splice_tool
