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

/// The reference where a few rows cross a few columns, from the first to the last, in the last batch entry.
class sampled_reference {
 public:
  template <class T>
  sampled_reference(const tw::triangle_weights& weights, const tw::triangle_options& options,
                    const tw::triangle_args<T>& args) {
    support::host_pool cpu;
    const tw::reference::detail::triangle_stages stages(on_host(cpu, weights), options);
    const index_t entry = args.z.extent(0) - 1;
    const index_t length = args.z.extent(1);
    const int axis = options.direction == tw::triangle_direction::incoming ? 1 : 0;
    const auto z = cpu.copy(lines_of(args.z.select(0, entry), axis));
    const auto mask = cpu.copy(args.mask.present() ? lines_of(args.mask.select(0, entry), axis) : tw::any_view<2>());
    const index_t lines = z.extent(0);

    std::vector<std::vector<double>> sides(static_cast<std::size_t>(2 * lines * length));
    const auto side_at = [&](int side, index_t line, index_t k) -> std::vector<double>& {
      return sides[static_cast<std::size_t>((side * lines + line) * length + k)];
    };
    tw::reference::detail::parallel_for(lines * length, [&](index_t position) {
      const index_t line = position / length;
      const index_t k = position % length;
      for (int side = 0; side < 2; ++side) {
        side_at(side, line, k) = stages.first(side, channels_at(z, line, k), mask.present() ? mask(line, k) : 1);
      }
    });

    const auto z_here = cpu.copy(crossings_of(args.z));
    const auto residual = cpu.copy(args.residual.present() ? crossings_of(args.residual) : tw::view<const T, 3>());
    for (index_t i = 0; i < lines; ++i) {
      for (index_t j = 0; j < lines; ++j) {
        std::vector<double> t(side_at(0, i, 0).size());
        for (index_t k = 0; k < length; ++k) {
          for (std::size_t h = 0; h < t.size(); ++h) t[h] += side_at(0, i, k)[h] * side_at(1, j, k)[h];
        }
        index_t c = 0;
        for (const double update : stages.last(t, channels_at(z_here, i, j))) {
          want_.push_back(update + (residual.present() ? residual(i, j, c++) : 0));
        }
      }
    }
  }

  template <class T>
  double error(const tw::view<T, 4>& out) const {
    support::host_pool cpu;
    const auto got = cpu.copy(crossings_of(out));
    return support::relative_error(got, tw::view(want_.data(), got.extent(0), got.extent(1), got.extent(2)));
  }

 private:
  /// Evenly spaced positions of an axis, which end with its last, as the first axis.
  template <class T, int Rank>
  static tw::view<T, Rank> lines_of(const tw::view<T, Rank>& tensor, int axis) {
    const index_t last = tensor.extent(axis) - 1;
    const index_t gaps = std::min<index_t>(last, 6);
    const index_t step = gaps == 0 ? 1 : last / gaps;
    return tensor.slice(axis, last - gaps * step, gaps + 1, step).transposed(0, axis);
  }

  template <class T>
  static tw::view<T, 3> crossings_of(const tw::view<T, 4>& tensor) {
    return lines_of(lines_of(tensor.select(0, tensor.extent(0) - 1), 1), 1);
  }

  static std::vector<double> channels_at(const tw::view<double, 3>& host, index_t i, index_t j) {
    return {&host(i, j, 0), &host(i, j, 0) + host.extent(2)};
  }

  std::vector<double> want_;
};

}  // namespace triangle_support
