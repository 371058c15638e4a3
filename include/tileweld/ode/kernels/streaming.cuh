// The kernel for many samples and more weights than a block can hold. Hopper.
//
// A cluster takes 64 samples through the whole solve. Every block has all of a layer's inputs in shared memory, and
// each of its two consumer warpgroups computes a slice of the outputs; it keeps its slice of the state in registers.
// A producer thread streams the block's weights from L2, and runs ahead into the next layer while the consumers
// activate.
//
//     inputs [64, all] x own rows of W --> two slices --activate, round--> over the inputs, and to the other blocks
//
// A block starts each layer with the inputs that it made itself, so the copies arrive behind its products.
//
// With `any_width`, each layer's slices are only as wide as it needs. The loop of products is compiled for each width,
// and all else skips the registers that a slice leaves empty. Those branches cost some 800 cycles a layer.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/ode/kernels/slice_product.cuh>

#include <numeric>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Calls `body(part, first)` for each `Part` values from `first` on, as far as the first `used` reach.
template <int Part, int Count, class Body>
TILEWELD_DEVICE void for_each_part(float (&values)[Count], int used, const Body& body) {
#pragma unroll
  for (int first = 0; first + Part <= Count; first += Part) {
    if (first > 0 && first >= used) return;
    body(reinterpret_cast<float (&)[Part]>(values[first]), first);
  }
  if constexpr (constexpr int rest = Count % Part; rest > 0) {
    if (Count - rest < used) body(reinterpret_cast<float (&)[rest]>(values[Count - rest]), Count - rest);
  }
}

template <class Arithmetic, int Width>
class streaming_mlp {
  static constexpr int planes = Arithmetic::planes;
  static constexpr int input_bytes = planes * input_slab::bytes;
  static constexpr int hidden_step = hidden_slices(Width, planes).step;
  static constexpr int state_step = state_slices(Width).step;
  static constexpr int either_step = std::gcd(hidden_step, state_step);
  static constexpr int hidden_values = hidden_slices(Width, planes).widest / 2;
  static constexpr int activated_values = Width == any_width ? all_unrolled / planes : all_unrolled;  // at a time
  static_assert(stream_layout::bias_run % (2 * activated_values) == 0);

 public:
  static constexpr bool takes_activation = false;
  static constexpr bool may_repeat = false;
  static constexpr int threads = streaming_consumers * warpgroup_size;
  static constexpr int values = state_slices(Width).widest / 2;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) {
    return tile::sum_row(static_cast<int>(thread % warpgroup_size), i);
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return tile::sum_column(static_cast<int>(thread % 4), i);
  }

  /// One thread calls it, before a cluster barrier.
  TILEWELD_DEVICE static void init_barriers(int cluster) {
    constexpr int warps = threads / warp_size;
    stream_barriers().inputs_are_free.init(Arithmetic::scaled ? 1 : cluster * warps);
    stream_barriers().copies_have_come.init(1);
    stream_barriers().weights.init(1, warps);
  }

  TILEWELD_DEVICE streaming_mlp(const packed_network& network, const stream_params& stream, int rank, int cluster)
      : network_(network), stream_(stream), rank_(rank), cluster_(cluster) {
    free_inputs();
  }

  TILEWELD_DEVICE int state_width() const { return Width == any_width ? layout_.state_slice : state_step; }

  /// This warpgroup's number in the cluster.
  TILEWELD_DEVICE int slice() const { return rank_ * streaming_consumers + consumer_; }

  TILEWELD_DEVICE void operator()(const float (&x)[values], float t, const first_layer_terms<float>& terms, int live,
                                  float (&velocity)[values]) {
    const int last = network_.layers - 1;
    const float to_input = activation_.input_scale();
#pragma unroll
    for (int i = 0; i < values; ++i) velocity[i] = x[i];
    float2 unscales = publish<state_step / 2>(velocity, state_width(), 0, [](auto& /*part*/, int /*first*/) {});
#pragma unroll 1
    for (int layer = 0; layer < last; ++layer) {
      const int width = Width == any_width ? layout_.layers[layer].slice : Width;
      float sums[hidden_values];
      take_layer<hidden_step>(sums, width, layer, to_input, [&](int column) {
        return layer == 0 ? first_biases(terms, t, column) : biases_of(layer, column);
      });
      if (layer == 0 && terms.sample_rows != nullptr) {
        for_each_part<hidden_step / 2>(sums, width / 2, [&](auto& part, int first) {
          add_sample_rows(part, unscales, terms, slice() * width + 2 * first, live);
        });
        unscales = {1, 1};
      }
      const float2 factors{to_input * unscales.x, to_input * unscales.y};
      unscales = publish<activated_values>(sums, width, layer + 1, [&](auto& part, int first) {
        add_biases_and_activate(part, factors, bias_row() + 2 * first, activation_);
      });
    }
    take_layer<state_step>(velocity, state_width(), last, 1, [&](int column) { return biases_of(last, column); });
    for_each_part<state_step / 2>(velocity, state_width() / 2,
                                  [&](auto& part, int first) { add_biases(part, unscales, bias_row() + 2 * first); });
  }

 private:
  TILEWELD_DEVICE static int thread() { return static_cast<int>(threadIdx.x % warpgroup_size); }
  TILEWELD_DEVICE float* bias_row() const {
    return reinterpret_cast<float*>(arch::dynamic_shared() + stream_layout::barrier_bytes) +
           consumer_ * layout_.bias_width;
  }
  TILEWELD_DEVICE float2 biases_of(int layer, int column) const {
    return load_pair(network_.biases + network_.first_bias[layer] + column);
  }

  /// Leaves the slice's products in `sums`, and its biases times `scale` in `bias_row`. Each thread fetches a few of
  /// those before the products, and shares them behind the last.
  template <int Step, int Count, class Fetch>
  TILEWELD_DEVICE void take_layer(float (&sums)[Count], int width, int layer, float scale, const Fetch& fetch) {
    constexpr int pairs = ceil_div(Count, warpgroup_size);
    const int first = slice() * width;
    const int padded = network_.blocks[layer + 1] * unit_width;
    float2 biases[pairs];
#pragma unroll
    for (int i = 0; i < pairs; ++i) biases[i] = fetch(least(first + 2 * (i * warpgroup_size + thread()), padded - 2));
    multiply<Step, 2 * Count>(sums, layout_.layers[layer], stream_.orders[layer][rank_], [&] {
      const int pair = Width == any_width ? arch::fresh_thread_index() & (warpgroup_size - 1) : thread();
      const int row_width = Width == any_width ? layout_.bias_width : 2 * Count;
#pragma unroll
      for (int i = 0; i < pairs; ++i) {
        const int column = 2 * (i * warpgroup_size + pair);
        const float2 own = column < least(width, padded - first) ? biases[i] : float2{};
        if (column < row_width)
          *reinterpret_cast<float2*>(bias_row() + bias_slot(column)) = {scale * own.x, scale * own.y};
      }
      arch::sync_threads(2 + consumer_, warpgroup_size);
    });
    parity_ ^= 1;
    if (activation_.traits.uneven) apply_factors<Step / 2>(sums, width, network_.row_factors(layer));
  }

  template <int Part, int Count>
  TILEWELD_DEVICE void apply_factors(float (&outputs)[Count], int width, const float* factors) const {
    for_each_part<Part>(outputs, width / 2,
                        [&](auto& part, int first) { scale_features(part, factors + slice() * width + 2 * first); });
  }

  /// Scaled slices say this with their amaxes instead.
  TILEWELD_DEVICE void free_inputs() const {
    if (const int lane = arch::lane_index(); !Arithmetic::scaled && lane < cluster_) {
      stream_barriers().inputs_are_free.arrive_in_block(lane);
    }
  }

  /// Waits until the inputs are free, and gives the scales of this thread's two samples over the whole layer.
  TILEWELD_DEVICE float2 agree_on_scales(float2 of_lane) const {
    constexpr int pairs = warpgroup_samples / 2;
    arch::mbarrier& barrier = stream_barriers().inputs_are_free;
    const __nv_bfloat162 own = amaxes_over_lanes<1, 4>(of_lane);
    const int slices = cluster_ * streaming_consumers;
    auto* of_slices = reinterpret_cast<__nv_bfloat162*>(arch::dynamic_shared() + layout_.amaxes) + thread() / 4;
    __nv_bfloat162& place = of_slices[slice() * pairs];
    if (cluster_ == 1) {  // st.async is illegal without a cluster
      if (thread() % 4 == 0) place = own;
      arch::sync_threads(1, threads);
    } else {
      if (threadIdx.x == 0) barrier.arrive_expecting(slices * stream_layout::amax_bytes);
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
    for (int i = 0; i < slices; ++i) amaxes = __hmax2(amaxes, of_slices[i * pairs]);
    return scales_for(__bfloat1622float2(amaxes));
  }

  /// Makes this slice part of `layer`'s inputs in every block, once `finish(part, first)` has had each `Part` values.
  /// It returns what unscales that layer's sums.
  template <int Part, int Count, class Finish>
  TILEWELD_DEVICE float2 publish(float (&outputs)[Count], int width, int layer, const Finish& finish) const {
    constexpr int step = least(Part, hidden_step / 2);
    const int slice_bytes = width * (input_bytes / slab_depth);
    const int lane = arch::lane_index();
    const std::uint32_t own = stream_address(layout_.inputs) + rank_ * streaming_consumers * slice_bytes;
    const std::uint32_t row =
        own + consumer_ * slice_bytes + input_slab::offset(thread() / warp_size * 16 + lane % 16, lane / 16 * 8);
    float2 scales{1, 1};
    if constexpr (Arithmetic::scaled) {
      float2 amaxes{};
      for_each_part<Part>(outputs, width / 2, [&](auto& part, int first) {
        finish(part, first);
        if (activation_.traits.uneven)
          scale_features(part, network_.column_factors(layer) + slice() * width + 2 * first);
        amaxes = lane_amaxes(part, amaxes);
      });
      scales = agree_on_scales(amaxes);
      store<step>(outputs, width / 2, row, scales);
    } else {
      // One warp stores while another activates.
      for_each_part<Part>(outputs, width / 2, [&](auto& part, int first) {
        finish(part, first);
        if (first == 0) stream_barriers().inputs_are_free.wait(parity_);
        store<step>(part, width / 2 - first, row + first / 8 * input_bytes, scales);
      });
    }
    arch::fence_async_shared();
    arch::sync_threads(1, threads);

    // Warp w sends to block w.
    const int bytes = streaming_consumers * slice_bytes;
    arch::mbarrier& have_come = stream_barriers().copies_have_come;
    if (const int peer = arch::warp_index(); peer < cluster_ && arch::elect_one()) {
      if (peer == rank_) {
        have_come.arrive_expecting((cluster_ - 1) * bytes);
      } else {
#pragma unroll
        for (int part = 0; part < planes; ++part)
          arch::mirror_to_block(own + part * bytes / planes, bytes / planes, peer,
                                arch::address_in_block(have_come.address(), peer));
      }
    }
    return unscales_of<Arithmetic>(scales, network_, layer);
  }

  /// Rounds the first `used` values into the inputs, from this lane's `row` on.
  template <int Step, int Count>
  TILEWELD_DEVICE static void store(float (&outputs)[Count], int used, std::uint32_t row, float2 scales) {
    for_each_part<Step>(outputs, used, [&](auto& part, int first) {
#pragma unroll
      for (int block = 0; block < static_cast<int>(sizeof part / sizeof(float)) / 8; ++block) {
        std::uint32_t a[planes][4];
        round_block<Arithmetic>(a, part, block, scales);
#pragma unroll
        for (int plane = 0; plane < planes; ++plane)
          arch::store_matrices(row + (first / 8 + block) * input_bytes + plane * input_slab::bytes, a[plane]);
      }
    });
  }

  /// Branches to the layer's width, which is `Least`, `Most` or a multiple of `Step` between them.
  template <int Step, int Most, int Least = Step, int Count, class Meanwhile>
  TILEWELD_DEVICE void multiply(float (&sums)[Count], streamed_layer layer, stage_order order,
                                const Meanwhile& meanwhile) {
    constexpr int middle = (Least + Most) / 2 / Step * Step;
    if constexpr (Least == Most) {
      constexpr int input_step = Count == values ? Width : either_step;
      slice_product<Arithmetic, Most, Width == any_width ? unit_width : streaming_consumers * input_step> product(
          layout_, layer.slabs, consumer_);
#pragma unroll(Width == any_width ? 1 : 3)
      for (int run = 0; run < 3; ++run) {  // the own stages, those after them, and those before
        if (run == 1) stream_barriers().copies_have_come.wait(parity_);
        const int first = run == 0 ? order.own_first : order.own_end;
        const int end = run == 0 ? order.own_end : layer.stages;
        product.add_stages(run == 2 ? 0 : first, run == 2 ? order.own_first : end, at_);
      }
      meanwhile();
      product.wait();
      free_inputs();
      product.gather(sums);
    } else if (layer.slice <= middle) {
      multiply<Step, middle, Least>(sums, layer, order, meanwhile);
    } else {
      multiply<Step, Most, middle + Step>(sums, layer, order, meanwhile);
    }
  }

  const packed_network& network_;
  const stream_params& stream_;
  const stream_layout& layout_ = stream_.layout;
  any_activation<accuracy_of<Arithmetic>> activation_ = activation_of<Arithmetic>(network_);
  int rank_;
  int cluster_;
  int consumer_ = arch::warpgroup_index();
  int parity_ = 0;  // of the layers so far: each takes one phase of the two barriers of the inputs
  tile::ring_position at_;
};

template <class Arithmetic, int Width>
__global__ void __launch_bounds__(hopper_bound((streaming_consumers + 1) * warpgroup_size), 1)
    streaming_kernel(const __grid_constant__ solve_params p, const __grid_constant__ stream_params stream) {
  if constexpr (arch::has_sm90a) {
    using mlp_type = streaming_mlp<Arithmetic, Width>;
    constexpr int producer_registers = 40;
    constexpr int consumer_registers = 232;
    if (threadIdx.x == 0) mlp_type::init_barriers(p.cluster);
    prefetch(p.network.slabs, sizeof(uint4) * unit_vectors<typename Arithmetic::element> * p.network.zero_unit());
    arch::sync_cluster();

    if (arch::warpgroup_index() == streaming_consumers) {
      arch::release_registers<producer_registers>();
      if (arch::warp_index() == mlp_type::threads / warp_size && arch::elect_one()) {
        const int rank = arch::cluster_rank();
        tile::ring_position at;
        for_each_tile<warpgroup_samples>(p, p.cluster, [&](int /*first*/, int /*live*/) {
#pragma unroll 1
          for (int left = p.grid.steps * p.method.stages(); left > 0; --left) {
#pragma unroll 1
            for (int layer = 0; layer < p.network.layers; ++layer)
              stream_layer<Arithmetic::planes>(stream_barriers().weights, at, stream, layer, rank);
          }
        });
      }
      __syncwarp();
    } else {
      arch::claim_registers<consumer_registers>();
      mlp_type mlp(p.network, stream, arch::cluster_rank(), p.cluster);
      const int width = mlp.state_width();
      for_each_tile<warpgroup_samples>(p, p.cluster, [&](int first, int live) {
        solve_tile<mlp_type::threads>(mlp, p, {first, live, mlp.slice() * width, true, width / 2});
      });
    }
    arch::sync_cluster();
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
