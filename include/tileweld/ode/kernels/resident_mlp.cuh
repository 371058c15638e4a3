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

#include <tileweld/ode/kernels/resident_weights.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic, int Samples, int State, int Hidden, int Cluster>
class resident_mlp {
  using weights = resident_weights<Arithmetic, Samples, State, Hidden, Cluster>;
  using block = operand_block<Arithmetic>;
  static constexpr int groups = Samples / mma_samples;
  static constexpr int group_pairs = mma_samples / 2;
  static constexpr int state_blocks = weights::state_blocks;
  static constexpr int state_halves = weights::state_halves;
  static constexpr int own_blocks = weights::own_blocks;
  static constexpr int own_width = Hidden / Cluster;
  static constexpr int pair_blocks = least(own_blocks, 2);  // that the pairs of one warp cover
  static constexpr int bias_width = greatest(own_width, State);
  static constexpr int first_jobs = weights::first_jobs;
  static_assert(state_blocks <= 2 && groups * group_pairs <= block_warps && (Cluster > 1 || weights::parts == 1));

  /// What a warp has no registers for.
  struct solve_note {
    sample_set unsolved;
    unsigned repeats;
  };

  struct storage {
    arch::mbarrier barriers[2];
    solve_note solves[block_warps];
    float unscales[max_layers];                            // of float weights
    alignas(64) float biases[max_layers - 1][bias_width];  // of the layers after the first
    float4 first_terms[Hidden / 2];                        // of two features: their biases, then their time weights
    block state[state_blocks][groups];
    block hidden[2][Hidden / unit_width][groups];
    block own[own_blocks][groups];                                                   // of the last hidden layer
    partial_sums<own_width> middle_sums[groups][Cluster == 1 ? 1 : weights::parts];  // and the votes of `repeat_for`
    partial_sums<State> velocities[Cluster == 1 ? 1 : 2][groups][Cluster == 1 ? block_warps : Cluster];
  };
  static_assert(sizeof(storage) + weights::parked_bytes == weights::layout.shared_bytes());

 public:
  static constexpr bool takes_activation = true;
  static constexpr bool may_repeat = !Arithmetic::split;
  static constexpr bool scales_on_request = Arithmetic::scaled && !Arithmetic::scaled_weights;
  using arithmetic = Arithmetic;
  using first_silu = marking_silu<Arithmetic>;
  static constexpr int short_samples = resident_short_samples(Samples, Cluster);
  static constexpr int values = 4;
  static constexpr int sample_lanes = warp_size;
  TILEWELD_DEVICE static constexpr int sample(unsigned thread, int i) {
    return static_cast<int>(thread / warp_size * 2) + i % 2;
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return static_cast<int>(thread % warp_size * 2) + i / 2;
  }

  /// The whole cluster calls it.
  TILEWELD_DEVICE resident_mlp(const packed_network& network, int rank) : network_(network), rank_(rank) {
    // The stored biases and scales of the hidden layers include the activation's.
    const float input_scale = activation_of<Arithmetic>(network).input_scale();
    const auto to_input = [&](int layer) { return layer == last() ? 1 : input_scale; };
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
    if (const auto layer = static_cast<int>(threadIdx.x); Arithmetic::scaled_weights && layer <= last()) {
      shared().unscales[layer] = to_input(layer) * network.unscales[layer];
    }
    if constexpr (may_repeat) note_solve({});
    if constexpr (Cluster > 1) arch::cluster_wait();
  }

  /// The whole block calls it. The blocks of a cluster hold the same state, so they agree.
  TILEWELD_DEVICE void repeat_for(sample_set left) {
    repeats_ = any_of_warps<block_warps>(left != 0, reinterpret_cast<float*>(shared().middle_sums), 1, 1);
    note_solve({left, repeats_});
  }
  TILEWELD_DEVICE sample_set unsolved() const { return repeats() ? shared().solves[warp_].unsolved : all_lanes; }
  TILEWELD_DEVICE bool repeats() const {
    if constexpr (scales_on_request) return repeats_ != 0;  // in every layer
    return may_repeat && __any_sync(all_lanes, shared().solves[warp_].repeats != 0);
  }
  TILEWELD_DEVICE bool scaled() const { return scales_on_request ? repeats() : Arithmetic::scaled; }

  template <class Activation>
  TILEWELD_DEVICE void operator()(Activation activation, const quad& x, float t, const first_layer_terms<float>& terms,
                                  int live, quad& velocity) {
    if constexpr (short_samples < Samples) {
      if (live <= short_samples) return evaluate<short_samples / mma_samples>(activation, x, t, terms, live, velocity);
    }
    evaluate<groups>(activation, x, t, terms, live, velocity);
  }

 private:
  using group_blocks = block[groups];

  /// For the first `Groups` groups of samples.
  template <int Groups, class Activation>
  TILEWELD_DEVICE void evaluate(Activation activation, const quad& x, float t, const first_layer_terms<float>& terms,
                                int live, quad& velocity) {
    quad point = {x[0], x[1], x[2], x[3]};
    if (activation.traits.uneven) scale_quad(point, network_.column_factors(0) + 2 * fresh_lane());
    if (holds_pairs(Groups)) publish_pairs<state_blocks>(point, shared().state);
    first_layer<Groups>(activation, t, terms, live);
#pragma unroll 1
    for (int layer = 1; layer < last() - 1; ++layer) middle_layer<Groups, true>(activation, layer, live);
    if (last() > 1) middle_layer<Groups, false>(activation, last() - 1, live);
    last_layer<Groups>(activation.traits.uneven, last() == 1 ? shared().hidden[0] + rank_ * own_blocks : shared().own,
                       live, velocity);
  }

  /// By way of `shared_address_`, which the compiler keeps in a register.
  TILEWELD_DEVICE storage& shared() const {
    unsigned char* start = arch::dynamic_shared();
    const auto zero = static_cast<int>(shared_address_ - arch::shared_address(start));
    return *reinterpret_cast<storage*>(start + zero);
  }
  TILEWELD_DEVICE void note_solve(solve_note note) const {
    if (fresh_lane() == 0) shared().solves[warp_] = note;
    __syncwarp();
  }
  TILEWELD_DEVICE int last() const { return network_.layers - 1; }
  TILEWELD_DEVICE static int fresh_lane() { return arch::fresh_thread_index() % warp_size; }
  /// For an address that the fullest tiles have no register to keep.
  TILEWELD_DEVICE int short_lived_lane() const {
    return groups > 1 || (scales_on_request && Cluster == 1) ? fresh_lane() : lane_;
  }
  TILEWELD_DEVICE bool holds_pairs(int of_groups = groups) const {
    return of_groups * group_pairs == block_warps || warp_ < of_groups * group_pairs;
  }
  TILEWELD_DEVICE int pair_group() const { return groups == 1 ? 0 : warp_ / group_pairs; }
  TILEWELD_DEVICE auto place_of(int layer, int unit, int group) const {
    return [this, layer, unit, group] {
      const int lane = short_lived_lane();
      return quad_place{layer, unit * unit_width + lane / 4 * 2, group * mma_samples + lane % 4 * 2};
    };
  }

  TILEWELD_DEVICE float factor_of(int layer, float unscaled) const {
    return Arithmetic::scaled_weights ? shared().unscales[layer] : unscaled;
  }

  /// Calls `body(scaled(), lane)`, with one branch for all of its products. The rare one keeps no address in a
  /// register.
  template <class Body>
  TILEWELD_DEVICE void with_scaling(const Body& body) const {
    __builtin_expect(scaled(), false) ? body(true, scales_on_request ? fresh_lane() : lane_) : body(false, lane_);
  }

  /// Of two features, counted from this block's first.
  TILEWELD_DEVICE float2 biases_of(int layer, int feature) const {
    return *reinterpret_cast<const float2*>(&shared().biases[layer - 1][feature]);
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

  /// Where the weights are uneven, applies their factors to one of this warp's `Jobs` blocks of outputs.
  template <int Jobs, class Activation>
  TILEWELD_DEVICE static void scale_job(Activation activation, float* sums, const float* factors, int job = 0) {
    if (!activation.traits.uneven) return;
    const int thread = arch::fresh_thread_index();
    const float* mine = factors + (thread / warp_size * Jobs + job) * unit_width + thread % warp_size / 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) scale_quad(sums + 4 * i, mine + 16 * i);
  }

  /// With one block, the two halves of the warp hold the same values.
  template <int Blocks>
  TILEWELD_DEVICE void publish_pairs(const float* pairs, group_blocks* to) const {
    constexpr int block_pairs = unit_width / 2;
    const bool holds = Blocks == 2 || lane_ < block_pairs;
    const int lane = short_lived_lane();
    block& mine = to[lane / block_pairs % Blocks][pair_group()];
    float2 scales{1, 1};
    if (scaled()) {
      constexpr float margin = 1 + 0x1p-8F;  // for an amax that would round to infinity
      const auto amax = [&](int i) { return holds ? margin * fmaxf(fabsf(pairs[i]), fabsf(pairs[2 + i])) : 0; };
      scales = scales_for({arch::warp_amax(amax(0)), arch::warp_amax(amax(1))});
    }
    if (holds) mine.store(warp_ % group_pairs, lane % block_pairs, pairs, scales, scaled() && lane % block_pairs == 0);
  }

  template <int Groups, class Activation>
  TILEWELD_DEVICE void first_layer(Activation activation, float t, const first_layer_terms<float>& terms, int live) {
    constexpr int halves = 2 * first_jobs;
    // Units of the padding take any real unit's terms: the next layer's weights for them are zero.
    const auto feature_of = [&](int thread, int i) {
      const int unit = least(thread / warp_size * first_jobs + i / 2, network_.blocks[1] - 1);
      return unit * unit_width + thread % warp_size / 4 * 2 + i % 2 * 16;
    };
    activation_job<8, Activation> jobs[Groups * first_jobs];
#pragma unroll
    for (int i = 0; i < Groups * first_jobs; ++i)
      jobs[i].prepare(activation, place_of(0, warp_ * first_jobs + i % first_jobs, i / first_jobs));
    float4* own_terms = shared().first_terms + warp_ * halves * 8 + lane_ / 4;
    if (__builtin_expect(!has_first_terms_, false)) {
      has_first_terms_ = terms.row_pitch == 0;
      const int thread = arch::fresh_thread_index();
#pragma unroll
      for (int i = 0; i < halves; ++i) {
        const float2 bias = load_pair(terms.row + feature_of(thread, i));
        const float2 slope = load_pair(terms.time_weights + feature_of(thread, i));
        const float scale = activation.input_scale;
        if (lane_ % 4 == 0) own_terms[8 * i] = {scale * bias.x, scale * bias.y, scale * slope.x, scale * slope.y};
      }
    }
    __syncthreads();

    float sums[Groups][4 * halves] = {};
    with_scaling([&](bool scaled, int lane) {
#pragma unroll
      for (int k = 0; k < state_blocks; ++k) {
        const auto& units = weights_.first(k);
#pragma unroll
        for (int group = 0; group < Groups; ++group)
          multiply(sums[group], units, shared().state[k][group], lane, scaled);
      }
    });
#pragma unroll
    for (int i = 0; i < Groups * first_jobs; ++i) {
      scale_job<first_jobs>(activation, sums[i / first_jobs] + i % first_jobs * 8, network_.row_factors(0),
                            i % first_jobs);
    }
#pragma unroll
    for (int i = 0; i < Groups * halves; ++i) {
      const float4 term = own_terms[i % halves * 8];
      add_bias(sums[i / halves] + i % halves * 4, factor_of(0, activation.input_scale),
               {fmaf(t, term.z, term.x), fmaf(t, term.w, term.y)});
    }
    if (__builtin_expect(terms.sample_rows != nullptr, false)) {
      const int thread = arch::fresh_thread_index();
#pragma unroll
      for (int i = 0; i < Groups * halves; ++i) {
        add_sample_rows(sums[i / halves] + i % halves * 4, terms, thread % 4 * 2 + i / halves * mma_samples, live,
                        feature_of(thread, i % halves), activation.input_scale);
      }
    }
#pragma unroll
    for (int i = 0; i < Groups * first_jobs; ++i) {
      float* job = sums[i / first_jobs] + i % first_jobs * 8;
      mark_overflow<resident_mlp, Activation>(job[0], job[1]);
      jobs[i].finish(activation, job);
      scale_job<first_jobs>(activation, job, network_.column_factors(1), i % first_jobs);
      shared().hidden[0][warp_ * first_jobs + i % first_jobs][i / first_jobs].publish(job, lane_, scaled());
    }
    __syncthreads();
  }

  /// For so many groups, from `first` on.
  template <int Count>
  TILEWELD_DEVICE void multiply_middle(float (&sums)[Count][8], const group_blocks* inputs, int first) const {
    with_scaling([&](bool scaled, int lane) {
#pragma unroll
      for (int i = 0; i < weights::middle_depth * Count; ++i)
        multiply(sums[i % Count], weights_.middle(i / Count), inputs[i / Count][first + i % Count], lane, scaled);
    });
  }

  /// `More` says whether another middle layer follows.
  template <int Groups, bool More, class Activation>
  TILEWELD_DEVICE void middle_layer(Activation activation, int layer, int live) {
    const group_blocks* inputs = shared().hidden[(layer - 1) & 1] + warp_ / own_blocks * weights::middle_depth;
    group_blocks* outputs = More ? shared().hidden[layer & 1] + rank_ * own_blocks : shared().own;
    const float factor = factor_of(layer, activation.input_scale);

    if constexpr (Cluster == 1) {
      activation_job<8, Activation> jobs[Groups];
#pragma unroll
      for (int group = 0; group < Groups; ++group) jobs[group].prepare(activation, place_of(layer, warp_, group));
      float sums[Groups][8] = {};
      multiply_middle(sums, inputs, 0);
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        float* job = sums[group];
        scale_job<1>(activation, job, network_.row_factors(layer));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          add_bias(job + 4 * i, factor, biases_of(layer, warp_ * unit_width + 16 * i + lane_ / 4 * 2));
        }
        mark_overflow<resident_mlp, Activation>(job[0], job[1]);
        jobs[group].finish(activation, job);
        scale_job<1>(activation, job, network_.column_factors(layer + 1));
        outputs[warp_][group].publish(job, lane_, scaled());
      }
      __syncwarp();
      if (!More) return;
      weights_.load_middle(layer + 1);
      __syncthreads();
    } else {
      activation_job<4, Activation> jobs[own_blocks / pair_blocks];
#pragma unroll
      for (int i = 0; i < own_blocks / pair_blocks; ++i) {
        jobs[i].prepare(activation, [&] {
          return quad_place{layer, rank_ * own_width + i * pair_blocks * unit_width + 2 * fresh_lane(), 2 * warp_};
        });
      }
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        float sums[1][8] = {};
        multiply_middle(sums, inputs, group);
        auto& partial = shared().middle_sums[group][warp_ / own_blocks];
#pragma unroll
        for (int i = 0; i < 2; ++i) partial.of_lane(warp_ % own_blocks * 2 + i, lane_) = as_vector(sums[0] + 4 * i);
      }
      __syncthreads();
      if (holds_pairs()) finish_own_outputs(activation, jobs, layer, factor, outputs);
      __syncthreads();
      if (!More) return;

      constexpr int items = own_blocks * groups;
      const int vectors = (groups == 1 ? live : mma_samples) * block::row_vectors;
      exchanges_.template broadcast<Cluster, items, mma_samples * block::row_vectors>(outputs[0], vectors, rank_, warp_,
                                                                                      lane_);
      weights_.load_middle(layer + 1);
      exchanges_.finish((Cluster - 1) * items * vectors);
    }
  }

  template <class Activation>
  TILEWELD_DEVICE void finish_own_outputs(Activation activation, const activation_job<4, Activation>* jobs, int layer,
                                          float factor, group_blocks* outputs) const {
    quad totals[own_blocks / pair_blocks];
#pragma unroll
    for (int i = 0; i < own_blocks / pair_blocks; ++i) {
      const int first = i * pair_blocks * unit_width;
      const auto scale = [&](const float* factors) {
        if (activation.traits.uneven)
          scale_quad(totals[i], factors + rank_ * own_width + first + 2 * fresh_lane() % own_width);
      };
      add_up(totals[i], shared().middle_sums, first);
      scale(network_.row_factors(layer));
      add_bias(totals[i], factor, biases_of(layer, first + 2 * lane_ % own_width));
      mark_overflow<resident_mlp, Activation>(totals[i][0], totals[i][1]);
      jobs[i].finish(activation, totals[i]);
      scale(network_.column_factors(layer + 1));
    }
#pragma unroll
    for (int i = 0; i < own_blocks / pair_blocks; ++i) publish_pairs<pair_blocks>(totals[i], outputs + i * pair_blocks);
  }

  template <int Groups>
  TILEWELD_DEVICE void last_layer(bool uneven, const group_blocks* own, int live, quad& velocity) {
    constexpr int last_halves = weights::last_halves;
    constexpr int last_depth = weights::last_depth;
    const auto multiply_group = [&](float* sums, int group) {
      with_scaling([&](bool scaled, int /*lane*/) {
#pragma unroll
        for (int k = 0; k < last_depth; ++k) {
          multiply<last_depth * last_halves <= 2>(sums, weights_.last(k), own[Cluster == 1 ? warp_ : k][group], lane_,
                                                  scaled);
        }
      });
    };
    // In a cluster, the warps that have no group of their own compute the same sums as another, and share the sending.
    const int group = groups == 1 || Cluster == 1 ? 0 : warp_ / state_halves % groups;
    float sums[4 * last_halves] = {};
    multiply_group(sums, group);

    auto& gathered = shared().velocities[Cluster == 1 ? 0 : exchanges_.parity()];
    const float factor = factor_of(last(), 1);
    const float2 biases = biases_of(last(), 2 * lane_ % State);
    if constexpr (Cluster == 1) {
#pragma unroll
      for (int each = 0; each < Groups; ++each) {
        if (each > 0) multiply_group(sums, each);
#pragma unroll
        for (int i = 0; i < last_halves; ++i) {
          gathered[each][warp_].of_lane(i, lane_) = as_vector(sums + 4 * i);
          sums[4 * i] = sums[4 * i + 1] = sums[4 * i + 2] = sums[4 * i + 3] = 0;
        }
      }
      weights_.rewind_middle();
      __syncthreads();
    } else {
      constexpr int senders = block_warps / state_halves / groups;
      static_assert(Cluster % senders == 0);
      const int live_pairs = ceil_div(live, 2);
      const uint4 bits{__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
                       __float_as_uint(sums[3])};
      const int lane = short_lived_lane();
      if (group * group_pairs + lane % 4 < live_pairs) {
#pragma unroll
        for (int peer = 0; peer < Cluster; peer += senders) {
          exchanges_.send(&gathered[group][rank_].of_lane(warp_ % state_halves, lane), bits,
                          peer + warp_ / (state_halves * groups));
        }
      }
      weights_.rewind_middle();
      exchanges_.finish(Cluster * live_pairs * State / 2);
    }

    // Every block adds the parts in the same order, so their copies of the state stay equal to the bit.
    velocity[0] = velocity[1] = velocity[2] = velocity[3] = 0;
    if (!holds_pairs(Groups)) return;
    add_up(velocity, gathered);
    if (uneven) scale_quad(velocity, network_.row_factors(last()) + 2 * fresh_lane() % State);
    add_bias(velocity, factor, biases);
  }

  const packed_network& network_;
  int rank_;
  int warp_ = static_cast<int>(static_cast<unsigned>(arch::warp_index()) % block_warps);
  // Through shuffles, or the compiler would read these from slow special registers at every use.
  std::uint32_t shared_address_ = __shfl_sync(all_lanes, arch::shared_address(arch::dynamic_shared()), 0);
  int lane_ = static_cast<int>(computed_here(threadIdx.x) % warp_size);
  bool has_first_terms_ = false;
  unsigned repeats_ = 0;
  exchange_sequence exchanges_{shared().barriers, Cluster};
  weights weights_{network_, rank_, warp_, reinterpret_cast<uint4*>(&shared() + 1) + lane_};
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
