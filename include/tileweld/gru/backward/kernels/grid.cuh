// The recurrence backwards on any card: one cooperative launch for a layer, in both its directions.
//
// A block keeps 32 columns of W_hh in shared memory. For each step it waits until all blocks of its samples have
// written the next step's gate gradients, reads those from L2, and multiplies them split-K over its warps. With
// `reset_before` a step has two such turns, since the reset gate's gradient passes through W_hn.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/gru/backward/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class G, gemm::math Math>
class recurrence_task {
  using real = sum_t<G>;
  using product = training::warp_product<G, Math, 1>;
  static constexpr int warps = task_threads / warp_size;

 public:
  using partial_sums = real[warps][task_samples][task_units + 4];

  /// `weights` are the tile's.
  TILEWELD_DEVICE recurrence_task(const recurrence<G>& all, const recurrence_shape& shape, int direction, int tile,
                                  int group, const training::weight_chunk* weights, partial_sums& partials)
      : all_(all),
        weights_(weights),
        partials_(partials),
        counter_(all.counters + (direction * shape.groups + group) * counter_pitch),
        tiles_(shape.tiles),
        direction_(direction),
        first_sample_(group * task_samples),
        sample_(least(first_sample_ + static_cast<int>(threadIdx.x) / task_units, all.batch() - 1)),
        unit_(tile * task_units + static_cast<int>(threadIdx.x) % task_units) {}

  /// The turn after the last step only ends the initial state's gradient.
  TILEWELD_DEVICE void take(int turn) const {
    const int walked = all_.reset_before ? turn / 2 : turn;
    const bool is_second = all_.reset_before && turn % 2 == 1;
    const bool is_end = walked == all_.steps();
    const bool is_own = first_sample_ + static_cast<int>(threadIdx.x) / task_units < all_.batch();
    const int step = all_.step_after(least(walked, all_.steps() - 1), direction_);
    const unit_walk<G> own(all_, direction_, sample_, unit_);
    const cell_slopes<real> slopes = own.slopes_of(own.fetch(step));
    const real carried = own.d_state;
    const bool is_cut = !is_second && walked > 0 && own.is_reset(all_.step_after(walked - 1, direction_));

    real handed = 0;
    if (turn > 0) {
      if (threadIdx.x == 0) {
        while (arch::load_acquire(counter_) < static_cast<unsigned>(turn) * tiles_) {
        }
      }
      __syncthreads();
      handed = is_second ? multiply(step, new_gate, gates)
                         : multiply(all_.step_after(walked - 1, direction_), 0, all_.reset_before ? new_gate : gates);
    }

    const real from_later = is_cut ? 0 : carried + handed;
    if (is_own && is_end) {
      own.d_state = from_later;
    } else if (is_own && is_second) {
      own.store(step, slopes, reset_gate, handed);
      if (slopes.is_live) own.d_state = carried + handed * slopes.reset;
    } else if (is_own) {
      const real d_h = from_later + slopes.d_y;
      own.store(step, slopes, update_gate, d_h);
      own.store(step, slopes, new_gate, d_h);
      if (!all_.reset_before) own.store(step, slopes, reset_gate, d_h);
      own.d_state = slopes.is_live ? d_h * slopes.kept : d_h;
    }
    __syncthreads();
    if (threadIdx.x == 0) arch::add_release(counter_, 1);
  }

 private:
  /// The thread's element of a step's gradients, of the gates from `first` to `end`, times W_hh.
  TILEWELD_DEVICE real multiply(int step, int first, int end) const {
    constexpr int chunks_in_flight = 4;
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    const int gate_chunks = all_.units() / training::chunk_depth<G>;
    const auto start_of = [&](int which) { return first * gate_chunks + (end - first) * gate_chunks * which / warps; };
    const G* row = &all_.of_h(step, least(first_sample_ + product::loaded_sample(), all_.batch() - 1), direction_,
                              start_of(warp) * training::chunk_depth<G> + product::loaded_k());
    product sums;
    // Past L1, which may hold the gates that these have replaced.
    sums.template add<chunks_in_flight>(
        weights_ + start_of(warp), start_of(warp + 1) - start_of(warp), [&](int chunk, int /*group*/) {
          return __ldcg(reinterpret_cast<const uint4*>(row + chunk * training::chunk_depth<G>));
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

  const recurrence<G>& all_;
  const training::weight_chunk* weights_;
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
    recur_in_grid(const __grid_constant__ recurrence<G> all, const __grid_constant__ recurrence_shape shape) {
  if constexpr (arch::has_sm80) {
    using task = recurrence_task<G, Math>;
    __shared__ typename task::partial_sums partials;
    const int chunks = gates * all.units() / training::chunk_depth<G>;
    const auto weights_of = [&](int item) {
      return all.weights[item / shape.tiles / shape.shares] + item % shape.tiles * chunks;
    };
    const auto* own = reinterpret_cast<const uint4*>(weights_of(static_cast<int>(blockIdx.x)));
    for (int i = static_cast<int>(threadIdx.x); i < shape.cached_bytes / tile::vector_bytes; i += task_threads)
      arch::dynamic_shared<uint4>()[i] = own[i];
    __syncthreads();

    const int last_turn = static_cast<int>(all.of_x.extent(0)) * (all.reset_before ? 2 : 1);
    for (int turn = 0; turn <= last_turn; ++turn) {
      for (int item = static_cast<int>(blockIdx.x); item < shape.items; item += shape.blocks) {
        for (int group = item / shape.tiles % shape.shares; group < shape.groups; group += shape.shares) {
          task(all, shape, item / shape.tiles / shape.shares, item % shape.tiles, group,
               shape.cached_bytes > 0 ? arch::dynamic_shared<training::weight_chunk>() : weights_of(item), partials)
              .take(turn);
        }
      }
    }
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
