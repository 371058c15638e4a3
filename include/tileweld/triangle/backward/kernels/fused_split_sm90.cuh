// The fused kernel for gradients of float with all their bits, which stage.cuh and scaled_layers.cuh outline. Each
// operand is two __half. Hopper.
//
// The weights and the inputs leave shared memory room for one more piece, so all else passes through that in turn: the
// incoming gradient, each layer's, and each input's.
#pragma once

#include <tileweld/triangle/backward/kernels/scaled_layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

struct split_stage : float_stage<float> {
  const scaled_weights<2>* weights;
  view<const float, 4> z;
  view<const float, 4> planes;
  view<float, 4> d_t;
};

struct split_storage {
  static constexpr bool split = true;

  decltype(scaled_weights<2>::rows) weights;
  half_piece inputs[2][2];  // in the first stage, z lands in the place of u
  union {
    float_piece floats;
    half_piece halves[2];
  } passing;
  scaled_tables tables;
};

template <bool IsLast>
class split_block {
  using pair_piece = shared_piece<float, false>;
  using layers = scaled_layers<split_stage, split_storage, IsLast>;
  // The tensor cores truncate as they accumulate, so they sum the weights' gradients over this many pieces only.
  static constexpr unsigned summed_pieces = 10;

 public:
  TILEWELD_DEVICE explicit split_block(const split_stage& job)
      : job_(job), shared_(*arch::dynamic_shared<split_storage>()), layers_(job) {}

  TILEWELD_DEVICE void run() {
    layers_.start([&] {
      fetch_z(blockIdx.x);
      prefetch(blockIdx.x);
      layers_.give_biases();  // zeros
    });
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < job_.order.count; number += gridDim.x) {
      const auto parity = static_cast<int>(number / gridDim.x % 2);
      layers_.forget(job_);
      float inverse_spreads[2];
      take_inputs(own_position(job(), number), parity, inverse_spreads);
      hand_over();
      const bool fetches = !IsLast || !job().drops();
      if (fetches) layers_.fetch_incoming(number, incoming());
      piece_sums d_layers[2];
      layers_.through_gate(d_layers, incoming(), [&] {
        fetch_z(number + gridDim.x);
        layers_.prefetch(number);
        prefetch(layers_.next(number));
        if (fetches) shared_.tables.has_incoming.wait(parity);
      });
      layers_.template give_biases<true>();  // to free their register
      layers_.offer_bounds(d_layers);
      piece_sums d_x;
      through_layer(gate_layer, d_layers[gate_layer], d_x);
      if constexpr (IsLast) {
        piece_sums d_u;
        through_layer(value_layer, d_layers[value_layer], d_u);
        pass(d_u);
        layers_.forget(job_);
        __syncthreads();
        layers_.through_norm(value_layer, position_floats::of_piece(passing()), inverse_spreads[value_layer])
            .write_planes(job().d_t, own_position(job(), number));
      } else {
        through_layer(value_layer, d_layers[value_layer], d_x);
      }
      pass(d_x);
      layers_.forget(job_);
      // A warp reads only its own positions from here on, and so may go on to overwrite them.
      layers_.add_to_d_z(own_position(job(), number), passing(), inverse_spreads[gate_layer]);
      const unsigned done = number / gridDim.x + 1;
      if (done % summed_pieces != 0 && number + gridDim.x < job().order.count) continue;
      if (done > summed_pieces) {
        layers_.template give_weights<true>();
      } else {
        layers_.give_weights();
      }
    }
  }

 private:
  TILEWELD_DEVICE const split_stage& job() const { return layers_.job(); }
  TILEWELD_DEVICE pair_piece passing() const { return pair_piece(shared_.passing.floats); }
  TILEWELD_DEVICE shared_piece<float, !IsLast> incoming() const {
    return shared_piece<float, !IsLast>(shared_.passing.floats);
  }
  TILEWELD_DEVICE pair_piece z() const { return pair_piece(shared_.inputs[value_layer][0]); }

  TILEWELD_DEVICE void fetch_z(unsigned number) const {
    if constexpr (!IsLast) {
      arch::mbarrier& full = shared_.tables.has_inputs;
      layers_.fetch(number, full, pair_piece::bytes, [&](const piece_place& at) { z().fetch(job().z_map, at, full); });
    }
  }

  /// Calls to L2 what has no place to land in yet.
  TILEWELD_DEVICE void prefetch(unsigned number) const {
    const piece_place at = job().order.locate(number);
    const int thread = arch::fresh_thread_index();
    if constexpr (IsLast) prefetch_pairs(job().z, at), prefetch_pairs(job().d_out, at);
    prefetch_line(job().planes, at.entry, thread / 2, at.row, at.column + thread % 2 * line_floats);
  }

  TILEWELD_DEVICE void take_inputs(const piece_place& at, int parity, float (&inverse_spreads)[2]) const {
    if constexpr (IsLast) {
      const position_floats x = position_floats::of_pairs(job().z, at);
      const position_floats t = position_floats::of_planes(job().planes, at);
      inverse_spreads[gate_layer] = layers_.take_input(gate_layer, x);
      inverse_spreads[value_layer] = layers_.take_input(value_layer, t);
      if (job().drops()) job().dropped_out(position_floats::of_pairs(job().d_out, at), at).write_piece(incoming());
    } else {
      const float mask = job().mask_at(at);
      shared_.tables.has_inputs.wait(parity);
      inverse_spreads[gate_layer] = layers_.take_input(gate_layer, position_floats::of_piece(z()));
      layers_.take_mask(mask);
    }
  }

  TILEWELD_DEVICE void through_layer(int layer, piece_sums& d_layer, piece_sums& d_input) {
    __syncthreads();
    layers_.share_gradient(layer, d_layer, shared_.passing.halves);
    typename layers::operand_parts held;
    layers_.hold_gradient(layer, d_layer, held);
    arch::fence_async_shared();
    layers_.start_weight(layer, held);
    __syncthreads();
    layers_.wait_for_weights(held);
    arch::wgmma_fence(d_input);
    layers_.start_back(layer, d_input, shared_.passing.halves);
    arch::wgmma_commit();
    arch::wgmma_wait<0>(d_input);
  }

  TILEWELD_DEVICE void pass(const piece_sums& d_input) const {
    __syncthreads();
    passing().store_sums(d_input);
  }

  const split_stage& job_;
  split_storage& shared_;
  layers layers_;
};

template <bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_split_stage(const __grid_constant__ split_stage job) {
  static_assert(sizeof(split_storage) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) split_block<IsLast>(job).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
