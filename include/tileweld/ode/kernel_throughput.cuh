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
#include <tileweld/ode/tiles.cuh>
#include <tileweld/ode/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

template <class Arithmetic, class Tiles, path Path>
class warpgroup_mlp {
  using operand = typename Arithmetic::operand;
  static constexpr int planes = Arithmetic::planes;
  static constexpr int hidden = Tiles::hidden;
  static constexpr int state_depth = round_up(Tiles::state, 16);
  static_assert(hidden % 64 == 0 && hidden <= 256, "Tiles::hidden is 64, 128, 192 or 256");
  static_assert(Tiles::state == 8 || (Tiles::state % 16 == 0 && Tiles::state <= least(hidden, 128)),
                "Tiles::state is 8, 16, 32, 48, 64, 96 or 128, and at most Tiles::hidden");

  template <int Outputs, int Inputs>
  using weight_tile = tile::swizzled_tile<operand, Outputs, Inputs, Inputs % 64 == 0 ? 128 : 16>;
  using first_tile = weight_tile<hidden, state_depth>;
  using middle_tile = weight_tile<hidden, hidden>;
  using last_tile = weight_tile<Tiles::state, hidden>;

  // Shared memory, as `throughput_shared_bytes` counts it: the first, the last and the middle layers' weights, then a
  // row of biases for each layer, then a row for each warp, in which it composes the first layer's biases.
  static constexpr int last_start = planes * first_tile::bytes;
  static constexpr int middle_start = last_start + planes * last_tile::bytes;
  static constexpr int middle_bytes = planes * middle_tile::bytes;

 public:
  static constexpr bool takes_activation = true;
  static constexpr tile::accuracy level = accuracy_of<Arithmetic>;
  static constexpr int threads = Tiles::warpgroups * warpgroup_size;
  static constexpr int values = Tiles::state / 2;
  TILEWELD_DEVICE static int sample(unsigned thread, int i) {
    return tile::sum_row(static_cast<int>(thread % warpgroup_size), i);
  }
  TILEWELD_DEVICE static int feature(unsigned thread, int i) {
    return tile::sum_column(static_cast<int>(thread % 4), i);
  }

  /// The whole block calls it.
  TILEWELD_DEVICE explicit warpgroup_mlp(const packed_network& network) : network_(network) {
    const int last = network.layers - 1;
    stage_weights<first_tile>(0, 0);
    stage_weights<last_tile>(last, last_start);
    for (int layer = 1; layer < last; ++layer)
      stage_weights<middle_tile>(layer, middle_start + (layer - 1) * middle_bytes);
    for (int i = static_cast<int>(threadIdx.x); i < network.layers * hidden; i += threads) {
      const int layer = i / hidden;
      bias_row(layer)[bias_slot(i % hidden)] = (layer == last ? 1 : to_input()) * network.biases[network.first_bias[layer] + i % hidden];
    }
    if constexpr (Path == path::hopper) arch::fence_async_shared();
    __syncthreads();
  }

  template <class Activation>
  TILEWELD_DEVICE void operator()(Activation activation, const float (&x)[values], float t, const first_layer_terms<float>& terms, int live,
                                  float (&velocity)[values]) const {
    float sums[hidden / 2];
    operands<state_depth> state;
    float2 unscales = round_to_operands(state, x, 0);
    multiply<first_tile>(sums, state, 0);
    const float* biases = compose_first_biases(terms, t, activation.input_scale);
    finish(sums);
    if (__builtin_expect(terms.sample_rows != nullptr, false)) add_sample_rows(sums, unscales, terms, 0, live);

    operands<hidden> activations;
    const int last = network_.layers - 1;
#pragma unroll 1
    for (int layer = 1;; ++layer) {
      activation.visit([&](auto function) {
        add_biases(sums, {function.input_scale * unscales.x, function.input_scale * unscales.y}, biases);
#pragma unroll
        for (int i = 0; i < hidden / 2; ++i) sums[i] = function(sums[i]);
        unscales = round_to_operands(activations, sums, layer);
      });
      biases = bias_row(layer);
      take_turn();
      if (layer == last) break;
      multiply<middle_tile>(sums, activations, middle_start + (layer - 1) * middle_bytes);
      finish(sums);
    }
    multiply<last_tile>(velocity, activations, last_start);
    if constexpr (Path == path::hopper) arch::wgmma_wait<0>(velocity);
    add_biases(velocity, unscales, biases);
  }

  // Left alone, two warpgroups fall into step: both multiply, then both activate. So a pair takes turns at the tensor
  // cores. Both must then make the same number of calls.
  TILEWELD_DEVICE void set_paired(bool paired) { paired_ = paired; }
  TILEWELD_DEVICE void take_turn() const {
    if (paired_) arch::sync_threads(1 + static_cast<int>(threadIdx.x) / warpgroup_size, 2 * warpgroup_size);
  }
  TILEWELD_DEVICE void pass_turn() const {
    if (paired_) arch::arrive_threads(2 - static_cast<int>(threadIdx.x) / warpgroup_size, 2 * warpgroup_size);
  }

 private:
  template <int Depth>
  using operands = std::uint32_t[Depth / 16][planes][4];

  TILEWELD_DEVICE float to_input() const { return input_scale<accuracy_of<Arithmetic>>(network_.function); }

  TILEWELD_DEVICE float* bias_row(int row) const {
    return reinterpret_cast<float*>(arch::dynamic_shared() + middle_start + (network_.layers - 2) * middle_bytes) +
           row * hidden;
  }

  /// A warp moves one unit at a time, from fragment order to the tile's.
  template <class Tile>
  TILEWELD_DEVICE void stage_weights(int layer, int start) const {
    constexpr unsigned across = ceil_div(Tile::columns, unit_width);
    constexpr int fragments = planes * unit_fragments;
    const padded_layer units(network_, layer);
    const int lane = arch::lane_index();
#pragma unroll 2
    for (unsigned i = threadIdx.x / warp_size; i < ceil_div(Tile::rows, unit_width) * across;
         i += threads / warp_size) {
      const auto unit_row = static_cast<int>(i / across);
      const auto unit_column = static_cast<int>(i % across);
      const uint4* from = lane_of_unit<typename Arithmetic::element>(network_, units.unit(unit_row, unit_column));
      uint4 loaded[fragments];
#pragma unroll
      for (int j = 0; j < fragments; ++j) loaded[j] = __ldg(from + j * warp_size);
#pragma unroll
      for (int j = 0; j < 4 * fragments; ++j) {
        const std::uint32_t words[] = {loaded[j / 4].x, loaded[j / 4].y, loaded[j / 4].z, loaded[j / 4].w};
        const unit_position at = position_in_unit(j / 4 % unit_fragments, lane, j % 4);
        const int row = unit_row * unit_width + at.output;
        const int column = unit_column * unit_width + at.input;
        if (row >= Tile::rows || column >= Tile::columns) continue;
        unsigned char* plane = arch::dynamic_shared() + start + j / 4 / unit_fragments * Tile::bytes;
        *reinterpret_cast<std::uint32_t*>(plane + Tile::offset(row, column)) = words[j % 4];
      }
    }
  }

  /// Here and below, units of the padding take some real unit's terms: the next layer's weights for them are zero.
  TILEWELD_DEVICE const float* compose_first_biases(const first_layer_terms<float>& terms, float t, float scale) const {
    float* row = bias_row(network_.layers + static_cast<int>(threadIdx.x / warp_size));
    float2 biases[hidden / 64];
#pragma unroll
    for (int i = 0; i < hidden / 64; ++i)
      biases[i] = first_biases(terms, t, least(64 * i + 2 * arch::lane_index(), terms.pitch - 2), scale);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < hidden / 64; ++i)
      *reinterpret_cast<float2*>(row + 64 * i + bias_slot(2 * arch::lane_index())) = biases[i];
    __syncwarp();
    return row;
  }

  /// Returns what unscales `layer`'s sums.
  template <int Blocks, int Count>
  TILEWELD_DEVICE float2 round_to_operands(std::uint32_t (&a)[Blocks][planes][4], const float (&inputs)[Count], int layer) const {
    float2 scales{1, 1};
    if constexpr (Arithmetic::scaled) scales = scales_for(__bfloat1622float2(sample_peaks(inputs)));
#pragma unroll
    for (int block = 0; block < Blocks; ++block) round_block<Arithmetic>(a[block], inputs, block, scales);
    return Arithmetic::scaled ? inverses_of(scales, __ldg(network_.unscales + layer)) : scales;
  }

  /// Starts sums = a W^T. Split operands take three passes, the small cross terms first.
  template <class Tile, int Count, int Blocks>
  TILEWELD_DEVICE static void multiply(float (&sums)[Count], std::uint32_t (&a)[Blocks][planes][4], int start) {
    constexpr int passes = Arithmetic::split ? 3 : 1;
    const std::uint32_t weights = arch::shared_address(arch::dynamic_shared()) + start;
    if constexpr (Path == path::hopper) {
      arch::wgmma_fence(a);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
#pragma unroll
    for (int pass = passes - 1; pass >= 0; --pass) {
#pragma unroll
      for (int k = 0; k < Blocks; ++k) {
        const std::uint32_t (&inputs)[4] = a[k][pass % 2];
        if constexpr (Path == path::hopper) {
          const std::uint64_t b = tile::advance(Tile::k_major(weights, 0, 16 * k), pass / 2 * Tile::bytes);
          arch::wgmma<operand>(sums, inputs, b, pass != passes - 1 || k != 0);
        } else {
          const int lane = arch::lane_index();
          const std::uint32_t row =
              weights + pass / 2 * Tile::bytes + Tile::offset(lane % 8, 16 * k + lane / 8 % 2 * 8);
#pragma unroll
          for (int i = 0; i < Count; i += 4) {
            std::uint32_t b[2];
            arch::load_matrices(b, row + 2 * i * Tile::swizzle_bytes);
            arch::mma<operand>(reinterpret_cast<float (&)[4]>(sums[i]), inputs, b[0], b[1]);
          }
        }
      }
    }
    if constexpr (Path == path::hopper) arch::wgmma_commit();
  }

  TILEWELD_DEVICE void finish(float (&sums)[hidden / 2]) const {
    pass_turn();
    if constexpr (Path == path::hopper) arch::wgmma_wait<0>(sums);
  }

  const packed_network& network_;
  bool paired_ = false;
};

template <class Arithmetic, class Tiles, path Path>
__global__ void __launch_bounds__(Tiles::warpgroups* warpgroup_size, 1)
    throughput_kernel(const __grid_constant__ solve_params p) {
  if constexpr (Path == path::hopper ? arch::has_sm90a : arch::has_sm80) {
    using mlp_type = warpgroup_mlp<Arithmetic, Tiles, Path>;
    mlp_type mlp(p.network);
    // Tiles go round the blocks first, so that a batch that does not fill the card still uses all of it.
    const auto batch = static_cast<int>(p.x.extent(0));
    const int round = static_cast<int>(gridDim.x) * warpgroup_samples;
    const int warpgroup = arch::warpgroup_index();
#pragma unroll 1
    for (int base = static_cast<int>(blockIdx.x) * warpgroup_samples; base + warpgroup * round < batch;
         base += Tiles::warpgroups * round) {
      const int first = base + warpgroup * round;
      mlp.set_paired(Tiles::warpgroups == 2 && Path == path::hopper && base + round < batch);
      if (warpgroup == 1) mlp.take_turn();
      solve_tile<mlp_type::threads>(mlp, p, {first, least(batch - first, warpgroup_samples)});
      mlp.pass_turn();
      if (warpgroup == 0) mlp.take_turn();
    }
  }
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
