// The network on 8 or 16 samples with its weights in registers: the least latency.
//
// All sizes are constants, to which a smaller network is padded. Every block of the cluster repeats the first layer,
// and owns Hidden / Cluster outputs of each middle layer, which are also its inputs of the output layer:
//
//   state --W0--> all of h1 --W1--> own part of h2 --W2--> partial velocities --add--> velocity
//                                                                              ^ the one exchange of a cluster
//
// Each further middle layer adds an all-gather, behind which the next layer's weights are loaded from cache. Where sums
// of several warps meet, warp w takes samples 2w and 2w + 1, a pair of features in each lane; the state lies so too.
#pragma once

#include <tileweld/ode/warp_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

template <class Arithmetic, int Samples, int State, int Hidden, int Cluster>
class resident_mlp {
  using weights = half_unit<Arithmetic>;
  using block = operand_block<Arithmetic>;
  static constexpr int groups = Samples / mma_samples;
  static constexpr int group_pairs = mma_samples / 2;
  static constexpr int pair_warps = Samples / 2;
  static constexpr int state_blocks = State / unit_width;
  static constexpr int hidden_blocks = Hidden / unit_width;
  static constexpr int own_blocks = hidden_blocks / Cluster;
  static constexpr int own_width = Hidden / Cluster;
  static constexpr int bias_width = greatest(own_width, State);
  // A warp computes `first_jobs` blocks of the first layer's outputs, and one of `parts` parts of a block of the others.
  static constexpr int first_jobs = hidden_blocks / block_warps;
  static constexpr int parts = block_warps / own_blocks;
  static constexpr int middle_depth = hidden_blocks / parts;
  // Alone, a warp multiplies its own activations into all of the velocity. In a cluster, it computes 16 features of it.
  static constexpr int state_halves = 2 * state_blocks;
  static constexpr int last_halves = Cluster == 1 ? state_halves : 1;
  static constexpr int last_depth = Cluster == 1 ? 1 : own_blocks;
  static constexpr int last_parts = Cluster == 1 ? block_warps : Cluster;
  // Where the registers cannot hold the first and last layers too, these come from L1.
  static constexpr int all_halves = 2 * state_blocks * first_jobs + 2 * middle_depth + last_depth * last_halves;
  static constexpr bool keeps_outer_layers = all_halves * sizeof(weights) / 4 <= (Arithmetic::scaled ? 160 : 192);
  static_assert(state_blocks <= 2 && pair_warps <= block_warps && (Cluster > 1 || (parts == 1 && groups == 1)));

  struct storage {
    arch::mbarrier barriers[2];
    float unscales[max_layers];
    alignas(16) float biases[max_layers - 1][bias_width];  // of the layers after the first
    block state[state_blocks][groups];
    block hidden[2][hidden_blocks][groups];
    block own[own_blocks][groups];  // of the last hidden layer
    partial_sums<own_width> middle_sums[groups][Cluster == 1 ? 1 : parts];
    partial_sums<State> velocities[Cluster == 1 ? 1 : 2][groups][last_parts];
  };
  static_assert(sizeof(storage) == resident_shared_bytes(Arithmetic::planes, groups, State, Hidden, Cluster));

 public:
  static constexpr bool takes_activation = true;
  static constexpr tile::accuracy level = accuracy_of<Arithmetic>;
  static constexpr int values = 4;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) { return static_cast<int>(thread / warp_size * 2) + i % 2; }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return static_cast<int>(thread % warp_size * 2) + i / 2;
  }

  /// The whole cluster calls it.
  TILEWELD_DEVICE resident_mlp(const packed_network& network, int rank) : network_(network), rank_(rank) {
    if constexpr (keeps_outer_layers) load_first(0, state_blocks);
    load_middle(1);
    if constexpr (keeps_outer_layers) load_last();
    // Warp w copies the biases of layer w + 1. The first layer's barriers publish them.
    static_assert(max_layers - 1 == block_warps && Hidden <= least_bias_width);
    if (const int layer = warp_ + 1; layer <= last()) {
      const int first = layer == last() ? 0 : rank * own_width;
#pragma unroll
      for (int i = 0; i < bias_width; i += warp_size) {
        const int feature = least(first + i, Hidden - warp_size) + lane_;
        shared().biases[warp_][i + lane_] = to_input(layer) * __ldg(network.biases + network.first_bias[layer] + feature);
      }
    }
    if (const auto layer = static_cast<int>(threadIdx.x); Arithmetic::scaled && layer <= last()) {
      shared().unscales[layer] = to_input(layer) * network.unscales[layer];
    }
    if constexpr (Cluster > 1) exchanges_.start(shared().barriers);
  }

  template <class Activation>
  TILEWELD_DEVICE void operator()(Activation function, const quad& x, float t, const first_layer_terms<float>& terms,
                                  int live, quad& velocity) {
    if constexpr (!keeps_outer_layers) load_first(0, 1);
    if (holds_pairs()) publish_pairs<state_blocks>(x, shared().state);
    first_layer(function, t, terms, live);
#pragma unroll 1
    for (int layer = 1; layer < last(); ++layer) {
      if (!middle_layer(function, layer, live)) break;
    }
    if constexpr (!keeps_outer_layers) load_last();
    last_layer(last() == 1 ? shared().hidden[0] + rank_ * own_blocks : shared().own, live, velocity);
  }

 private:
  using group_blocks = block[groups];

  TILEWELD_DEVICE static storage& shared() { return *arch::dynamic_shared<storage>(); }
  TILEWELD_DEVICE int last() const { return network_.layers - 1; }
  TILEWELD_DEVICE bool holds_pairs() const { return pair_warps == block_warps || warp_ < pair_warps; }
  TILEWELD_DEVICE int pair_group() const { return groups == 1 ? 0 : warp_ / group_pairs; }

  /// The stored biases and scales of the hidden layers include the activation's.
  TILEWELD_DEVICE float to_input(int layer) const {
    return layer == last() ? 1 : input_scale<level>(network_.function);
  }
  TILEWELD_DEVICE static float factor_of(int layer, float unscaled) {
    return Arithmetic::scaled ? shared().unscales[layer] : unscaled;
  }

  /// Of two features, counted from this block's first.
  TILEWELD_DEVICE static float2 biases_of(int layer, int feature) {
    return *reinterpret_cast<const float2*>(&shared().biases[layer - 1][feature]);
  }

  /// Loads a rectangle of half units. Several halves start at an even one.
  template <bool Cached = true, int Depth, int Halves>
  TILEWELD_DEVICE void load(weights (&to)[Depth][Halves], int layer, int first_half, int first_input, int begin = 0, int end = Depth) const {
    const padded_layer units(network_, layer);
#pragma unroll
    for (int k = begin; k < end; ++k) {
#pragma unroll
      for (int i = 0; i < Halves; ++i) {
        const int unit = units.unit(first_half / 2 + i / 2, first_input + k);
        to[k][i].template load<Cached>(lane_of_unit<typename Arithmetic::element>(network_, unit),
                                       Halves == 1 ? first_half % 2 : i % 2);
      }
    }
  }

  TILEWELD_DEVICE void load_first(int begin, int end) { load(first_, 0, 2 * first_jobs * warp_, 0, begin, end); }

  TILEWELD_DEVICE void load_last() {
    load(last_, last(), Cluster == 1 ? 0 : warp_ % state_halves, Cluster == 1 ? warp_ : rank_ * own_blocks);
  }

  template <bool Cached = true>
  TILEWELD_DEVICE void load_middle(int layer) {
    load<Cached>(middle_, layer, 2 * (rank_ * own_blocks + warp_ % own_blocks), warp_ / own_blocks * middle_depth);
  }

  /// Layer 1 has the longest time to arrive. Where L1 cannot hold all middle layers, it leaves that to the others.
  TILEWELD_DEVICE void reload_second_layer() {
    constexpr int cached_layers = resident_cache_bytes / (static_cast<int>(sizeof(middle_)) * block_threads);
    if (last() <= 2) return;
    last() - 1 <= cached_layers ? load_middle(1) : load_middle<false>(1);
  }

  /// Adds up this thread's quad of several partial sums, from feature `first` on.
  template <int Features, int Count>
  TILEWELD_DEVICE void add_up(float* total, const partial_sums<Features> (&sums)[groups][Count], int first = 0) const {
    float4 terms[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      terms[i] = sums[pair_group()][i].quads[warp_ % group_pairs][first / 2 + lane_ % (Features / 2)];
    }
    total[0] = terms[0].x, total[1] = terms[0].y, total[2] = terms[0].z, total[3] = terms[0].w;
#pragma unroll
    for (int i = 1; i < Count; ++i) add_vector(total, terms[i]);
  }

  /// With one block, the two halves of the warp hold the same values.
  template <int Blocks>
  TILEWELD_DEVICE void publish_pairs(const float* pairs, group_blocks* to) const {
    constexpr int block_pairs = unit_width / 2;
    const bool holds = Blocks == 2 || lane_ < block_pairs;
    block& mine = to[lane_ / block_pairs % Blocks][pair_group()];
    float2 scales{1, 1};
    if constexpr (Arithmetic::scaled) {
      const auto peak = [&](int i) {
        const unsigned bits = __float_as_uint(fmaxf(fabsf(pairs[i]), fabsf(pairs[2 + i])));
        return __uint_as_float(__reduce_max_sync(all_lanes, holds ? bits : 0U));
      };
      scales = scales_for({peak(0), peak(1)});
    }
    if (holds) mine.store(warp_ % group_pairs, lane_ % block_pairs, pairs, scales, lane_ % block_pairs == 0);
  }

  template <class Activation>
  TILEWELD_DEVICE void first_layer(Activation function, float t, const first_layer_terms<float>& terms, int live) {
    constexpr int halves = 2 * first_jobs;
    // Units of the padding take any real unit's terms: the next layer's weights for them are zero.
    const auto feature_of = [&](int i) {
      const int unit = least(warp_ * first_jobs + i / 2, network_.blocks[1] - 1);
      return index_t{unit * unit_width + lane_ / 4 * 2} + i % 2 * 16;
    };
    float2 biases[halves];
#pragma unroll
    for (int i = 0; i < halves; ++i) biases[i] = first_biases(terms, t, feature_of(i), function.input_scale);
    __syncthreads();
    if constexpr (!keeps_outer_layers) load_first(1, state_blocks);

    float sums[groups][4 * halves] = {};
#pragma unroll
    for (int i = 0; i < state_blocks * groups; ++i) {
      multiply(sums[i % groups], first_[i / groups], shared().state[i / groups][i % groups], lane_);
    }
#pragma unroll
    for (int i = 0; i < groups * halves; ++i) {
      add_bias(sums[i / halves] + i % halves * 4, factor_of(0, function.input_scale), biases[i % halves]);
    }
    if (__builtin_expect(terms.sample_rows != nullptr, false)) {
      const int first_sample = static_cast<int>(computed_here(threadIdx.x) % 4 * 2);
#pragma unroll
      for (int i = 0; i < groups * halves; ++i) {
        add_sample_rows(sums[i / halves] + i % halves * 4, terms, first_sample + i / halves * mma_samples, live,
                        static_cast<int>(feature_of(i % halves)), function.input_scale);
      }
    }
#pragma unroll
    for (int i = 0; i < groups * first_jobs; ++i) {
      float* job = sums[i / first_jobs] + i % first_jobs * 8;
      activate<8>(function, job);
      shared().hidden[0][warp_ * first_jobs + i % first_jobs][i / first_jobs].publish(job, lane_);
    }
    __syncthreads();
  }

  /// Returns whether another middle layer follows.
  template <class Activation>
  TILEWELD_DEVICE bool middle_layer(Activation function, int layer, int live) {
    const bool more = layer < last() - 1;
    const group_blocks* inputs = shared().hidden[(layer - 1) & 1] + warp_ / own_blocks * middle_depth;
    group_blocks* outputs = more ? shared().hidden[layer & 1] + rank_ * own_blocks : shared().own;
    const float factor = factor_of(layer, function.input_scale);

    float sums[groups][8] = {};
#pragma unroll
    for (int i = 0; i < middle_depth * groups; ++i) {
      multiply(sums[i % groups], middle_[i / groups], inputs[i / groups][i % groups], lane_);
    }
    if constexpr (Cluster == 1) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        add_bias(sums[0] + 4 * i, factor, biases_of(layer, warp_ * unit_width + 16 * i + lane_ / 4 * 2));
      }
      activate<8>(function, sums[0]);
      outputs[warp_][0].publish(sums[0], lane_);
      __syncwarp();
      if (!more) return false;
      load_middle(layer + 1);
      __syncthreads();
    } else {
#pragma unroll
      for (int i = 0; i < 2 * groups; ++i) {
        shared().middle_sums[i / 2][warp_ / own_blocks].of_lane(warp_ % own_blocks * 2 + i % 2, lane_) =
            as_vector(sums[i / 2] + i % 2 * 4);
      }
      __syncthreads();
      if (holds_pairs()) finish_own_outputs(function, layer, factor, outputs);
      __syncthreads();
      if (!more) return false;

      constexpr int items = own_blocks * groups;
      const int vectors = (groups == 1 ? live : mma_samples) * block::row_vectors;
      exchanges_.template broadcast<Cluster, items, mma_samples * block::row_vectors>(outputs[0], vectors, rank_, warp_, lane_);
      load_middle(layer + 1);
      exchanges_.finish((Cluster - 1) * items * vectors);
    }
    return true;
  }

  template <class Activation>
  TILEWELD_DEVICE void finish_own_outputs(Activation function, int layer, float factor, group_blocks* outputs) const {
    constexpr int blocks = least(own_blocks, 2);  // that the pairs of one warp cover
    quad totals[own_blocks / blocks];
#pragma unroll
    for (int i = 0; i < own_blocks / blocks; ++i) {
      const int first = i * blocks * unit_width;
      add_up(totals[i], shared().middle_sums, first);
      add_bias(totals[i], factor, biases_of(layer, first + 2 * lane_ % own_width));
      activate<4>(function, totals[i]);
    }
#pragma unroll
    for (int i = 0; i < own_blocks / blocks; ++i) publish_pairs<blocks>(totals[i], outputs + i * blocks);
  }

  TILEWELD_DEVICE void last_layer(const group_blocks* own, int live, quad& velocity) {
    // In a cluster, the warps that have no group of their own compute the same sums as another, and share the sending.
    const int group = groups == 1 ? 0 : warp_ / state_halves % groups;
    float sums[4 * last_halves] = {};
#pragma unroll
    for (int k = 0; k < last_depth; ++k) multiply(sums, last_[k], own[Cluster == 1 ? warp_ : k][group], lane_);

    auto& gathered = shared().velocities[Cluster == 1 ? 0 : exchanges_.parity()];
    const float factor = factor_of(last(), 1);
    const float2 biases = biases_of(last(), 2 * lane_ % State);
    if constexpr (Cluster == 1) {
#pragma unroll
      for (int i = 0; i < last_halves; ++i) gathered[0][warp_].of_lane(i, lane_) = as_vector(sums + 4 * i);
      reload_second_layer();
      __syncthreads();
    } else {
      constexpr int senders = block_warps / state_halves / groups;
      static_assert(Cluster % senders == 0);
      const int live_pairs = ceil_div(live, 2);
      const uint4 bits{__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
                       __float_as_uint(sums[3])};
      if (group * group_pairs + lane_ % 4 < live_pairs) {
#pragma unroll
        for (int peer = 0; peer < Cluster; peer += senders) {
          exchanges_.send(&gathered[group][rank_].of_lane(warp_ % state_halves, lane_), bits,
                          peer + warp_ / (state_halves * groups));
        }
      }
      reload_second_layer();
      exchanges_.finish(Cluster * live_pairs * State / 2);
    }

    // Every block adds the parts in the same order, so their copies of the state stay equal to the bit.
    velocity[0] = velocity[1] = velocity[2] = velocity[3] = 0;
    if (!holds_pairs()) return;
    add_up(velocity, gathered);
    add_bias(velocity, factor, biases);
  }

  const packed_network& network_;
  int rank_;
  int warp_ = static_cast<int>(static_cast<unsigned>(arch::warp_index()) % block_warps);
  // Through a shuffle, or the compiler would read it from its slow special register at every use.
  int lane_ = static_cast<int>(computed_here(threadIdx.x) % warp_size);
  exchange_sequence exchanges_;
  weights first_[state_blocks][2 * first_jobs];
  weights middle_[middle_depth][2];
  weights last_[last_depth][last_halves];
};

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
