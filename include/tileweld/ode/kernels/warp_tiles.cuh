// What the two kernels for small batches are made of: one warp's products of weights with eight samples, and the forms
// in which activations and partial sums pass through shared memory.
//
// The weights are mma's A operand and the samples its narrow side. Of 16 outputs, with g = lane / 4 and q = lane % 4, a
// lane holds the sums of features 2g and 2g + 1 for samples 2q and 2q + 1. That is a `quad`: two neighbouring features
// make one word of the next operand, so nothing is transposed between layers.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/ode/kernels/activation.cuh>
#include <tileweld/ode/kernels/operands.cuh>
#include <tileweld/ode/kernels/solve.cuh>
#include <tileweld/ode/kernels/tasks.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Element i is of feature i / 2 and sample i % 2.
using quad = float[4];

/// Of a thread's first quad of a hidden layer. Its others follow 16 features apart.
struct quad_place {
  int layer;
  int feature;
  int sample;
};

/// The activation of `Count` values. It is prepared before their product, for a choice that has something to fetch.
template <int Count, class Choice>
class activation_job {
 public:
  /// `find()` gives the `quad_place`.
  template <class Find>
  TILEWELD_DEVICE void prepare(const Choice& /*choice*/, const Find& /*find*/) {}
  TILEWELD_DEVICE void finish(const Choice& choice, float* values) const { activate<Count>(choice, values); }
};

/// 32 features of 8 samples, rounded. The rows' pitch keeps both the stores and ldmatrix free of bank conflicts.
template <class Arithmetic>
struct operand_block {
  struct alignas(16) sample_row {
    std::uint32_t pairs[Arithmetic::planes][unit_width / 2];
    float2 unscales;  // in even rows, of this sample and the next
  };
  sample_row rows[mma_samples];

  static constexpr int row_vectors = sizeof(sample_row) / sizeof(uint4);
  static_assert(sizeof(rows) == operand_block_bytes(Arithmetic::planes));

  /// Writes features 2 `pair` and 2 `pair` + 1 of samples 2 `q` and 2 `q` + 1. Each block has its own scales.
  TILEWELD_DEVICE void store(int q, int pair, const float* values, float2 scales, bool with_scales) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      std::uint32_t words[Arithmetic::planes];
      round_pair<Arithmetic>(words, values[i], values[2 + i], i == 0 ? scales.x : scales.y);
#pragma unroll
      for (int plane = 0; plane < Arithmetic::planes; ++plane) rows[2 * q + i].pairs[plane][pair] = words[plane];
    }
    float2& place = rows[2 * q].unscales;
    const float2 unscales = inverses_of(scales);
    if (with_scales) place = unscales;
  }

  /// Writes a warp's two quads of sums: the whole block.
  TILEWELD_DEVICE void publish(const float* sums, int lane, bool scaled = Arithmetic::scaled) {
    float2 scales{1, 1};
    if (scaled) {
      const auto amax = [&](int i) {
        return fmaxf(fmaxf(fabsf(sums[i]), fabsf(sums[i + 2])), fmaxf(fabsf(sums[i + 4]), fabsf(sums[i + 6])));
      };
      scales = scales_for(__bfloat1622float2(amaxes_over_lanes<4, warp_size>({amax(0), amax(1)})));
    }
    store(lane % 4, lane / 4, sums, scales, false);
    store(lane % 4, 8 + lane / 4, sums + 4, scales, scaled && lane < 4);
  }
};

/// Partial sums of 8 samples, as quads. The padding keeps a warp's stores free of bank conflicts.
template <int Features>
struct partial_sums {
  float4 quads[mma_samples / 2][Features / 2 + 2];
  static_assert(sizeof(quads) == partial_sums_bytes(Features));

  /// This lane's place for the sums of outputs 16 `half` to 16 `half` + 15.
  TILEWELD_DEVICE float4& of_lane(int half, int lane) { return quads[lane % 4][8 * half + lane / 4]; }
};

TILEWELD_DEVICE float4 as_vector(const float* sums) { return {sums[0], sums[1], sums[2], sums[3]}; }

TILEWELD_DEVICE void add_vector(float* sums, float4 other) {
  sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
}

/// sums = sums * factor + bias, for one quad.
TILEWELD_DEVICE void add_bias(float* sums, float factor, float2 bias) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], factor, i < 2 ? bias.x : bias.y);
}

/// Multiplies one quad by the factors of its two features.
TILEWELD_DEVICE void scale_quad(float* values, const float* factors) {
  const float2 pair = load_pair(factors);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] *= i < 2 ? pair.x : pair.y;
}

/// Adds each sample's projected conditioning to one quad.
TILEWELD_DEVICE void add_sample_rows(float* sums, const first_layer_terms<float>& terms, int first_sample, int live,
                                     int feature, float scale = 1) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 term = load_pair(terms.sample_rows +
                                  ((terms.first_sample + least(first_sample + i, live - 1)) * terms.pitch + feature));
    sums[i] += scale * term.x;
    sums[2 + i] += scale * term.y;
  }
}

/// A lane's part of half a unit: 16 outputs by 32 inputs.
template <class Arithmetic>
struct half_unit {
  uint4 fragments[Arithmetic::planes][2];

  /// `unit` points at this lane's first vector of the whole unit.
  template <bool Cached = true>
  TILEWELD_DEVICE void load(const uint4* unit, int half) {
#pragma unroll
    for (int i = 0; i < 2 * Arithmetic::planes; ++i) {
      const uint4* from = unit + (2 * i + half) * warp_size;
      if constexpr (Cached) {
        fragments[i / 2][i % 2] = __ldg(from);
      } else {
        std::uint32_t words[4];
        arch::load_once(words, from);
        fragments[i / 2][i % 2] = {words[0], words[1], words[2], words[3]};
      }
    }
  }
};

/// Adds `Halves` half units, one below the other, times a block of inputs to as many quads. `Apart` gives the
/// cross terms a chain of their own, for a warp that has too few products to hide their latency.
template <bool Apart = false, class Arithmetic, int Halves>
TILEWELD_DEVICE void multiply(float* sums, const half_unit<Arithmetic> (&weights)[Halves],
                              const operand_block<Arithmetic>& inputs, int lane, bool scaled = Arithmetic::scaled) {
  std::uint32_t b[Arithmetic::planes][4];
#pragma unroll
  for (int plane = 0; plane < Arithmetic::planes; ++plane) {
    arch::load_matrices(b[plane], arch::shared_address(&inputs.rows[lane % 8].pairs[plane][lane / 8 * 4]));
  }
#pragma unroll
  for (int half = 0; half < Halves; ++half) {
    const auto add = [&](quad& to, int weight_plane, int input_plane) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const uint4 a = weights[half].fragments[weight_plane][k];
        arch::mma<typename Arithmetic::operand>(to, {a.x, a.y, a.z, a.w}, b[input_plane][2 * k],
                                                b[input_plane][2 * k + 1]);
      }
    };
    float* sum = sums + 4 * half;
    if (scaled) {
      // Each block has its own scales. Adding outside the tensor cores also keeps their truncation from growing.
      quad part = {};
      if constexpr (Arithmetic::split && Apart) {
        quad cross[2] = {};
        add(cross[0], 1, 0), add(cross[1], 0, 1), add(part, 0, 0);
#pragma unroll
        for (int i = 0; i < 4; ++i) part[i] = fmaf(cross[0][i] + cross[1][i], 1 / low_plane_scale, part[i]);
      } else {
        if constexpr (Arithmetic::split) {
          add(part, 1, 0), add(part, 0, 1);
#pragma unroll
          for (int i = 0; i < 4; ++i) part[i] *= 1 / low_plane_scale;
        }
        add(part, 0, 0);
      }
      const float2 unscales = inputs.rows[lane % 4 * 2].unscales;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] = fmaf(part[i], i % 2 == 0 ? unscales.x : unscales.y, sum[i]);
    } else {
      add(*reinterpret_cast<quad*>(sum), 0, 0);
    }
  }
}

/// The exchanges of a cluster. They alternate between two barriers, and need nothing more: a block cannot overrun
/// another, because it needs that one's part of each exchange to reach the next.
class exchange_sequence {
 public:
  /// The whole cluster calls it, and `cluster_wait` before the first exchange. A block may exit after its last
  /// exchange: nothing more is sent to it.
  TILEWELD_DEVICE exchange_sequence(arch::mbarrier* two_barriers, int cluster) : barriers_(two_barriers) {
    if constexpr (arch::has_sm90) {
      if (cluster == 1) return;
      if (threadIdx.x == 0) barriers_[0].init(1), barriers_[1].init(1);
      arch::fence_barrier_init();
      arch::cluster_arrive_relaxed();
    }
  }

  TILEWELD_DEVICE int parity() const { return static_cast<int>(count_ % 2); }

  /// Stores to the same place in block `peer`.
  TILEWELD_DEVICE void send(const void* place, uint4 value, int peer) const {
    arch::store_async(arch::address_in_block(arch::shared_address(place), peer), value,
                      arch::address_in_block(barriers_[parity()].address(), peer));
  }

  /// One warp copies up to `Most` vectors to block `peer`.
  template <int Most>
  TILEWELD_DEVICE void copy(const void* first, int vectors, int peer) const {
    const uint4* mine = static_cast<const uint4*>(first) + arch::lane_index();
#pragma unroll
    for (int i = 0; i < Most; i += warp_size) {
      if (i + arch::lane_index() < vectors) send(mine + i, mine[i], peer);
    }
  }

  /// The whole block copies the first `vectors` of each of its items to all others. A warp keeps to one item.
  template <int Cluster, int Items, int Most, class Item>
  TILEWELD_DEVICE void broadcast(const Item* items, int vectors, int rank, int warp, int lane) const {
    constexpr int item_warps = block_warps / Items;
    const uint4* mine = reinterpret_cast<const uint4*>(items + warp % Items) + lane;
#pragma unroll
    for (int i = 0; i < Most; i += warp_size) {
      if (i + lane >= vectors) return;
      const uint4 value = mine[i];
#pragma unroll
      for (int first = 1; first < Cluster; first += item_warps) {
        const int distance = first + warp / Items;
        if (first + item_warps <= Cluster || distance < Cluster)
          send(mine + i, value, (rank + distance) & (Cluster - 1));
      }
    }
  }

  /// The whole block waits until so many vectors have come.
  TILEWELD_DEVICE void finish(int vectors) {
    if (threadIdx.x == 0) barriers_[parity()].arrive_expecting(vectors * static_cast<int>(sizeof(uint4)));
    barriers_[parity()].wait(static_cast<int>(count_ / 2 % 2));
    ++count_;
  }

 private:
  arch::mbarrier* barriers_;
  unsigned count_ = 0;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
