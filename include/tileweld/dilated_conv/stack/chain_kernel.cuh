// Several narrow stages in one launch: a block takes a tile of steps through all of them, and only the last result
// leaves shared memory. Every stage computes the whole tile, whose ends are spoilt a little further by each.
//
//     buffer --norm, activation--> operand --taps, by mma--> sums --residual, addend--> buffer
//
// A thread has the same vectors of every buffer, those of its sums, so only the operand needs barriers. The weights
// come through L1, as they are packed for the other kernels.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/dilated_conv/kernels/accumulators.cuh>
#include <tileweld/dilated_conv/stack/chains.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// Tensors are channels last, with dense steps.
template <class T>
struct chain_call {
  struct link {
    packed_filter<float> filter;
    packed_norm<float> norm;
    activation before;
    int left;
    float scale;
    link_buffers buffers;
    const T* loads;
    index_t sample_stride;
  };

  link links[max_chain_links];
  int link_count;
  view<T, 3> to;
  sample_lengths lengths;
  int left;
  int tile_steps;  // that a tile writes
  divisor tiles_per_sample;
};

/// A step has `Chunks` rows of 64 bytes.
template <class T, int Chunks>
class chain_tile {
  using link = typename chain_call<T>::link;
  static constexpr int length = tile::vector_length<T>;
  static constexpr int rows = chain_tile_bytes / (Chunks * row_bytes);
  static constexpr int groups = rows / (chain_threads / warp_size) / 8;  // of a warp's rows
  static constexpr int column_tiles = Chunks * length / 2;
  static constexpr int plane_bytes = rows * row_bytes;
  using sums_t = float[groups / 2][column_tiles][4];
  using values = float[length];

 public:
  TILEWELD_DEVICE explicit chain_tile(const chain_call<T>& call)
      : call_(call),
        sample_(call.tiles_per_sample.quotient(static_cast<int>(blockIdx.x))),
        row_(arch::warp_index() * groups * 8 + arch::lane_index() / 4),
        time_(call.tiles_per_sample.remainder(static_cast<int>(blockIdx.x)) * call.tile_steps - call.left + row_),
        end_(call.lengths.of(sample_)) {}

  TILEWELD_DEVICE void run() const {
    for (auto i = static_cast<int>(threadIdx.x); i < 2 * chain_margin_bytes / vector_bytes; i += chain_threads) {
      const int place = i * vector_bytes - chain_margin_bytes;
      *reinterpret_cast<uint4*>(operand() + (place < 0 ? place : chain_tile_bytes + place)) = {};
    }
#pragma unroll 1
    for (int number = 0; number < call_.link_count; ++number) {
      const link& own = call_.links[number];
      if (own.buffers.loaded != none) load(own);
      __syncthreads();
      activate(own);
      sums_t sums;
      multiply(sums, own);
      finish(sums, own);
    }
    store(call_.links[call_.link_count - 1].buffers.result);
  }

 private:
  TILEWELD_DEVICE static unsigned char* operand() { return arch::dynamic_shared() + chain_margin_bytes; }

  TILEWELD_DEVICE static uint4& vector_of(int buffer, int chunk, int group) {
    auto* buffers = reinterpret_cast<uint4*>(operand() + chain_tile_bytes + chain_margin_bytes);
    return buffers[((buffer * Chunks + chunk) * groups + group) * chain_threads + static_cast<int>(threadIdx.x)];
  }

  TILEWELD_DEVICE static int channel_of(int chunk) {
    return (chunk * vectors_per_row + arch::lane_index() % 4) * length;
  }
  TILEWELD_DEVICE int channels() const { return call_.links[0].filter.layout.inputs; }

  TILEWELD_DEVICE void load(const link& own) const {
    const T* sample = own.loads + sample_ * own.sample_stride;
#pragma unroll 4
    for (int i = 0; i < groups * Chunks; ++i) {
      const int time = time_ + i / Chunks * 8;
      const bool exists = is_inside(time, end_) && channel_of(i % Chunks) < channels();
      arch::copy_async(arch::shared_address(&vector_of(own.buffers.loaded, i % Chunks, i / Chunks)),
                       exists ? stepped(sample, channels(), time) + channel_of(i % Chunks) : sample,
                       exists ? vector_bytes : 0);
    }
    arch::commit_copies();
    arch::wait_for_copies();
  }

  /// A row of the operand is the transpose of its 4 x 4 words: `ldmatrix` then gives a lane the channels of its vector.
  TILEWELD_DEVICE void activate(const link& own) const {
    constexpr int batch = 16 / length;
#pragma unroll 1
    for (int chunk = 0; chunk < own.filter.layout.chunks(); ++chunk) {
      values offset;
      values scale;
      values shift;
      tile::load_vector(offset, own.norm.offset + channel_of(chunk));
      tile::load_vector(scale, own.norm.scale + channel_of(chunk));
      tile::load_vector(shift, own.norm.shift + channel_of(chunk));
      const int end = channel_of(chunk) < channels() ? end_ : 0;
      unsigned char* plane = operand() + chunk * plane_bytes + arch::lane_index() % 4 * sizeof(std::uint32_t);
#pragma unroll 1
      for (int first = 0; first < groups; first += batch) {
        float x[batch * length];
#pragma unroll
        for (int group = 0; group < batch; ++group) {
          values raw;
          widen<T>(raw, vector_of(own.buffers.input, chunk, first + group));
#pragma unroll
          for (int i = 0; i < length; ++i) x[group * length + i] = fmaf(raw[i] + offset[i], scale[i], shift[i]);
        }
        if (own.before.kind == activation_kind::leaky_relu) {  // the commonest here, and a jump costs as much
          tile::activate_each<activation_kind::leaky_relu, tile::accuracy::full>(x, own.before.negative_slope);
        } else {
          tile::activate_each<tile::accuracy::full>(own.before, x);
        }
#pragma unroll
        for (int i = 0; i < 4 * batch; ++i) {
          const int rows_on = (first + i / 4) * 8;
          std::uint32_t word = 0;
          if constexpr (is_16_bit<T>) {
            word = arch::pack<T>(x[2 * i], x[2 * i + 1]);
          } else {
            word = arch::pack_tf32<false>(x[i]);
          }
          *reinterpret_cast<std::uint32_t*>(plane + vector_offset(row_, i % 4) + rows_on * row_bytes) =
              is_inside(time_ + rows_on, end) ? word : 0;
        }
      }
    }
  }

  TILEWELD_DEVICE void multiply(sums_t& sums, const link& own) const {
    const filter_layout& layout = own.filter.layout;
    const int lane = arch::lane_index();
    const unsigned char* from = own.filter.weights + vector_offset(lane / 4, lane % 4);
    uint4 coming[column_tiles];
    const auto fetch = [&] {
#pragma unroll
      for (int i = 0; i < column_tiles; ++i) coming[i] = *reinterpret_cast<const uint4*>(from + i * 8 * row_bytes);
      from += column_tiles * 8 * row_bytes;
    };
    fetch();
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      values offset;
      tile::load_vector(offset, own.filter.finish.offset + channel_of(chunk));
#pragma unroll
      for (int i = 0; i < groups * length; ++i) sum_at(sums, chunk, i / length, i % length) = offset[i % length];
    }
    __syncthreads();

    // Counted from the margin, so that it is never negative.
    const int first_row = max_chain_halo / 2 + arch::warp_index() * groups * 8 + lane % 16 - own.left;
    std::uint32_t plane = arch::shared_address(arch::dynamic_shared());
#pragma unroll 1
    for (int left = layout.chunks() * layout.taps, tap = 0; left > 0; --left) {
      uint4 weights[column_tiles];
#pragma unroll
      for (int i = 0; i < column_tiles; ++i) weights[i] = coming[i];
      if (left > 1) fetch();
      const int row = first_row + tap * own.filter.dilation;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t corner = plane + vector_offset(row, 2 * half + lane / 16);
#pragma unroll
        for (int pair = 0; pair < groups / 2; ++pair) {
          std::uint32_t inputs[4];
          arch::load_matrices(inputs, corner + pair * 16 * row_bytes);
#pragma unroll
          for (int i = 0; i < column_tiles; ++i)
            arch::mma<T>(sums[pair][i], inputs, half == 0 ? weights[i].x : weights[i].z,
                         half == 0 ? weights[i].y : weights[i].w);
        }
      }
      if (++tap == layout.taps) tap = 0, plane += plane_bytes;
    }
  }

  TILEWELD_DEVICE static float& sum_at(sums_t& sums, int chunk, int group, int i) {
    return sums[group / 2][chunk * length / 2 + i / 2][group % 2 * 2 + i % 2];
  }

  TILEWELD_DEVICE static void finish(sums_t& sums, const link& own) {
    const auto for_each_vector = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < Chunks * groups; ++i) body(i / groups, i % groups);
    };
    values scale[Chunks];
    values shift[Chunks];
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      tile::load_vector(scale[chunk], own.filter.finish.scale + channel_of(chunk));
      tile::load_vector(shift[chunk], own.filter.finish.shift + channel_of(chunk));
    }
    const link_buffers buffers = own.buffers;
    for_each_vector([&](int chunk, int group) {
      values residual;
      widen<T>(residual, buffers.residual == none ? uint4{} : vector_of(buffers.residual, chunk, group));
#pragma unroll
      for (int i = 0; i < length; ++i) {
        float& sum = sum_at(sums, chunk, group, i);
        sum = fmaf(sum, scale[chunk][i], shift[chunk][i]) + residual[i];
      }
    });
    if (buffers.addend != none || own.scale != 1) {
      for_each_vector([&](int chunk, int group) {
        values addend;
        widen<T>(addend, buffers.addend == none ? uint4{} : vector_of(buffers.addend, chunk, group));
#pragma unroll
        for (int i = 0; i < length; ++i)
          sum_at(sums, chunk, group, i) = fmaf(sum_at(sums, chunk, group, i), own.scale, addend[i]);
      });
    }
    for_each_vector([&](int chunk, int group) {
      values x;
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = sum_at(sums, chunk, group, i);
      vector_of(buffers.result, chunk, group) = narrow<T>(x);
    });
  }

  TILEWELD_DEVICE void store(int buffer) const {
    T* sample = call_.to.data() + sample_ * call_.to.stride(0);
#pragma unroll 4
    for (int i = 0; i < groups * Chunks; ++i) {
      const int rows_on = i / Chunks * 8;
      const int time = time_ + rows_on;
      if (is_inside(row_ + rows_on - call_.left, call_.tile_steps) && time < call_.to.extent(2) &&
          channel_of(i % Chunks) < channels()) {
        *reinterpret_cast<uint4*>(stepped(sample, channels(), time) + channel_of(i % Chunks)) =
            time < end_ ? vector_of(buffer, i % Chunks, i / Chunks) : uint4{};
      }
    }
  }

  const chain_call<T>& call_;
  int sample_;
  int row_;  // the thread's first, with one in each group
  int time_;
  int end_;
};

template <class T, int Chunks>
__global__ void __launch_bounds__(chain_threads, 1) convolve_chain(const __grid_constant__ chain_call<T> call) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    chain_tile<T, Chunks>(call).run();
  }
}

/// A small call would otherwise wait for memory at each stage, and at each tap of a chain.
template <int LineBytes>
__global__ void prefetch_weights(const char* weights, index_t lines) {
  arch::let_next_grid_start();
  for_each_index(lines, [&](index_t line) { arch::prefetch_to_l2(weights + line * LineBytes); });
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
