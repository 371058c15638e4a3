// The recurrence backwards on any card: a cooperative grid.
//
// A block keeps 32 columns of W_hh in shared memory. For each step it waits until all blocks of its samples have
// written the next step's gate gradients, reads those from L2, and multiplies them split-K over its warps. With
// `reset_before` a step has two such turns, since the reset gate's gradient passes through W_hn.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/gru/backward/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T, gemm::math Math>
class recurrence_task {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using product = training::warp_product<gradient, Math, 1>;
  using walk = unit_walk<T, 1>;
  static constexpr int warps = task_threads / warp_size;
  static constexpr int chunk_depth = training::chunk_depth<gradient>;

 public:
  using partial_sums = real[warps][task_samples][task_units + 4];

  /// `weights` are the tile's.
  TILEWELD_DEVICE recurrence_task(const recurrence<T>& all, const recurrence_shape& shape, int cell, int tile,
                                  int group, const training::weight_chunk* weights, partial_sums& partials)
      : all_(all),
        cell_(all.walks[cell]),
        weights_(weights),
        partials_(partials),
        counter_(all.counters + (cell * shape.groups + group) * counter_pitch),
        tiles_(shape.tiles),
        first_sample_(group * task_samples),
        sample_(least(first_sample_ + static_cast<int>(threadIdx.x) / task_units, all.batch - 1)),
        unit_(tile * task_units + static_cast<int>(threadIdx.x) % task_units) {}

  /// The turn after the last step only ends the state's gradient. `amax` rises to the gradients that it writes.
  TILEWELD_DEVICE void take(int turn, real& amax) const {
    const int walked = all_.reset_before ? turn / 2 : turn;
    const bool is_second = all_.reset_before && turn % 2 == 1;
    const bool is_own = first_sample_ + static_cast<int>(threadIdx.x) / task_units < all_.batch;
    const auto kept = [&](int kind) -> real& { return *carried_by(all_, cell_, sample_, unit_, kind); };
    walk own(all_, cell_, sample_, unit_, is_own);
    own.fetch(least(walked, cell_.steps - 1));
    real carried[carried_kinds] = {};
#pragma unroll
    for (int kind = 0; kind < carried_kinds; ++kind) carried[kind] = is_own ? kept(kind) : 0;
    const cell_terms<real> terms = own.terms(0);
    const auto slopes = cell_slopes<real>::template of<tile::accuracy::full>(terms, all_.reset_before);
    const bool is_cut = !is_second && walked > 0 && *own.mark_after(walked - 1) == reset_step;

    real handed = 0;
    if (turn > 0) {
      if (threadIdx.x == 0) wait_until_reached(counter_, static_cast<unsigned>(turn) * tiles_);
      __syncthreads();
      handed =
          is_second ? multiply(walked, new_gate, gates) : multiply(walked - 1, 0, all_.reset_before ? new_gate : gates);
    }

    const auto store = [&](int kind, real d_h) {
      const real value = slopes.gradient(kind, d_h);
      own.store(walked, kind, {value});
      kept(kind) = carried[kind] + value;
      amax = ::fmax(amax, ::fabs(value));
    };
    real& d_state = kept(carried_state);
    const real from_later = is_cut ? 0 : carried[carried_state] + handed;
    if (is_own && walked == cell_.steps) {
      d_state = from_later;
    } else if (is_own && is_second) {
      store(reset_gate, handed);
      if (slopes.is_live) d_state = carried[carried_state] + handed * slopes.reset;
    } else if (is_own) {
      const real d_h = from_later + terms.d_y;
#pragma unroll
      for (int kind = 0; kind < gradient_kinds; ++kind) {
        if (kind != reset_gate || !all_.reset_before) store(kind, d_h);
      }
      d_state = d_h * slopes.kept;
    }
    __syncthreads();
    if (threadIdx.x == 0) arch::add_release(counter_, 1);
  }

 private:
  /// The thread's element of a step's gradients, of the gates from `first` to `end`, times W_hh.
  TILEWELD_DEVICE real multiply(int walked, int first, int end) const {
    constexpr int chunks_in_flight = 4;
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    const int gate_chunks = all_.padded / chunk_depth;
    const auto start_of = [&](int which) { return first * gate_chunks + (end - first) * gate_chunks * which / warps; };
    const int position = (cell_.first_time + walked * cell_.direction) * all_.batch +
                         least(first_sample_ + product::loaded_sample(), all_.batch - 1);
    const gradient* row = arch::add_product(cell_.d_gates, all_.pitches.d_gates, position) + all_.padded +
                          start_of(warp) * chunk_depth + product::loaded_k();
    const int before_new = new_gate * gate_chunks - start_of(warp);
    product sums;
    // Past L1, which may hold a line from before another block wrote its part.
    sums.template add<chunks_in_flight>(
        weights_ + start_of(warp), start_of(warp + 1) - start_of(warp), [&](int chunk, int /*group*/) {
          return __ldcg(reinterpret_cast<const uint4*>(
              row + (chunk < before_new ? chunk : chunk - gates * gate_chunks) * chunk_depth));
        });
#pragma unroll
    for (int i = 0; i < product::lane_samples; ++i) {
#pragma unroll
      for (int j = 0; j < product::lane_outputs; ++j)
        partials_[warp][product::sample(i)][product::first_output() + j] = sums.at(i, j);
    }
    __syncthreads();
    real total = 0;
#pragma unroll
    for (int each = 0; each < warps; ++each)
      total += partials_[each][threadIdx.x / task_units][threadIdx.x % task_units];
    return total;
  }

  const recurrence<T>& all_;
  const cell_walk<T>& cell_;
  const training::weight_chunk* weights_;
  partial_sums& partials_;
  unsigned* counter_;
  int tiles_;
  int first_sample_;
  int sample_;  // the last one again, past the batch
  int unit_;
};

template <class T, gemm::math Math>
__global__ void __launch_bounds__(task_threads, 1)
    recur_in_grid(const __grid_constant__ recurrence<T> all, const __grid_constant__ recurrence_shape shape) {
  if constexpr (arch::has_sm80) {
    using task = recurrence_task<T, Math>;
    __shared__ typename task::partial_sums partials;
    const int chunks = gates * all.padded / training::chunk_depth<tile::gradient_t<T>>;
    const auto weights_of = [&](int item) {
      return all.walks[item / shape.tiles / shape.shares].chunks + item % shape.tiles * chunks;
    };
    const auto* own = reinterpret_cast<const uint4*>(weights_of(static_cast<int>(blockIdx.x)));
    for (int i = static_cast<int>(threadIdx.x); i < shape.cached_bytes / tile::vector_bytes; i += task_threads)
      arch::dynamic_shared<uint4>()[i] = own[i];
    __syncthreads();

    const auto last_turn = [&](int cell) { return all.walks[cell].steps * (all.reset_before ? 2 : 1); };
    sum_t<T> amax = 0;
    for (int turn = 0; turn <= last_turn(0); ++turn) {
      for (int item = static_cast<int>(blockIdx.x); item < shape.items; item += shape.blocks) {
        const int cell = item / shape.tiles / shape.shares;
        if (turn > last_turn(cell)) continue;
        for (int group = item / shape.tiles % shape.shares; group < shape.groups; group += shape.shares) {
          task(all, shape, cell, item % shape.tiles, group,
               shape.cached_bytes > 0 ? arch::dynamic_shared<training::weight_chunk>() : weights_of(item), partials)
              .take(turn, amax);
        }
        if constexpr (narrows_gradients<T>) {
          if (turn == last_turn(cell) || shape.items > shape.blocks)
            raise_amax(all.walks[cell].range->amax, amax), amax = 0;
        }
      }
    }
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
