// Random models, and the reference on a sample of positions. The benchmark shares them.
#pragma once

#include <tileweld/reference/triangle.cuh>

#include "support/pools.hpp"

namespace triangle_support {

using tw::index_t;

template <class T>
tw::triangle_weights random_weights(support::device_pool& gpu, index_t channels, index_t hidden, bool biased) {
  const auto norm = [&](index_t width) {
    return tw::layer_norm_weights{gpu.normal<T>({width}, 0.1, 1), gpu.normal<T>({width}, 0.1)};
  };
  tw::triangle_weights weights;
  weights.norm_in = norm(channels);
  weights.norm_out = norm(hidden);
  for (tw::linear_weights* layer : {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b}) {
    *layer = gpu.linear<T>(hidden, channels, biased);
  }
  weights.proj_out = gpu.linear<T>(channels, hidden, biased);
  weights.gate_out = gpu.linear<T>(channels, channels, biased);
  return weights;
}

/// The weights with every view replaced by `move(view)`.
template <class Move>
tw::triangle_weights moved(tw::triangle_weights weights, const Move& move) {
  for (tw::layer_norm_weights* norm : {&weights.norm_in, &weights.norm_out})
    *norm = {move(norm->weight), move(norm->bias)};
  for (tw::linear_weights* layer :
       {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b, &weights.proj_out, &weights.gate_out}) {
    *layer = {move(layer->weight), move(layer->bias)};
  }
  return weights;
}

inline tw::triangle_weights on_host(support::host_pool& cpu, const tw::triangle_weights& device) {
  return moved(device, [&](const auto& each) { return cpu.copy(each); });
}

/// [B, N, N] of bool, nine tenths true.
inline tw::view<bool, 3> random_mask(support::device_pool& gpu, index_t batch, index_t length) {
  const auto count = static_cast<std::size_t>(batch * length * length);
  std::vector<std::uint8_t> values(count);
  std::minstd_rand random(count);
  for (std::uint8_t& each : values) each = random() % 10 == 0 ? 0 : 1;
  return {reinterpret_cast<bool*>(gpu.upload(values).data()), batch, length, length};
}

/// The relative error of `args.out` where a few rows cross a few columns, from the first to the last, in the last batch
/// entry. The inputs must not have been overwritten.
template <class T>
double sampled_error(const tw::triangle_weights& weights, const tw::triangle_options& options,
                     const tw::triangle_args<T>& args) {
  constexpr index_t lines = 7;
  namespace reference = tw::reference::detail;
  support::host_pool cpu;
  const reference::triangle_stages stages(on_host(cpu, weights), options);
  const index_t entry = args.z.extent(0) - 1;
  const index_t length = args.z.extent(1);
  const int axis = options.direction == tw::triangle_direction::incoming ? 1 : 0;
  const auto line_at = [&](index_t line) { return line * (length - 1) / (lines - 1); };
  const auto values_of = [](const tw::view<double, 1>& host) { return reference::values_or(host, host.extent(0), 0); };

  std::vector<std::vector<double>> sides(static_cast<std::size_t>(2 * lines * length));
  const auto side_at = [&](int side, index_t line, index_t k) -> std::vector<double>& {
    return sides[static_cast<std::size_t>((side * lines + line) * length + k)];
  };
  for (index_t line = 0; line < lines; ++line) {
    const auto z = cpu.copy(args.z.select(0, entry).select(axis, line_at(line)));
    const auto mask =
        cpu.copy(args.mask.present() ? args.mask.select(0, entry).select(axis, line_at(line)) : tw::any_view<1>());
    reference::parallel_for(length, [&](index_t k) {
      for (int side = 0; side < 2; ++side) {
        side_at(side, line, k) = stages.first(side, values_of(z.select(0, k)), mask.present() ? mask(k) : 1);
      }
    });
  }

  support::error_sum error;
  for (index_t i = 0; i < lines; ++i) {
    for (index_t j = 0; j < lines; ++j) {
      const auto here = [&](const auto& tensor) {
        return values_of(cpu.copy(tensor.select(0, entry).select(0, line_at(i)).select(0, line_at(j))));
      };
      std::vector<double> t(side_at(0, i, 0).size());
      for (index_t k = 0; k < length; ++k) {
        for (std::size_t h = 0; h < t.size(); ++h) t[h] += side_at(0, i, k)[h] * side_at(1, j, k)[h];
      }
      const std::vector<double> update = stages.last(t, here(args.z));
      const std::vector<double> got = here(args.out);
      const std::vector<double> residual =
          args.residual.present() ? here(args.residual) : std::vector<double>(got.size());
      for (std::size_t c = 0; c < got.size(); ++c) error.add(got[c], update[c] + residual[c]);
    }
  }
  return error.relative();
}

}  // namespace triangle_support
