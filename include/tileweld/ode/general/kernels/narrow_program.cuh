// A narrow network as a list of passes, and the ring that brings their weights.
#pragma once

#include <tileweld/arch/tma.cuh>
#include <tileweld/ode/general/kernels/rows.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/tile/vector.cuh>

#include <utility>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

/// Up to a narrow width of a matrix's outputs and inputs.
struct narrow_product {
  const uint4* slabs;
  int chunks;
  const float* unscales;
  const float* biases;
};

/// A row's `kept` values are those that an earlier pass left in shared memory.
struct narrow_pass {
  narrow_product linear;
  narrow_product time_bias;    // without chunks if there is none
  const float* part_unscales;  // of a part of the inputs, whose sums are added to the kept ones; or null
  const float* norm;           // its weights, its biases, and which outputs exist; or null
  const float* factors;        // of the next pass's inputs; null after a part that is not the last
  float share;                 // of an output in the norm's means
  bool reads_inputs;           // of the network, and not the outputs of the pass before
  bool adds_kept;              // to a part's sums, or else as a skip
  bool keeps;
};

/// A hidden layer is a pass. A wider first layer goes in parts, each followed by the second layer's product with it.
/// The output layer comes after the passes.
struct narrow_program {
  explicit narrow_program(const packed_network<float>& network)
      : input_factors(network.layer[0].linear.factors),
        last(network.layer[network.layers - 1].linear),
        function(network.function.kind),
        epsilon(network.epsilon) {
    const packed_matrix<float>& first = network.layer[0].linear;
    const int parts = first.pitch() / first.slab_outputs;
    for (int part = 0; part < parts; ++part) {
      add(network, 0, part, 0).reads_inputs = true;
      if (network.layers == 2) return;
      narrow_pass& second = add(network, 1, 0, part);
      if (parts == 1) break;
      // `exists` is a row of ones.
      second.part_unscales =
          std::exchange(second.linear.unscales, network.layer[1].linear.constant(output_constant::exists));
      second.adds_kept = part > 0;
      if (part + 1 < parts) second.factors = nullptr, second.time_bias.chunks = 0;
    }
    for (int index = 2; index + 1 < network.layers; ++index) add(network, index, 0, 0);
  }

  narrow_pass passes[max_layers - 1 + 2 * (most_first_parts - 1)] = {};
  int count = 0;
  bool has_time_biases = false;
  const float* input_factors;
  packed_matrix<float> last;
  activation_form function;
  float epsilon;

 private:
  static narrow_product part_of(const packed_matrix<float>& matrix, int output_part, int input_part) {
    if (matrix.outputs == 0) return {};
    const int width = matrix.slab_outputs;
    const int first_chunk = input_part * width / slab_depth;
    return {matrix.operands +
                (output_part * matrix.chunks + first_chunk) * slab_bytes(width) / std::size_t{tile::vector_bytes},
            least(matrix.chunks - first_chunk, width / slab_depth),
            matrix.constant(output_constant::unscale) + output_part * width,
            matrix.constant(output_constant::bias) + output_part * width};
  }

  narrow_pass& add(const packed_network<float>& network, int index, int output_part, int input_part) {
    const auto& [linear, time_bias, parts] = network.layer[index];
    has_time_biases = has_time_biases || parts.time_bias;
    const packed_layer<float>& next = network.layer[index + 1];
    return passes[count++] = {part_of(linear, output_part, input_part),
                              part_of(time_bias, 0, 0),
                              nullptr,
                              parts.norm ? linear.constant(output_constant::norm_weight) : nullptr,
                              next.linear.factors + output_part * linear.slab_outputs,
                              1 / static_cast<float>(linear.outputs),
                              false,
                              parts.skip,
                              next.parts.skip};
  }
};

/// A stage is a product's slab, or all slabs of 16 of the last layer's outputs. Nobody knows beforehand how many
/// evaluations a solve takes, so the feeder goes round the program until the ring is closed.
template <int Width>
class slab_ring {
  struct barriers {
    tile::ring<ring_slabs> ring;
    bool is_closed;
  };
  static_assert(sizeof(barriers) <= layout::barrier_bytes);

 public:
  /// By the whole block.
  TILEWELD_DEVICE explicit slab_ring(const layout& memory) : shared_(*shared<barriers>(memory.barriers)) {
    if (threadIdx.x == 0) {
      shared_.is_closed = false;
      shared_.ring.init(1, threads / warp_size);
    }
    __syncthreads();
  }

  TILEWELD_DEVICE void feed(const narrow_program& program) {
    const auto load = [&](const uint4* from, int stages, int bytes) {
#pragma unroll 1
      for (; stages > 0; --stages, from += bytes / std::size_t{tile::vector_bytes}, at_.advance(ring_slabs)) {
        shared_.ring.wait_until_free(at_);
        if (shared_.is_closed) return false;
        arch::bulk_load(address(), from, bytes, shared_.ring.acquire(at_, bytes));
      }
      return true;
    };
    do {
#pragma unroll 1
      for (int i = 0; i < 2 * program.count; ++i) {
        const narrow_product& product = i % 2 == 0 ? program.passes[i / 2].linear : program.passes[i / 2].time_bias;
        if (!load(product.slabs, product.chunks, slab_bytes(Width))) return;
      }
    } while (load(program.last.operands, program.last.tiles, program.last.chunks * slab_bytes(tile_outputs)));
  }

  /// Waits for the next stage, and gives its address.
  TILEWELD_DEVICE std::uint32_t take() {
    shared_.ring.wait(at_);
    const std::uint32_t stage = address();
    at_.advance(ring_slabs);
    return stage;
  }

  /// Of the oldest stage that the warp has taken, once all but `Pending` groups of products have ended.
  template <int Pending>
  TILEWELD_DEVICE void release() {
    shared_.ring.template release_after_wgmma<Pending>({oldest_, 0});
    oldest_ = oldest_ + 1 == ring_slabs ? 0 : oldest_ + 1;
  }

  /// By all that solve. Once the ring is full, no load is in flight and the feeder waits for the oldest stage.
  TILEWELD_DEVICE void close() {
#pragma unroll 1
    for (int i = 0; i < ring_slabs; ++i) take();
    if (threadIdx.x == 0) shared_.is_closed = true;
    __syncwarp();
    release<0>();
  }

 private:
  TILEWELD_DEVICE std::uint32_t address() const {
    return arch::shared_address(arch::dynamic_shared()) + at_.stage * slab_bytes(Width);
  }

  barriers& shared_;
  tile::ring_position at_;
  int oldest_ = 0;
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
