// The fused kernel for bf16, which stage.cuh outlines. It holds the two weights in shared memory. Hopper.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/triangle/backward/kernels/piece.cuh>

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

struct fused_storage {
  using weight_layout = tile::swizzled_tile<__nv_bfloat16, fused_width, fused_width>;
  using piece = unsigned char[shared_piece<true>::bytes];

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
  using weight_layout = fused_storage::weight_layout;
  using pair_piece = shared_piece<false>;
  using outer_piece = shared_piece<!IsLast>;  // the incoming gradient, and the layers'
  using input_piece = shared_piece<IsLast>;   // u, and `other`
  using sums = float[fused_positions / 2];
  static constexpr int depth = 16;  // of one `wgmma`
  static constexpr int group_rows = 64;

 public:
  TILEWELD_DEVICE explicit fused_block(const fused_stage& job)
      : job_(job), shared_(*arch::dynamic_shared<fused_storage>()) {}

  TILEWELD_DEVICE void run() {
    const auto first = static_cast<int>(blockIdx.x);
    const auto step = static_cast<int>(gridDim.x);
    start(first, step);
    float mask = mask_at(first);
    for (int number = first, turn = 0; number < pieces(); number += step, ++turn) {
      const auto& stage = shared_.ring[turn % 2];
      const pair_piece x(arch::shared_address(stage.z));
      const outer_piece incoming(arch::shared_address(stage.incoming));
      const input_piece other(arch::shared_address(stage.other));
      const input_piece u(arch::shared_address(IsLast ? stage.other : stage.z));
      const piece_place own = own_position(number);
      const bool is_live = own.column < job_.length;
      shared_.full[turn % 2].wait(turn / 2 % 2);

      const float x_spread = job_.is_raw ? 1 : normalize_piece(x, job_.width.channels, job_.epsilon, is_live);
      const float t_spread = IsLast ? normalize_piece(u, job_.width.hidden, job_.epsilon, is_live) : 0;
      take_incoming(incoming, own, is_live, mask);
      hand_over();
      through_gate(x, u, [&] { mask = mask_at(number + step); });
      if (threadIdx.x == 0) arch::wait_for_store_reads();
      hand_over();
      through_layers(x, u);
      __syncthreads();

      const pair_piece addend(arch::shared_address(IsLast ? stage.incoming : stage.other));
      through_piece_norm(d_z(), x, job_.width.channels, x_spread, job_.is_raw, addend, job_.adds);
      if constexpr (IsLast) through_piece_norm(d_t(), u, job_.width.hidden, t_spread, false, u, false);
      arch::wgmma_wait<0>(d_weights_);
      hand_over();
      if (threadIdx.x == 0) {
        if (job_.writes_d_z) d_z().write(job_.d_z, place_of(number));
        if constexpr (IsLast) d_t().write(job_.d_t, place_of(number));
        arch::commit_stores();
        fetch(number + 2 * step, turn % 2);
      }
      __syncwarp();
    }
    finish();
  }

 private:
  /// Of the warpgroup's channels. Asking anew keeps the loop from holding every descriptor in a register.
  TILEWELD_DEVICE static int first_row() { return arch::warpgroup_index() * group_rows; }
  TILEWELD_DEVICE pair_piece d_z() const { return pair_piece(arch::shared_address(shared_.d_z)); }
  TILEWELD_DEVICE input_piece d_t() const { return input_piece(arch::shared_address(shared_.d_t)); }
  TILEWELD_DEVICE outer_piece d_layer(int which) const {
    return outer_piece(arch::shared_address(shared_.d_layers[which]));
  }
  TILEWELD_DEVICE std::uint32_t weight(int which) const { return arch::shared_address(shared_.weights[which]); }

  TILEWELD_DEVICE int pieces() const { return static_cast<int>(job_.order.count); }
  TILEWELD_DEVICE piece_place place_of(int number) const { return job_.order.locate(number); }
  TILEWELD_DEVICE piece_place own_position(int number) const {
    const piece_place first = place_of(number);
    return {first.entry, first.row, first.column + arch::fresh_thread_index() / 4};
  }

  TILEWELD_DEVICE float mask_at(int number) const {
    return IsLast || number >= pieces() ? 1 : job_.mask_at(own_position(number));
  }

  TILEWELD_DEVICE void fetch(int number, int place) const {
    if (number >= pieces()) return;
    const auto& stage = shared_.ring[place];
    arch::mbarrier& full = shared_.full[place];
    full.arrive_expecting(sizeof stage);
    pair_piece(arch::shared_address(stage.z)).fetch(job_.z, place_of(number), full);
    outer_piece(arch::shared_address(stage.incoming)).fetch(job_.incoming, place_of(number), full);
    input_piece(arch::shared_address(stage.other)).fetch(IsLast ? job_.t : job_.d_z, place_of(number), full);
  }

  TILEWELD_DEVICE void start(int first, int step) {
    if (threadIdx.x == 0) {
      shared_.full[0].init(1), shared_.full[1].init(1), shared_.has_weights.init(1);
      arch::fence_barrier_init();
    }
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (threadIdx.x == 0) {
      fetch(first, 0);
      shared_.has_weights.arrive_expecting(sizeof shared_.weights);
      for (int i = 0; i < 2 * weight_layout::panels; ++i) {
        arch::tma_load(weight(i % 2) + i / 2 * weight_layout::panel_bytes, job_.weights[i % 2],
                       {0, i / 2 * weight_layout::panel_columns}, shared_.has_weights);
      }
      fetch(first + step, 1);
    }
    const unsigned row = threadIdx.x % fused_width;
    const bool has_row = static_cast<int>(row) < (IsLast ? job_.width.channels : job_.width.hidden);
    shared_.biases[threadIdx.x / fused_width][row] = has_row ? job_.biases[threadIdx.x / fused_width][row] : 0;
    shared_.has_weights.wait(0);
  }

  /// Into the place of the value's gradient.
  TILEWELD_DEVICE void take_incoming(const outer_piece& incoming, const piece_place& at, bool is_live,
                                     float mask) const {
    const position_values own(incoming);
    if (!IsLast || job_.dropout.data() == nullptr) {
      return own.store(d_layer(0), [&](int pair) {
        return IsLast ? own[pair] : mask == 0 ? float2{} : float2{mask * own[pair].x, mask * own[pair].y};
      });
    }
    const auto* from =
        reinterpret_cast<const std::uint32_t*>(&job_.dropout(at.entry, at.row, is_live ? at.column : 0, 0)) +
        threadIdx.x % 4;
    std::uint32_t kept[position_values::pairs];
#pragma unroll
    for (int pair = 0; pair < position_values::pairs; ++pair)
      kept[pair] = is_live && 8 * pair < job_.width.channels ? from[4 * pair] : 0;
    own.store(d_layer(0), [&](int pair) {
      const float2 factors = arch::unpack<element>(kept[pair]);
      return float2{factors.x * own[pair].x, factors.y * own[pair].y};
    });
  }

  template <class Piece>
  TILEWELD_DEVICE void project(sums& to, int which, const Piece& input) const {
    const int row = first_row();
#pragma unroll
    for (int k = 0; k < fused_width; k += depth)
      arch::wgmma<element, arch::contiguous::k, Piece::over_channels>(to, weight_layout::k_major(weight(which), row, k),
                                                                      input.from_channel(k));
  }

  template <class Meanwhile>
  TILEWELD_DEVICE void through_gate(const pair_piece& x, const input_piece& u, const Meanwhile& meanwhile) {
    const int thread = arch::fresh_thread_index();
    sums values;
    sums logits;
#pragma unroll
    for (int i = 0; i < fused_positions / 2; ++i) {
      values[i] = shared_.biases[0][tile::sum_row(thread, i)];
      logits[i] = shared_.biases[1][tile::sum_row(thread, i)];
    }
    arch::wgmma_fence(values, logits);
    project(values, 0, u);
    project(logits, 1, x);
    arch::wgmma_commit();
    meanwhile();
    arch::wgmma_wait<0>(values, logits);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      typename outer_piece::quarter words;
      d_layer(0).load_by_channel(words, quarter);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int i = 8 * quarter + j;
        const float2 both = arch::unpack<element>(words[j / 2]);
        differentiate_gate(j % 2 == 0 ? both.x : both.y, values[i], logits[i]);
        d_biases_[0][i / 2 % 2] += values[i];
        d_biases_[1][i / 2 % 2] += logits[i];
      }
      d_layer(0).store_by_channel(quarter, values);
      d_layer(1).store_by_channel(quarter, logits);
    }
  }

  TILEWELD_DEVICE void project_back(sums& to, int which, bool adds) const {
    const int row = first_row();
#pragma unroll
    for (int k = 0; k < fused_width; k += depth) {
      arch::wgmma<element, arch::contiguous::mn, outer_piece::over_channels>(
          to, weight_layout::mn_major(weight(which), k, row), d_layer(which).from_channel(k), adds || k > 0);
    }
  }

  template <class Piece>
  TILEWELD_DEVICE void add_gradient(int which, const Piece& input) {
    const int row = first_row();
#pragma unroll
    for (int k = 0; k < fused_positions; k += depth) {
      arch::wgmma<element, outer_piece::over_positions, Piece::over_positions>(
          d_weights_[which], d_layer(which).from_position(k, row), input.from_position(k));
    }
  }

  /// It leaves the weights' products in flight.
  TILEWELD_DEVICE void through_layers(const pair_piece& x, const input_piece& u) {
    sums d_inputs[IsLast ? 2 : 1] = {};
    arch::wgmma_fence(d_inputs, d_weights_);
    project_back(d_inputs[0], 1, false);
    project_back(d_inputs[IsLast ? 1 : 0], 0, !IsLast);
    arch::wgmma_commit();
    add_gradient(0, u);
    add_gradient(1, x);
    arch::wgmma_commit();
    arch::wgmma_wait<1>(d_inputs);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      d_z().store_by_channel(quarter, d_inputs[0]);
      if constexpr (IsLast) d_t().store_by_channel(quarter, d_inputs[1]);
    }
  }

  TILEWELD_DEVICE void finish() const {
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float* const to = &job_.sums(blockIdx.x, which, tile::sum_row(thread, 0), tile::sum_column(thread, 0));
#pragma unroll
      for (int i = 0; i < fused_width / 2; i += 2)
        *reinterpret_cast<float2*>(to + tile::sum_row(0, i) * fused_width + tile::sum_column(0, i)) = {
            d_weights_[which][i], d_weights_[which][i + 1]};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        job_.sums(blockIdx.x, which, fused_width, tile::sum_row(thread, 2 * i)) =
            tile::sum_over_lanes<4>(d_biases_[which][i]);
    }
    if (thread == 0) arch::wait_for_stores();
  }

  const fused_stage& job_;
  fused_storage& shared_;
  float d_biases_[2][2] = {};
  float d_weights_[2][fused_width / 2] = {};
};

template <bool IsLast>
__global__ void __launch_bounds__(hopper_bound(fused_threads), 1)
    through_fused_stage(const __grid_constant__ fused_stage job) {
  if constexpr (arch::has_sm90a) fused_block<IsLast>(job).run();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
