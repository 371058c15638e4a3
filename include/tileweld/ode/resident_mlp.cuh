// The network on eight samples with its weights in registers: the least latency.
//
// All sizes are constants, to which a smaller network is padded. Every block of the cluster repeats the first layer,
// and owns Hidden / Cluster outputs of each middle layer, which are also its inputs of the output layer:
//
//   state --W0--> all of h1 --W1--> own part of h2 --W2--> partial velocities --add--> velocity
//                                                                              ^ the one exchange of a cluster
//
// Each further middle layer adds an all-gather, behind which the next layer's weights are loaded from cache. Where sums
// of several warps meet, warp q < 4 takes samples 2q and 2q + 1, a pair of features in each lane; the state lies so
// too.
#pragma once

#include <tileweld/ode/warp_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

template <class Arithmetic, int State, int Hidden, int Cluster>
class resident_mlp {
  using weights = half_unit<Arithmetic>;
  using block = operand_block<Arithmetic>;
  static constexpr int state_blocks = State / unit_width;
  static constexpr int hidden_blocks = Hidden / unit_width;
  static constexpr int own_blocks = hidden_blocks / Cluster;
  static constexpr int bias_width = greatest(Hidden / Cluster, State);
  static constexpr int pair_warps = mma_samples / 2;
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
  // A block that works alone has no registers for scales as well: its first and last layers then come from L1.
  static constexpr bool keeps_outer_layers = Cluster > 1 || !Arithmetic::scaled;
  static_assert(state_blocks <= 2 && (Cluster == 1 ? parts == 1 : own_blocks <= 2),
                "a lane adds up one pair of features");

  struct storage {
    arch::mbarrier barriers[2];
    float unscales[max_layers];
    alignas(16) float biases[max_layers - 1][bias_width];  // of the layers after the first
    block state[state_blocks];
    block hidden[2][hidden_blocks];
    block own[own_blocks];  // of the last hidden layer
    partial_sums<own_blocks * unit_width> middle_sums[Cluster == 1 ? 1 : parts];
    partial_sums<State> velocities[Cluster == 1 ? 1 : 2][last_parts];
  };
  static_assert(sizeof(storage) == resident_shared_bytes(Arithmetic::planes, State, Hidden, Cluster));

 public:
  static constexpr int values = 4;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) { return static_cast<int>(thread / warp_size * 2) + i % 2; }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return static_cast<int>(thread % warp_size * 2) + i / 2;
  }

  /// The whole cluster calls it.
  TILEWELD_DEVICE resident_mlp(const packed_network& network, int rank) : network_(network), rank_(rank) {
    const int last = network.layers - 1;
    if constexpr (keeps_outer_layers) load_first();
    load_middle(1);
    if constexpr (keeps_outer_layers) load_last();
    // Warp w copies the biases of layer w + 1. The first layer's barriers publish them.
    static_assert(max_layers - 1 == block_warps && Hidden <= least_bias_width);
    if (const int layer = warp_ + 1; layer <= last) {
      const int first = layer == last ? 0 : rank * own_blocks * unit_width;
#pragma unroll
      for (int i = 0; i < bias_width; i += warp_size) {
        const int feature = least(first + i, Hidden - warp_size) + arch::lane_index();
        shared().biases[warp_][i + arch::lane_index()] = __ldg(network.biases + network.first_bias[layer] + feature);
      }
    }
    if (Arithmetic::scaled && static_cast<int>(threadIdx.x) <= last)
      shared().unscales[threadIdx.x] = network.unscales[threadIdx.x];
    if constexpr (Cluster > 1) exchanges_.start(shared().barriers);
  }

  TILEWELD_DEVICE void operator()(const quad& x, float t, const first_layer_terms<float>& terms, int live,
                                  quad& velocity) {
    const int last = network_.layers - 1;

    if constexpr (!keeps_outer_layers) load_first();
    if (warp_ < pair_warps) publish_pairs(x, shared().state);
    first_layer(t, terms, live);
#pragma unroll 1
    for (int layer = 1; layer < last; ++layer) middle_layer(layer, layer == last - 1, live);
    if constexpr (!keeps_outer_layers) load_last();
    last_layer(last == 1 ? shared().hidden[0] + rank_ * own_blocks : shared().own, live, velocity);
  }

 private:
  TILEWELD_DEVICE static storage& shared() { return *arch::dynamic_shared<storage>(); }
  TILEWELD_DEVICE static float unscale_of(int layer) { return Arithmetic::scaled ? shared().unscales[layer] : 1; }

  /// Of two features, counted from this block's first.
  TILEWELD_DEVICE static float2 biases_of(int layer, int feature) {
    return *reinterpret_cast<const float2*>(&shared().biases[layer - 1][feature]);
  }

  /// Loads a rectangle of half units. Several halves start at an even one.
  template <int Depth, int Halves>
  TILEWELD_DEVICE void load(weights (&to)[Depth][Halves], int layer, int first_half, int first_input) const {
    const padded_layer units(network_, layer);
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
#pragma unroll
      for (int i = 0; i < Halves; ++i) {
        const int unit = units.unit(first_half / 2 + i / 2, first_input + k);
        to[k][i].load(lane_of_unit<typename Arithmetic::element>(network_, unit), Halves == 1 ? first_half % 2 : i % 2);
      }
    }
  }

  TILEWELD_DEVICE void load_first() { load(first_, 0, 2 * first_jobs * warp_, 0); }

  TILEWELD_DEVICE void load_last() {
    load(last_, network_.layers - 1, Cluster == 1 ? 0 : warp_ % state_halves,
         Cluster == 1 ? warp_ : rank_ * own_blocks);
  }

  TILEWELD_DEVICE void load_middle(int layer) {
    load(middle_, layer, 2 * (rank_ * own_blocks + warp_ % own_blocks), warp_ / own_blocks * middle_depth);
  }

  template <int Count>
  TILEWELD_DEVICE void activate(float (&sums)[Count]) const {
    activate_all<accuracy_of<Arithmetic>>(network_.function, sums);
  }

  /// Adds up this thread's quad of several partial sums.
  template <int Features, int Count>
  TILEWELD_DEVICE void add_up(quad& total, const partial_sums<Features> (&sums)[Count]) const {
    const auto of_part = [&](int part) { return sums[part].quads[warp_][arch::lane_index() % (Features / 2)]; };
    const float4 first = of_part(0);
    total[0] = first.x, total[1] = first.y, total[2] = first.z, total[3] = first.w;
#pragma unroll
    for (int part = 1; part < Count; ++part) add_vector(total, of_part(part));
  }

  template <int Blocks>
  TILEWELD_DEVICE void publish_pairs(const quad& pairs, block (&to)[Blocks]) const {
    constexpr int block_pairs = unit_width / 2;
    const int lane = arch::lane_index();
    const bool holds = lane < Blocks * block_pairs;
    block& mine = to[lane / block_pairs % Blocks];
    float2 scales{1, 1};
    if constexpr (Arithmetic::scaled) {
      const auto peak = [&](int i) {
        const unsigned bits = __float_as_uint(fmaxf(fabsf(pairs[i]), fabsf(pairs[2 + i])));
        return __uint_as_float(__reduce_max_sync(all_lanes, holds ? bits : 0U));
      };
      scales = mine.set_scales(warp_, {peak(0), peak(1)}, holds && lane % block_pairs == 0);
    }
    if (holds) mine.store(warp_, lane % block_pairs, pairs, scales);
  }

  TILEWELD_DEVICE void first_layer(float t, const first_layer_terms<float>& terms, int live) {
    constexpr int halves = 2 * first_jobs;
    // Units of the padding take any real unit's terms: the next layer's weights for them are zero.
    const auto feature_of = [&](int i) {
      const int unit = least(warp_ * first_jobs + i / 2, network_.blocks[1] - 1);
      return index_t{unit * unit_width + arch::lane_index() / 4 * 2} + i % 2 * 16;
    };
    float2 biases[halves];
#pragma unroll
    for (int i = 0; i < halves; ++i) biases[i] = first_biases(terms, t, feature_of(i));
    __syncthreads();

    float sums[4 * halves] = {};
#pragma unroll
    for (int k = 0; k < state_blocks; ++k) multiply(sums, first_[k], shared().state[k]);
#pragma unroll
    for (int i = 0; i < halves; ++i) add_bias<Arithmetic>(sums + 4 * i, unscale_of(0), biases[i]);
    if (terms.sample_rows != nullptr) {
      const int first_sample = static_cast<int>(computed_here(threadIdx.x) % 4 * 2);
#pragma unroll
      for (int i = 0; i < halves; ++i)
        add_sample_rows(sums + 4 * i, terms, first_sample, live, static_cast<int>(feature_of(i)));
    }
    activate(sums);
#pragma unroll
    for (int job = 0; job < first_jobs; ++job) shared().hidden[0][warp_ * first_jobs + job].publish(sums + 8 * job);
    __syncthreads();
  }

  TILEWELD_DEVICE void middle_layer(int layer, bool is_last_hidden, int live) {
    const int lane = arch::lane_index();
    const block* inputs = shared().hidden[(layer - 1) & 1] + warp_ / own_blocks * middle_depth;
    block* outputs = is_last_hidden ? shared().own : shared().hidden[layer & 1] + rank_ * own_blocks;
    const auto load_next = [&] {
      if (network_.layers > 3) load_middle(is_last_hidden ? 1 : layer + 1);
    };

    float sums[8] = {};
#pragma unroll
    for (int k = 0; k < middle_depth; ++k) multiply(sums, middle_[k], inputs[k]);
    if constexpr (Cluster == 1) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        add_bias<Arithmetic>(sums + 4 * i, unscale_of(layer),
                             biases_of(layer, warp_ * unit_width + 16 * i + lane / 4 * 2));
      }
      activate(sums);
      outputs[warp_].publish(sums);
      load_next();
      is_last_hidden ? __syncwarp() : __syncthreads();
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        shared().middle_sums[warp_ / own_blocks].of_lane(warp_ % own_blocks * 2 + i) = as_vector(sums + 4 * i);
      }
      __syncthreads();
      if (warp_ < pair_warps) {
        quad total;
        add_up(total, shared().middle_sums);
        add_bias<Arithmetic>(total, unscale_of(layer), biases_of(layer, 2 * lane % (own_blocks * unit_width)));
        activate(total);
        publish_pairs(total, *reinterpret_cast<block(*)[own_blocks]>(outputs));
      }
      __syncthreads();
      if (is_last_hidden) return load_next();

      const int vectors = live * block::row_vectors;
#pragma unroll
      for (int i = 0; i < ceil_div(Cluster * own_blocks, block_warps); ++i) {
        const int peer = (i * block_warps + warp_) / own_blocks;
        if (peer == rank_ || peer >= Cluster) continue;
        exchanges_.template copy<mma_samples * block::row_vectors>(outputs + warp_ % own_blocks, vectors, peer);
      }
      load_next();
      exchanges_.finish((Cluster - 1) * own_blocks * vectors);
    }
  }

  TILEWELD_DEVICE void last_layer(const block* own, int live, quad& velocity) {
    const int last = network_.layers - 1;
    const int lane = arch::lane_index();

    float sums[4 * last_halves] = {};
#pragma unroll
    for (int k = 0; k < last_depth; ++k) multiply(sums, last_[k], own[Cluster == 1 ? warp_ : k]);

    auto& gathered = shared().velocities[Cluster == 1 ? 0 : exchanges_.parity()];
    if constexpr (Cluster == 1) {
#pragma unroll
      for (int i = 0; i < last_halves; ++i) gathered[warp_].of_lane(i) = as_vector(sums + 4 * i);
      __syncthreads();
    } else {
      // Several warps have computed the same sums, and share the sending.
      constexpr int senders = block_warps / state_halves;
      static_assert(Cluster % senders == 0);
      const int live_pairs = ceil_div(live, 2);
      const uint4 bits{__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
                       __float_as_uint(sums[3])};
      if (lane % 4 < live_pairs) {
#pragma unroll
        for (int peer = 0; peer < Cluster; peer += senders) {
          exchanges_.send(&gathered[rank_].of_lane(warp_ % state_halves), bits, peer + warp_ / state_halves);
        }
      }
      exchanges_.finish(Cluster * live_pairs * State / 2);
    }

    // Every block adds the parts in the same order, so their copies of the state stay equal to the bit.
    velocity[0] = velocity[1] = velocity[2] = velocity[3] = 0;
    if (warp_ >= pair_warps) return;
    add_up(velocity, gathered);
    add_bias<Arithmetic>(velocity, unscale_of(last), biases_of(last, 2 * lane % State));
  }

  const packed_network& network_;
  int rank_;
  int warp_ = static_cast<int>(static_cast<unsigned>(arch::warp_index()) % block_warps);
  exchange_sequence exchanges_;
  weights first_[state_blocks][2 * first_jobs];
  weights middle_[middle_depth][2];
  weights last_[last_depth][last_halves];
};

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
