// One step of a whole mixer from its state, as in decoding.
//
// A team of threads takes one channel of one sample. First a thread for each stream applies its short filter. Then the
// team goes through the long filters, each thread with its share of their states. A past moves on by one place, the
// oldest entries first, so the final state may be the initial one.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/hyena/kernels/modes.cuh>
#include <tileweld/hyena/kernels/streams.cuh>
#include <tileweld/hyena/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

inline constexpr int max_step_order = 8;

template <class Real>
struct step_filter {
  const Real* constants;  // for each group: its taps; or its residues, and a plane on, its poles less one
  const Real* skip;
  index_t group_pitch;
  int plane;  // 0 for taps
  basic_divisor<int> group_channels;
  int first_entry;  // of its state
  int entries;
};

template <class T>
struct step_call {
  using real = sum_t<T>;

  fft_conv::operand<T> streams[max_step_order + 1];  // the value, and then the gates
  int first_entries[max_step_order + 1];
  step_filter<real> filters[max_step_order - 1];
  int order;
  int filter_count;
  bool is_causal_form;
  int team;
  view<const real, 3> initial_state;
  view<real, 3> final_state;
  view<T, 3> y;

  TILEWELD_DEVICE int team_bits() const { return __popc(team - 1); }
};

template <class T>
class step_row {
  using real = sum_t<T>;

 public:
  /// A team past the last row shadows it, with no state.
  TILEWELD_DEVICE explicit step_row(const step_call<T>& call)
      : rank(static_cast<int>(threadIdx.x) & (call.team - 1)), call_(call) {
    const auto rows = static_cast<unsigned>(call.y.extent(0) * call.y.extent(1));
    const unsigned number = blockIdx.x * (step_threads >> call.team_bits()) + (threadIdx.x >> call.team_bits());
    exists = number < rows;
    row = place_of(least(number, rows - 1), call.y.extent(1), 1, {});
    if (exists && call.initial_state.data() != nullptr) from_ = &call.initial_state(row.sample, row.channel, 0);
    if (exists && call.final_state.data() != nullptr) to_ = &call.final_state(row.sample, row.channel, 0);
  }

  /// A thread's entries of a long filter's state, and their constants.
  struct share {
    real values[step_entries];
    real weights[step_entries];
    real poles_less_one[step_entries];
    real direct;  // the weight of the new input
  };

  /// Those below `end`.
  TILEWELD_DEVICE share fetch(const step_filter<real>& filter, int end) const {
    const real* constants = filter.constants + filter.group_channels.quotient(row.channel) * filter.group_pitch;
    const bool is_modal = filter.plane != 0;
    const int last = end - 1 - rank;
    const index_t stride = call_.initial_state.stride(2);
    share own{};
    load_every(own.values, from_ + (filter.first_entry + last) * stride, stride, from_ == nullptr ? -1 : last);
    load_every(own.weights, constants + (is_modal ? last : last + 1), 1, last);
    if (is_modal) load_every(own.poles_less_one, constants + filter.plane + last, 1, last);
    if (rank == 0 && end == filter.entries) own.direct = filter.skip[row.channel] + (is_modal ? 0 : constants[0]);
    return own;
  }

  /// By one thread, a few taps at a time, so that their loads are in flight together.
  TILEWELD_DEVICE real filter_stream(int which) const {
    constexpr int batch = 4;
    const fft_conv::short_filter<real>& filter = call_.streams[which].filter;
    const T x = call_.streams[which].data(row.sample, row.channel, 0);
    if (filter.taps == nullptr) return convert<real>(x);
    const real* last_tap = filter.taps + (index_t{row.channel} + 1) * filter.size - 1;
    const int first = call_.first_entries[which];
    real sum = filter.bias[row.channel];
#pragma unroll 1
    for (int oldest = filter.size - 1; oldest >= 0; oldest -= batch) {
      real taps[batch] = {};
      real inputs[batch] = {};
#pragma unroll
      for (int i = 0, age = oldest; i < batch; ++i, --age) {
        if (age >= 0) taps[i] = last_tap[-age];
        if (age > 0) inputs[i] = load(first + age - 1);
      }
#pragma unroll
      for (int i = 0, age = oldest; i < batch; ++i, --age) {
        const real input = age == 0 ? convert<real>(x) : inputs[i];
        sum = ::fma(taps[i], input, sum);
        if (is_inside(age, filter.size - 1)) store(first + age, input);
      }
    }
    return sum;
  }

  /// By the whole block, with the filter's last entries in hand. Every thread of a team gets the result.
  TILEWELD_DEVICE real convolve(const step_filter<real>& filter, share own, real w) const {
    const bool is_modal = filter.plane != 0;
    real sum = own.direct * w;
#pragma unroll 1
    for (int end = filter.entries;;) {
      const int last = end - 1 - rank;
      const int place = is_modal ? last : last + 1;
      const index_t stride = call_.final_state.stride(2);
      real* to = to_ + (filter.first_entry + place) * stride;
      synchronise();
#pragma unroll
      for (int i = 0; i < step_entries; ++i, to -= call_.team * stride) {
        const bool is_entry = i * call_.team <= last;
        const real value = is_modal ? own.values[i] + ::fma(own.poles_less_one[i], own.values[i], w) : own.values[i];
        sum = is_entry ? ::fma(own.weights[i], value, sum) : sum;
        if (is_entry & (to_ != nullptr) & (i > 0 || place < filter.entries)) *to = value;
      }
      end -= step_entries * call_.team;
      if (end <= 0) break;
      own = fetch(filter, end);
    }
    if (!is_modal && filter.entries > 0 && rank == 0) store(filter.first_entry, w);
    return total(sum);
  }

  TILEWELD_DEVICE void synchronise() const { call_.team > warp_size ? __syncthreads() : __syncwarp(); }

  int rank;
  row_place row;
  bool exists;

 private:
  /// Entry `last`, which is at `from`, and every `team`-th before it.
  TILEWELD_DEVICE void load_every(real (&to)[step_entries], const real* from, index_t stride, int last) const {
#pragma unroll
    for (int i = 0; i < step_entries; ++i, from -= call_.team * stride) to[i] = i * call_.team <= last ? *from : 0;
  }

  TILEWELD_DEVICE real load(int entry) const {
    return from_ == nullptr ? 0 : from_[entry * call_.initial_state.stride(2)];
  }

  TILEWELD_DEVICE void store(int entry, real value) const {
    if (to_ != nullptr) to_[entry * call_.final_state.stride(2)] = value;
  }

  /// The team's size is not known when this is compiled, as CUB's collectives would need.
  TILEWELD_DEVICE real total(real sum) const {
    for (int distance = 1; distance < least(call_.team, warp_size); distance *= 2)
      sum += __shfl_xor_sync(all_lanes, sum, distance);
    if (call_.team <= warp_size) return sum;
    __shared__ real of_warps[step_threads / warp_size];
    __syncthreads();
    if (arch::lane_index() == 0) of_warps[threadIdx.x / warp_size] = sum;
    __syncthreads();
    sum = 0;
    for (const real each : of_warps) sum += each;
    return sum;
  }

  const step_call<T>& call_;
  const real* from_ = nullptr;
  real* to_ = nullptr;
};

template <class T>
__global__ void __launch_bounds__(step_threads, std::is_same_v<T, double> ? 1 : 2)
    mix_step(const __grid_constant__ step_call<T> call) {
  if constexpr (arch::has_sm80) {
    __shared__ sum_t<T> all_streams[step_threads / least_team][max_step_order + 1];
    auto& streams = all_streams[threadIdx.x >> call.team_bits()];
    const step_row<T> own(call);
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    auto share = own.fetch(call.filters[0], call.filters[0].entries);
    for (int which = own.rank; which <= call.order; which += call.team) streams[which] = own.filter_stream(which);
    own.synchronise();

    sum_t<T> value = streams[0];
    int gates_left = call.order;
#pragma unroll 1
    for (int i = 0; i < call.filter_count; ++i) {
      if (call.is_causal_form) value *= streams[gates_left--];
      if (i > 0) share = own.fetch(call.filters[i], call.filters[i].entries);
      value = own.convolve(call.filters[i], share, value);
    }
    while (gates_left > 0) value *= streams[gates_left--];
    if (own.exists && own.rank == 0) call.y(own.row.sample, own.row.channel, 0) = convert<T>(value);
  }
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
