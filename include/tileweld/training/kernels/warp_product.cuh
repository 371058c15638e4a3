// A warp's product of weights with a few samples, for the kernels that take those through many steps.
//
// Such a warp runs nearly alone, so every instruction counts. The weights are packed as `mma` takes them, 16 bytes for
// each lane. The outputs are packed in the order that leaves each lane with four neighbouring sums.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gemm/problem.cuh>
#include <tileweld/tile/chunk_product.cuh>
#include <tileweld/tile/vector.cuh>
#include <tileweld/training/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

template <class G>
inline constexpr int chunk_depth = chunk_bytes / static_cast<int>(sizeof(G));

/// One chunk of `warp_outputs` rows of weights. A matrix is [outputs / warp_outputs, chunks] of these.
struct weight_chunk {
  uint4 fragments[2][2][warp_size];  // by half of the depth, and by tile of 16 outputs
};

/// Samples' rows as [chunks, samples, chunk_depth], so that eight lanes load 128 neighbouring bytes.
template <class G>
struct chunked_rows {
  G* data;
  int samples;

  TILEWELD_DEVICE int chunk_pitch() const { return samples * chunk_depth<G>; }
  TILEWELD_DEVICE G* at(int sample, int k) const {
    const auto column = static_cast<unsigned>(k);
    return data + (column / chunk_depth<G> * chunk_pitch() + sample * chunk_depth<G> + column % chunk_depth<G>);
  }
};

/// `warp_outputs` outputs of `Groups` groups of samples.
template <class G, gemm::math Math, int Groups>
class warp_product {
  using real = sum_t<G>;
  static constexpr bool is_split = Math == gemm::math::split;

 public:
  static constexpr int lane_samples = 2 * Groups;
  static constexpr int lane_outputs = 4;

  TILEWELD_DEVICE static int sample(int i) { return i / 2 * group_samples + arch::lane_index() % 4 * 2 + i % 2; }
  TILEWELD_DEVICE static int first_output() { return arch::lane_index() / 4 * lane_outputs; }
  TILEWELD_DEVICE real at(int i, int output) const { return sums_[output / 2][i / 2][output % 2 * 2 + i % 2]; }

  /// Of a group, the sample that a lane loads, and its first element of a chunk.
  TILEWELD_DEVICE static int loaded_sample() { return arch::lane_index() / 4; }
  TILEWELD_DEVICE static int loaded_k() { return arch::lane_index() % 4 * tile::vector_length<G>; }

  /// `load(chunk, group)` gives those 16 bytes.
  template <int Unroll, class Load>
  TILEWELD_DEVICE void add(const weight_chunk* weights, int chunks, const Load& load) {
#pragma unroll Unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      uint4 rows[Groups];
#pragma unroll
      for (int group = 0; group < Groups; ++group) rows[group] = load(chunk, group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 fragments[] = {weights[chunk].fragments[0][half][arch::lane_index()],
                                   weights[chunk].fragments[1][half][arch::lane_index()]};
#pragma unroll
        for (int group = 0; group < Groups; ++group)
          tile::multiply_chunk<G, is_split>(sums_[half][group], fragments, rows[group]);
      }
    }
  }

  template <int Unroll>
  TILEWELD_DEVICE void add(const weight_chunk* weights, int chunks, const chunked_rows<G>& rows, int first_sample = 0) {
    const G* own = rows.at(first_sample + loaded_sample(), loaded_k());
    add<Unroll>(weights, chunks, [&](int chunk, int group) {
      return *reinterpret_cast<const uint4*>(own + chunk * rows.chunk_pitch() + group * group_samples * chunk_depth<G>);
    });
  }

 private:
  real sums_[2][Groups][4] = {};
};

/// A matrix whose k runs through some parts, each padded with zeros to `part_pitch`.
struct chunk_packing {
  any_view<3> from;  // [outputs, parts, columns]
  weight_chunk* to;
  int part_pitch;

  TILEWELD_HOST_DEVICE int depth() const { return static_cast<int>(from.extent(1)) * part_pitch; }
  TILEWELD_HOST_DEVICE index_t size() const { return round_up(from.extent(0), warp_outputs) * depth(); }
};

template <int Capacity>
struct chunk_packings {
  chunk_packing items[Capacity];
};

/// Block (x, y) packs matrix y. With `rounds`, floats become tf32.
template <class G, int Capacity>
__global__ void pack_chunks(const __grid_constant__ chunk_packings<Capacity> all, bool rounds) {
  if constexpr (arch::has_sm80) {
    constexpr int length = tile::vector_length<G>;
    constexpr int word = greatest(length / 4, 1);  // the elements of a register
    constexpr int chunk_elements = sizeof(weight_chunk) / sizeof(G);
    const chunk_packing& job = all.items[blockIdx.y];
    const int chunks = job.depth() / chunk_depth<G>;
    for_each_index(job.size(), [&](index_t i) {
      const auto chunk = static_cast<int>(i / chunk_elements);
      const auto vector = static_cast<int>(i % chunk_elements) / length;
      const auto item = static_cast<int>(i % length);
      const int lane = vector % warp_size;
      const int output = chunk / chunks * warp_outputs + lane / 4 * 4 + vector / warp_size % 2 * 2 + item / word % 2;
      const int k = chunk % chunks * chunk_depth<G> + lane % 4 * length + vector / (2 * warp_size) * length / 2 +
                    item / (2 * word) * word + item % word;
      const bool is_given = output < job.from.extent(0) && k % job.part_pitch < job.from.extent(2);
      sum_t<G> value = is_given ? job.from.template load<sum_t<G>>(output, k / job.part_pitch, k % job.part_pitch) : 0;
      if constexpr (std::is_same_v<G, float>) value = rounds ? __uint_as_float(arch::round_to_tf32(value)) : value;
      reinterpret_cast<G*>(job.to)[i] = convert<G>(value);
    });
  }
}

/// Packs up to `Capacity` matrices in a launch.
template <class G, int Capacity>
class chunk_packer {
 public:
  status load(bool is_split, const device_facts& device) {
    rounds_ = !is_split;
    blocks_ = 4 * device.multiprocessors;
    return kernel_.load(device);
  }

  static weight_chunk* take(arena& places, index_t outputs, index_t depth) {
    return places.take<weight_chunk>(outputs / warp_outputs * (depth / chunk_depth<G>));
  }

  status pack(const chunk_packings<Capacity>& all, int count, cudaStream_t stream) const {
    index_t most = 0;
    for (int i = 0; i < count; ++i) most = greatest(most, all.items[i].size());
    return kernel_.launch({least<index_t>(ceil_div(most, kernel_.shape().threads), blocks_), count}, stream, all,
                          rounds_);
  }

 private:
  kernel<decltype(&pack_chunks<G, Capacity>)> kernel_{pack_chunks<G, Capacity>};
  int blocks_ = 1;
  bool rounds_ = false;
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
