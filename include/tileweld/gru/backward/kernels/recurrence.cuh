// The GRU's recurrence backwards in time: one cooperative launch for a layer, in both its directions.
//
// GEMMs have computed every step's gates again, from the saved states. What stays sequential is
//
//     d_h = d_y + the part that the update gate let through + the next step's gate gradients times W_hh
//
// A block keeps 16 columns of W_hh in shared memory. For each step it waits until all blocks of its samples have
// written the next step's gate gradients, reads those from L2, and multiplies them split-K over its warps. Then each
// thread turns one unit's gates into their gradients, in place: which is where the weights' gradients read them later.
// With `reset_before` a step has two such turns, since the reset gate's gradient passes through W_hn.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// The last axis of each tensor is padded to `gate_pitch`, for each gate.
template <class G>
struct recurrence {
  view<G, 4> of_x;            // [steps, batch, directions, gates]: W_ih x + b_ih, in the weights' order of gates
  view<G, 4> of_h;            // likewise
  view<const G, 4> previous;  // [steps, batch, directions, units]: the state before each step
  view<const G, 4> d_y;
  view<sum_t<G>, 3> d_state;    // [directions, batch, units]: from that of the final state to that of the initial one
  view<const G, 2> weights[2];  // [units, gates] for each direction: W_hh transposed
  view<const int, 1> lengths;
  unsigned* counters;  // for each direction and group: the tasks that are done
  gru_gate_order order;
  bool first_is_reverse;
  bool reset_before;
};

template <class G, gemm::math Math>
class recurrence_task {
  using real = sum_t<G>;
  using product = training::warp_product<G, Math, task_side, task_side>;
  static constexpr int warps = task_threads / warp_size;

 public:
  using partial_sums = real[warps][task_side][task_side + 1];

  /// `weights` are the tile's, with this pitch.
  TILEWELD_DEVICE recurrence_task(const recurrence<G>& all, const recurrence_shape& shape, int direction, int tile,
                                  int group, const G* weights, index_t pitch, partial_sums& partials)
      : all_(all),
        weights_(weights),
        pitch_(pitch),
        partials_(partials),
        counter_(all.counters + (direction * shape.groups + group) * counter_pitch),
        tiles_(shape.tiles),
        direction_(direction),
        first_sample_(group * task_side),
        sample_(least(first_sample_ + static_cast<int>(threadIdx.x) / task_side, batch() - 1)),
        unit_(tile * task_side + static_cast<int>(threadIdx.x) % task_side) {}

  /// The turn after the last step only ends the initial state's gradient.
  TILEWELD_DEVICE void take(int turn) const {
    const int walked = all_.reset_before ? turn / 2 : turn;
    const bool is_second = all_.reset_before && turn % 2 == 1;
    const bool is_end = walked == steps();
    const bool is_own = first_sample_ + static_cast<int>(threadIdx.x) / task_side < batch();
    const int step = step_after(least(walked, steps() - 1));
    const int units = tiles_ * task_side;

    // These loads are in flight during the wait.
    G* of_x = &all_.of_x(step, sample_, direction_, unit_);
    G* of_h = &all_.of_h(step, sample_, direction_, unit_);
    const int places[] = {stored_gate(all_.order, reset_gate) * units, stored_gate(all_.order, update_gate) * units,
                          new_gate * units};
    const G from_x[] = {of_x[places[0]], of_x[places[1]], of_x[places[2]]};
    const G from_h[] = {of_h[places[0]], of_h[places[1]], of_h[places[2]]};
    const G stored_previous = all_.previous(step, sample_, direction_, unit_);
    const G d_y = all_.d_y(step, sample_, direction_, unit_);
    real& d_state = all_.d_state(direction_, sample_, unit_);
    const real carried = d_state;
    const bool is_live = all_.lengths.data() == nullptr || step < all_.lengths(sample_);

    real handed = 0;
    if (turn > 0) {
      if (threadIdx.x == 0) {
        while (arch::load_acquire(counter_) < static_cast<unsigned>(turn) * tiles_) {
        }
      }
      __syncthreads();
      handed = is_second ? multiply(step, new_gate * units, gates * units)
                         : multiply(step_after(walked - 1), 0, (all_.reset_before ? new_gate : gates) * units);
    }

    const auto logit = [&](int gate) { return convert<real>(from_x[gate]) + convert<real>(from_h[gate]); };
    const auto give = [&](int gate, real to_x, real to_h) {
      of_x[places[gate]] = convert<G>(is_live ? to_x : 0);
      of_h[places[gate]] = convert<G>(is_live ? to_h : 0);
    };
    const auto previous = convert<real>(stored_previous);
    const tile::value_and_slope<real> reset = tile::sigmoid_and_slope(logit(reset_gate));
    if (is_own && is_end) {
      d_state = carried + handed;
    } else if (is_own && is_second) {
      give(reset_gate, handed * previous * reset.slope, handed * previous * reset.slope);
      if (is_live) d_state = carried + handed * reset.value;
    } else if (is_own) {
      const real d_h = carried + handed + convert<real>(d_y);
      const real share = all_.reset_before ? 1 : reset.value;
      const real new_logit = convert<real>(from_x[new_gate]) + share * convert<real>(from_h[new_gate]);
      const tile::value_and_slope<real> replaced = tile::sigmoid_and_slope(-logit(update_gate));
      const real d_update = d_h * (previous - ::tanh(new_logit)) * replaced.slope;
      const real d_new = d_h * replaced.value * 4 * tile::sigmoid_and_slope(2 * new_logit).slope;
      const real d_reset = d_new * convert<real>(from_h[new_gate]) * reset.slope;
      give(update_gate, d_update, d_update);
      give(new_gate, d_new, d_new * share);
      if (!all_.reset_before) give(reset_gate, d_reset, d_reset);
      d_state = is_live ? d_h * tile::sigmoid<tile::accuracy::full>(logit(update_gate)) : d_h;
    }
    __syncthreads();
    if (threadIdx.x == 0) arch::add_release(counter_, 1);
  }

 private:
  TILEWELD_DEVICE int steps() const { return static_cast<int>(all_.of_x.extent(0)); }
  TILEWELD_DEVICE int batch() const { return static_cast<int>(all_.of_x.extent(1)); }
  TILEWELD_DEVICE int step_after(int walked) const {
    return all_.first_is_reverse || direction_ == 1 ? walked : steps() - 1 - walked;
  }

  /// The thread's element of a step's gate gradients, from column `first` to `end`, times W_hh.
  TILEWELD_DEVICE real multiply(int step, int first, int end) const {
    constexpr int chunks_in_flight = 6;
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    product sums;
    sums.template add<chunks_in_flight>(
        first + warp * training::chunk_depth<G>, warps * training::chunk_depth<G>, end,
        [&](int row, int k) {  // past L1, which may hold the gates that these have replaced
          return __ldcg(
              reinterpret_cast<const uint4*>(&all_.of_h(step, least(first_sample_ + row, batch() - 1), direction_, k)));
        },
        [&](int row, int k) { return *reinterpret_cast<const uint4*>(weights_ + row * pitch_ + k); });
#pragma unroll
    for (int i = 0; i < product::lane_rows; ++i) {
#pragma unroll
      for (int j = 0; j < product::lane_columns; ++j)
        partials_[warp][product::row(i)][product::first_column() + j] = sums.at(i, j);
    }
    __syncthreads();
    real total = 0;
#pragma unroll
    for (int each = 0; each < warps; ++each) total += partials_[each][threadIdx.x / task_side][threadIdx.x % task_side];
    return total;
  }

  const recurrence<G>& all_;
  const G* weights_;
  index_t pitch_;
  partial_sums& partials_;
  unsigned* counter_;
  int tiles_;
  int direction_;
  int first_sample_;
  int sample_;  // the last one again, past the batch
  int unit_;
};

template <class G, gemm::math Math>
__global__ void __launch_bounds__(task_threads, 1)
    recur_backwards(const __grid_constant__ recurrence<G> all, const __grid_constant__ recurrence_shape shape) {
  if constexpr (arch::has_sm80) {
    using task = recurrence_task<G, Math>;
    __shared__ typename task::partial_sums partials;
    const auto weights_of = [&](int item) {
      return &all.weights[item / shape.tiles / shape.shares](item % shape.tiles * task_side, 0);
    };
    G* cache = arch::dynamic_shared<G>();
    const int cached_pitch = shape.cached_row_bytes / static_cast<int>(sizeof(G));
    const int vectors = static_cast<int>(all.weights[0].extent(1)) / tile::vector_length<G>;
    for (int i = static_cast<int>(threadIdx.x); cached_pitch > 0 && i < task_side * vectors; i += task_threads) {
      reinterpret_cast<uint4*>(cache + i / vectors * cached_pitch)[i % vectors] =
          reinterpret_cast<const uint4*>(weights_of(static_cast<int>(blockIdx.x)))[i];
    }
    __syncthreads();

    const int last_turn = static_cast<int>(all.of_x.extent(0)) * (all.reset_before ? 2 : 1);
    for (int turn = 0; turn <= last_turn; ++turn) {
      for (int item = static_cast<int>(blockIdx.x); item < shape.items; item += shape.blocks) {
        for (int group = item / shape.tiles % shape.shares; group < shape.groups; group += shape.shares) {
          task(all, shape, item / shape.tiles / shape.shares, item % shape.tiles, group,
               cached_pitch > 0 ? cache : weights_of(item), cached_pitch > 0 ? cached_pitch : all.weights[0].stride(0),
               partials)
              .take(turn);
        }
      }
    }
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
