// The kernel for large batches.
//
// A persistent block keeps all weights in shared memory. Each warpgroup takes 64 samples through the whole solve, 16 in
// each warp, and nothing but weights and biases is read on the way: a layer's sums already lie in the lanes that need
// them as the next layer's A operand.
//
//   x, float --round--> A [64, state] x W0 --> sums --activate, round--> A [64, hidden] x W1 ... --> velocity
//   ^------------------------------------------- x += dt velocity ------------------------------------'
//
// While one warpgroup activates, another multiplies. The two paths differ in `multiply` alone: wgmma, or mma.sync.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/kernels/fast_silu.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/ode/kernels/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic, class Tiles, path Path>
class warpgroup_mlp {
  using operand = typename Arithmetic::operand;
  static constexpr int planes = Arithmetic::planes;
  static constexpr int hidden = Tiles::hidden;
  static constexpr int warps = warpgroup_size / warp_size;
  static constexpr int state_depth = round_up(Tiles::state, slab_depth);
  // Split weights of 112 are the widest of which four middle layers fit in shared memory.
  static_assert((hidden % 64 == 0 && hidden <= 256) || (Arithmetic::split && (hidden == 96 || hidden == 112)),
                "Tiles::hidden is 64, 128, 192 or 256");
  static_assert(Tiles::state == 8 || (Tiles::state % 16 == 0 && Tiles::state <= least(hidden, 128)),
                "Tiles::state is 8, 16, 32, 48, 64, 96 or 128, and at most Tiles::hidden");
  static constexpr throughput_layout layout{planes, Tiles::state, hidden, Tiles::warpgroups};
  // Its sums, operands and state leave a thread a dozen registers.
  static constexpr bool is_crowded = hidden > 128 || layout.parked_values > 0;

 public:
  static constexpr bool takes_activation = true;
  // The widest tiles have no registers for the choice, and hide most of the scaling behind their products.
  static constexpr bool scales_on_request = Arithmetic::scaled && !Arithmetic::scaled_weights && hidden < 256;
  static constexpr bool may_repeat = scales_on_request;
  using arithmetic = Arithmetic;
  using first_silu = scaled_silu<tile::accuracy::fast>;
  static constexpr bool takes_turns = Tiles::warpgroups == 2 && Path == path::hopper;
  static constexpr int threads = Tiles::warpgroups * warpgroup_size;
  static constexpr int values = Tiles::state / 2;
  static constexpr bool parks = layout.parked_values > 0;
  static constexpr int sample_lanes = 4;
  TILEWELD_DEVICE static constexpr int sample(unsigned thread, int i) {
    return tile::sum_row(static_cast<int>(thread % warpgroup_size), i);
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return tile::sum_column(static_cast<int>(thread % 4), i);
  }

  /// The whole block calls it.
  TILEWELD_DEVICE explicit warpgroup_mlp(const packed_network& network) : network_(network) {
    const int last = network.layers - 1;
    stage_weights<hidden, state_depth>(0, layout.first);
    stage_weights<Tiles::state, hidden>(last, layout.last);
#pragma unroll 1
    for (int layer = 1; layer < last; ++layer) stage_weights<hidden, hidden>(layer, middle_start(layer));
    arch::commit_copies();
    const float input_scale = activation_of<Arithmetic>(network).input_scale();
    for (unsigned i = threadIdx.x + hidden; i < static_cast<unsigned>(network.layers * hidden); i += threads) {
      const auto layer = static_cast<int>(i / hidden);
      const auto column = static_cast<int>(i % hidden);
      const float scale = layer == last ? 1 : input_scale;
      bias_row(layer)[bias_slot(column)] = scale * network.biases[network.first_bias[layer] + column];
    }
    arch::wait_for_copies();
    if constexpr (Path == path::hopper) arch::fence_async_shared();
    __syncthreads();
  }

  template <class Activation>
  TILEWELD_DEVICE void operator()(Activation activation, const float (&x)[values], float t,
                                  const first_layer_terms<float>& terms, int live, float (&velocity)[values]) const {
    const bool uneven = activation.traits.uneven;
#pragma unroll
    for (int i = 0; i < values; ++i) velocity[i] = x[i];
    operands<state_depth> state;
    float2 unscales = round_to_operands(state, velocity, 0, uneven);
    product<hidden> parts;
    float (&sums)[hidden / 2] = parts[0];
    multiply(parts, state, layout.first);
    pass_turn();
    const float* biases = compose_first_biases(terms, t, activation.input_scale);
    finish(parts, 0, uneven);
    if (__builtin_expect(terms.sample_rows != nullptr, false)) {
      add_sample_rows(sums, unscales, terms, 0, live);
      unscales = {1, 1};
    }

    operands<hidden> activations;
#pragma unroll 1
    for (int layer = 1;; ++layer) {
      const float2 factors{activation.input_scale * unscales.x, activation.input_scale * unscales.y};
      unscales = activate_to_operands(activations, sums, factors, biases, layer, activation);
      biases = bias_row(layer);
      take_turn();
      if (layer == network_.layers - 1) break;
      multiply(parts, activations, middle_start(layer));
      pass_turn();
      finish(parts, layer, uneven);
    }
    product<Tiles::state> last;
    multiply(last, activations, layout.last);
    finish(last, network_.layers - 1, uneven);
#pragma unroll
    for (int i = 0; i < values; ++i) velocity[i] = last[0][i];
    add_biases(velocity, unscales, biases);
  }

  // Left alone, two warpgroups fall into step: both multiply, then both activate. So a pair takes turns at the tensor
  // cores. Both must then make the same number of calls, so a tile's second solve keeps the turn throughout.
  TILEWELD_DEVICE void set_paired(bool paired) { paired_ = takes_turns && paired; }
  TILEWELD_DEVICE void take_turn() const {
    if (paired_ && !repeats()) arch::sync_threads(1 + static_cast<int>(threadIdx.x / warpgroup_size), threads);
  }
  TILEWELD_DEVICE void pass_turn() const {
    if (paired_ && !repeats()) arch::arrive_threads(2 - static_cast<int>(threadIdx.x / warpgroup_size), threads);
  }

  /// The whole warpgroup calls it. The warps vote through their rows of first biases.
  TILEWELD_DEVICE void repeat_for(sample_set left) {
    constexpr int first_free_barrier = 3;
    const int group = arch::warpgroup_index();
    __syncwarp();
    if (arch::lane_index() == 0) unsolved_word() = left;
    repeats_ = any_of_warps<warps>(left != 0, bias_row(max_layers + group * warps), hidden, first_free_barrier + group);
  }
  TILEWELD_DEVICE sample_set unsolved() const { return repeats() ? unsolved_word() : all_lanes; }
  TILEWELD_DEVICE bool repeats() const { return may_repeat && repeats_ != 0; }
  TILEWELD_DEVICE bool scaled() const { return scales_on_request ? repeats() : Arithmetic::scaled; }

  TILEWELD_DEVICE static void park(const float (&x)[values]) {
#pragma unroll
    for (int i = 0; i < layout.parked_values; ++i) parking()[i * threads] = x[i];
  }
  TILEWELD_DEVICE static void unpark(float (&x)[values]) {
#pragma unroll
    for (int i = 0; i < layout.parked_values; ++i) x[i] = parking()[i * threads];
  }

 private:
  static constexpr bool always_scales = Arithmetic::scaled && !scales_on_request;
  /// The sums that pass through the fast SiLU together. Without scales they need nothing from each other, and parts
  /// take fewer registers. As a local constant in an array's bound, it would crash CUDA 12.1.
  static constexpr int silu_part = always_scales ? hidden / 2 : hidden == 256 ? 64 : all_unrolled;

  template <int Depth>
  using operands = std::uint32_t[Depth / slab_depth][planes][4];

  /// The sums of the high planes, and then those of a high plane with a low one.
  template <int Outputs>
  using product = float[planes][Outputs / 2];

  TILEWELD_DEVICE static int middle_start(int layer) { return layout.middle + (layer - 1) * layout.middle_bytes; }

  TILEWELD_DEVICE static float* bias_row(int row) {
    return reinterpret_cast<float*>(arch::dynamic_shared() + layout.biases) + row * hidden;
  }

  TILEWELD_DEVICE static float* parking() {
    return reinterpret_cast<float*>(arch::dynamic_shared() + layout.parked) + arch::fresh_thread_index();
  }

  /// The warp's, in the row that the first layer does not use: there is no register for it.
  TILEWELD_DEVICE static sample_set& unsolved_word() {
    return reinterpret_cast<sample_set*>(bias_row(0))[arch::fresh_thread_index() / warp_size];
  }

  /// Starts to copy a layer's slabs, cut or padded with zeros to this size.
  template <int Outputs, int Inputs>
  TILEWELD_DEVICE void stage_weights(int layer, int start) const {
    using element = typename Arithmetic::element;
    constexpr unsigned vectors = Outputs * slab_row_bytes / sizeof(uint4);
    const auto stored_vectors =
        static_cast<unsigned>(network_.blocks[layer + 1] * unit_width * slab_row_bytes / sizeof(uint4));
    const auto slabs = static_cast<unsigned>(network_.blocks[layer] * planes * unit_width / slab_depth);
    const uint4* from = network_.slabs + network_.first_unit[layer] * unit_vectors<element>;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < Inputs / slab_depth * planes * vectors; i += threads) {
      const bool stored = i / vectors < slabs && i % vectors < stored_vectors;
      const unsigned slab = i / vectors * (stored_planes<element> / planes);
      arch::copy_async(arch::shared_address(arch::dynamic_shared()) + start + i * sizeof(uint4),
                       from + (stored ? slab * stored_vectors + i % vectors : 0), stored ? sizeof(uint4) : 0);
    }
  }

  /// Units of the padding take some real unit's terms: the next layer's weights for them are zero.
  TILEWELD_DEVICE const float* compose_first_biases(const first_layer_terms<float>& terms, float t, float scale) const {
    // Crowded tiles have no registers to keep these addresses in.
    const int thread = is_crowded ? static_cast<int>(computed_here(threadIdx.x)) : static_cast<int>(threadIdx.x);
    float* row = bias_row(max_layers + (is_crowded ? arch::warp_index() : warp_));
    const int column = 2 * (thread & (warp_size - 1));
    constexpr int runs = ceil_div(hidden, 64);
    float2 biases[runs];
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      biases[i] = first_biases(terms, t, least(64 * i + column, terms.pitch - 2), scale);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      if (hidden % 64 == 0 || 64 * i + column < hidden)
        *reinterpret_cast<float2*>(row + 64 * i + bias_slot(column)) = biases[i];
    }
    __syncwarp();
    return row;
  }

  /// Overwrites `inputs`, and returns what unscales `layer`'s sums.
  template <int Blocks, int Count>
  TILEWELD_DEVICE float2 round_to_operands(std::uint32_t (&a)[Blocks][planes][4], float (&inputs)[Count], int layer,
                                           bool uneven) const {
    const auto round = [&](float2 scales) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) round_block<Arithmetic>(a[block], inputs, block, scales);
    };
    if (uneven) scale_features(inputs, network_.column_factors(layer));
    // Ahead of the branch, the rounding hides behind the activations. Only narrow tiles have the registers for that.
    constexpr bool rounds_early = scales_on_request && hidden == 64;
    if constexpr (rounds_early) round({1, 1});
    if (__builtin_expect(!scaled(), true)) {
      if constexpr (!rounds_early) round({1, 1});
      return {1, 1};
    }
    const float2 scales = scales_for(__bfloat1622float2(amaxes_over_lanes<1, 4>(lane_amaxes(inputs))));
    round(scales);
    return unscales_of<Arithmetic>(scales, network_, layer);
  }

  /// The same for the activations of `sums` * `factors` + `biases`.
  template <class Activation>
  TILEWELD_DEVICE float2 activate_to_operands(operands<hidden>& a, float (&sums)[hidden / 2], float2 factors,
                                              const float* biases, int layer, Activation activation) const {
    mark_overflow<warpgroup_mlp, Activation>(sums[0], sums[2]);
    add_biases_and_activate(sums, factors, biases, activation);
    return round_to_operands(a, sums, layer, activation.traits.uneven);
  }

  TILEWELD_DEVICE float2 activate_to_operands(operands<hidden>& a, float (&sums)[hidden / 2], float2 factors,
                                              const float* biases, int layer,
                                              plain_silu<tile::accuracy::fast> /*silu*/) const {
    const float unscale = weight_unscale<Arithmetic>(network_, layer);
    float2 scales;
#pragma unroll
    for (int first = 0; first < hidden / 2; first += silu_part) {
      auto& part = reinterpret_cast<float (&)[silu_part]>(sums[first]);
      add_biases(part, factors, biases + 2 * first);
      scales =
          silu_to_operands<Arithmetic, always_scales>(reinterpret_cast<operands<2 * silu_part>&>(a[first / 8]), part);
    }
    return inverses_of(scales, unscale);
  }

  /// Starts sums = a W^T. Split operands take three passes.
  template <int Count, int Blocks>
  TILEWELD_DEVICE static void multiply(float (&sums)[planes][Count], std::uint32_t (&a)[Blocks][planes][4], int start) {
    constexpr int passes = Arithmetic::split ? 3 : 1;
    constexpr int slab_bytes = 2 * Count * slab_row_bytes;
    const std::uint32_t weights = arch::shared_address(arch::dynamic_shared()) + start;
    if constexpr (Path == path::hopper) {
      arch::wgmma_fence(a);
    } else {
#pragma unroll
      for (int i = 0; i < planes * Count; ++i) sums[i / Count][i % Count] = 0;
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      float (&to)[Count] = sums[least(pass, 1)];
#pragma unroll
      for (int k = 0; k < Blocks; ++k) {
        const std::uint32_t (&inputs)[4] = a[k][pass % 2];
        const int slab = (k * planes + pass / 2) * slab_bytes;
        if constexpr (Path == path::hopper) {
          arch::wgmma<operand>(to, inputs, tile::advance(slab_descriptor(weights), slab), pass == 2 || k != 0);
        } else {
          const std::uint32_t row =
              weights + slab + offset_in_slab(arch::lane_index() % 8, arch::lane_index() / 8 % 2 * 8);
#pragma unroll
          for (int i = 0; i < Count; i += 4) {
            std::uint32_t b[2];
            arch::load_matrices(b, row + offset_in_slab(2 * i, 0));
            arch::mma<operand>(reinterpret_cast<float (&)[4]>(to[i]), inputs, b[0], b[1]);
          }
        }
      }
    }
    if constexpr (Path == path::hopper) arch::wgmma_commit();
  }

  /// Leaves the whole sums in the first part.
  template <int Count>
  TILEWELD_DEVICE void finish(float (&parts)[planes][Count], int layer, bool uneven) const {
    if constexpr (Path == path::hopper) {
      arch::wgmma_wait<0>(parts[0]);
      if constexpr (Arithmetic::split) arch::pin(parts[1]);
    }
    if constexpr (Arithmetic::split) add_cross_terms(parts[0], parts[1]);
    if (uneven) scale_features(parts[0], network_.row_factors(layer));
  }

  const packed_network& network_;
  int warp_ = arch::warp_index();
  bool paired_ = false;
  unsigned repeats_ = 0;
};

template <class Arithmetic, class Tiles, path Path>
__global__ void __launch_bounds__(hopper_bound(Tiles::warpgroups* warpgroup_size, Path == path::hopper), 1)
    throughput_kernel(const __grid_constant__ solve_params p) {
  if constexpr (Path == path::hopper ? arch::has_sm90a : arch::has_sm80) {
    using mlp_type = warpgroup_mlp<Arithmetic, Tiles, Path>;
    mlp_type mlp(p.network);
    // Tiles go round the blocks first, so that a batch that does not fill the card still uses all of it.
    const auto batch = static_cast<int>(p.x.extent(0));
    const int round = static_cast<int>(gridDim.x) * warpgroup_samples;
    const int warpgroup = arch::warpgroup_index();
#pragma unroll 1
    for (int first = static_cast<int>(blockIdx.x) * warpgroup_samples + warpgroup * round; first < batch;
         first += Tiles::warpgroups * round) {
      mlp.set_paired(warpgroup == 1 || first + round < batch);
      if (warpgroup == 1) mlp.take_turn();
      solve_tile<mlp_type::threads, mlp_type::parks>(mlp, p, {first, least(batch - first, warpgroup_samples)});
      mlp.pass_turn();
      if (warpgroup == 0) mlp.take_turn();
    }
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
