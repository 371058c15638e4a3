// The kernel for many samples and more weights than a block can hold. Hopper.
//
// A cluster takes 64 samples through the whole solve. Every block has all of a layer's inputs in shared memory, and
// each of its two consumer warpgroups computes a slice of the outputs: Width of a hidden layer, and a quarter as many
// of the velocity, whose part of the state it keeps in registers. A producer thread streams the block's weights from
// L2, and runs ahead into the next layer while the consumers activate.
//
//     inputs [64, all] x own rows of W --> two slices --activate, round--> over the inputs, and to the other blocks
//
// A block starts each layer with the inputs that it made itself, so the copies arrive behind its products.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/kernels/slab_stream.cuh>
#include <tileweld/ode/kernels/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic, int Width>
struct streaming_storage {
  static constexpr int columns = streamed_columns / Arithmetic::planes;
  using input_tile = tile::swizzled_tile<typename Arithmetic::operand, warpgroup_samples, columns, 16>;

  unsigned char inputs[Arithmetic::planes][input_tile::bytes];
  slab_ring weights;
  alignas(16) float biases[streaming_consumers][Width];
  __nv_bfloat162 amaxes[columns / Width][warpgroup_samples / 2];  // of each slice, where they are scaled
  arch::mbarrier inputs_are_free;                                 // the whole cluster has multiplied them
  arch::mbarrier copies_have_come;                                // from all other blocks
};

template <class Arithmetic, int Width>
class streaming_mlp {
  using storage = streaming_storage<Arithmetic, Width>;
  using input_tile = typename storage::input_tile;
  using operand = typename Arithmetic::operand;
  static constexpr int planes = Arithmetic::planes;
  static_assert(sizeof(storage) <= hopper_shared_bytes);

 public:
  static constexpr bool takes_activation = false;
  static constexpr bool may_repeat = false;
  static constexpr int threads = streaming_consumers * warpgroup_size;
  static constexpr int state_slice = Width / 4;
  static constexpr int values = state_slice / 2;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) {
    return tile::sum_row(static_cast<int>(thread % warpgroup_size), i);
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return static_cast<int>(thread / warpgroup_size) * state_slice + tile::sum_column(static_cast<int>(thread % 4), i);
  }

  /// One thread calls it, before a cluster barrier.
  TILEWELD_DEVICE static void init_barriers(int cluster) {
    constexpr int warps = threads / warp_size;
    shared().inputs_are_free.init(Arithmetic::scaled ? 1 : cluster * warps);
    shared().copies_have_come.init(1);
    shared().weights.barriers.init(1, warps);
  }

  TILEWELD_DEVICE streaming_mlp(const packed_network& network, int rank, int cluster)
      : network_(network), rank_(rank), cluster_(cluster) {
    free_inputs();
  }

  TILEWELD_DEVICE void operator()(const float (&x)[values], float t, const first_layer_terms<float>& terms, int live,
                                  float (&velocity)[values]) {
    const int last = network_.layers - 1;
    const float to_input = activation_.input_scale();
#pragma unroll
    for (int i = 0; i < values; ++i) velocity[i] = x[i];
    float2 unscales = publish(velocity, 0);
#pragma unroll 1
    for (int layer = 0; layer < last; ++layer) {
      const int column = bias_column<Width>(layer);
      const float2 biases = layer == 0 ? first_biases(terms, t, column) : biases_of(layer, column);
      float sums[Width / 2];
      multiply(sums, layer);
      share_biases<Width>({to_input * biases.x, to_input * biases.y});
      if (layer == 0 && terms.sample_rows != nullptr) add_sample_rows(sums, unscales, terms, slice() * Width, live);
      add_biases_and_activate(sums, {to_input * unscales.x, to_input * unscales.y}, shared().biases[consumer_],
                              activation_);
      unscales = publish(sums, layer + 1);
    }
    const float2 biases = biases_of(last, bias_column<state_slice>(last));
    multiply(velocity, last);
    share_biases<state_slice>(biases);
    add_biases(velocity, unscales, shared().biases[consumer_]);
  }

 private:
  TILEWELD_DEVICE static storage& shared() { return *arch::dynamic_shared<storage>(); }
  TILEWELD_DEVICE static int thread() { return static_cast<int>(threadIdx.x % warpgroup_size); }
  TILEWELD_DEVICE int slice() const { return rank_ * streaming_consumers + consumer_; }

  /// Each thread fetches two of the slice's biases before the products, and shares them afterwards.
  template <int Slice>
  TILEWELD_DEVICE int bias_column(int layer) const {
    return least(slice() * Slice + 2 * thread(), network_.blocks[layer + 1] * unit_width - 2);
  }
  TILEWELD_DEVICE float2 biases_of(int layer, int column) const {
    return load_pair(network_.biases + network_.first_bias[layer] + column);
  }
  template <int Slice>
  TILEWELD_DEVICE void share_biases(float2 pair) const {
    if (2 * thread() < Slice) *reinterpret_cast<float2*>(shared().biases[consumer_] + bias_slot(2 * thread())) = pair;
    arch::sync_threads(2 + consumer_, warpgroup_size);
  }

  /// Scaled slices say this with their amaxes instead.
  TILEWELD_DEVICE void free_inputs() const {
    if (const int lane = arch::lane_index(); !Arithmetic::scaled && lane < cluster_) {
      shared().inputs_are_free.arrive_in_block(lane);
    }
  }

  /// Waits until the inputs are free, and gives the scales of this thread's two samples over the whole layer.
  template <int Count>
  TILEWELD_DEVICE float2 claim_inputs(const float (&outputs)[Count]) const {
    arch::mbarrier& barrier = shared().inputs_are_free;
    if constexpr (Arithmetic::scaled) {
      const __nv_bfloat162 own = amaxes_over_lanes<1, 4>(lane_amaxes(outputs));
      const int pair = thread() / 4;
      const int slices = cluster_ * streaming_consumers;
      __nv_bfloat162& place = shared().amaxes[slice()][pair];
      if (cluster_ == 1) {  // st.async is illegal without a cluster
        if (thread() % 4 == 0) place = own;
        arch::sync_threads(1, threads);
      } else {
        if (threadIdx.x == 0) barrier.arrive_expecting(slices * static_cast<int>(sizeof(shared().amaxes[0])));
#pragma unroll 1
        for (int peer = thread() % 4; peer < cluster_; peer += 4) {
          arch::store_async(arch::address_in_block(arch::shared_address(&place), peer),
                            *reinterpret_cast<const std::uint32_t*>(&own),
                            arch::address_in_block(barrier.address(), peer));
        }
        barrier.wait(parity_);
      }
      __nv_bfloat162 amaxes = own;
#pragma unroll 2
      for (int i = 0; i < slices; ++i) amaxes = __hmax2(amaxes, shared().amaxes[i][pair]);
      return scales_for(__bfloat1622float2(amaxes));
    } else {
      barrier.wait(parity_);
      return {1, 1};
    }
  }

  /// Makes this slice part of `layer`'s inputs in every block. It returns what unscales that layer's sums.
  template <int Count>
  TILEWELD_DEVICE float2 publish(float (&outputs)[Count], int layer) const {
    constexpr int slice_bytes = input_tile::plain_offset(0, 2 * Count);
    if (activation_.traits.uneven) scale_features(outputs, network_.column_factors(layer) + slice() * 2 * Count);
    const float2 scales = claim_inputs(outputs);
    const int lane = arch::lane_index();
    const std::uint32_t own = arch::shared_address(shared().inputs) + rank_ * streaming_consumers * slice_bytes;
    const std::uint32_t row =
        own + consumer_ * slice_bytes + input_tile::offset(thread() / warp_size * 16 + lane % 16, lane / 16 * 8);
#pragma unroll
    for (int block = 0; block < Count / 8; ++block) {
      std::uint32_t a[planes][4];
      round_block<Arithmetic>(a, outputs, block, scales);
#pragma unroll
      for (int plane = 0; plane < planes; ++plane) {
        arch::store_matrices(row + plane * input_tile::bytes + input_tile::offset(0, 16 * block), a[plane]);
      }
    }
    arch::fence_async_shared();
    arch::sync_threads(1, threads);

    // Warp w sends to block w.
    constexpr int bytes = streaming_consumers * slice_bytes;
    if (const int peer = arch::warp_index(); peer < cluster_ && arch::elect_one()) {
      if (peer == rank_) {
        shared().copies_have_come.arrive_expecting((cluster_ - 1) * planes * bytes);
      } else {
#pragma unroll
        for (int plane = 0; plane < planes; ++plane) {
          arch::mirror_to_block(own + plane * input_tile::bytes, bytes, peer,
                                arch::address_in_block(shared().copies_have_come.address(), peer));
        }
      }
    }
    return unscales_of<Arithmetic>(scales, network_, layer);
  }

  template <int Count>
  TILEWELD_DEVICE void multiply(float (&sums)[Count], int layer) {
    constexpr int slab_bytes = streaming_consumers * 2 * Count * slab_row_bytes;  // this block's part of one
    constexpr int depth = slabs_in_stage(2 * Count) / planes;
    constexpr int input_bytes = input_tile::plain_offset(0, slab_depth);
    const stage_order order = order_of<planes, Width, 2 * Count>(network_, layer, rank_);
    slab_ring& ring = shared().weights;
    const std::uint64_t inputs = input_tile::k_major(arch::shared_address(shared().inputs));
    const std::uint64_t weights =
        slab_descriptor(arch::shared_address(ring.stages) + consumer_ * slab_bytes / streaming_consumers);
    [[maybe_unused]] float cross[Arithmetic::split ? Count : 1] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
    int previous = -1;
    const auto multiply_stages = [&](int first, int end) {
#pragma unroll 1
      for (int stage = first; stage < end; ++stage) {
        ring.barriers.wait(at_);
        if constexpr (Arithmetic::split) arch::pin(cross);
        arch::wgmma_fence(sums);
#pragma unroll
        for (int k = 0; k < depth; ++k) {
          const std::uint64_t a = tile::advance(inputs + stage * (depth * input_bytes / 16), k * input_bytes);
          const std::uint64_t b =
              tile::advance(weights + at_.stage * (slab_ring::stage_bytes / 16), k * planes * slab_bytes);
          arch::wgmma<operand>(sums, a, b);
          if constexpr (Arithmetic::split) {
            arch::wgmma<operand>(cross, tile::advance(a, input_tile::bytes), b);
            arch::wgmma<operand>(cross, a, tile::advance(b, slab_bytes));
          }
        }
        arch::wgmma_commit();
        if (previous >= 0) ring.barriers.release_after_wgmma<1>({previous});
        previous = at_.stage;
        at_.advance(slab_ring::size);
      }
    };
    multiply_stages(order.own_first, order.own_end);
    shared().copies_have_come.wait(parity_);
    parity_ ^= 1;
    multiply_stages(order.own_end, order.stages);
    multiply_stages(0, order.own_first);
    ring.barriers.release_after_wgmma<0>({previous});
    arch::pin(sums);
    free_inputs();
    if constexpr (Arithmetic::split) {
      arch::pin(cross);
      add_cross_terms(sums, cross);
    }
    if (activation_.traits.uneven) scale_features(sums, network_.row_factors(layer) + slice() * 2 * Count);
  }

  const packed_network& network_;
  any_activation<accuracy_of<Arithmetic>> activation_ = activation_of<Arithmetic>(network_);
  int rank_;
  int cluster_;
  int consumer_ = arch::warpgroup_index();
  int parity_ = 0;  // of the layers so far: each takes one phase of the two barriers of the inputs
  tile::ring_position at_;
};

template <class Arithmetic, int Width>
__global__ void __launch_bounds__(hopper_bound((streaming_consumers + 1) * warpgroup_size), 1)
    streaming_kernel(const __grid_constant__ solve_params p, const __grid_constant__ slab_maps maps) {
  if constexpr (arch::has_sm90a) {
    using mlp_type = streaming_mlp<Arithmetic, Width>;
    constexpr int producer_registers = 40;
    constexpr int consumer_registers = 232;
    const int rank = arch::cluster_rank();
    if (threadIdx.x == 0) mlp_type::init_barriers(p.cluster);
    prefetch(p.network.slabs, sizeof(uint4) * unit_vectors<typename Arithmetic::element> * p.network.zero_unit());
    arch::sync_cluster();

    if (arch::warpgroup_index() == streaming_consumers) {
      arch::release_registers<producer_registers>();
      if (arch::warp_index() == mlp_type::threads / warp_size && arch::elect_one()) {
        const int last = p.network.layers - 1;
        slab_ring& ring = arch::dynamic_shared<streaming_storage<Arithmetic, Width>>()->weights;
        tile::ring_position at;
        for_each_tile<warpgroup_samples>(p, p.cluster, [&](int /*first*/, int /*live*/) {
#pragma unroll 1
          for (int left = p.grid.steps * p.method.stages(); left > 0; --left) {
#pragma unroll 1
            for (int layer = 0; layer < last; ++layer) {
              stream_layer<Arithmetic::planes, Width, Width>(ring, at, maps, p.network, layer, rank);
            }
            stream_layer<Arithmetic::planes, Width, mlp_type::state_slice>(ring, at, maps, p.network, last, rank);
          }
        });
      }
      __syncwarp();
    } else {
      arch::claim_registers<consumer_registers>();
      mlp_type mlp(p.network, rank, p.cluster);
      for_each_tile<warpgroup_samples>(p, p.cluster, [&](int first, int live) {
        solve_tile<mlp_type::threads>(mlp, p, {first, live, rank * streaming_consumers * mlp_type::state_slice});
      });
    }
    arch::sync_cluster();
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
