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
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/reduce.cuh>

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
  basic_divisor<int> channels;
  int rows;  // of all samples
  view<const real, 3> initial_state;
  view<real, 3> final_state;
  view<T, 3> y;
};

/// One row's state, or none. The kernel is bound by its instructions, and `Dense` entries need none for their
/// addresses.
template <class Real, bool Dense>
class state_row {
 public:
  TILEWELD_DEVICE state_row(const view<Real, 3>& states, int sample, int channel, bool exists)
      : first_(exists && states.data() != nullptr ? &states(sample, channel, 0) : nullptr), stride_(states.stride(2)) {}

  TILEWELD_DEVICE bool exists() const { return first_ != nullptr; }
  TILEWELD_DEVICE Real* at(int entry) const { return first_ + entry * stride(); }
  TILEWELD_DEVICE index_t stride() const { return Dense ? 1 : stride_; }

 private:
  Real* first_;
  index_t stride_;
};

template <class T, int Team, bool Dense>
class step_row {
  using real = sum_t<T>;

 public:
  /// A team past the last row shadows it, with no state.
  TILEWELD_DEVICE step_row(const step_call<T>& call, int number)
      : call_(call),
        exists_(number < call.rows),
        sample_(call.channels.quotient(least(number, call.rows - 1))),
        channel_(call.channels.remainder(least(number, call.rows - 1))),
        from_(call.initial_state, sample_, channel_, exists_),
        to_(call.final_state, sample_, channel_, exists_) {}

  TILEWELD_DEVICE static int rank() { return static_cast<int>(threadIdx.x % Team); }

  /// A thread's entries of a long filter's state, and their constants.
  struct share {
    real values[step_entries];
    real weights[step_entries];
    real poles_less_one[step_entries];
    real direct;  // the weight of the new input
  };

  /// Those below `end`.
  TILEWELD_DEVICE share fetch(const step_filter<real>& filter, int end) const {
    const real* constants = filter.constants + filter.group_channels.quotient(channel_) * filter.group_pitch;
    const bool is_modal = filter.plane != 0;
    const int last = end - 1 - rank();
    share own{};
    load_every(own.values, from_.at(filter.first_entry + last), from_.stride(), from_.exists() ? last : -1);
    load_every(own.weights, constants + (is_modal ? last : last + 1), 1, last);
    load_every(own.poles_less_one, constants + filter.plane + last, 1, is_modal ? last : -1);
    if (rank() == 0 && end == filter.entries) own.direct = filter.skip[channel_] + (is_modal ? 0 : constants[0]);
    return own;
  }

  /// By one thread, a few taps at a time, so that their loads are in flight together.
  TILEWELD_DEVICE real filter_stream(int which) const {
    constexpr int batch = 4;
    const fft_conv::short_filter<real>& filter = call_.streams[which].filter;
    const T x = call_.streams[which].data(sample_, channel_, 0);
    if (filter.taps == nullptr) return convert<real>(x);
    const int past = filter.size - 1;
    const int first = call_.first_entries[which];
    const real* oldest_tap = filter.taps + index_t{channel_} * filter.size;
    real sum = filter.bias[channel_];
#pragma unroll 1
    for (int oldest = past; oldest >= 0; oldest -= batch, oldest_tap += batch) {
      real taps[batch];
      real inputs[batch];
      const real* from = from_.at(first + oldest - 1);
      real* to = to_.at(first + oldest);
#pragma unroll
      for (int i = 0, age = oldest; i < batch; ++i, --age) {
        taps[i] = age >= 0 ? oldest_tap[i] : 0;
        inputs[i] = from_.exists() & (age > 0) ? from[-i * from_.stride()] : 0;
      }
#pragma unroll
      for (int i = 0, age = oldest; i < batch; ++i, --age) {
        const real input = age == 0 ? convert<real>(x) : inputs[i];
        sum = ::fma(taps[i], input, sum);
        if (to_.exists() & is_inside(age, past)) to[-i * to_.stride()] = input;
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
      const int last = end - 1 - rank();
      const int place = is_modal ? last : last + 1;
      real* to = to_.at(filter.first_entry + place);
      synchronise();
#pragma unroll
      for (int i = 0; i < step_entries; ++i) {
        const bool is_entry = i * Team <= last;
        const real value = is_modal ? own.values[i] + ::fma(own.poles_less_one[i], own.values[i], w) : own.values[i];
        sum = is_entry ? ::fma(own.weights[i], value, sum) : sum;
        if (is_entry & to_.exists() & (i > 0 || place < filter.entries)) to[-i * Team * to_.stride()] = value;
      }
      end -= step_entries * Team;
      if (end <= 0) break;
      own = fetch(filter, end);
    }
    if (!is_modal && filter.entries > 0 && rank() == 0 && to_.exists()) *to_.at(filter.first_entry) = w;
    return total(sum);
  }

  TILEWELD_DEVICE void write(real y) const {
    if (exists_ && rank() == 0) call_.y(sample_, channel_, 0) = convert<T>(y);
  }

  TILEWELD_DEVICE static void synchronise() { Team > warp_size ? __syncthreads() : __syncwarp(); }

 private:
  /// Entry `last`, which is at `from`, and every `Team`-th before it.
  TILEWELD_DEVICE static void load_every(real (&to)[step_entries], const real* from, index_t stride, int last) {
#pragma unroll
    for (int i = 0; i < step_entries; ++i) to[i] = i * Team <= last ? from[-i * Team * stride] : 0;
  }

  TILEWELD_DEVICE static real total(real sum) {
    if constexpr (Team > warp_size) {
      return tile::sum_by_block<Team>(sum);
    } else {
      return tile::sum_over_lanes<Team>(sum);
    }
  }

  const step_call<T>& call_;
  bool exists_;
  int sample_;
  int channel_;
  state_row<const real, Dense> from_;
  state_row<real, Dense> to_;
};

template <class T, int Team, bool Dense>
__global__ void __launch_bounds__(step_threads, std::is_same_v<T, double> ? 1 : 2)
    mix_step(const __grid_constant__ step_call<T> call) {
  if constexpr (arch::has_sm80) {
    __shared__ sum_t<T> all_streams[step_threads / Team][max_step_order + 1];
    auto& streams = all_streams[threadIdx.x / Team];
    const step_row<T, Team, Dense> own(call, static_cast<int>(blockIdx.x * (step_threads / Team) + threadIdx.x / Team));
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    auto share = own.fetch(call.filters[0], call.filters[0].entries);
#pragma unroll 1
    for (int which = own.rank(); which <= call.order; which += Team) streams[which] = own.filter_stream(which);
    own.synchronise();

    sum_t<T> value = streams[0];
    int gates_left = call.order;
#pragma unroll 1
    for (int i = 0; i < call.filter_count; ++i) {
      if (call.is_causal_form) value *= streams[gates_left--];
      if (i > 0) share = own.fetch(call.filters[i], call.filters[i].entries);
      value = own.convolve(call.filters[i], share, value);
    }
#pragma unroll 1
    while (gates_left > 0) value *= streams[gates_left--];
    own.write(value);
  }
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
