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
  // A warp computes `first_jobs` blocks of the first layer's outputs, and one of `parts` parts of a block of the
  // others.
  static constexpr int first_jobs = hidden_blocks / block_warps;
  static constexpr int parts = block_warps / own_blocks;
  static constexpr int middle_depth = hidden_blocks / parts;
  // Alone, a warp multiplies its own activations into all of the velocity. In a cluster, it computes 16 features of it.
  static constexpr int state_halves = 2 * state_blocks;
  static constexpr int last_halves = Cluster == 1 ? state_halves : 1;
  static constexpr int last_depth = Cluster == 1 ? 1 : own_blocks;
  static constexpr int last_parts = Cluster == 1 ? block_warps : Cluster;
  static constexpr resident_layout layout{Arithmetic::planes, Arithmetic::scaled, groups, State, Hidden, Cluster};
  static constexpr bool keeps_outer_layers = layout.keeps_outer_layers();
  static constexpr int first_vectors = layout.first_bytes() / sizeof(uint4);
  static_assert(state_blocks <= 2 && pair_warps <= block_warps && (Cluster > 1 || (parts == 1 && groups == 1)));

  struct storage {
    arch::mbarrier barriers[2];
    float unscales[max_layers];
    alignas(16) float biases[max_layers - 1][bias_width];  // of the layers after the first
    float4 first_terms[Hidden / 2];                        // of two features: their biases, then their time weights
    block state[state_blocks][groups];
    block hidden[2][hidden_blocks][groups];
    block own[own_blocks][groups];  // of the last hidden layer
    partial_sums<own_width> middle_sums[groups][Cluster == 1 ? 1 : parts];
    partial_sums<State> velocities[Cluster == 1 ? 1 : 2][groups][last_parts];
  };
  static_assert(sizeof(storage) + (keeps_outer_layers ? 0 : layout.first_bytes() + layout.last_bytes()) ==
                layout.shared_bytes());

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
    if constexpr (Cluster > 1) exchanges_.start(shared().barriers);
    load(first_, 0, 2 * first_jobs * warp_, 0);
    load(last_, last(), Cluster == 1 ? 0 : warp_ % state_halves, Cluster == 1 ? warp_ : rank * own_blocks);
    if constexpr (!keeps_outer_layers) {
      const auto park = [](uint4& held, uint4& parked) { parked = held; };
#pragma unroll
      for (int k = 0; k < state_blocks; ++k) for_each_parked(first_, k, 0, warp_, park);
#pragma unroll
      for (int k = 0; k < last_depth && warp_ == last_owner(); ++k)
        for_each_parked(last_, k, first_vectors, warp_, park);
    }
    load_middle(1);
    // Warp w copies the biases of layer w + 1. The first layer's barriers publish them.
    static_assert(max_layers - 1 == block_warps && Hidden <= least_bias_width);
    if (const int layer = warp_ + 1; layer <= last()) {
      const int first = layer == last() ? 0 : rank * own_width;
#pragma unroll
      for (int i = 0; i < bias_width; i += warp_size) {
        const int feature = least(first + i, Hidden - warp_size) + lane_;
        shared().biases[warp_][i + lane_] =
            to_input(layer) * __ldg(network.biases + network.first_bias[layer] + feature);
      }
    }
    if (const auto layer = static_cast<int>(threadIdx.x); Arithmetic::scaled && layer <= last()) {
      shared().unscales[layer] = to_input(layer) * network.unscales[layer];
    }
    if constexpr (Cluster > 1) arch::cluster_wait();
  }

  template <class Activation>
  TILEWELD_DEVICE void operator()(Activation function, const quad& x, float t, const first_layer_terms<float>& terms,
                                  int live, quad& velocity) {
    if (holds_pairs()) publish_pairs<state_blocks>(x, shared().state);
    first_layer(function, t, terms, live);
#pragma unroll 1
    for (int layer = 1; layer < last(); ++layer) {
      if (!middle_layer(function, layer, live)) break;
    }
    last_layer(last() == 1 ? shared().hidden[0] + rank_ * own_blocks : shared().own, live, velocity);
  }

 private:
  using group_blocks = block[groups];

  TILEWELD_DEVICE storage& shared() const {
    unsigned char* start = arch::dynamic_shared();
    const auto zero = static_cast<int>(shared_address_ - arch::shared_address(start));
    return *reinterpret_cast<storage*>(start + zero);
  }
  TILEWELD_DEVICE int last() const { return network_.layers - 1; }
  TILEWELD_DEVICE bool holds_pairs() const { return pair_warps == block_warps || warp_ < pair_warps; }
  TILEWELD_DEVICE int pair_group() const { return groups == 1 ? 0 : warp_ / group_pairs; }

  /// The stored biases and scales of the hidden layers include the activation's.
  TILEWELD_DEVICE float to_input(int layer) const {
    return layer == last() ? 1 : any_activation<level>{network_.function}.input_scale();
  }
  TILEWELD_DEVICE float factor_of(int layer, float unscaled) const {
    return Arithmetic::scaled ? shared().unscales[layer] : unscaled;
  }

  /// Of two features, counted from this block's first.
  TILEWELD_DEVICE float2 biases_of(int layer, int feature) const {
    return *reinterpret_cast<const float2*>(&shared().biases[layer - 1][feature]);
  }

  /// Loads a rectangle of half units. Several halves start at an even one.
  template <bool Cached = true, int Depth, int Halves>
  TILEWELD_DEVICE void load(weights (&to)[Depth][Halves], int layer, int first_half, int first_input) const {
    const padded_layer units(network_, layer);
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
#pragma unroll
      for (int i = 0; i < Halves; ++i) {
        const int unit = units.unit(first_half / 2 + i / 2, first_input + k);
        to[k][i].template load<Cached>(lane_of_unit<typename Arithmetic::element>(network_, unit),
                                       Halves == 1 ? first_half % 2 : i % 2);
      }
    }
  }

  /// The first warp that multiplies the same part of the last layer as this one.
  TILEWELD_DEVICE int last_owner() const { return Cluster == 1 ? warp_ : warp_ % state_halves; }

  /// Pairs each of this lane's vectors of an outer layer's block of inputs `k` with its place in shared memory, after
  /// the storage.
  template <int Depth, int Halves, class Body>
  TILEWELD_DEVICE void for_each_parked(weights (&layer)[Depth][Halves], int k, int start, int owner,
                                       const Body& body) const {
    constexpr int each = sizeof(weights) / sizeof(uint4);
    uint4* parked =
        reinterpret_cast<uint4*>(&shared() + 1) + start + owner * (Depth * Halves * each * warp_size) + lane_;
#pragma unroll
    for (int i = k * Halves * each; i < (k + 1) * Halves * each; ++i) {
      body(layer[i / each / Halves][i / each % Halves].fragments[i % each / 2][i % 2], parked[i * warp_size]);
    }
  }

  template <class Layer>
  TILEWELD_DEVICE void fetch(Layer& layer, int k, int start, int owner) const {
    if constexpr (!keeps_outer_layers)
      for_each_parked(layer, k, start, owner, [](uint4& held, uint4& parked) { held = parked; });
  }

  template <bool Cached = true>
  TILEWELD_DEVICE void load_middle(int layer) {
    const int warp = arch::fresh_thread_index() / warp_size;
    load<Cached>(middle_, layer, 2 * (rank_ * own_blocks + warp % own_blocks), warp / own_blocks * middle_depth);
  }

  /// Layer 1 has the longest time to arrive. Where L1 cannot hold all middle layers, it leaves that to the others.
  TILEWELD_DEVICE void reload_second_layer() {
    constexpr int cached_layers = resident_cache_bytes / (static_cast<int>(sizeof(middle_)) * block_threads);
    if (__builtin_expect(last() <= 2, true)) return;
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
    // Two groups have no register to keep this address in.
    const int lane = groups == 1 ? lane_ : arch::fresh_thread_index() % warp_size;
    block& mine = to[lane / block_pairs % Blocks][pair_group()];
    float2 scales{1, 1};
    if constexpr (Arithmetic::scaled) {
      const auto peak = [&](int i) {
        const unsigned bits = __float_as_uint(fmaxf(fabsf(pairs[i]), fabsf(pairs[2 + i])));
        return __uint_as_float(__reduce_max_sync(all_lanes, holds ? bits : 0U));
      };
      scales = scales_for({peak(0), peak(1)});
    }
    if (holds) mine.store(warp_ % group_pairs, lane % block_pairs, pairs, scales, lane % block_pairs == 0);
  }

  template <class Activation>
  TILEWELD_DEVICE void first_layer(Activation function, float t, const first_layer_terms<float>& terms, int live) {
    constexpr int halves = 2 * first_jobs;
    // Units of the padding take any real unit's terms: the next layer's weights for them are zero.
    const auto feature_of = [&](int thread, int i) {
      const int unit = least(thread / warp_size * first_jobs + i / 2, network_.blocks[1] - 1);
      return unit * unit_width + thread % warp_size / 4 * 2 + i % 2 * 16;
    };
    float4* own_terms = shared().first_terms + warp_ * halves * 8 + lane_ / 4;
    if (__builtin_expect(!has_first_terms_, false)) {
      has_first_terms_ = terms.row_pitch == 0;
      const int thread = arch::fresh_thread_index();
#pragma unroll
      for (int i = 0; i < halves; ++i) {
        const float2 bias = load_pair(terms.row + feature_of(thread, i));
        const float2 slope = load_pair(terms.time_weights + feature_of(thread, i));
        constexpr float scale = Activation::input_scale;
        if (lane_ % 4 == 0) own_terms[8 * i] = {scale * bias.x, scale * bias.y, scale * slope.x, scale * slope.y};
      }
    }
    __syncthreads();

    float sums[groups][4 * halves] = {};
#pragma unroll
    for (int i = 0; i < state_blocks * groups; ++i) {
      if (i % groups == 0) fetch(first_, i / groups, 0, warp_);
      multiply(sums[i % groups], first_[i / groups], shared().state[i / groups][i % groups], lane_);
    }
#pragma unroll
    for (int i = 0; i < groups * halves; ++i) {
      const float4 term = own_terms[i % halves * 8];
      add_bias(sums[i / halves] + i % halves * 4, factor_of(0, function.input_scale),
               {fmaf(t, term.z, term.x), fmaf(t, term.w, term.y)});
    }
    if (__builtin_expect(terms.sample_rows != nullptr, false)) {
      const int thread = arch::fresh_thread_index();
#pragma unroll
      for (int i = 0; i < groups * halves; ++i) {
        add_sample_rows(sums[i / halves] + i % halves * 4, terms, thread % 4 * 2 + i / halves * mma_samples, live,
                        feature_of(thread, i % halves), function.input_scale);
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

    const auto multiply_group = [&](float (&sums)[8], int group) {
#pragma unroll
      for (int k = 0; k < middle_depth; ++k) multiply(sums, middle_[k], inputs[k][group], lane_);
    };
    if constexpr (Cluster == 1) {
      float sums[8] = {};
      multiply_group(sums, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        add_bias(sums + 4 * i, factor, biases_of(layer, warp_ * unit_width + 16 * i + lane_ / 4 * 2));
      }
      activate<8>(function, sums);
      outputs[warp_][0].publish(sums, lane_);
      __syncwarp();
      if (__builtin_expect(!more, true)) return false;
      load_middle(layer + 1);
      __syncthreads();
    } else {
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        float sums[8] = {};
        multiply_group(sums, group);
        auto& partial = shared().middle_sums[group][warp_ / own_blocks];
#pragma unroll
        for (int i = 0; i < 2; ++i) partial.of_lane(warp_ % own_blocks * 2 + i, lane_) = as_vector(sums + 4 * i);
      }
      __syncthreads();
      if (holds_pairs()) finish_own_outputs(function, layer, factor, outputs);
      __syncthreads();
      if (__builtin_expect(!more, true)) return false;

      constexpr int items = own_blocks * groups;
      const int vectors = (groups == 1 ? live : mma_samples) * block::row_vectors;
      exchanges_.template broadcast<Cluster, items, mma_samples * block::row_vectors>(outputs[0], vectors, rank_, warp_,
                                                                                      lane_);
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
    for (int k = 0; k < last_depth; ++k) {
      fetch(last_, k, first_vectors, last_owner());
      multiply<last_depth * last_halves <= 2>(sums, last_[k], own[Cluster == 1 ? warp_ : k][group], lane_);
    }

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
  // Through shuffles, or the compiler would read these from slow special registers at every use.
  std::uint32_t shared_address_ = __shfl_sync(all_lanes, arch::shared_address(arch::dynamic_shared()), 0);
  int lane_ = static_cast<int>(computed_here(threadIdx.x) % warp_size);
  bool has_first_terms_ = false;
  exchange_sequence exchanges_;
  weights first_[state_blocks][2 * first_jobs];
  weights middle_[middle_depth][2];
  weights last_[last_depth][last_halves];
};

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
