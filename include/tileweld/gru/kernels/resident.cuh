// The GRU kernel for H up to 128, on any card: one block keeps W_hh in its registers for the whole sequence.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/gru/kernels/team.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A warp's input projections, copied `Steps` steps ahead into shared memory as [step][sample][gate][unit].
///
///     settle -> block barrier -> read step t -> request step t + Steps - 1, into the slot of step t - 1
template <class T, int Steps, int Samples>
class projection_ring {
  static constexpr int element_bytes = sizeof(T);
  static constexpr int sample_bytes = tile_rows * element_bytes;
  static constexpr int step_bytes = Samples * sample_bytes;
  /// The lanes of a sample copy it in one to three rounds.
  static constexpr int copiers = warp_size / Samples;
  static constexpr int round_bytes = copiers * tile::vector_bytes;

 public:
  /// `first` is the tile's projection for the team's first sample and step, and `count` the number of samples. The lane
  /// reads from the tile's `unit` of `sample` on.
  TILEWELD_DEVICE projection_ring(int start, const T* first, int sample_stride, int count, int lane, int sample,
                                  int unit)
      : written_(start + lane / copiers * sample_bytes + lane % copiers * tile::vector_bytes),
        read_(start + sample * sample_bytes + unit * element_bytes),
        source_(first + lane / copiers * sample_stride + lane % copiers * tile::vector_length<T>),
        wanted_{lane / copiers < count ? sample_bytes - lane % copiers * tile::vector_bytes : 0} {
    arch::pin(wanted_);
  }

  /// Asks for the next step, if there is one. `stride` leads to the step after it.
  TILEWELD_DEVICE void request(bool exists, index_t stride) {
#pragma unroll
    for (int done = 0; done < sample_bytes; done += round_bytes) {
      if (exists && done < wanted_[0]) arch::copy_async(written_.address(free_ + done), source_ + done / element_bytes);
    }
    arch::commit_copies();
    source_ += stride;
    free_ = after(free_);
  }

  TILEWELD_DEVICE void settle() const { arch::wait_for_copies<Steps - 2>(); }

  /// The lane's units of its `half`-th sample.
  template <int Units>
  TILEWELD_DEVICE void read(float (&values)[gates][Units], int half) const {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      tile::load_vector(values[gate], read_.at<T>(after(free_) + half * half_group * sample_bytes) + gate * tile_units);
    }
  }

 private:
  TILEWELD_DEVICE static int after(int slot) { return slot == (Steps - 1) * step_bytes ? 0 : slot + step_bytes; }

  shared_place written_;
  shared_place read_;
  const T* source_;
  int wanted_[1];  // the bytes from this lane's first piece to the end of its sample
  int free_ = 0;
};

/// A warp's steps, for up to `Samples` samples. A lane owns two units of a sample, and of eight samples also those of
/// the one four further on. Two samples are multiplied twice, in the spare columns, so that a lane has only one unit.
template <int Parts, int Depth, int Samples, class T, class Weights>
TILEWELD_DEVICE void run_resident(const pass<T>& work, const team_launch& team, const assignment& job,
                                  const Weights& weights) {
  constexpr resident_shape shape{Depth, 1, Parts, sizeof(T), false};
  constexpr int ahead = shape.ring_steps() - 1;
  constexpr bool parks = shape.held() < Depth;
  constexpr int halves = ceil_div(Samples, half_group);
  constexpr int lane_samples = Samples / halves;
  constexpr int units = lane_samples / 2;
  using layout = state_tile<Parts, shape.width()>;
  const int tile = arch::warp_index();
  const int lane = arch::lane_index();
  const int first_word = lane % half_group / lane_samples;
  const int unit = tile * tile_units + fragment_unit(lane, first_word);
  const auto sample = [&](int half) { return lane % lane_samples + half * half_group; };
  const int first_time = work.time_of(job.cell, 0);
  const int direction = work.sweep_of(job.cell).reverse ? -1 : 1;
  const index_t step_stride = work.step_stride(job.cell);

  held_constants<Parts, units> constants(work.weights.from(job.cell), unit);
  owned_state<T, Parts, units> states[halves];
#pragma unroll
  for (int half = 0; half < halves; ++half) {
    states[half] = {work, job.cell, job.sample(sample(half)), unit, sample(half) < job.count};
  }

  projection_ring<T, shape.ring_steps(), Samples> ring(
      team.memory.ring + tile * shape.ring_steps() * shape.ring_step_bytes(),
      work.projection(job.cell, first_time, job.first_sample) + tile * tile_rows, work.projection_width(), job.count,
      lane, sample(0), unit % tile_units);
#pragma unroll 1
  for (int step = 0; step < ahead; ++step) ring.request(step < work.steps, step_stride);

  const shared_place rows(resident_shape::header_bytes + layout::matrix_row(0, Samples));
  const shared_place mine[] = {shared_place(resident_shape::header_bytes + layout::offset(sample(0), unit)),
                               shared_place(resident_shape::header_bytes + layout::offset(sample(1), unit))};
  int buffer = 0;
  tile_sums<Parts> sums;
  float input[halves][gates][units];
  const auto begin_step = [&](int step) {
    ring.settle();
    __syncthreads();
    sums = weights.template multiply<layout>(rows.address(buffer));
#pragma unroll
    for (int half = 0; half < halves; ++half) ring.read(input[half], half);
    // A product that parks weights has no registers for these either.
    if constexpr (parks) constants = {work.weights.from(job.cell), unit};
    ring.request(step + ahead < work.steps, step_stride);
  };

  begin_step(0);
#pragma unroll 1
  for (int step = 0, time = first_time; step < work.steps;) {
    // Even a branch round this would lengthen every step, so the steps of one word have a loop of their own.
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      states[half].fetch_reset(work, step, [&] {
        const assignment own(work, team, arch::fresh_block_index());
        return work.row_of(own.cell, own.sample(arch::fresh_thread_index() % lane_samples + half * half_group));
      });
    }
#pragma unroll 1
    for (unsigned bit = 1; bit < 1U << step_word::steps && step < work.steps; bit *= 2, time += direction) {
      buffer = layout::bytes - buffer;
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const auto total = [&](int gate, int u) {
          return first_word == 1 ? sums.total(gate, half, 1) : sums.total(gate, half, u);
        };
        float totals[gates][units];
#pragma unroll
        for (int i = 0; i < gates * units; ++i) totals[i / units][i % units] = total(i / units, i % units);
        states[half].advance(bit, time, [&](int u) { return constants.terms(input[half], totals, u); });
        states[half].store_operands(mine[half].at(buffer), layout::part_bytes);
      }
      begin_step(++step);
#pragma unroll
      for (int half = 0; half < halves; ++half) states[half].write_output(time);
    }
  }

#pragma unroll
  for (int half = 0; half < halves; ++half) {
    if (sample(half) < job.count) states[half].finish(work, job.cell, job.sample(sample(half)), unit);
  }
}

// A warp holds the rows of W_hh for one tile of 16 units, with all three gates. A thread keeps its own units of the
// state in float, and shared memory holds the whole state as operands, in two buffers taken in turn.
//
//     gates -> store state t + 1 -> barrier -> W_hh h, and in its shadow: write y, read and request projections
template <class T, int Parts, int Depth>
__global__ void __launch_bounds__(Depth* warp_size, 1)
    resident_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ team_launch team) {
  if constexpr (arch::has_sm80) {
    const assignment job(work, team, blockIdx.x);
    clear_states(team);
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    warp_weights<Parts, Depth, resident_shape{Depth, 1, Parts, sizeof(T), false}.held()> weights;
    const int warp = arch::warp_index();
    load_share(weights, team, warp, work.weights.from(job.cell).recurrent, work.hidden, warp, 0);
    stage_state<Parts, Depth * fragment_depth>(work, job, static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x));
    if (job.count <= 2) {
      run_resident<Parts, Depth, 2>(work, team, job, weights);
    } else if (job.count <= half_group) {
      run_resident<Parts, Depth, half_group>(work, team, job, weights);
    } else {
      run_resident<Parts, Depth, group_samples>(work, team, job, weights);
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
