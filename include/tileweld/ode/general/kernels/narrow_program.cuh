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

/// The table that shared_terms.cuh fills. An evaluation has a row for each hidden layer's time bias, and then the
/// second layer's biases.
struct shared_terms {
  TILEWELD_DEVICE float* row(int evaluation, int index, int width) const {
    return table + (evaluation * layers + index) * width;
  }

  /// The parts of the first layer that each sample must compute. The biases in the table stand for the others.
  TILEWELD_DEVICE int stateful_parts(int width) const { return greatest(ceil_div(*stateful_outputs, width), 1); }

  float* table = nullptr;                 // null where the samples do not share the time
  const int* stateful_outputs = nullptr;  // null where all parts are computed
  int layers = 0;
  int time_features = 0;
};

/// A row's `kept` values are those that an earlier pass left in shared memory.
struct narrow_pass {
  narrow_product linear;
  narrow_product time_bias;    // without chunks if there is none
  const float* part_unscales;  // of a part of the inputs, whose sums are added to the kept ones; or null
  const float* norm;           // its weights, its biases, and which outputs exist; or null
  const float* factors;        // of the next pass's inputs; null after a part that is not the last
  float share;                 // of an output in the norm's means
  int tabled_time_bias;        // its row of the shared terms, in the place of the product; or -1
  bool reads_inputs;           // of the network, and not the outputs of the pass before
  bool skips;
  bool keeps;
};

/// A hidden layer is a pass. A wider first layer goes in parts, each followed by the second layer's product with it,
/// from the last part down. The output layer comes after the passes.
struct narrow_program {
  narrow_program(const packed_network<float>& network, const shared_terms& tabled)
      : parts(network.layer[0].linear.pitch() / network.layer[0].linear.slab_outputs),
        terms(tabled),
        input_factors(network.layer[0].linear.factors),
        last(network.layer[network.layers - 1].linear),
        function(network.function.kind),
        epsilon(network.epsilon) {
    for (int part = parts - 1; part >= 0; --part) {
      add(network, 0, part, 0).reads_inputs = true;
      if (network.layers == 2) return;
      narrow_pass& second = add(network, 1, 0, part);
      if (parts == 1) break;
      // `exists` is a row of ones.
      second.part_unscales =
          std::exchange(second.linear.unscales, network.layer[1].linear.constant(output_constant::exists));
      if (part > 0) second.factors = nullptr, second.time_bias.chunks = 0, second.tabled_time_bias = -1;
    }
    for (int index = 2; index + 1 < network.layers; ++index) add(network, index, 0, 0);
  }

  /// Those before it are of parts that the shared terms stand for.
  TILEWELD_DEVICE int first_pass(int width) const {
    return terms.stateful_outputs == nullptr ? 0 : 2 * (parts - terms.stateful_parts(width));
  }

  narrow_pass passes[max_layers - 1 + 2 * (most_first_parts - 1)] = {};
  int count = 0;
  int parts;
  bool has_time_biases = false;  // that are products
  shared_terms terms;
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
    const auto& [linear, time_bias, has] = network.layer[index];
    const bool is_tabled = has.time_bias && terms.table != nullptr;
    has_time_biases = has_time_biases || (has.time_bias && !is_tabled);
    const packed_layer<float>& next = network.layer[index + 1];
    return passes[count++] = {part_of(linear, output_part, input_part),
                              is_tabled ? narrow_product{} : part_of(time_bias, 0, 0),
                              nullptr,
                              has.norm ? linear.constant(output_constant::norm_weight) : nullptr,
                              next.linear.factors + output_part * linear.slab_outputs,
                              1 / static_cast<float>(linear.outputs),
                              is_tabled ? index : -1,
                              false,
                              has.skip,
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
    const int first = program.first_pass(Width);
    do {
#pragma unroll 1
      for (int i = 2 * first; i < 2 * program.count; ++i) {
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
