// The fused kernel for gradients of float that need only tf32's bits, which stage.cuh outlines. Hopper.
//
// __half has as many, at half the bytes and twice the speed, and `wgmma` can transpose it. Each operand is scaled by
// measured powers of two, along the axis that its product does not sum over:
//
//     the weights               by row
//     x and u                   by position; in the first stage x has the forward pass's fixed scale
//     the layers' gradients     by position, in shared memory, for the gradients of x and u
//                               by channel, in registers, for those of the weights: by the largest so far
#pragma once

#include <tileweld/triangle/backward/kernels/float_piece.cuh>
#include <tileweld/triangle/backward/kernels/scaled_weights.cuh>
#include <tileweld/triangle/backward/kernels/scales.cuh>
#include <tileweld/triangle/kernels/prefetch.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

template <class T>
struct scaled_stage : float_stage<T> {
  const scaled_weights* weights;
  CUtensorMap z_map;
  CUtensorMap planes_map;
};

template <class T>
struct scaled_storage {
  using half_piece = unsigned char[shared_piece<__half, true>::bytes];
  using float_plane = unsigned char[shared_piece<float, true>::bytes];

  unsigned char weights[2][weight_layout::bytes];
  unsigned char z[shared_piece<T, false>::bytes];
  float_plane t;
  float_plane incoming;
  half_piece inputs[2];    // u and x
  half_piece d_layers[2];  // then the inputs' gradients
  position_scales::table bounds[2];
  float factors[2][fused_positions];  // the units of u and x; in the first stage, the mask
  arch::mbarrier has_weights;
  arch::mbarrier has_inputs;
  arch::mbarrier has_incoming;  // in the first stage
};

template <class T, bool IsLast>
class scaled_block {
  using pair_piece = shared_piece<__half, false>;
  using plane_piece = shared_piece<__half, true>;
  static constexpr int value = 0;
  static constexpr int gate = 1;
  static constexpr int inputs = IsLast ? 2 : 1;
  static constexpr int sums = fused_positions / 2;
  // Each weight is under 2^15, and so is each of the 64 bounds whose largest sets a position's scale.
  static constexpr float d_input_scale = 0x1p-21F;

 public:
  TILEWELD_DEVICE explicit scaled_block(const scaled_stage<T>& job)
      : job_(job), shared_(*arch::dynamic_shared<scaled_storage<T>>()) {}

  TILEWELD_DEVICE void run() {
    start();
    int parity = 0;
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < job_.order.count; number += gridDim.x, parity ^= 1) {
      float inverse_spreads[2];
      take_inputs(number, parity, inverse_spreads);
      hand_over();
      piece_sums d_layers[2];
      through_gate(d_layers, number, parity);
      share_gradients(d_layers, number);
      through_layers(d_layers);
      through_norms(own_position(job_, number), inverse_spreads);
    }
    for (int layer = 0; layer < 2; ++layer)
      row_scales_[layer].undo(gradients_.weights[layer], IsLast ? 1 : 1 / operand_scale);
    gradients_.write(job_);
  }

 private:
  TILEWELD_DEVICE static constexpr int input_of(int layer) { return IsLast ? layer : gate; }
  TILEWELD_DEVICE pair_piece input(int which) const { return pair_piece(shared_.inputs[which]); }
  TILEWELD_DEVICE pair_piece d_input(int which) const { return pair_piece(shared_.d_layers[which]); }
  TILEWELD_DEVICE plane_piece d_layer(int which) const { return plane_piece(shared_.d_layers[which]); }
  TILEWELD_DEVICE shared_piece<T, false> z() const { return shared_piece<T, false>(shared_.z); }
  TILEWELD_DEVICE shared_piece<float, true> t() const { return shared_piece<float, true>(shared_.t); }
  TILEWELD_DEVICE shared_piece<float, true> incoming() const { return shared_piece<float, true>(shared_.incoming); }

  /// Of the positions of a thread's sums from the i-th on, which is a multiple of 4.
  TILEWELD_DEVICE float2 factors_at(int which, int i) const {
    return *reinterpret_cast<const float2*>(shared_.factors[which] + tile::sum_column(arch::fresh_thread_index(), i));
  }

  TILEWELD_DEVICE void start() const {
    if (threadIdx.x == 0) {
      shared_.has_weights.init(1), shared_.has_inputs.init(1), shared_.has_incoming.init(1);
      arch::fence_barrier_init();
    }
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    fetch_inputs(blockIdx.x);
    if (threadIdx.x == 0) {
      shared_.has_weights.arrive_expecting(sizeof shared_.weights);
      arch::bulk_load(arch::shared_address(shared_.weights), job_.weights->rows, sizeof shared_.weights,
                      shared_.has_weights);
    }
    fetch_incoming(blockIdx.x);
    shared_.has_weights.wait(0);
  }

  /// Whether this is the thread that fetches, and there is such a piece.
  TILEWELD_DEVICE bool fetches(unsigned number) const {
    return arch::warp_index() == 0 && number < job_.order.count && arch::elect_one();
  }

  TILEWELD_DEVICE void fetch_inputs(unsigned number) const {
    if (fetches(number)) {
      shared_.has_inputs.arrive_expecting(sizeof shared_.z + (IsLast ? sizeof shared_.t : 0));
      z().fetch(job_.z_map, job_.order.locate(number), shared_.has_inputs);
      if constexpr (IsLast) t().fetch(job_.planes_map, job_.order.locate(number), shared_.has_inputs);
    }
    __syncwarp();
  }

  TILEWELD_DEVICE void fetch_incoming(unsigned number) const {
    if (!IsLast && fetches(number)) {
      shared_.has_incoming.arrive_expecting(sizeof shared_.incoming);
      incoming().fetch(job_.planes_map, job_.order.locate(number), shared_.has_incoming);
    }
    __syncwarp();
  }

  /// Calls to L2 what is read next without TMA.
  TILEWELD_DEVICE void prefetch(unsigned number) const {
    const unsigned next = least(number + gridDim.x, job_.order.count - 1);
    if constexpr (IsLast) {
      prefetch_pairs(job_.d_out, job_.order.locate(next));
    } else {
      prefetch_pairs(job_.d_z, job_.order.locate(number));
      const piece_place at = own_position(job_, next);
      if (at.column < job_.length) prefetch_element(job_.mask, at.entry, at.row, at.column);
    }
  }

  /// Returns its inverse spread.
  TILEWELD_DEVICE float take_input(int which, position_floats own, bool is_raw, int width) const {
    const float inverse_spread = is_raw ? 1 : own.normalize(width, job_.epsilon);
    const float scale = IsLast ? tile::scale_to_exponent(own.amax(), top_exponent) : operand_scale;
    own.assign([&](int i) { return own[i] * scale; });
    own.write_piece(input(which));
    if constexpr (IsLast) share_factor(which, tile::exact_inverse(scale));
    return inverse_spread;
  }

  TILEWELD_DEVICE void share_factor(int which, float factor) const {
    if (position_floats::channel() == 0) shared_.factors[which][position_floats::position()] = factor;
  }

  TILEWELD_DEVICE void take_inputs(unsigned number, int parity, float (&inverse_spreads)[2]) const {
    const piece_place at = own_position(job_, number);
    const float mask = IsLast ? 1 : job_.mask_at(at);
    position_floats d_out;
    if constexpr (IsLast) d_out = position_floats::of_pairs(job_.d_out, at);
    shared_.has_inputs.wait(parity);
    inverse_spreads[gate] =
        take_input(gate, position_floats::of_piece(z()), IsLast && job_.is_raw, job_.width.channels);
    if constexpr (IsLast) {
      inverse_spreads[value] = take_input(value, position_floats::of_piece(t()), false, job_.width.hidden);
      job_.drop_out(d_out, at);
      d_out.write_piece(incoming());
    } else {
      share_factor(value, mask);
    }
  }

  /// Of a thread's two rows.
  TILEWELD_DEVICE float unit_of(int layer, int row) const {
    return job_.weights->units[layer][tile::sum_row(arch::fresh_thread_index(), 2 * row)];
  }

  TILEWELD_DEVICE void through_gate(piece_sums (&layers)[2], unsigned number, int parity) {
    arch::wgmma_fence(layers);
    project(layers[gate], shared_.weights[gate], input(gate), false);
    project(layers[value], shared_.weights[value], input(input_of(value)), false);
    arch::wgmma_commit();
    fetch_inputs(number + gridDim.x);
    prefetch(number);
    float units[2][2];
    float biases[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile::sum_row(arch::fresh_thread_index(), i % 2 * 2);
      units[i / 2][i % 2] = unit_of(i / 2, i % 2) * (IsLast ? 1 : 1 / operand_scale);
      biases[i / 2][i % 2] = row < (IsLast ? job_.width.channels : job_.width.hidden) ? job_.biases[i / 2][row] : 0;
    }
    if constexpr (!IsLast) shared_.has_incoming.wait(parity);
    arch::wgmma_wait<0>(layers);

    const int thread = arch::fresh_thread_index();
    const std::uint32_t own = incoming().offset(tile::sum_column(thread, 0), tile::sum_row(thread, 0));
#pragma unroll
    for (int first = 0; first < sums; first += 2) {
      const int row = first / 2 % 2;
      const float2 factors[] = {factors_at(value, first - 2 * row), factors_at(input_of(gate), first - 2 * row)};
      float gradients[2];
      tile::load_vector(gradients, incoming().at(own, tile::sum_column(0, first), tile::sum_row(0, first)));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto factor = [&](int which) { return j == 0 ? factors[which].x : factors[which].y; };
        const int i = first + j;
#pragma unroll
        for (int layer = 0; layer < 2; ++layer)
          layers[layer][i] =
              fmaf(layers[layer][i] * (IsLast ? factor(layer) : 1), units[layer][row], biases[layer][row]);
        const float mask = IsLast ? 1 : factor(value);
        differentiate_gate(mask == 0 ? 0 : mask * gradients[j], layers[value][i], layers[gate][i]);
#pragma unroll
        for (int layer = 0; layer < 2; ++layer) gradients_.biases[layer][row] += layers[layer][i];
      }
    }
  }

  /// Scales the layers' gradients by position, into shared memory, in the terms of the scaled weights.
  TILEWELD_DEVICE void share_gradients(const piece_sums (&d_layers)[2], unsigned number) const {
    const float units[2][2] = {{unit_of(value, 0), unit_of(value, 1)}, {unit_of(gate, 0), unit_of(gate, 1)}};
#pragma unroll
    for (int which = gate; which > gate - inputs; --which) {
      position_scales::offer(shared_.bounds[which], [&](int i) {
        float bound = -0.0F;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (input_of(j / 2) == which) bound = fmaf(fabsf(d_layers[j / 2][i + j % 2 * 2]), units[j / 2][j % 2], bound);
        }
        return bound;
      });
    }
    hand_over();
    fetch_incoming(number + gridDim.x);
    position_scales scales[2];
#pragma unroll
    for (int which = gate; which > gate - inputs; --which) scales[which] = position_scales(shared_.bounds[which]);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      float2 factors[2][2];
#pragma unroll
      for (int layer = gate; layer >= value; --layer) {
        float scaled[sums / 4];
#pragma unroll
        for (int j = 0; j < sums / 4; ++j) {
          const int i = quarter * sums / 4 + j;
          float2& both = factors[input_of(layer)][j / 4];
          if (j % 4 == 0 && input_of(layer) == layer) both = scales[layer].of_sums(i);
          scaled[j] = d_layers[layer][i] * units[layer][i / 2 % 2] * (i % 2 == 0 ? both.x : both.y);
        }
        d_layer(layer).store_by_channel(quarter, scaled);
      }
    }
  }

  TILEWELD_DEVICE void through_layers(piece_sums (&d_layers)[2]) {
    std::uint32_t operands[2][fused_positions / fragment_depth][4];
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) {
#pragma unroll
      for (int i = 0; IsLast && i < sums; ++i) {
        const float2 units = factors_at(layer, i / 4 * 4);
        d_layers[layer][i] *= i % 2 == 0 ? units.x : units.y;
      }
      row_scales_[layer].fit(d_layers[layer], gradients_.weights[layer]);
#pragma unroll
      for (int k = 0; k < fused_positions / fragment_depth; ++k)
        tile::pack_operand<__half>(operands[layer][k], d_layers[layer], k);
    }
    arch::fence_async_shared();
    arch::wgmma_fence(gradients_.weights, operands);
#pragma unroll
    for (int i = 0; i < 2 * fused_positions / fragment_depth; ++i) {
      arch::wgmma<__half, pair_piece::over_positions>(gradients_.weights[i % 2], operands[i % 2][i / 2],
                                                      input(input_of(i % 2)).from_position(i / 2 * fragment_depth));
    }
    arch::wgmma_commit();
    __syncthreads();
    arch::wgmma_wait<0>(gradients_.weights, operands);
    piece_sums d_inputs[2];
    arch::wgmma_fence(d_inputs[gate], d_inputs[input_of(value)]);
    project_back(d_inputs[gate], shared_.weights[gate], d_layer(gate), false);
    project_back(d_inputs[input_of(value)], shared_.weights[value], d_layer(value), !IsLast);
    arch::wgmma_commit();
    arch::wgmma_wait<0>(d_inputs[gate], d_inputs[input_of(value)]);
    __syncthreads();
#pragma unroll
    for (int which = gate; which > gate - inputs; --which) {
#pragma unroll
      for (int i = 0; i < sums; ++i) d_inputs[which][i] *= d_input_scale;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) d_input(which).store_by_channel(quarter, d_inputs[which]);
    }
  }

  /// A warp reads only its own positions here, and so may go on to overwrite them.
  TILEWELD_DEVICE void through_norms(const piece_place& at, const float (&inverse_spreads)[2]) const {
    const auto gradient_of = [&](int which, bool is_raw, int width) {
      position_floats own = position_floats::of_piece(d_input(which));
      const float unit = position_scales(shared_.bounds[which]).unit_of(position_floats::position()) / d_input_scale;
      if (is_raw) {
        own.assign([&](int i) { return own[i] * unit; });
      } else {
        own.through_norm(position_floats::of_piece(input(which)), width, inverse_spreads[which] * unit,
                         IsLast ? shared_.factors[which][own.position()] : 1 / operand_scale);
      }
      return own;
    };
    position_floats d_z = job_.template addend<IsLast>(at);
    __syncthreads();
    if (job_.d_z.data() != nullptr) {
      position_floats share = gradient_of(gate, IsLast && job_.is_raw, job_.width.channels);
      d_z.assign([&](int i) { return d_z[i] + share[i]; });
      d_z.write_pairs(job_.d_z, at);
    }
    if constexpr (IsLast) gradient_of(value, false, job_.width.hidden).write_planes(job_.d_t, at);
  }

  const scaled_stage<T>& job_;
  scaled_storage<T>& shared_;
  layer_gradients gradients_;
  row_scales row_scales_[2];
};

template <class T, bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_scaled_stage(const __grid_constant__ scaled_stage<T> job) {
  static_assert(sizeof(scaled_storage<T>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) scaled_block<T, IsLast>(job).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
