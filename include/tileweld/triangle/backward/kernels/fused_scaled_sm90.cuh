// The fused kernel for gradients of float that need only tf32's bits, which stage.cuh and scaled_layers.cuh outline.
// The last stage reads t as the forward pass has scaled it, and leaves d_t scaled too. Hopper.
#pragma once

#include <tileweld/triangle/backward/kernels/scaled_layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

template <class T>
struct scaled_stage : float_stage<T> {
  CUtensorMap d_t_map;
  const scaled_weights<1>* weights;
  outer_factors t_units;
  view<float, 3> d_t_units;
};

template <class T>
struct scaled_storage {
  static constexpr bool split = false;

  decltype(scaled_weights<1>::rows) weights;
  unsigned char pairs[is_16_bit<T> ? 2 : 1][shared_piece<T, false>::bytes];  // z, and a d_out of __half
  half_piece t;
  float_piece incoming;
  half_piece inputs[2][1];
  half_piece d_layers[2][1];  // then the inputs' gradients, and d_t
  scaled_tables tables;
};

template <class T, bool IsLast>
class scaled_block {
  using pair_piece = shared_piece<__half, false>;
  using plane_piece = shared_piece<__half, true>;
  using plane_floats = position_runs<2>;
  using layers = scaled_layers<scaled_stage<T>, scaled_storage<T>, IsLast>;
  static constexpr bool widens = IsLast && !std::is_same_v<T, float>;  // the incoming gradient
  using landed_piece = shared_piece<std::conditional_t<widens, T, float>, !IsLast>;
  // Each weight is under 2^15, and so is each of the 64 bounds whose largest sets a position's scale.
  static constexpr float d_input_scale = 0x1p-21F;

 public:
  TILEWELD_DEVICE explicit scaled_block(const scaled_stage<T>& job)
      : job_(job), shared_(*arch::dynamic_shared<scaled_storage<T>>()), layers_(job) {}

  TILEWELD_DEVICE void run() {
    layers_.start([&] {
      fetch_inputs(blockIdx.x);
      layers_.fetch_incoming(blockIdx.x, landed());
    });
    int parity = 0;
    unsigned number = blockIdx.x;
#pragma unroll 1
    for (; number < job_.order.count; number += gridDim.x, parity ^= 1) {
      layers_.forget(job_);
      float inverse_spreads[2];
      take_inputs(number, parity, inverse_spreads);
      hand_over();
      fetch_inputs(number + gridDim.x);
      if (number != blockIdx.x) store_d_t(number - gridDim.x);
      layers_.prefetch(number, z());
      piece_sums d_layers[2];
      layers_.through_gate(d_layers, incoming(), true, parity);
      layers_.offer_bounds(d_layers);
      layers_.forget(job_);
      if constexpr (IsLast) arch::wait_for_store_reads();
      hand_over();
      layers_.fetch_incoming(number + gridDim.x, landed());
      through_layers(d_layers);
      // A warp reads only its own positions from here on, and so may go on to overwrite them.
      layers_.add_to_d_z(own_position(job(), number), d_x(), inverse_spreads[gate_layer], d_input_scale);
      if constexpr (IsLast) take_d_t(number, inverse_spreads[value_layer]);
    }
    hand_over();
    store_d_t(number - gridDim.x);
    layers_.give_weights();
    layers_.give_biases();
    if constexpr (IsLast) arch::wait_for_stores();
  }

 private:
  TILEWELD_DEVICE const scaled_stage<T>& job() const { return layers_.job(); }
  TILEWELD_DEVICE shared_piece<T, false> z() const { return shared_piece<T, false>(shared_.pairs[0]); }
  TILEWELD_DEVICE pair_piece d_x() const { return pair_piece(shared_.d_layers[gate_layer][0]); }
  TILEWELD_DEVICE plane_piece d_t() const { return plane_piece(shared_.d_layers[value_layer][0]); }

  TILEWELD_DEVICE shared_piece<float, !IsLast> incoming() const {
    return shared_piece<float, !IsLast>(shared_.incoming);
  }

  TILEWELD_DEVICE landed_piece landed() const {
    return landed_piece(widens ? shared_.pairs[std::extent_v<decltype(shared_.pairs)> - 1] : shared_.incoming);
  }

  TILEWELD_DEVICE void fetch_inputs(unsigned number) const {
    arch::mbarrier& full = shared_.tables.has_inputs;
    layers_.by_one_thread(1, number, [&](const piece_place& at) {
      full.arrive_expecting(z().bytes + (IsLast ? sizeof shared_.t : 0));
      z().fetch(job().z_map, at, full);
      if constexpr (IsLast) plane_piece(shared_.t).fetch(job().other_map, at, full);
    });
  }

  TILEWELD_DEVICE void take_inputs(unsigned number, int parity, float (&inverse_spreads)[2]) const {
    const piece_place at = own_position(job(), number);
    const auto take_z = [&] {
      shared_.tables.has_inputs.wait(parity);
      inverse_spreads[gate_layer] = layers_.take_input(gate_layer, position_floats::of_piece(z()));
    };
    if constexpr (IsLast) {
      const float unit = job().t_units.at(at.entry, at.row, own_position<plane_floats>(job(), number).column);
      take_z();
      plane_floats t = plane_floats::of_piece(plane_piece(shared_.t));
      t.assign([&](int i) { return t[i] * unit; });
      inverse_spreads[value_layer] = layers_.take_input(value_layer, t);
      if (widens || job().drops()) {
        shared_.tables.has_incoming.wait(parity);
        job().dropped_out(position_floats::of_piece(landed()), at).write_piece(incoming());
      }
    } else {
      const float mask = job().mask_at(at);
      take_z();
      layers_.take_mask(mask);
    }
  }

  TILEWELD_DEVICE void through_layers(piece_sums (&d_layers)[2]) {
    typename layers::operand_parts held[2];
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) layers_.share_gradient(layer, d_layers[layer], shared_.d_layers[layer]);
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) layers_.hold_gradient(layer, d_layers[layer], held[layer]);
    arch::fence_async_shared();
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) layers_.start_weight(layer, held[layer]);
    __syncthreads();
    layers_.wait_for_weights(held);
    piece_sums d_inputs[IsLast ? 2 : 1];
    piece_sums& d_x_sums = d_inputs[IsLast ? gate_layer : 0];
    arch::wgmma_fence(d_inputs);
    layers_.start_back(gate_layer, d_x_sums, shared_.d_layers[gate_layer]);
    layers_.start_back(value_layer, d_inputs[0], shared_.d_layers[value_layer]);
    arch::wgmma_commit();
    arch::wgmma_wait<0>(d_inputs);
    __syncthreads();
#pragma unroll
    for (piece_sums& sums : d_inputs) multiply_rows(sums, {d_input_scale, d_input_scale});
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      d_x().store_by_channel(quarter, d_x_sums);
      if constexpr (IsLast) d_t().store_by_channel(quarter, d_inputs[value_layer]);
    }
  }

  /// In the place of u's gradient.
  TILEWELD_DEVICE void take_d_t(unsigned number, float inverse_spread) const {
    plane_floats own = layers_.through_norm(value_layer, plane_floats::of_piece(d_t()), inverse_spread, d_input_scale);
    const float scale = tile::scale_to_exponent(own.amax(), top_exponent);
    own.assign([&](int i) { return own[i] * scale; });
    own.write_piece(d_t());
    const piece_place at = own_position<plane_floats>(job(), number);
    if (own.channel() == 0 && at.column < job().length)
      job().d_t_units(at.entry, at.row, at.column) = tile::exact_inverse(scale);
  }

  TILEWELD_DEVICE void store_d_t(unsigned number) const {
    if constexpr (IsLast) {
      layers_.by_one_thread(2, number, [&](const piece_place& at) {
        d_t().write(job().d_t_map, at);
        arch::commit_stores();
      });
    }
  }

  const scaled_stage<T>& job_;
  scaled_storage<T>& shared_;
  layers layers_;
};

template <class T, bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_scaled_stage(const __grid_constant__ scaled_stage<T> job) {
  static_assert(sizeof(scaled_storage<T>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) scaled_block<T, IsLast>(job).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
