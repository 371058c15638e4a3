// The network on a few samples, shared by the warps of a block or of a cluster, for any widths.
//
// tasks.cuh divides the work. Activations pass between layers through shared memory. Weights come straight from global
// memory, through L1: a network that fits stays there after the first step, and one that does not streams from L2. They
// do not depend on the samples, so a warp loads a layer's first units before the barrier that ends the layer before.
// Warp w holds features 32w to 32w + 31 of the state and the velocity, in every block of a cluster.
#pragma once

#include <tileweld/ode/kernels/warp_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic, int Samples, bool IsAlone = false>
class shared_mlp {
  static_assert(Samples == 8 || Samples == 16 || Samples == 32, "Tiles::samples is 8, 16 or 32");
  using block = operand_block<Arithmetic>;
  using sums_block = partial_sums<unit_width>;
  static constexpr int groups = Samples / mma_samples;
  static constexpr int group_values = 8;
  // Weights from L2 come only as fast as there are registers to wait in. A caller's kernel may need those itself.
  static constexpr bool has_room = IsAlone && !(Arithmetic::scaled && groups * Arithmetic::planes > 2);
  static constexpr int held_units = (has_room ? 2 : 1) * prefetched_units;

  struct header {
    warp_task tasks[max_layers][block_warps];
    block_range own_outputs[max_layers];
    arch::mbarrier barriers[2];
  };
  static_assert(sizeof(header) <= block_layout::header_bytes);

 public:
  static constexpr bool takes_activation = false;
  static constexpr bool may_repeat = false;
  static constexpr int values = groups * group_values;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) {
    return static_cast<int>(thread % 4 * 2) + i / group_values * mma_samples + i % 2;
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return static_cast<int>(thread / warp_size * unit_width + thread % warp_size / 4 * 2) + i / 4 % 2 * 16 + i / 2 % 2;
  }

  /// The whole cluster calls it.
  TILEWELD_DEVICE shared_mlp(const packed_network& network, unsigned char* storage, int rank, int cluster)
      : network_(network),
        storage_(storage),
        layout_(Arithmetic::planes, groups, network, cluster),
        rank_(rank),
        cluster_(cluster) {
    const int thread = static_cast<int>(threadIdx.x);
    if (const int layer = thread / block_warps; layer < network.layers) {
      const layer_share share = share_of(network, layer, rank, cluster);
      warp_task task = task_of(network, layer, share, thread % block_warps);
      task.unscale = Arithmetic::scaled_weights ? network.unscales[layer] : 1;
      shared().tasks[layer][thread % block_warps] = task;
      if (thread % block_warps == 0) shared().own_outputs[layer] = share.outputs;
    }
    if constexpr (arch::has_sm90) {
      if (cluster > 1) arch::cluster_wait();
    }
    __syncthreads();
    fetch(shared().tasks[0][warp_].unit, shared().tasks[0][warp_].depth);
  }

  TILEWELD_DEVICE void operator()(const float (&x)[values], float t, const first_layer_terms<float>& terms, int live,
                                  float (&sums)[values]) {
    const block* inputs = at<block>(layout_.state);
#pragma unroll
    for (int i = 0; i < values; ++i) sums[i] = x[i];
    scale_features(sums, network_.column_factors(0), warp_);
    if (warp_ < network_.blocks[0]) publish(sums, at<block>(layout_.state) + warp_ * groups);
    warp_task task = shared().tasks[0][warp_];
    __syncthreads();

#pragma unroll 1
    for (int layer = 0;; ++layer) {
      const bool last = layer == network_.layers - 1;
      auto* outputs = at<block>(layout_.hidden + (layer & 1) * layout_.hidden_bytes);
      const warp_task next = shared().tasks[last ? 0 : layer + 1][warp_];
      int job = 0;
#pragma unroll 1
      do {
        const int bias_at = task.bias + job * block_warps * unit_width + arch::lane_index() / 4 * 2;
        float2 biases[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          biases[i] = layer == 0 ? first_biases(terms, t, index_t{bias_at} + 16 * i)
                                 : load_pair(network_.biases + bias_at + 16 * i);
        }
        const int first_unit = task.unit + job * task.job_units;
        multiply_job(sums, first_unit, task.depth, inputs + task.input * groups);
        const bool more = job + 1 < task.jobs;
        fetch(more ? first_unit + task.job_units : next.unit, more ? task.depth : next.depth);

        if (task.parts > 1) sum_over_warps(sums, task);
        if (last && task.exchanged) sum_over_blocks(sums, task, live);
        const int output = task.output + job * block_warps;
        scale_features(sums, network_.row_factors(layer), output);
#pragma unroll
        for (int i = 0; i < values; i += 4) add_bias(sums + i, task.unscale, biases[i / 4 % 2]);
        if (last) return;
        if (!task.finishes) continue;
        if (layer == 0 && terms.sample_rows != nullptr) {
          const unsigned thread = computed_here(threadIdx.x);
#pragma unroll
          for (int i = 0; i < values; i += 4)
            add_sample_rows(sums + i, terms, sample(thread, i), live, bias_at + feature(0, i));
        }
#pragma unroll
        for (int i = 0; i < values; ++i) sums[i] *= activation_.input_scale();
        activate<values>(activation_, sums);
        scale_features(sums, network_.column_factors(layer + 1), output);
        publish(sums, outputs + output * groups);
      } while (++job < task.jobs);
      __syncthreads();
      if (task.exchanged) {
        all_gather(outputs, shared().own_outputs[layer], network_.blocks[layer + 1],
                   least(live, mma_samples) * block::row_vectors);
      }
      inputs = outputs;
      task = next;
    }
  }

 private:
  template <class Item>
  TILEWELD_DEVICE Item* at(int bytes) const {
    return reinterpret_cast<Item*>(storage_ + bytes);
  }
  TILEWELD_DEVICE header& shared() const { return *at<header>(0); }

  /// Fills held units `First` to `End` with up to `count` units, from `unit` on.
  template <int First = 0, int End = held_units>
  TILEWELD_DEVICE void fetch(int unit, int count) {
    constexpr int vectors = unit_vectors<typename Arithmetic::element>;
    const uint4* from = lane_of_unit<typename Arithmetic::element>(network_, unit);
#pragma unroll
    for (int i = 0; i < 2 * (End - First); ++i) {
      if (i / 2 < count) units_[First + i / 2][i % 2].load(from + i / 2 * vectors, i % 2);
    }
  }

  template <int First, int Count>
  TILEWELD_DEVICE void multiply_units(float (&sums)[values], const block* inputs) const {
#pragma unroll
    for (int i = 0; i < Count * groups; ++i)
      multiply(sums + i % groups * group_values, units_[First + i / groups], inputs[i], arch::lane_index());
  }

  /// Multiplies the held units from `First` on, and replaces them two by two. It returns whether the job has more.
  template <int First = 0>
  TILEWELD_DEVICE bool multiply_held(float (&sums)[values], int unit, int depth, const block* inputs) {
    static_assert(prefetched_units == 2, "at most one unit is left");
    constexpr int next = First + prefetched_units;
    if (depth < next) {
      if (depth > First) multiply_units<First, 1>(sums, inputs + First * groups);
      return false;
    }
    multiply_units<First, prefetched_units>(sums, inputs + First * groups);
    if (depth == next) return false;
    fetch<First, next>(unit + held_units + First, depth - held_units - First);
    if constexpr (next < held_units) {
      return multiply_held<next>(sums, unit, depth, inputs);
    } else {
      return true;
    }
  }

  TILEWELD_DEVICE void multiply_job(float (&sums)[values], int unit, int depth, const block* inputs) {
#pragma unroll
    for (int i = 0; i < values; ++i) sums[i] = 0;
#pragma unroll 1
    while (multiply_held(sums, unit, depth, inputs))
      unit += held_units, depth -= held_units, inputs += held_units * groups;
  }

  /// Where the weights are uneven, applies the factors of one block of features.
  TILEWELD_DEVICE void scale_features(float (&sums)[values], const float* factors, int features) const {
    if (__builtin_expect(!activation_.traits.uneven, true)) return;
    const float* mine = factors + features * unit_width + feature(arch::fresh_thread_index() % warp_size, 0);
#pragma unroll
    for (int i = 0; i < values; i += 4) scale_quad(sums + i, mine + feature(0, i));
  }

  TILEWELD_DEVICE static void publish(const float (&sums)[values], block* blocks) {
#pragma unroll
    for (int group = 0; group < groups; ++group) blocks[group].publish(sums + group * group_values, arch::lane_index());
  }

  TILEWELD_DEVICE static void store_sums(const float (&sums)[values], sums_block* blocks) {
#pragma unroll
    for (int i = 0; i < values; i += 4)
      blocks[i / group_values].of_lane(i / 4 % 2, arch::lane_index()) = as_vector(sums + i);
  }

  /// Adds `count` stored sums, `spacing` jobs apart.
  TILEWELD_DEVICE static void add_sums(float (&sums)[values], sums_block* blocks, int count, int spacing) {
#pragma unroll 2
    for (int part = 0; part < count; ++part, blocks += spacing * groups) {
#pragma unroll
      for (int i = 0; i < values; i += 4)
        add_vector(sums + i, blocks[i / group_values].of_lane(i / 4 % 2, arch::lane_index()));
    }
  }

  TILEWELD_DEVICE void sum_over_warps(float (&sums)[values], const warp_task& task) const {
    sums_block* mine = at<sums_block>(block_layout::warp_sums) + warp_ * groups;
    if (!task.finishes) store_sums(sums, mine);
    __syncthreads();
    if (task.finishes) add_sums(sums, mine + task.spacing * groups, task.parts - 1, task.spacing);
  }

  /// Every block adds the parts in the same order, so their copies of the state stay equal to the bit.
  TILEWELD_DEVICE void sum_over_blocks(float (&sums)[values], const warp_task& task, int live) {
    constexpr int pair_vectors = sizeof(sums_block) / sizeof(uint4) / (mma_samples / 2);
    const int jobs = network_.blocks[network_.layers];
    auto* parts = at<sums_block>(layout_.exchange + exchanges_.parity() * layout_.exchange_bytes);
    if (task.finishes) store_sums(sums, parts + (rank_ * jobs + warp_) * groups);
    __syncthreads();
    all_gather(parts, {rank_ * jobs, jobs}, cluster_ * jobs, ceil_div(least(live, mma_samples), 2) * pair_vectors);
#pragma unroll
    for (int i = 0; i < values; ++i) sums[i] = 0;
    if (task.finishes) add_sums(sums, parts + warp_ * groups, cluster_, jobs);
  }

  /// Copies this block's items to the same place in all others, and waits for theirs. The live samples lie in an item's
  /// first `vectors` vectors.
  template <class Item>
  TILEWELD_DEVICE void all_gather(const Item* items, block_range own, int total, int vectors) {
    if constexpr (arch::has_sm90) {
      const int rank_bits = 31 - __clz(cluster_);
#pragma unroll 1
      for (int i = warp_; i < own.count * groups * cluster_; i += block_warps) {
        const int peer = i & (cluster_ - 1);
        if (peer == rank_) continue;
        exchanges_.template copy<sizeof(Item) / sizeof(uint4)>(items + own.first * groups + (i >> rank_bits), vectors,
                                                               peer);
      }
      exchanges_.finish((total - own.count) * groups * vectors);
    }
  }

  const packed_network& network_;
  any_activation<accuracy_of<Arithmetic>> activation_ = activation_of<Arithmetic>(network_);
  unsigned char* storage_;
  block_layout layout_;
  int rank_;
  int cluster_;
  int warp_ = arch::warp_index();
  exchange_sequence exchanges_{shared().barriers, cluster_};
  half_unit<Arithmetic> units_[held_units][2] = {};
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
