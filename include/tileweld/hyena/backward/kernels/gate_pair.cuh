// Two gates in a row, y = v f[0] f[1], with their short filters: one pass over memory each way.
//
// The filters reach one position to either side. A warp keeps to one channel, whose samples it lays end to end, and a
// lane to one run of it. Lanes pass each other the ends of their runs, so the first and the last only serve their
// neighbours.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

inline constexpr int paired_taps = 3;  // at most, and centred
inline constexpr int paired_runs = warp_size - 2;

template <class G>
struct gate_pair {
  static constexpr int run = tile::vector_length<G>;
  using reader = tile::run_access<const G, run>;
  using writer = tile::run_access<G, run>;

  reader v;
  reader gates[2];
  fft_conv::short_filter<sum_t<G>> filters[2];
  writer out;  // y, or v's gradient
  int slices;  // the warps of a channel
  // On the way back:
  reader d_y = {};
  writer d_gates[2] = {};
  view<sum_t<G>, 3> sums[2] = {};  // as `stream_pass` has them
};

/// A channel's short filter, on a lane's run. Without taps it is a single one of 1.
template <class Real, int Run>
class lane_filter {
 public:
  using window = Real[Run + 2];  // a run, between its neighbours

  TILEWELD_DEVICE lane_filter(const fft_conv::short_filter<Real>& filter, int channel) : filter_(filter) {
    if (filter.bias != nullptr) bias_ = filter.bias[channel];
#pragma unroll
    for (int j = 0; j < paired_taps; ++j) {
      if (filter.taps != nullptr && has(j)) taps_[j] = filter.taps[index_t{channel} * filter.size + tap_at(j)];
    }
  }

  TILEWELD_DEVICE void apply(Real (&f)[Run], const window& input) const {
#pragma unroll
    for (Real& each : f) each = bias_;
    for_each_tap([&](int j, int i) { f[i] += taps_[j] * input[i + j]; });
  }

  /// From `d`, the gradient of the filter's output.
  TILEWELD_DEVICE void go_back(Real (&d_input)[Run], const window& d, const window& input) {
#pragma unroll
    for (int i = 0; i < Run; ++i) d_input[i] = 0, sum_of_d_ += d[i + 1];
    for_each_tap([&](int j, int i) {
      d_input[i] += taps_[j] * d[i + 2 - j];
      d_taps_[j] += d[i + 1] * input[i + j];
    });
  }

  TILEWELD_DEVICE void count(const Real (&d_input)[Run], int positions) {
#pragma unroll
    for (int i = 0; i < Run; ++i) sum_of_d_input_ += i < positions ? d_input[i] : 0;
  }

  /// By the whole warp.
  TILEWELD_DEVICE void store_sums(Real* to) const {
    const auto store = [&](int column, Real own) {
      const Real total = tile::sum_to_first_lane(own);
      if (arch::lane_index() == 0) to[column] = total;
    };
#pragma unroll
    for (int j = 0; j < paired_taps; ++j) {
      if (has(j)) store(tap_at(j), d_taps_[j]);
    }
    store(size(), sum_of_d_);
    store(size() + 1, sum_of_d_input_);
  }

 private:
  TILEWELD_DEVICE int size() const { return greatest(filter_.size, 1); }
  TILEWELD_DEVICE int tap_at(int j) const { return filter_.left + j - 1; }
  TILEWELD_DEVICE bool has(int j) const { return is_inside(tap_at(j), size()); }

  template <class F>
  TILEWELD_DEVICE void for_each_tap(const F& f) const {
#pragma unroll
    for (int j = 0; j < paired_taps; ++j) {
      if (!has(j)) continue;  // a zero in its place would carry a NaN past the filter's reach
#pragma unroll
      for (int i = 0; i < Run; ++i) f(j, i);
    }
  }

  const fft_conv::short_filter<Real>& filter_;
  Real taps_[paired_taps] = {0, 1, 0};
  Real bias_ = 0;
  Real d_taps_[paired_taps] = {};
  Real sum_of_d_ = 0;
  Real sum_of_d_input_ = 0;
};

/// A lane's run, with what it has loaded.
template <class G, bool Back>
struct paired_run {
  using real = sum_t<G>;
  static constexpr int run = gate_pair<G>::run;
  using filter = lane_filter<real, run>;

  int sample;
  int t;
  typename gate_pair<G>::reader::fetched v = {}, gates[2] = {}, d_y = {};

  TILEWELD_DEVICE void fetch(const gate_pair<G>& pass, int channel) {
    const bool wanted = is_inside(sample, static_cast<int>(pass.v.extent(0)));
    v = pass.v.fetch(sample, channel, t, wanted);
#pragma unroll
    for (int k = 0; k < 2; ++k) gates[k] = pass.gates[k].fetch(sample, channel, t, wanted);
    if constexpr (Back) d_y = pass.d_y.fetch(sample, channel, t, wanted);
  }

  /// By the whole warp.
  TILEWELD_DEVICE void surround(typename filter::window& to, const real (&values)[run], int length) const {
    const real before = __shfl_up_sync(all_lanes, values[run - 1], 1);
    const real after = __shfl_down_sync(all_lanes, values[0], 1);
    to[0] = t > 0 ? before : 0;
#pragma unroll
    for (int i = 0; i < run; ++i) to[i + 1] = values[i];
    to[run + 1] = t + run < length ? after : 0;
  }

  /// Likewise.
  TILEWELD_DEVICE void finish(const gate_pair<G>& pass, filter (&filters)[2], int channel) const {
    const auto length = static_cast<int>(pass.v.extent(2));
    const bool is_own = is_inside(arch::lane_index() - 1, paired_runs) && sample < pass.v.extent(0);
    typename filter::window inputs[2];
    real f[2][run];
    real values[run];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      gates[k].widen(values);
      surround(inputs[k], values, length);
      filters[k].apply(f[k], inputs[k]);
    }
    real out[run];
    v.widen(values);
    if constexpr (!Back) {
#pragma unroll
      for (int i = 0; i < run; ++i) out[i] = values[i] * f[0][i] * f[1][i];
      if (is_own) pass.out.store(sample, channel, t, out);
    } else {
      real d_f[2][run];
      d_y.widen(out);
#pragma unroll
      for (int i = 0; i < run; ++i) {
        d_f[1][i] = values[i] * f[0][i] * out[i];
        out[i] *= f[1][i];
        d_f[0][i] = values[i] * out[i];
        out[i] *= f[0][i];
      }
      typename filter::window d[2];
#pragma unroll
      for (int k = 0; k < 2; ++k) surround(d[k], d_f[k], length);
      if (!is_own) return;
      pass.out.store(sample, channel, t, out);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        filters[k].go_back(out, d[k], inputs[k]);
        filters[k].count(out, length - t);
        pass.d_gates[k].store(sample, channel, t, out);
      }
    }
  }
};

template <class G, bool Back>
__global__ void __launch_bounds__(tile::run_threads, Back ? 2 : 3)
    gate_pair_kernel(const __grid_constant__ gate_pair<G> pass) {
  if constexpr (arch::has_sm80) {
    using own_run = paired_run<G, Back>;
    const unsigned warp = blockIdx.x * (tile::run_threads / warp_size) + arch::warp_index();
    const auto channel = static_cast<int>(warp / pass.slices);
    const auto slice = static_cast<int>(warp % pass.slices);
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (channel >= pass.v.extent(1)) return;

    const int runs = ceil_div(static_cast<int>(pass.v.extent(2)), own_run::run);
    const int first = slice * paired_runs + arch::lane_index() - 1 + runs;  // counted from a sample before the first
    const int sample_step = pass.slices * paired_runs / runs;
    const int step = pass.slices * paired_runs % runs * own_run::run;
    own_run next{first / runs - 1, first % runs * own_run::run};
    next.fetch(pass, channel);
    typename own_run::filter filters[] = {{pass.filters[0], channel}, {pass.filters[1], channel}};
    while (__any_sync(all_lanes, next.sample < pass.v.extent(0))) {
      const own_run own = next;
      next.sample += sample_step;
      next.t += step;
      if (next.t >= runs * own_run::run) next.t -= runs * own_run::run, ++next.sample;
      next.fetch(pass, channel);
      own.finish(pass, filters, channel);
    }
#pragma unroll
    for (int k = 0; k < (Back ? 2 : 0); ++k) filters[k].store_sums(&pass.sums[k](channel, slice, 0));
  }
}

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
