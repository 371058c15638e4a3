// The fused kernel for gradients of float with all their bits, which stage.cuh outlines. Hopper.
//
// Floats leave shared memory no room for the weights, which stream from L2 into registers, and `wgmma` cannot transpose
// them, so the weights' gradients take `mma`. Nothing is scaled: both multiply tf32, and one product in bf16 adds both
// cross terms. They are 2^-11 of the result, so its 8 bits do:
//
//     a b = high(a) high(b) + (low(a), a) . (b, low(b))
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/triangle/backward/kernels/float_piece.cuh>
#include <tileweld/triangle/kernels/operand.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

inline constexpr int tf32_depth = 8;

/// One stage's weights as A operands, in the order of their use. A thread's two rows are neighbouring channels.
struct stage_fragments {
  static constexpr int bands = fused_width / band_rows;
  static constexpr int steps = fused_width / tf32_depth;

  float4 items[2][bands][2][steps][warpgroup_size];  // [plain, transposed][band][gate, value]
};

/// Block (step, band and layer and transposition, stage), of one warpgroup.
template <class Fragments>
__global__ void __launch_bounds__(warpgroup_size) pack_fragments(const __grid_constant__ packing<Fragments> job) {
  if constexpr (arch::has_sm90a) {
    const unsigned turn = blockIdx.y % 2;
    const unsigned band = blockIdx.y / 2 % Fragments::bands;
    const unsigned is_transposed = blockIdx.y / 2 / Fragments::bands;
    const view<const float, 2>& weight = job.weights[blockIdx.z][1 - turn];
    const auto element = [&](int i) {
      const auto m = static_cast<int>(band * band_rows + threadIdx.x / 4 * 2) + i % 2;
      const auto k = static_cast<int>(blockIdx.x * tf32_depth + threadIdx.x % 4) + i / 2 * 4;
      const int row = is_transposed ? k : m;
      const int column = is_transposed ? m : k;
      return row < weight.extent(0) && column < weight.extent(1) ? weight(row, column) : 0;
    };
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    job.to[blockIdx.z].items[is_transposed][band][turn][blockIdx.x][threadIdx.x] = {element(0), element(1), element(2),
                                                                                    element(3)};
  }
}

struct split_stage : float_stage<float> {
  const stage_fragments* weights;
};

/// Rows are positions, so it is the B operand of a sum over channels.
using float_piece = shared_piece<float, false>;

struct split_storage {
  using pieces = unsigned char[2][float_piece::bytes];

  pieces inputs;    // u and x
  pieces d_layers;  // the incoming gradient, then the layers', then the inputs'
  pieces crossed;   // of the inputs, then of the layers' gradients
};

/// A float as an operand: its high part, and its word for the cross terms.
template <bool IsA>
TILEWELD_DEVICE tile::halves as_operand(float x) {
  // The tensor cores ignore the last 13 bits, so a B in shared memory is its own high part.
  constexpr std::uint32_t tf32_bits = 0xffffe000;
  const std::uint32_t high = IsA ? arch::pack_tf32<false>(x) : __float_as_uint(x);
  const float low = x - __uint_as_float(IsA ? high : high & tf32_bits);
  return {high, IsA ? arch::pack<__nv_bfloat16>(low, x) : arch::pack<__nv_bfloat16>(x, low)};
}

template <bool IsLast>
class split_block {
  using layout = tile::swizzled_tile<float, fused_positions, fused_width>;
  using sums = float[fused_positions / 2];
  using stream = weight_stream<stage_traits<operand, false, fused_positions, true>>;
  static constexpr int value = 0;
  static constexpr int gate = 1;
  static constexpr int side = 64;  // of a warp's square of one weight's gradient

 public:
  TILEWELD_DEVICE explicit split_block(const split_stage& job)
      : job_(job), shared_(*arch::dynamic_shared<split_storage>()) {}

  TILEWELD_DEVICE void run() {
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < job_.order.count; number += gridDim.x) {
      const float2 spreads = take_inputs(own_position(job_, number));
      if (number + gridDim.x < job_.order.count) prefetch(number + gridDim.x);
      through_gate();
      through_layers();
      through_norms(own_position(job_, number), spreads);
    }
    finish();
  }

 private:
  TILEWELD_DEVICE static constexpr int input_of(int layer) { return IsLast ? layer : gate; }
  TILEWELD_DEVICE static int own_channel() { return arch::fresh_thread_index() / 4 * 2; }

  /// Each thread calls one line of each tensor to L2.
  TILEWELD_DEVICE void prefetch(unsigned number) const {
    const piece_place at = job_.order.locate(number);
    const int thread = arch::fresh_thread_index();
    prefetch_pairs(job_.z, at);
    if constexpr (IsLast) {
      prefetch_pairs(job_.d_out, at);
    } else {
      prefetch_pairs(job_.d_z, at);
    }
    prefetch_line(job_.planes, at.entry, thread / 2, at.row, at.column + thread % 2 * line_floats);
  }

  /// Makes neighbouring channels part of a B operand.
  template <int Count>
  TILEWELD_DEVICE void write_operand(const split_storage::pieces& to, int which, std::uint32_t own, int position,
                                     int channel, const float (&values)[Count]) const {
    float crossed[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) crossed[i] = __uint_as_float(as_operand<false>(values[i]).low);
    tile::store_vector(float_piece(to[which]).at(own, position, channel), values);
    tile::store_vector(float_piece(shared_.crossed[which]).at(own, position, channel), crossed);
  }

  TILEWELD_DEVICE void write_input(int which, const position_floats& own) const {
    const std::uint32_t first = float_piece::offset(own.position(), own.channel());
#pragma unroll
    for (int i = 0; i < own.runs; ++i) write_operand(shared_.inputs, which, first, 0, i * own.step, own.values[i]);
  }

  /// Returns the inverse spreads of z and of t.
  TILEWELD_DEVICE float2 take_inputs(const piece_place& at) const {
    position_floats x = position_floats::of_pairs(job_.z, at);
    position_floats plane = position_floats::of_planes(job_.planes, at);
    const float mask = IsLast ? 1 : job_.mask_at(at);
    float2 spreads{job_.is_raw ? 1 : x.normalize(job_.width.channels, job_.epsilon), 0};
    write_input(gate, x);
    position_floats incoming;
    if constexpr (IsLast) {
      incoming = position_floats::of_pairs(job_.d_out, at);
      spreads.y = plane.normalize(job_.width.hidden, job_.epsilon);
      write_input(value, plane);
      job_.drop_out(incoming, at);
    } else {
      incoming.assign([&](int i) { return mask == 0 ? 0 : mask * plane[i]; });
    }
    incoming.write_piece(float_piece(shared_.d_layers[value]));
    return spreads;
  }

  /// The gate's weight and then the value's.
  TILEWELD_DEVICE stream open_weights(bool transposed) const {
    constexpr int depth = 2 * fused_width * sizeof(float) / sizeof(operand);
    return stream(job_.weights->items[transposed ? 1 : 0], depth, 0, stage_fragments::bands);
  }

  /// sum += the next weight times a piece.
  TILEWELD_DEVICE void multiply(sums& sum, stream& weights, const split_storage::pieces& pieces, int which) const {
#pragma unroll 1
    for (int channel = 0; channel < fused_width; channel += layout::panel_columns) {
      typename stream::step a;
      typename stream::step crossed;
      weights.take(a);
#pragma unroll
      for (int i = 0; i < 4 * stream::step_fragments; ++i) {
        const tile::halves both = as_operand<true>(__uint_as_float(a[i / 4][i % 4]));
        a[i / 4][i % 4] = both.high;
        crossed[i / 4][i % 4] = both.low;
      }
      arch::wgmma_fence(crossed, sum, a);
#pragma unroll
      for (int i = 0; i < stream::step_fragments; ++i) {
        const auto operand_of = [&](const unsigned char* piece) {
          return tile::advance(float_piece(piece).from_channel(channel), layout::plain_offset(0, i * tf32_depth));
        };
        arch::wgmma<__nv_bfloat16>(sum, crossed[i], operand_of(shared_.crossed[which]));
        arch::wgmma<float>(sum, a[i], operand_of(pieces[which]));
      }
      arch::wgmma_commit();
      arch::wgmma_wait<0>(sum, a, crossed);
    }
  }

  /// Calls `body(lane's offset, position past it, index of the first channel's sum)`. The second's is 2 further.
  template <class Body>
  TILEWELD_DEVICE static void for_each_pair(const Body& body) {
    const std::uint32_t own = layout::offset(arch::fresh_thread_index() % 4 * 2, own_channel());
#pragma unroll
    for (int pair = 0; pair < fused_positions / 4; ++pair) body(own, pair / 2 * 8 + pair % 2, pair / 2 * 4 + pair % 2);
  }

  TILEWELD_DEVICE void store_sums(int layer, const sums& sum) const {
    for_each_pair([&](std::uint32_t own, int position, int i) {
      tile::store_vector(float_piece(shared_.d_layers[layer]).at(own, position, 0), {sum[i], sum[i + 2]});
    });
  }

  TILEWELD_DEVICE void through_gate() {
    stream weights = open_weights(false);
    float biases[2][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (own_channel() < (IsLast ? job_.width.channels : job_.width.hidden))
        biases[i / 2][i % 2] = job_.biases[i / 2][own_channel() + i % 2];
    }
    hand_over();
    sums logits = {};
    multiply(logits, weights, shared_.inputs, gate);
    store_sums(gate, logits);  // to free their registers
    sums values = {};
    multiply(values, weights, shared_.inputs, input_of(value));
    __syncthreads();  // the layers' cross terms replace the inputs'
    for_each_pair([&](std::uint32_t own, int position, int first) {
      float gradients[2];
      float layers[2][2] = {{values[first], values[first + 2]}};
      tile::load_vector(gradients, float_piece(shared_.d_layers[value]).at(own, position, 0));
      tile::load_vector(layers[gate], float_piece(shared_.d_layers[gate]).at(own, position, 0));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        differentiate_gate(gradients[i], layers[value][i] += biases[value][i], layers[gate][i] += biases[gate][i]);
        d_biases_[value][i] += layers[value][i];
        d_biases_[gate][i] += layers[gate][i];
      }
      write_operand(shared_.d_layers, value, own, position, 0, layers[value]);
      write_operand(shared_.d_layers, gate, own, position, 0, layers[gate]);
    });
  }

  /// A warpgroup takes one layer. Within each 8 positions, a lane's two values of k are neighbours.
  TILEWELD_DEVICE void add_gradients() {
    const int thread = arch::fresh_thread_index();
    const int layer = thread / warpgroup_size;
    const int group = thread % warp_size / 4;
    const std::uint32_t of_a = layout::offset(thread % 4 * 2, thread / warp_size / 2 % 2 * side + 2 * group);
    const std::uint32_t of_b = layout::offset(thread % 4 * 2, thread / warp_size % 2 * side + group);
#pragma unroll 1
    for (std::uint32_t rows = 0; rows < layout::panel_bytes; rows += layout::plain_offset(tf32_depth, 0)) {
      std::uint32_t a[2][side / 16][4];
#pragma unroll
      for (int i = 0; i < side / 4; i += 2) {
        float pair[2];
        tile::load_vector(pair, float_piece(shared_.d_layers[layer]).at(of_a + rows, i / 2 % 2, i / 4 * 16));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const tile::halves both = as_operand<true>(pair[j]);
          a[0][i / 4][i % 4 + j] = both.high;
          a[1][i / 4][i % 4 + j] = both.low;
        }
      }
#pragma unroll
      for (int n = 0; n < side / 8; ++n) {
        const float_piece input(shared_.inputs[input_of(layer)]);
        const tile::halves b[] = {as_operand<false>(*input.at(of_b + rows, 0, 8 * n)),
                                  as_operand<false>(*input.at(of_b + rows, 1, 8 * n))};
#pragma unroll
        for (int m = 0; m < side / 16; ++m) {
          // The tensor cores truncate as they accumulate, so the long sum is kept outside them.
          float part[4] = {};
          arch::mma<__nv_bfloat16>(part, a[1][m], b[0].low, b[1].low);
          arch::mma<float>(part, a[0][m], b[0].high, b[1].high);
#pragma unroll
          for (int i = 0; i < 4; ++i) d_weight_[m][n][i] += part[i];
        }
      }
    }
  }

  TILEWELD_DEVICE void through_layers() {
    hand_over();
    add_gradients();
    stream weights = open_weights(true);
    sums d_x = {};
    multiply(d_x, weights, shared_.d_layers, gate);
    if constexpr (!IsLast) multiply(d_x, weights, shared_.d_layers, value);
    __syncthreads();
    store_sums(gate, d_x);
    if constexpr (IsLast) {
      sums d_u = {};
      multiply(d_u, weights, shared_.d_layers, value);
      __syncthreads();
      store_sums(value, d_u);
    }
  }

  /// A warp reads only its own positions here, and so may go on to overwrite them.
  TILEWELD_DEVICE void through_norms(const piece_place& at, float2 spreads) const {
    const auto gradient_of = [&](int which, bool is_raw, int width, float spread) {
      position_floats own = position_floats::of_piece(float_piece(shared_.d_layers[which]));
      if (!is_raw) own.through_norm(position_floats::of_piece(float_piece(shared_.inputs[which])), width, spread);
      return own;
    };
    position_floats d_z = job_.addend<IsLast>(at);
    __syncthreads();
    if (job_.d_z.data() != nullptr) {
      position_floats share = gradient_of(gate, job_.is_raw, job_.width.channels, spreads.x);
      d_z.assign([&](int i) { return d_z[i] + share[i]; });
      d_z.write_pairs(job_.d_z, at);
    }
    if constexpr (IsLast) gradient_of(value, false, job_.width.hidden, spreads.y).write_planes(job_.d_t, at);
  }

  TILEWELD_DEVICE void finish() const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int warp = thread / warp_size;
    float* const to = &job_.sums(blockIdx.x, thread / warpgroup_size, warp / 2 % 2 * side + thread % warp_size / 4 * 2,
                                 warp % 2 * side + thread % 4 * 2);
#pragma unroll
    for (int i = 0; i < side / 16 * side / 8; ++i) {
      const float (&sum)[4] = d_weight_[i / (side / 8)][i % (side / 8)];
      float* const first = to + i / (side / 8) * 16 * fused_width + i % (side / 8) * 8;
      tile::store_vector(first, {sum[0], sum[1]});
      tile::store_vector(first + fused_width, {sum[2], sum[3]});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      job_.sums(blockIdx.x, i / 2, fused_width, own_channel() + i % 2) =
          tile::sum_over_lanes<4>(d_biases_[i / 2][i % 2]);
  }

  const split_stage& job_;
  split_storage& shared_;
  float d_biases_[2][2] = {};
  float d_weight_[side / 16][side / 8][4] = {};
};

template <bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_split_stage(const __grid_constant__ split_stage job) {
  if constexpr (arch::has_sm90a) split_block<IsLast>(job).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
