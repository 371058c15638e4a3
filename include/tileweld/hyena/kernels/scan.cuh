// A modal filter as a chunked scan: state = pole state + w, and y is the sum of residue state over the modes.
//
// A team of lanes, a whole warp unless the rows are short, walks a segment of one row tile by tile. A lane has one run
// of a tile in its registers, and for each mode
//
//     sums the run from zero -> learns the state before it, by shuffles -> goes through the run again, from that
//
// The state between tiles lies in shared memory, in double: a rounded pole's error would grow with every tile. Where
// the rows are too few to fill the card they are cut into segments, and an earlier launch sums each of those from zero.
//
// The scan and the sum over a team are by hand: CUB's need the team's size when they are compiled, and its scan would
// shuffle a power of the pole beside each sum, which here is a constant of the level.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/hyena/kernels/modes.cuh>
#include <tileweld/hyena/kernels/streams.cuh>
#include <tileweld/hyena/plan.cuh>
#include <tileweld/tile/activation.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

template <class T>
struct scan_call {
  using real = sum_t<T>;

  stream<T> factors[2];  // of w
  stream<T> gates[2];    // of y
  view<T, 3> y;
  view<const int, 1> lengths;
  packed_modes<real> modes;
  const real* skip;  // zeros for none
  basic_divisor<int> group_channels;
  view<const real, 3> initial_state;
  view<real, 3> final_state;
  scan_shape shape;
  real* sums;  // [rows, segments, modes]: the initial state, and then what each segment but the last adds
};

template <class T>
class scan_team {
  using real = sum_t<T>;
  static constexpr int run = scan_run<real>;

  struct carried_mode {
    double state;  // before the tile
    double tile_pole;
    real rounded;
    real tile_sum;
  };

 public:
  static constexpr int mode_bytes = sizeof(carried_mode);

  /// A team past the last row shadows it, and writes nothing.
  TILEWELD_DEVICE scan_team(const scan_call<T>& call, bool only_sums) : call_(call), team_(call.shape.team) {
    const int in_block = static_cast<int>(threadIdx.x) / team_;
    const index_t number = index_t{blockIdx.x} * (scan_threads / team_) + in_block;
    const auto segments = static_cast<unsigned>(call.shape.segments - (only_sums ? 1 : 0));
    const index_t teams = call.y.extent(0) * call.y.extent(1) * segments;
    const auto own = static_cast<unsigned>(least(number, teams - 1));
    writes_ = number < teams;
    segment_ = static_cast<int>(own % segments);
    row_ = place_of(own / segments, call.y.extent(1), call.y.extent(2), call.lengths);
    group_ = call.group_channels.quotient(row_.channel);
    carried_ = arch::dynamic_shared<carried_mode>() + in_block * call.modes.padded();
    const auto address = reinterpret_cast<std::uintptr_t>(&call.y(row_.sample, row_.channel, 0));
    const auto early = static_cast<int>(call.shape.starts_early ? address % tile::vector_bytes / sizeof(T) : 0);
    first_step_ = segment_ * call.shape.tiles * tile_steps() - early;
  }

  TILEWELD_DEVICE void sum_segment() const {
    begin([&](int /*mode*/, double /*log_pole*/) { return 0.0; });
    for_each_tile([&](int /*t*/, const real(&w)[run]) {
      for_each_pair(w, [](int /*mode*/, const real(& /*poles*/)[2], const real(& /*sums*/)[2]) {});
    });
    for_each_mode([&](int mode) {
      if (!writes_) return;
      sum_at(segment_ + 1, mode) = carried_[mode].rounded;
      if (segment_ == 0) sum_at(0, mode) = initial_state(mode);
    });
  }

  TILEWELD_DEVICE void filter_segment() const {
    begin([&](int mode, double log_pole) -> double {
      if (call_.shape.segments == 1) return initial_state(mode);
      const double segment_pole = ::exp(log_pole * call_.shape.tiles * tile_steps());
      double state = 0;
      for (int earlier = 0; earlier <= segment_; ++earlier) state = state * segment_pole + sum_at(earlier, mode);
      return state;
    });
    for_each_tile([&](int t, const real(&w)[run]) {
      real y[run];
      const real skip = call_.skip[row_.channel];
#pragma unroll
      for (int i = 0; i < run; ++i) y[i] = skip * w[i];
      if (call_.final_state.data() != nullptr) keep_state(t, w);
      for_each_pair(w,
                    [&](int mode, const real(&poles)[2], const real(&sums)[2]) { add_pair(y, w, mode, poles, sums); });
#pragma unroll 1
      for (int k = 0; k < 2; ++k) stream_row<T>(call_.gates[k], row_).multiply(y, t);
      keep_inside(y, t);
      if (writes_) store_run(call_.y, row_, t, y);
    });
  }

 private:
  TILEWELD_DEVICE int rank() const { return static_cast<int>(threadIdx.x) & (team_ - 1); }
  TILEWELD_DEVICE int tile_steps() const { return team_ * run; }

  TILEWELD_DEVICE real& sum_at(int segment, int mode) const {
    const index_t row = row_.sample * call_.y.extent(1) + row_.channel;
    return call_.sums[(row * call_.shape.segments + segment) * call_.modes.padded() + mode];
  }

  TILEWELD_DEVICE real initial_state(int mode) const {
    return mode < call_.initial_state.extent(2) ? call_.initial_state(row_.sample, row_.channel, mode) : 0;
  }

  TILEWELD_DEVICE void load_pair(real (&to)[2], mode_constant which, int mode, int level = 0) const {
    tile::load_vector(to, call_.modes.plane(group_, which, level) + mode);
  }

  TILEWELD_DEVICE static real power(real log_pole, int steps) {
    if constexpr (std::is_same_v<real, double>) {
      return ::exp(log_pole * steps);
    } else {
      return arch::exp2_approx(log_pole * (tile::log2_e * static_cast<float>(steps)));
    }
  }

  TILEWELD_DEVICE void keep_inside(real (&values)[run], int t) const {
    if (t >= 0 && t + run <= row_.length) return;
#pragma unroll
    for (int i = 0; i < run; ++i) values[i] = is_inside(t + i, row_.length) ? values[i] : 0;
  }

  /// The lanes share the modes out.
  template <class Body>
  TILEWELD_DEVICE void for_each_mode(const Body& body) const {
    __syncwarp();
#pragma unroll 1
    for (int mode = rank(); mode < call_.modes.padded(); mode += team_) body(mode);
    __syncwarp();
  }

  template <class State>
  TILEWELD_DEVICE void begin(const State& state_of) const {
    for_each_mode([&](int mode) {
      const double log_pole = call_.modes.log_poles[index_t{group_} * call_.modes.padded() + mode];
      const double state = state_of(mode, log_pole);
      carried_[mode] = {state, ::exp(log_pole * tile_steps()), static_cast<real>(state), 0};
    });
  }

  /// Calls `body(the first step of the lane's run, its w)`, and carries the state on.
  template <class Body>
  TILEWELD_DEVICE void for_each_tile(const Body& body) const {
#pragma unroll 1
    for (int tile = 0, t = first_step_ + rank() * run; tile < call_.shape.tiles; ++tile, t += tile_steps()) {
      real w[run];
#pragma unroll
      for (int i = 0; i < run; ++i) w[i] = 1;
#pragma unroll 1
      for (int k = 0; k < 2; ++k) {
        const stream_row<T> factor(call_.factors[k], row_);
        stream_row<T>(call_.gates[k], row_).prefetch(t);
        factor.prefetch(t + tile_steps());
        factor.multiply(w, t);
      }
      keep_inside(w, t);
      body(t, w);
      for_each_mode([&](int mode) {
        carried_mode& own = carried_[mode];
        own.state = own.state * own.tile_pole + own.tile_sum;
        own.rounded = static_cast<real>(own.state);
      });
    }
  }

  /// Calls `body(first mode, poles, what the tile adds to the state up to the end of the lane's run)`. Two modes at a
  /// time hide each other's latency.
  template <class Body>
  TILEWELD_DEVICE void for_each_pair(const real (&w)[run], const Body& body) const {
#pragma unroll 1
    for (int mode = 0; mode < call_.modes.count; mode += 2) {
      real poles[2];
      real sums[2] = {w[0], w[0]};
      load_pair(poles, mode_constant::pole, mode);
#pragma unroll
      for (int i = 2; i < 2 * run; ++i) sums[i % 2] = ::fma(poles[i % 2], sums[i % 2], w[i / 2]);
#pragma unroll
      for (int level = 0; level < scan_levels; ++level) {
        real jumps[2];
        load_pair(jumps, mode_constant::jumps, mode, level);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const real earlier = __shfl_up_sync(all_lanes, sums[k], 1 << level);
          if (rank() >= 1 << level) sums[k] = ::fma(jumps[k], earlier, sums[k]);
        }
      }
      if (rank() == team_ - 1) carried_[mode].tile_sum = sums[0], carried_[mode + 1].tile_sum = sums[1];
      body(mode, poles, sums);
    }
  }

  TILEWELD_DEVICE void add_pair(real (&y)[run], const real (&w)[run], int mode, const real (&poles)[2],
                                const real (&sums)[2]) const {
    real residues[2];
    real log_poles[2];
    real states[2];
    load_pair(residues, mode_constant::residue, mode);
    load_pair(log_poles, mode_constant::log_pole, mode);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const real earlier = __shfl_up_sync(all_lanes, sums[k], 1);
      states[k] = ::fma(carried_[mode + k].rounded, power(log_poles[k], rank() * run), rank() > 0 ? earlier : 0);
    }
#pragma unroll
    for (int i = 0; i < 2 * run; ++i) {
      states[i % 2] = ::fma(poles[i % 2], states[i % 2], w[i / 2]);
      y[i / 2] = ::fma(residues[i % 2], states[i % 2], y[i / 2]);
    }
  }

  /// In the tile where the sample ends, writes the state after its last step.
  TILEWELD_DEVICE void keep_state(int t, const real (&w)[run]) const {
    const int tile_start = t - rank() * run;
    const bool ends_here = is_inside(greatest(row_.length - 1, 0) - tile_start, tile_steps());
    if (__any_sync(all_lanes, ends_here) == 0) return;
    const int own_steps = row_.length - t;
#pragma unroll 1
    for (int mode = 0; mode < call_.modes.count; ++mode) {
      const real pole = call_.modes.plane(group_, mode_constant::pole)[mode];
      const real log_pole = call_.modes.plane(group_, mode_constant::log_pole)[mode];
      real sum = 0;
#pragma unroll
      for (int i = 0; i < run; ++i) sum = i < own_steps ? ::fma(pole, sum, w[i]) : sum;
      sum *= power(log_pole, greatest(own_steps - run, 0));
      for (int distance = 1; distance < team_; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
      if (rank() != 0 || !ends_here || !writes_) continue;
      const double kept = ::exp(call_.modes.log_poles[index_t{group_} * call_.modes.padded() + mode] * own_steps);
      call_.final_state(row_.sample, row_.channel, mode) = static_cast<real>(carried_[mode].state * kept + sum);
    }
  }

  const scan_call<T>& call_;
  int team_;
  bool writes_;
  int segment_;
  row_place row_;
  int group_;
  int first_step_;
  carried_mode* carried_;
};

template <class T, bool OnlySums>
__global__ void __launch_bounds__(scan_threads, is_16_bit<T> ? 4 : 3)
    scan_modes(const __grid_constant__ scan_call<T> call) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const scan_team<T> team(call, OnlySums);
    OnlySums ? team.sum_segment() : team.filter_segment();
  }
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
