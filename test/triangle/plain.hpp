// The update as plain PyTorch computes it, for the accuracy rule: each operation sums in float, or in double for
// double, and rounds its result to T.
#pragma once

#include <tileweld/reference/triangle.cuh>

#include <algorithm>
#include <cstring>

#include "support/pools.hpp"

namespace triangle_support {

template <class T>
class plain_update {
 public:
  static constexpr int draws = 3;

  /// For weights on the host. Below `fp32`, float products round their operands as `allow_tf32` does. Draw 0 is the
  /// plain formula; the others round as finely but differently, on a stretched grid and with sums that start elsewhere.
  plain_update(const tw::triangle_weights& weights, const tw::triangle_options& options, int draw)
      : weights_(weights), options_(options), draw_(draw), grid_(1 + static_cast<real>(draw) / draws) {}

  /// For arguments on the host.
  void operator()(const tw::triangle_args<double>& args) const {
    const tw::index_t length = args.z.extent(1);
    const tw::index_t hidden = weights_.proj_a.weight.extent(0);
    const bool incoming = options_.direction == tw::triangle_direction::incoming;
    std::vector<row> a(static_cast<std::size_t>(length * length));
    std::vector<row> b(a.size());
    for (tw::index_t entry = 0; entry < args.z.extent(0); ++entry) {
      const auto for_each_position = [&](const auto& body) {
        tw::reference::detail::parallel_for(length * length, [&](tw::index_t position) {
          const double* z = &args.z(entry, position / length, position % length, 0);
          body(position / length, position % length, row(z, z + args.z.extent(3)));
        });
      };
      for_each_position([&](tw::index_t i, tw::index_t j, const row& z) {
        const row x = normalised(z, weights_.norm_in);
        const real mask = args.mask.present() ? args.mask.template load<real>(entry, i, j) : 1;
        const tw::index_t at = incoming ? j * length + i : i * length + j;
        a[at] = gated(linear(x, weights_.proj_a), linear(x, weights_.gate_a), mask);
        b[at] = gated(linear(x, weights_.proj_b), linear(x, weights_.gate_b), mask);
      });
      for_each_position([&](tw::index_t i, tw::index_t j, const row& z) {
        row t(static_cast<std::size_t>(hidden));
        for (tw::index_t step = 0; step < length; ++step) {
          const tw::index_t k = term(step, length);
          for (tw::index_t h = 0; h < hidden; ++h)
            t[h] += operand(a[i * length + k][h]) * operand(b[j * length + k][h]);
        }
        for (real& each : t) each = rounded(each);
        const row logits = linear(options_.gate_reads_raw ? z : normalised(z, weights_.norm_in), weights_.gate_out);
        tw::index_t c = 0;
        for (const real update : gated(linear(normalised(t, weights_.norm_out), weights_.proj_out), logits, 1)) {
          args.out(entry, i, j, c) = update + (args.residual.present() ? args.residual(entry, i, j, c) : 0);
          ++c;
        }
      });
    }
  }

 private:
  using real = tw::detail::sum_t<T>;
  using row = std::vector<real>;

  template <class Index>
  Index term(Index step, Index count) const {
    return (step + count * draw_ / draws) % count;
  }

  real rounded(real value) const {
    if constexpr (tw::detail::is_16_bit<T>)
      return tw::detail::convert<real>(tw::detail::convert<T>(value / grid_)) * grid_;
    return value;
  }

  static real value_or(const tw::any_view<1>& values, std::size_t i, real otherwise) {
    return values.present() ? values.load<real>(i) : otherwise;
  }

  real operand(real value) const {
    if constexpr (std::is_same_v<T, float>) {
      if (options_.precision == tw::precision::fp32) return value;
      constexpr std::uint32_t last_bit = 1 << 13;
      std::uint32_t bits = 0;
      value /= grid_;
      std::memcpy(&bits, &value, sizeof bits);
      bits = (bits + last_bit / 2) & ~(last_bit - 1);
      std::memcpy(&value, &bits, sizeof bits);
      value *= grid_;
    }
    return value;
  }

  row normalised(row x, const tw::layer_norm_weights& norm) const {
    real mean = 0;
    real squares = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {  // Welford's method
      const real value = x[term(i, x.size())];
      const real step = value - mean;
      mean += step / static_cast<real>(i + 1);
      squares += step * (value - mean);
    }
    const real spread = std::sqrt(squares / static_cast<real>(x.size()) + static_cast<real>(options_.epsilon));
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] = rounded((x[i] - mean) / spread * value_or(norm.weight, i, 1) + value_or(norm.bias, i, 0));
    }
    return x;
  }

  row linear(const row& x, const tw::linear_weights& layer) const {
    const auto* weight = static_cast<const double*>(layer.weight.data());
    const std::size_t start = term<std::size_t>(0, x.size());
    row y(static_cast<std::size_t>(layer.weight.extent(0)));
    for (std::size_t i = 0; i < y.size(); ++i, weight += x.size()) {
      real sum = 0;
      const auto add = [&](std::size_t k) { sum += operand(static_cast<real>(weight[k])) * operand(x[k]); };
      for (std::size_t k = start; k < x.size(); ++k) add(k);
      for (std::size_t k = 0; k < start; ++k) add(k);
      y[i] = rounded(sum + value_or(layer.bias, i, 0));
    }
    return y;
  }

  row gated(row values, const row& logits, real mask) const {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = rounded(rounded(mask * rounded(1 / (1 + std::exp(-logits[i])))) * values[i]);
    }
    return values;
  }

  tw::triangle_weights weights_;
  tw::triangle_options options_;
  int draw_;
  real grid_;
};

/// Fills `args.out`. Where a few channels dominate t and their sums cancel, a position's whole error is one random
/// number, which may be small by luck. So each position takes the worst of a few draws.
template <class T>
void run_plain(const tw::triangle_weights& weights, const tw::triangle_options& options,
               const tw::triangle_args<double>& args, const tw::view<double, 4>& want) {
  const tw::index_t width = want.extent(3);
  support::host_pool cpu;
  tw::triangle_args<double> drawn = args;
  drawn.out = cpu.poisoned({want.extent(0), want.extent(1), want.extent(2), width});
  std::vector<double> worst(static_cast<std::size_t>(want.size() / width));
  for (int draw = 0; draw < plain_update<T>::draws; ++draw) {
    plain_update<T>(weights, options, draw)(drawn);
    for (tw::index_t first = 0; first < want.size(); first += width) {
      support::error_sum error;
      for (tw::index_t i = first; i < first + width; ++i) error.add(drawn.out.data()[i], want.data()[i]);
      if (draw > 0 && !(error.absolute() > worst[first / width])) continue;
      worst[first / width] = error.absolute();
      std::copy_n(drawn.out.data() + first, width, args.out.data() + first);
    }
  }
}

}  // namespace triangle_support
