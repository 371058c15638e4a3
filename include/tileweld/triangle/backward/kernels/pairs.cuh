// The elementwise kernels on the side of z, where a position's channels adjoin. Scratch is [positions, channels], and
// zero in the planes' padding.
#pragma once

#include <tileweld/training/kernels/runs.cuh>
#include <tileweld/triangle/backward/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

using tile::run_threads;
using training::run_length;
using training::runs_of;

/// The lanes that share a position.
inline constexpr int pair_lanes = 16;

/// A position of z, and its norm. Each lane takes every 16th run of channels, and holds its first one or two in
/// registers.
template <class T>
class pair_norm {
  using real = sum_t<T>;
  static constexpr int length = run_length<T>;
  static constexpr int step = pair_lanes * length;
  static constexpr int held = length < 8 ? 2 : 1;

 public:
  TILEWELD_DEVICE pair_norm(const runs_of<T, const T>& z, const strip& part, index_t thread, real epsilon)
      : position(static_cast<int>(thread / pair_lanes)),
        entry(position / part.entry_positions()),
        row(position % part.entry_positions() / part.pitch),
        column(position % part.pitch),
        is_live(column < part.columns),
        z_(z.entry(entry)) {
#pragma unroll
    for (int i = 0; i < held; ++i) held_[i] = fetch(first_channel() + i * step);
    real sum = 0;
    for_each_run([&](int /*channel*/, const real(&values)[length]) {
#pragma unroll
      for (int i = 0; i < length; ++i) sum += values[i];
    });
    mean_ = mean_of(sum);
    real squares = 0;
    for_each_run([&](int channel, const real(&values)[length]) {
#pragma unroll
      for (int i = 0; i < length; ++i)
        squares += channel + i < z_.extent(2) ? (values[i] - mean_) * (values[i] - mean_) : 0;
    });
    const real variance = mean_of(squares);
    inverse_spread = is_live ? 1 / ::sqrt(variance + epsilon) : 0;
  }

  /// Calls `body(first channel, z's values)`.
  template <class Body>
  TILEWELD_DEVICE void for_each_run(const Body& body) const {
    real values[length];
    int channel = first_channel();
#pragma unroll
    for (int i = 0; i < held; ++i, channel += step) {
      held_[i].widen(values);
      if (channel < z_.extent(2)) body(channel, values);
    }
#pragma unroll 1
    for (; channel < z_.extent(2); channel += step) {
      fetch(channel).widen(values);
      body(channel, values);
    }
  }

  TILEWELD_DEVICE real normalized(real value) const { return (value - mean_) * inverse_spread; }
  TILEWELD_DEVICE real mean_of(real own_sum) const {
    return tile::sum_over_lanes<pair_lanes>(own_sum) / static_cast<real>(z_.extent(2));
  }

  int position;
  int entry;
  int row;
  int column;
  bool is_live;
  real inverse_spread = 0;

 private:
  TILEWELD_DEVICE static int first_channel() { return static_cast<int>(threadIdx.x) % pair_lanes * length; }
  TILEWELD_DEVICE auto fetch(int channel) const {
    return z_.fetch(row, column, channel, is_live && channel < z_.extent(2));
  }

  runs_of<T, const T> z_;
  typename runs_of<T, const T>::fetched held_[held];
  real mean_ = 0;
};

template <class T>
struct pair_inputs {
  strip part;
  runs_of<T, const T> z;
  sum_t<T> epsilon;
  bool is_raw;  // z stands for its normalised form
};

/// Also spreads the mask over the positions, if `mask_values` is given.
template <class T>
__global__ void __launch_bounds__(run_threads)
    normalize_pairs(const __grid_constant__ pair_inputs<T> in, const runs_of<T, tile::gradient_t<T>> x,
                    const any_view<3> mask, sum_t<T>* mask_values) {
  if constexpr (arch::has_sm80) {
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for_each_index(index_t{in.part.positions()} * pair_lanes, [&](index_t thread) {
      const pair_norm<T> at(in.z, in.part, thread, in.epsilon);
      at.for_each_run([&](int channel, sum_t<T>(&values)[run_length<T>]) {
#pragma unroll
        for (int i = 0; i < run_length<T>; ++i) values[i] = in.is_raw ? values[i] : at.normalized(values[i]);
        x.store(0, at.position, channel, values);
      });
      if (mask_values == nullptr || thread % pair_lanes != 0) return;
      mask_values[at.position] = !at.is_live              ? 0
                                 : mask.data() == nullptr ? 1
                                                          : mask.load<sum_t<T>>(at.entry, at.row, at.column);
    });
  }
}

/// d_z = addend + the norm's transpose of d_x.
template <class T>
__global__ void __launch_bounds__(run_threads, 2)
    through_norm_in(const __grid_constant__ pair_inputs<T> in, const runs_of<T, const tile::gradient_t<T>> d_x,
                    const runs_of<T, const T> addend, const runs_of<T, T> d_z) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = run_length<T>;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for_each_index(index_t{in.part.positions()} * pair_lanes, [&](index_t thread) {
      const pair_norm<T> at(in.z, in.part, thread, in.epsilon);
      real gradient[length];
      real sum = 0;
      real moment = 0;
      at.for_each_run([&](int channel, const real(&values)[length]) {
        d_x.fetch(0, at.position, channel).widen(gradient);
#pragma unroll
        for (int i = 0; i < length; ++i) sum += gradient[i], moment += gradient[i] * at.normalized(values[i]);
      });
      sum = at.mean_of(sum);
      moment = at.mean_of(moment);
      if (!at.is_live) return;
      at.for_each_run([&](int channel, const real(&values)[length]) {
        real total[length];
        addend.entry(at.entry).fetch(at.row, at.column, channel).widen(total);
        d_x.fetch(0, at.position, channel).widen(gradient);
#pragma unroll
        for (int i = 0; i < length; ++i)
          total[i] +=
              in.is_raw ? gradient[i] : (gradient[i] - sum - at.normalized(values[i]) * moment) * at.inverse_spread;
        d_z.entry(at.entry).store(at.row, at.column, channel, total);
      });
    });
  }
}

template <class T>
struct output_gate {
  strip part;
  runs_of<T, const T> d_out;
  runs_of<T, const T> dropout;
  runs_of<T, tile::gradient_t<T>> values;  // [rows of all entries, pitch, C]; they become their gradients
  runs_of<T, tile::gradient_t<T>> logits;
  view<sum_t<T>, 3> sums;
};

template <class T>
__global__ void __launch_bounds__(run_threads)
    through_output_gate(const __grid_constant__ output_gate<T> gate, const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = run_length<T>;
    const int channel = grid.column();
    real sums[2][length] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    grid.for_each_row([&](int line, int column) {
      const int entry = line / gate.part.rows;
      const int row = line % gate.part.rows;
      const bool is_live = column < gate.part.columns;
      const auto d_out = gate.d_out.entry(entry).fetch(row, column, channel, is_live);
      const auto dropout = gate.dropout.entry(entry).fetch(row, column, channel, is_live);
      const auto own_values = gate.values.fetch(line, column, channel);
      real gradient[length];
      real kept[length];
      real values[length];
      real logits[length];
      gate.logits.fetch(line, column, channel).widen(logits);
      own_values.widen(values), d_out.widen(gradient), dropout.widen(kept);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        const real d_update = gate.dropout.present() ? gradient[i] * kept[i] : gradient[i];
        const tile::value_and_slope<real> open = tile::sigmoid_and_slope(logits[i]);
        sums[1][i] += logits[i] = d_update * values[i] * open.slope;
        sums[0][i] += values[i] = d_update * open.value;
      }
      gate.values.store(line, column, channel, values);
      gate.logits.store(line, column, channel, logits);
    });
    grid.store_sums(gate.sums, 0, sums[0]);
    grid.store_sums(gate.sums, 1, sums[1]);
  }
}

/// out = residual + dropout out, on [B N, N, C].
template <class T>
__global__ void __launch_bounds__(run_threads)
    drop_out(const runs_of<T, T> out, const runs_of<T, const T> dropout, const runs_of<T, const T> residual,
             const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    grid.for_each_row([&](int line, int column) {
      const int entry = line / static_cast<int>(out.extent(0));
      const int row = line % static_cast<int>(out.extent(0));
      const auto own = out.entry(entry).fetch(row, column, grid.column());
      const auto added = residual.entry(entry).fetch(row, column, grid.column());
      sum_t<T> values[3][run_length<T>];
      dropout.entry(entry).fetch(row, column, grid.column()).widen(values[0]);
      own.widen(values[1]), added.widen(values[2]);
#pragma unroll
      for (int i = 0; i < run_length<T>; ++i) values[2][i] += values[0][i] * values[1][i];
      out.entry(entry).store(row, column, grid.column(), values[2]);
    });
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
