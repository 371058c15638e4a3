// The fused kernel for bf16, which stage.cuh outlines. It holds the two weights in shared memory. Hopper.
//
// One launch takes both sides of the first stage, in clusters of a block for each. Both add to d_z, so each takes one
// half of the cluster's pieces, and then they swap.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/triangle/backward/kernels/layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

struct fused_stage : stage_job {
  CUtensorMap weights[2];  // of the value, and of the gate
  CUtensorMap z;
  CUtensorMap incoming;
  CUtensorMap d_z;
  CUtensorMap t;  // this and `d_t` in the last stage
  CUtensorMap d_t;
  view<const __nv_bfloat16, 4> dropout;  // in the last stage; in aligned pairs
  bool writes_d_z;
};

/// The last stage, or both sides of the first.
struct fused_sides {
  fused_stage each[2];
};

struct fused_storage {
  using piece = unsigned char[shared_piece<__nv_bfloat16, true>::bytes];

  unsigned char weights[2][weight_layout::bytes];
  struct {
    piece z;
    piece incoming;
    piece other;  // t, or d_z
  } ring[2];
  piece d_layers[2];
  piece d_z;
  piece d_t;
  float biases[2][fused_width];
  arch::mbarrier full[2];
  arch::mbarrier has_weights;
};

template <bool IsLast>
class fused_block {
  using element = __nv_bfloat16;
  using pair_piece = shared_piece<element, false>;
  using outer_piece = shared_piece<element, !IsLast>;  // the incoming gradient, and the layers'
  using input_piece = shared_piece<element, IsLast>;   // u, and `other`

 public:
  TILEWELD_DEVICE explicit fused_block(const fused_stage& job)
      : job_(job), shared_(*arch::dynamic_shared<fused_storage>()) {}

  TILEWELD_DEVICE void run() {
    constexpr int sides = IsLast ? 1 : 2;
    const auto count = static_cast<int>(job_.order.count);
    const auto block = static_cast<int>(blockIdx.x);
    start();
#pragma unroll 1
    for (int round = 0; round < sides; ++round) {
      const int half = (block + round) % sides;
      if (round > 0) {
        if (threadIdx.x == 0) arch::wait_for_stores();
        __syncwarp();
        arch::sync_cluster();
      }
      end_ = half + 1 == sides ? count : count / 2;
      take_pieces(half * (count / 2) + block / sides, static_cast<int>(gridDim.x) / sides);
    }
    for (int layer = 0; layer < 2; ++layer) gradients_.give_weight(job_, layer);
    gradients_.give_biases(job_);
    if (threadIdx.x == 0) arch::wait_for_stores();
  }

 private:
  TILEWELD_DEVICE void take_pieces(int first, int step) {
    if (first >= end_) return;
    if (threadIdx.x == 0) fetch(first, turn_ % 2), fetch(first + step, (turn_ + 1) % 2);
    if (turn_ == 0) load_biases();
    float2 spreads = prepare(first, turn_, mask_at(first));
    shared_.has_weights.wait(0);
    hand_over();
    for (int number = first; number < end_; number += step) {
      const int turn = turn_++;
      const auto& stage = shared_.ring[turn % 2];
      const pair_piece x(stage.z);
      const input_piece u(IsLast ? stage.other : stage.z);
      const bool drops = IsLast && job_.dropout.data() != nullptr;
      float mask = 0;
      through_gate(x, u, drops ? d_layer(0) : outer_piece(stage.incoming), [&] {
        mask = mask_at(number + step);
        if (drops) drop_out(outer_piece(stage.incoming), own_position(number));
      });
      if (threadIdx.x == 0) arch::wait_for_store_reads();
      hand_over();
      const auto [x_spread, t_spread] = spreads;
      through_layers(x, u, [&] {
        if (number + step < end_) spreads = prepare(number + step, turn + 1, mask);
      });
      __syncthreads();

      const pair_piece addend(IsLast ? stage.incoming : stage.other);
      through_piece_norm(d_z(), x, job_.width.channels, x_spread, job_.is_raw, addend, job_.adds);
      if constexpr (IsLast) through_piece_norm(d_t(), u, job_.width.hidden, t_spread, false, u, false);
      arch::wgmma_wait<0>(gradients_.weights);
      hand_over();
      if (threadIdx.x == 0) {
        if (job_.writes_d_z) d_z().write(job_.d_z, place_of(number));
        if constexpr (IsLast) d_t().write(job_.d_t, place_of(number));
        arch::commit_stores();
        fetch(number + 2 * step, turn % 2);
      }
      __syncwarp();
    }
  }

  TILEWELD_DEVICE pair_piece d_z() const { return pair_piece(shared_.d_z); }
  TILEWELD_DEVICE input_piece d_t() const { return input_piece(shared_.d_t); }
  TILEWELD_DEVICE outer_piece d_layer(int which) const { return outer_piece(shared_.d_layers[which]); }

  TILEWELD_DEVICE piece_place place_of(int number) const { return job_.order.locate(number); }
  TILEWELD_DEVICE piece_place own_position(int number) const {
    const piece_place first = place_of(number);
    return {first.entry, first.row, first.column + arch::fresh_thread_index() / 4};
  }

  TILEWELD_DEVICE float mask_at(int number) const {
    return IsLast || number >= end_ ? 1 : job_.mask_at(own_position(number));
  }

  TILEWELD_DEVICE void fetch(int number, int place) const {
    if (number >= end_) return;
    const auto& stage = shared_.ring[place];
    arch::mbarrier& full = shared_.full[place];
    full.arrive_expecting(sizeof stage);
    pair_piece(stage.z).fetch(job_.z, place_of(number), full);
    outer_piece(stage.incoming).fetch(job_.incoming, place_of(number), full);
    input_piece(stage.other).fetch(IsLast ? job_.t : job_.d_z, place_of(number), full);
  }

  TILEWELD_DEVICE void start() {
    if (threadIdx.x == 0) {
      shared_.full[0].init(1), shared_.full[1].init(1), shared_.has_weights.init(1);
      arch::fence_barrier_init();
    }
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (threadIdx.x == 0) {
      shared_.has_weights.arrive_expecting(sizeof shared_.weights);
      for (int i = 0; i < 2 * weight_layout::panels; ++i) {
        arch::tma_load(arch::shared_address(shared_.weights[i % 2]) + i / 2 * weight_layout::panel_bytes,
                       job_.weights[i % 2], {0, i / 2 * weight_layout::panel_columns}, shared_.has_weights);
      }
    }
  }

  TILEWELD_DEVICE void load_biases() const {
    const unsigned row = threadIdx.x % fused_width;
    const bool has_row = static_cast<int>(row) < (IsLast ? job_.width.channels : job_.width.hidden);
    shared_.biases[threadIdx.x / fused_width][row] = has_row ? job_.biases[threadIdx.x / fused_width][row] : 0;
  }

  /// Normalises and masks a piece where it has landed. Returns the inverse spreads of z and of t.
  TILEWELD_DEVICE float2 prepare(int number, int turn, float mask) const {
    const auto& stage = shared_.ring[turn % 2];
    const bool is_live = own_position(number).column < job_.length;
    shared_.full[turn % 2].wait(turn / 2 % 2);
    float2 spreads{1, 0};
    if (!job_.is_raw) spreads.x = normalize_piece(pair_piece(stage.z), job_.width.channels, job_.epsilon, is_live);
    if constexpr (IsLast) {
      spreads.y = normalize_piece(input_piece(stage.other), job_.width.hidden, job_.epsilon, is_live);
    } else if (__any_sync(all_lanes, mask != 1)) {
      const position_values<> own{outer_piece(stage.incoming)};
      own.store(outer_piece(stage.incoming),
                [&](int pair) { return mask == 0 ? float2{} : float2{mask * own[pair].x, mask * own[pair].y}; });
    }
    return spreads;
  }

  /// Into the place of the value's gradient, since d_z may need the incoming one as it is.
  TILEWELD_DEVICE void drop_out(const outer_piece& incoming, const piece_place& at) const {
    const bool is_live = at.column < job_.length;
    const auto* from =
        reinterpret_cast<const std::uint32_t*>(&job_.dropout(at.entry, at.row, is_live ? at.column : 0, 0)) +
        threadIdx.x % 4;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      typename outer_piece::quarter words;
      incoming.load_by_position(words, quarter);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = 4 * quarter + i;
        const float2 factors = arch::unpack<element>(is_live && 8 * pair < job_.width.channels ? from[4 * pair] : 0);
        const float2 own = arch::unpack<element>(words[i]);
        words[i] = arch::pack<element>(factors.x * own.x, factors.y * own.y);
      }
      d_layer(0).store_by_position(quarter, words);
    }
    __syncthreads();
  }

  template <class Meanwhile>
  TILEWELD_DEVICE void through_gate(const pair_piece& x, const input_piece& u, const outer_piece& incoming,
                                    const Meanwhile& meanwhile) {
    const int thread = arch::fresh_thread_index();
    piece_sums values;
    piece_sums logits;
#pragma unroll
    for (int i = 0; i < fused_positions / 2; ++i) {
      values[i] = shared_.biases[0][tile::sum_row(thread, i)];
      logits[i] = shared_.biases[1][tile::sum_row(thread, i)];
    }
    arch::wgmma_fence(values, logits);
    project(values, shared_.weights[0], u, true);
    project(logits, shared_.weights[1], x, true);
    arch::wgmma_commit();
    meanwhile();
    arch::wgmma_wait<0>(values, logits);
    float d_biases[2][2] = {};
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      typename outer_piece::quarter words;
      incoming.load_by_channel(words, quarter);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int i = 8 * quarter + j;
        const float2 both = arch::unpack<element>(words[j / 2]);
        differentiate_gate(j % 2 == 0 ? both.x : both.y, values[i], logits[i]);
        d_biases[0][i / 2 % 2] += values[i];
        d_biases[1][i / 2 % 2] += logits[i];
      }
      d_layer(0).store_by_channel(quarter, values);
      d_layer(1).store_by_channel(quarter, logits);
    }
    gradients_.add_to_biases(d_biases);
  }

  template <class Piece>
  TILEWELD_DEVICE void add_gradient(int which, const Piece& input) {
    const int row = first_row();
#pragma unroll
    for (int k = 0; k < fused_positions; k += fragment_depth) {
      arch::wgmma<element, outer_piece::over_positions, Piece::over_positions>(
          gradients_.weights[which], d_layer(which).from_position(k, row), input.from_position(k));
    }
  }

  /// It leaves the weights' products in flight.
  template <class Meanwhile>
  TILEWELD_DEVICE void through_layers(const pair_piece& x, const input_piece& u, const Meanwhile& meanwhile) {
    piece_sums d_inputs[IsLast ? 2 : 1];
    arch::wgmma_fence(d_inputs, gradients_.weights);
    project_back(d_inputs[0], shared_.weights[1], d_layer(1), false);
    project_back(d_inputs[IsLast ? 1 : 0], shared_.weights[0], d_layer(0), !IsLast);
    arch::wgmma_commit();
    add_gradient(0, u);
    add_gradient(1, x);
    arch::wgmma_commit();
    meanwhile();
    arch::wgmma_wait<1>(d_inputs);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      d_z().store_by_channel(quarter, d_inputs[0]);
      if constexpr (IsLast) d_t().store_by_channel(quarter, d_inputs[1]);
    }
  }

  const fused_stage& job_;
  fused_storage& shared_;
  layer_gradients gradients_;
  int end_ = 0;  // of the pieces at hand
  int turn_ = 0;
};

template <bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_fused_stage(const __grid_constant__ fused_sides jobs) {
  if constexpr (arch::has_sm90a) fused_block<IsLast>(jobs.each[IsLast ? 0 : blockIdx.x % 2]).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
