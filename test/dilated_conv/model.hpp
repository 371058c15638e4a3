// Random weights on the device, and their copies on the host. The benchmark uses them too.
#pragma once

#include <tileweld/dilated_conv.cuh>
#include <tileweld/reference/dilated_conv.cuh>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "support/pools.hpp"

namespace conv_test {

using tw::index_t;

/// For [batch, channels, length].
inline support::placement channels_last() { return {{0, 2, 1}}; }

/// About a sixth of the weights are negative.
inline tw::batch_norm_weights random_norm(support::device_pool& gpu, index_t channels, bool with_statistics = true) {
  tw::batch_norm_weights norm;
  norm.weight = gpu.normal<float>({channels}, 0.7, 0.7);
  norm.bias = gpu.normal<float>({channels}, 0.5);
  if (with_statistics) {
    norm.mean = gpu.normal<float>({channels}, 0.5);
    norm.variance = gpu.uniform<float>({channels}, 0.5, 2);
  }
  return norm;
}

/// The base form's: a norm with running statistics, weights scaled by fan-in, and a bias.
template <class T>
tw::dilated_conv_weights random_weights(support::device_pool& gpu, index_t outputs, index_t inputs, index_t taps) {
  tw::dilated_conv_weights weights;
  weights.norm = random_norm(gpu, inputs);
  weights.weight = gpu.normal<T>({outputs, inputs, taps}, 1 / std::sqrt(static_cast<double>(inputs * taps)));
  weights.bias = gpu.normal<T>({outputs}, 0.5);
  return weights;
}

/// A stem, then branches of `depth` residual stages whose mean a head reads. The chain kernel takes narrow ones.
template <class T>
std::vector<tw::dilated_conv_stage> branching_stages(support::device_pool& gpu, index_t channels, int branches,
                                                     int depth) {
  using stage = tw::dilated_conv_stage;
  std::vector<stage> stages(static_cast<std::size_t>(2 + branches * depth));
  stages.front().weights = random_weights<T>(gpu, channels, 4, 1);
  for (int index = 1; index <= branches * depth; ++index) {
    stage& each = stages[static_cast<std::size_t>(index)];
    each.weights = random_weights<T>(gpu, channels, channels, 2 + index % 3);
    each.dilation = index * 2 - 1;
    each.input = each.residual = (index - 1) % depth == 0 ? 0 : stage::previous;
    if (index % depth != 0) continue;
    each.before = {tw::activation_kind::leaky_relu, 0.1F};
    each.scale = 1.0 / branches;
    each.addend = index == depth ? stage::none : index - depth;
  }
  stages.back().weights = random_weights<T>(gpu, 4, channels, 1);
  stages.back().output = 0;
  return stages;
}

/// Applies `convert` to each tensor.
template <class Convert>
tw::dilated_conv_weights map_weights(const tw::dilated_conv_weights& weights, const Convert& convert) {
  const auto map_norm = [&](const tw::batch_norm_weights& norm) {
    return tw::batch_norm_weights{convert(norm.weight), convert(norm.bias), convert(norm.mean), convert(norm.variance)};
  };
  return {map_norm(weights.norm), convert(weights.weight), convert(weights.bias), map_norm(weights.norm_after)};
}

inline tw::dilated_conv_weights on_host(support::host_pool& cpu, const tw::dilated_conv_weights& weights) {
  return map_weights(weights, [&](const auto& tensor) { return cpu.copy(tensor); });
}

inline std::vector<tw::dilated_conv_stage> on_host(support::host_pool& cpu,
                                                   std::vector<tw::dilated_conv_stage> stages) {
  for (tw::dilated_conv_stage& stage : stages) stage.weights = on_host(cpu, stage.weights);
  return stages;
}

/// Adds the error of a same-padded base form in one window. The reference runs unpadded, on just what the window reads.
template <class T>
void add_window_error(support::error_sum& error, const tw::dilated_conv_weights& host_weights,
                      tw::dilated_conv_options options, const tw::dilated_conv_args<T>& args, index_t sample,
                      index_t first, index_t count) {
  const index_t reach = options.dilation * (host_weights.weight.extent(2) - 1);
  const index_t begin = first - reach / 2;
  const index_t end = first + count + reach - reach / 2;
  options.padding = tw::conv_padding::custom;
  options.pad_left = std::max<index_t>(-begin, 0);
  options.pad_right = std::max<index_t>(end - args.x.extent(2), 0);

  support::host_pool cpu;
  const auto steps = [&](const auto& tensor, index_t from, index_t to) {
    return cpu.copy(tensor.slice(0, sample, 1).slice(2, from, to - from));
  };
  tw::dilated_conv_args<double> host;
  host.x = steps(args.x, begin + options.pad_left, end - options.pad_right);
  if (args.residual.present()) host.residual = steps(args.residual, first, first + count);
  host.y = cpu.poisoned({1, args.y.extent(1), count});
  if (const tw::status done = tw::reference::dilated_conv(host_weights, options, host); !done) {
    throw std::runtime_error(done.message());
  }
  error.add(steps(args.y, first, first + count), host.y);
}

}  // namespace conv_test
