// The elementwise kernels on the side of the planes, where a channel's positions adjoin. A thread takes 16 bytes of
// positions. Scratch is [channels, positions], and zero in the planes' padding.
#pragma once

#include <tileweld/tile/reduce.cuh>
#include <tileweld/triangle/backward/kernels/pairs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// A strip's part of [entry][channel][position].
template <class G>
struct strip_planes {
  strip_planes(const view<G, 3>& all, const strip& of)
      : part(of),
        planes(all.slice(0, of.first_entry, of.entries).slice(2, of.first_row * of.pitch, of.entry_positions())) {}

  TILEWELD_DEVICE G* at(int channel, int position) const {
    return &planes(position / part.entry_positions(), channel, position % part.entry_positions());
  }

  strip part;
  view<G, 3> planes;
};

/// A block takes 128 bytes of positions through all channels: 8 lanes along the positions, 32 along the channels.
template <class G>
class channel_walk {
  using real = sum_t<G>;
  static constexpr int length = run_length<G>;
  static constexpr int across = 8;

 public:
  static constexpr int block_positions = across * length;

  TILEWELD_DEVICE explicit channel_walk(const strip_planes<G>& t)
      : position(static_cast<int>(blockIdx.x * across + threadIdx.x % across) * length),
        channels_(position < t.part.positions() ? static_cast<int>(t.planes.extent(1)) : 0) {}

  template <class Body>
  TILEWELD_DEVICE void for_each_channel(const Body& body) const {
#pragma unroll 4
    for (int channel = static_cast<int>(threadIdx.x) / across; channel < channels_; channel += run_threads / across)
      body(channel);
  }

  /// Turns each thread's two sums into means over all channels. Once in a kernel.
  TILEWELD_DEVICE void average(real (&sums)[2][length]) const {
    constexpr int warps = run_threads / warp_size;
    __shared__ real all[2 * length][warps][across];
#pragma unroll
    for (int i = 0; i < 2 * length; ++i) {
      real sum = sums[i / length][i % length];
      // CUB reduces only over lanes that adjoin.
#pragma unroll
      for (int distance = across; distance < warp_size; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
      if (arch::lane_index() < across) all[i][threadIdx.x / warp_size][arch::lane_index()] = sum;
    }
    __syncthreads();
    const real share = 1 / static_cast<real>(channels_);
#pragma unroll
    for (int i = 0; i < 2 * length; ++i) {
      real sum = 0;
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) sum += all[i][warp][threadIdx.x % across];
      sums[i / length][i % length] = sum * share;
    }
  }

  int position;

 private:
  int channels_;  // none past the last position
};

/// The sums are about each position's first channel, so that a large mean cancels nothing.
template <class G>
__global__ void __launch_bounds__(run_threads, 2)
    normalize_planes(const strip_planes<G> t, sum_t<G> epsilon, const view<G, 2> normalized,
                     sum_t<G>* inverse_spreads) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    constexpr int length = run_length<G>;
    const channel_walk<G> walk(t);
    const G* first = t.at(0, least(walk.position, t.part.positions() - length));
    real origin[length];
    real values[length];
    real moments[2][length] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    tile::load_vector(origin, first);
    walk.for_each_channel([&](int channel) {
      tile::load_vector(values, first + channel * t.planes.stride(1));
#pragma unroll
      for (int i = 0; i < length; ++i) {
        moments[0][i] += values[i] - origin[i];
        moments[1][i] += (values[i] - origin[i]) * (values[i] - origin[i]);
      }
    });
    walk.average(moments);
    const int live = t.part.columns - walk.position % t.part.pitch;
    real inverse_spread[length];
#pragma unroll
    for (int i = 0; i < length; ++i) {
      const real variance = moments[1][i] - moments[0][i] * moments[0][i];
      inverse_spread[i] = i < live ? 1 / ::sqrt((variance < 0 ? 0 : variance) + epsilon) : 0;
    }
    walk.for_each_channel([&](int channel) {
      if (channel == 0) tile::store_vector(inverse_spreads + walk.position, inverse_spread);
      tile::load_vector(values, first + channel * t.planes.stride(1));
#pragma unroll
      for (int i = 0; i < length; ++i)
        values[i] = i < live ? (values[i] - origin[i] - moments[0][i]) * inverse_spread[i] : 0;
      tile::store_vector(&normalized(channel, walk.position), values);
    });
  }
}

template <class G>
__global__ void __launch_bounds__(run_threads)
    through_norm_out(const view<G, 2> d_normalized, const view<G, 2> normalized, const sum_t<G>* inverse_spreads,
                     const strip_planes<G> d_t) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    constexpr int length = run_length<G>;
    const channel_walk<G> walk(d_t);
    real gradient[length];
    real values[length];
    real moments[2][length] = {};
    const auto load = [&](int channel) {
      tile::load_vector(gradient, &d_normalized(channel, walk.position));
      tile::load_vector(values, &normalized(channel, walk.position));
    };
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    walk.for_each_channel([&](int channel) {
      load(channel);
#pragma unroll
      for (int i = 0; i < length; ++i) moments[0][i] += gradient[i], moments[1][i] += gradient[i] * values[i];
    });
    walk.average(moments);
    if (walk.position >= d_t.part.positions()) return;
    real inverse_spread[length];
    tile::load_vector(inverse_spread, inverse_spreads + walk.position);
    G* first = d_t.at(0, walk.position);
    walk.for_each_channel([&](int channel) {
      load(channel);
#pragma unroll
      for (int i = 0; i < length; ++i)
        gradient[i] = (gradient[i] - moments[0][i] - values[i] * moments[1][i]) * inverse_spread[i];
      tile::store_vector(first + channel * d_t.planes.stride(1), gradient);
    });
  }
}

/// The first stage's gates. Rows of `layers` are a's values, a's logits, b's values and b's logits, H of each.
template <class G>
struct side_gates {
  view<G, 2> layers;
  const sum_t<G>* mask;
  strip_planes<G> sides[2];  // a and b, or their gradients
  view<sum_t<G>, 2> sums;    // [gridDim.x, 4 H]
};

/// Block (x, channel, side) takes every gridDim.x-th run of positions. Forward it writes the sides. Backward it reads
/// their gradients, and turns `layers` into its own.
template <class G, bool Backward>
__global__ void __launch_bounds__(run_threads) gate_sides(const __grid_constant__ side_gates<G> gates) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    constexpr int length = run_length<G>;
    const strip_planes<G>& side = gates.sides[blockIdx.z];
    const int channel = static_cast<int>(blockIdx.y);
    const int rows[] = {static_cast<int>(2 * blockIdx.z * gridDim.y) + channel,
                        static_cast<int>((2 * blockIdx.z + 1) * gridDim.y) + channel};
    real sums[2] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for_each_index(side.part.positions() / length, [&](index_t run) {
      const int position = static_cast<int>(run) * length;
      real values[length];
      real logits[length];
      real mask[length];
      real own[length] = {};
      tile::load_vector(values, &gates.layers(rows[0], position));
      tile::load_vector(logits, &gates.layers(rows[1], position));
      tile::load_vector(mask, gates.mask + position);
      if constexpr (Backward) tile::load_vector(own, side.at(channel, position));
#pragma unroll
      for (int i = 0; i < length; ++i) {
        const tile::value_and_slope<real> open = tile::sigmoid_and_slope(logits[i]);
        const real masked = mask[i] == 0 ? 0 : mask[i] * own[i];  // the padding of a GEMM's result holds anything
        own[i] = mask[i] * open.value * values[i];
        sums[1] += logits[i] = masked * values[i] * open.slope;
        sums[0] += values[i] = masked * open.value;
      }
      if constexpr (Backward) {
        tile::store_vector(&gates.layers(rows[0], position), values);
        tile::store_vector(&gates.layers(rows[1], position), logits);
      } else {
        tile::store_vector(side.at(channel, position), own);
      }
    });
#pragma unroll
    for (int i = 0; Backward && i < 2; ++i) {
      const real total = tile::sum_by_block<run_threads>(sums[i]);
      if (threadIdx.x == 0) gates.sums(blockIdx.x, rows[i]) = total;
    }
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
