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
  view<float, 4> d_t;
  basic_divisor<unsigned> blocks;
};

struct split_storage {
  static constexpr bool split = true;

  decltype(scaled_weights<2>::rows) weights;
  half_piece inputs[2][2];  // t, or in the first stage z, lands in the place of u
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
      fetch_input(blockIdx.x);
      prefetch(blockIdx.x);
      layers_.give_biases();  // zeros
    });
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < job_.order.count; number += gridDim.x) {
      const auto parity = static_cast<int>(job().blocks.quotient(number) % 2);
      layers_.forget(job_);
      float inverse_spreads[2];
      take_inputs(own_position(job(), number), parity, inverse_spreads);
      hand_over();
      const bool fetches = !IsLast || !job().drops();
      if (fetches) layers_.fetch_incoming(number, incoming());
      if constexpr (!IsLast) fetch_input(number + gridDim.x);
      layers_.prefetch(number, passing());
      prefetch(number + gridDim.x);
      piece_sums d_layers[2];
      layers_.through_gate(d_layers, incoming(), fetches, parity);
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
      if constexpr (IsLast) fetch_input(number + gridDim.x);
      // A warp reads only its own positions from here on, and so may go on to overwrite them.
      layers_.add_to_d_z(own_position(job(), number), passing(), inverse_spreads[gate_layer]);
      const unsigned done = job().blocks.quotient(number) + 1;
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

  /// t, or z.
  TILEWELD_DEVICE shared_piece<float, IsLast> landed() const {
    return shared_piece<float, IsLast>(shared_.inputs[value_layer][0]);
  }

  TILEWELD_DEVICE void fetch_input(unsigned number) const {
    layers_.by_one_thread(1, number, [&](const piece_place& at) {
      shared_.tables.has_inputs.arrive_expecting(pair_piece::bytes);
      landed().fetch(IsLast ? job().other_map : job().z_map, at, shared_.tables.has_inputs);
    });
  }

  /// Calls to L2 what has no place to land in yet.
  TILEWELD_DEVICE void prefetch(unsigned number) const {
    layers_.by_one_thread(IsLast ? 1 : 2, number,
                          [&](const piece_place& at) { incoming().prefetch(job().incoming_map, at); });
    if constexpr (IsLast) {
      layers_.by_one_thread(2, number, [&](const piece_place& at) { passing().prefetch(job().z_map, at); });
      layers_.by_one_thread(3, number, [&](const piece_place& at) { landed().prefetch(job().other_map, at); });
    }
  }

  TILEWELD_DEVICE void take_inputs(const piece_place& at, int parity, float (&inverse_spreads)[2]) const {
    if constexpr (IsLast) {
      const position_floats x = position_floats::of_pairs(job().z, at);
      shared_.tables.has_inputs.wait(parity);
      const position_floats t = position_floats::of_piece(landed());
      __syncthreads();
      inverse_spreads[value_layer] = layers_.take_input(value_layer, t);
      inverse_spreads[gate_layer] = layers_.take_input(gate_layer, x);
      if (job().drops()) job().dropped_out(position_floats::of_pairs(job().d_out, at), at).write_piece(incoming());
    } else {
      const float mask = job().mask_at(at);
      shared_.tables.has_inputs.wait(parity);
      inverse_spreads[gate_layer] = layers_.take_input(gate_layer, position_floats::of_piece(landed()));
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
    hand_over();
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
