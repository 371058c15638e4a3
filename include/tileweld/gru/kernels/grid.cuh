// The GRU kernel that serves every call on every card: W_hh is spread over the registers of a cooperative grid.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/gru/kernels/partials.cuh>
#include <tileweld/tile/fetched.cuh>
#include <tileweld/tile/mail.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One tile of one cell, for a share of the groups.
///
/// Each turn of each cell has a place of its own for its mail, as B operands: [group][tile][lane][part][2].
template <class T, int Parts>
class grid_task {
  static constexpr int held = grid_depth(Parts);
  using operands = tile::mail<held, 2 * Parts>;

 public:
  TILEWELD_DEVICE grid_task(const pass<T>& work, const grid_shape& grid) : work_(work), grid_(grid) {}

  TILEWELD_DEVICE void assign(int task) {
    cell_ = task / tiles() % work_.cells;
    tile_ = task % tiles();
    share_ = task / tiles() / work_.cells;
  }

  TILEWELD_DEVICE int number() const { return (share_ * work_.cells + cell_) * tiles() + tile_; }

  /// Posts the initial state.
  TILEWELD_DEVICE void begin() const {
    for (int group = gated_group(share_); group < grid_.groups; group += round_groups()) {
      float h[2] = {};
      if (sample_in(group) < work_.batch) tile::load_vector(h, state_of(sample_in(group)));
      post(0, group, h, scale_of(cell_, sample_in(group)));
    }
  }

  TILEWELD_DEVICE void load_weights() {
    const int warps = is_fed() ? operand_warps : block_warps;
    const int most = ceil_div(tiles(), warps);
    first_depth_ = warp_ % warps * most;
    depth_ = least(most, tiles() - first_depth_);
    const packed_cells<float> packed = work_.weights.from(cell_);
    fragments_ = (reads_below() ? packed.input : packed.recurrent) + tile_ * tile_fragments(Parts, work_.hidden) +
                 fragment_index(Parts, first_depth_, 0, 0) + arch::lane_index();
#pragma unroll
    for (int k = 0; k < held; ++k) {
      if (k < depth_) load_fragments(weights_[k], k);
    }
#pragma unroll
    for (operands& each : coming_) each.forget();
  }

  TILEWELD_DEVICE void take(int turn) {
#pragma unroll 1
    for (int first = share_; first < grid_.groups; first += round_groups()) {
      const int group = gated_group(first);
      const unit_inputs own = fetch(turn, sample_in(group));
      const bool wraps = first + round_groups() >= grid_.groups;
#pragma unroll
      for (int i = 0; i < grid_groups; ++i) {
        if (const int now = first + i * grid_.shares; now < grid_.groups)
          group_sums(i).store(warp_, multiply(coming_[i], source(turn, now)));
        // The next round's mail is on its way during the gates. A lone group's is not posted before them.
        if (i == 0 && grid_.groups <= grid_.shares) {
          coming_[i].forget();
          break;
        }
        if (const int next = (wraps ? share_ : first + round_groups()) + i * grid_.shares; next < grid_.groups)
          coming_[i].request(source(least(turn + (wraps ? 1 : 0), turns() - 1), next), depth_);
      }
      __syncthreads();
      if (group < grid_.groups) advance(turn, group, own);
      __syncthreads();
    }
  }

  TILEWELD_DEVICE void finish() const {
    for (int group = gated_group(share_); sample_in(group) < work_.batch; group += round_groups()) {
#pragma unroll
      for (int u = 0; u < 2; ++u) work_.finish(state_of(sample_in(group))[u], cell_, sample_in(group), unit() + u);
    }
  }

  TILEWELD_DEVICE int turns() const { return work_.steps * grid_.turns_per_step(); }

 private:
  using fragments = uint4[gates][Parts];

  struct gate_constants {
    held_constants<Parts, 2> of_cell;
    float of_input[gates][2];  // the inverse scales of W_ih's rows, where the cell is fed
  };

  /// What a thread's gates need from global memory. Nothing waits for it until they do.
  struct unit_inputs {
    tile::fetched_vector<T, 2> projections[gates];
    float h[2];
    step_word word;
    float scales[2];           // of the state, and of the layer below's
    gate_constants constants;  // split operands leave no registers for these: they are read when they are needed
  };

  TILEWELD_DEVICE int tiles() const { return tile_count(work_.hidden); }
  TILEWELD_DEVICE bool is_fed() const { return work_.chained && cell_ > 0; }
  TILEWELD_DEVICE bool reads_below() const { return is_fed() && warp_ >= operand_warps; }
  TILEWELD_DEVICE int round_groups() const { return grid_groups * grid_.shares; }
  TILEWELD_DEVICE int step_of(int turn) const { return grid_.reset_before ? turn / 2 : turn; }
  TILEWELD_DEVICE int time_of(int turn) const { return work_.time_of(cell_, step_of(turn)); }

  // For the gates, two warps take each group of a round, and a thread two units of one sample.
  TILEWELD_DEVICE int gated_group(int first) const { return first + warp_ / 2 * grid_.shares; }
  TILEWELD_DEVICE int sample_in(int group) const {
    return group * group_samples + warp_ % 2 * half_group + arch::lane_index() % half_group;
  }
  TILEWELD_DEVICE int unit() const { return tile_ * tile_units + fragment_unit(arch::lane_index(), 0); }
  TILEWELD_DEVICE float* state_of(int sample, int copy = 0) const { return work_.state(cell_, sample, copy) + unit(); }
  TILEWELD_DEVICE float scale_of(int cell, int sample) const {
    return work_.state_scales[work_.row_of(cell, least(sample, work_.batch - 1))];
  }

  TILEWELD_DEVICE std::uint32_t* mail_of(int cell, int turn, int group, int tile) const {
    const index_t row = (index_t{cell} * (turns() + 1) + turn) * grid_.groups + group;
    return reinterpret_cast<std::uint32_t*>(work_.operands) + (row * tiles() + tile) * operands::pitch;
  }

  /// The state before this turn, or that of the layer below after it.
  TILEWELD_DEVICE const std::uint32_t* source(int turn, int group) const {
    const int below = reads_below() ? 1 : 0;
    return mail_of(cell_ - below, turn + below, group, first_depth_);
  }

  TILEWELD_DEVICE void post(int turn, int group, const float (&values)[2], float scale) const {
    const int pair = arch::lane_index() / half_group;
    const int reader = column_of(sample_in(0)) * 4 + pair % 4;
    const auto place = [&](int when) { return mail_of(cell_, when, group, tile_) + reader * 2 * Parts + pair / 4; };
#pragma unroll
    for (int part = 0; part < Parts; ++part)
      tile::post(place(turn) + 2 * part, operand_pair(values[0] * scale, values[1] * scale, part));
    constexpr int ahead = 4;
    arch::prefetch_to_l2(place(least(turn + ahead, turns())));
  }

  TILEWELD_DEVICE void load_fragments(fragments& to, int k) const {
#pragma unroll
    for (int i = 0; i < gates * Parts; ++i)
      to[i / Parts][i % Parts] = fragments_[fragment_index(Parts, k, i % Parts, i / Parts)];
  }

  TILEWELD_DEVICE static void add(tile_sums<Parts>& sums, const fragments& weights,
                                  const std::uint32_t (&words)[2 * Parts]) {
    uint2 state[Parts];
    memcpy(state, words, sizeof state);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) sums.add(gate, weights[gate], state);
  }

  /// Weights past those in registers come through L1.
  TILEWELD_DEVICE tile_sums<Parts> multiply(operands& state, const std::uint32_t* from) const {
    tile_sums<Parts> sums;
    state.await(from, depth_);
#pragma unroll
    for (int k = 0; k < held && k < depth_; ++k) add(sums, weights_[k], state.words[k]);
#pragma unroll 1
    for (int first = held; first < depth_; first += held) {
      state.forget();
      state.await(from + first * operands::pitch, depth_ - first);
#pragma unroll
      for (int k = 0; k < held && first + k < depth_; ++k) {
        fragments fetched;
        load_fragments(fetched, first + k);
        add(sums, fetched, state.words[k]);
      }
    }
    return sums;
  }

  TILEWELD_DEVICE gate_constants fetch_constants() const {
    const packed_cells<float> packed = work_.weights.from(cell_);
    gate_constants all{{packed, unit()}, {}};
#pragma unroll
    for (int gate = 0; gate < gates; ++gate)
      tile::load_vector(all.of_input[gate], &packed.constant(input_unscales + gate, unit()));
    return all;
  }

  TILEWELD_DEVICE unit_inputs fetch(int turn, int sample) const {
    unit_inputs own{};
    own.scales[0] = scale_of(cell_, sample);
    own.scales[1] = scale_of(cell_ - (is_fed() ? 1 : 0), sample);
    if constexpr (Parts == 1) own.constants = fetch_constants();
    if (sample >= work_.batch) return own;
    own.word = work_.words != nullptr ? work_.word_of(work_.row_of(cell_, sample), step_of(turn))
                                      : step_word::ending_at(work_.end_of(cell_, sample));
    tile::load_vector(own.h, state_of(sample));
    if (is_fed()) return own;
    constexpr int ahead = 2;
    const T* now = work_.projection(cell_, time_of(turn), sample) + projection_column(0, unit());
    const T* later = work_.projection(cell_, time_of(least(turn + ahead, turns() - 1)), sample);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      own.projections[gate] = tile::fetched_vector<T, 2>::from(now + gate * tile_units);
      arch::prefetch_to_l2(later + projection_column(gate, unit()));
    }
    return own;
  }

  /// With the reset gate before the product, a step's first turn posts r h, and keeps z's exponent in a second state.
  TILEWELD_DEVICE void advance(int turn, int group, const unit_inputs& own) const {
    const gate_constants constants = Parts == 1 ? own.constants : fetch_constants();
    const int sample = sample_in(group);
    const float scale = own.scales[0];
    const group_sums all(warp_ / 2);
    float sums[gates][2] = {};
    float inputs[gates][2] = {};
    all.add(sums, warp_ % 2, 0);
    all.add(inputs, warp_ % 2, operand_warps);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      if (is_fed()) {
#pragma unroll
        for (int u = 0; u < 2; ++u)
          inputs[gate][u] = inputs[gate][u] * exact_inverse(own.scales[1]) * constants.of_input[gate][u];
      } else {
        float terms[2];
        own.projections[gate].widen(terms);
#pragma unroll
        for (int u = 0; u < 2; ++u) sums[gate][u] += inputs[gate][u], inputs[gate][u] = terms[u];
      }
    }

    const bool is_first_half = grid_.reset_before && turn % 2 == 0;
    const bool live = own.word.is_live(time_of(turn));
    float next[2];
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      unit_terms<Parts> terms = constants.of_cell.terms(inputs, sums, u);
      terms.unscale = exact_inverse(scale);
      const float h = terms.start_from(own.h[u], own.word.is_reset(step_of(turn)));
      if (!grid_.reset_before) {
        next[u] = terms.next_state(h);
      } else if (live && is_first_half) {
        next[u] = terms.reset() * h;
        state_of(sample, 1)[u] = terms.exponent(update_gate);
      } else if (live) {
        next[u] = terms.next_state(h, 1, state_of(sample, 1)[u]);
      }
      if (!live) next[u] = own.h[u];
    }
    post(turn + 1, group, next, scale);

    if (is_first_half || sample >= work_.batch) return;
    tile::store_vector(state_of(sample), next);
    if (!work_.has_outputs(cell_)) return;
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      if (unit() + u < work_.sweep_of(cell_).y.extent(2))
        *work_.output(cell_, time_of(turn), sample, unit() + u) = convert<T>(live ? next[u] : 0);
    }
  }

  const pass<T>& work_;
  const grid_shape& grid_;
  int warp_ = arch::warp_index();
  int cell_ = 0;
  int tile_ = 0;
  int share_ = 0;
  int first_depth_ = 0;  // of this warp
  int depth_ = 0;
  const uint4* fragments_ = nullptr;
  fragments weights_[held] = {};
  operands coming_[grid_groups];
};

// A block takes one tile of 16 units, split-K over its warps, and 32 samples in each round:
//
//     await the state in L2 -> W_hh h -> add up in shared memory -> gates -> post the tile's units of the next state
//
// Blocks wait for nothing but their operands. So a chain of layers is a wavefront at no cost: half of a block's warps
// await the layer below, and multiply that by W_ih. Where the card has too few blocks, each takes several tasks in
// every turn, and reads their weights again.
template <class T, int Parts>
__global__ void __launch_bounds__(block_threads, 1)
    grid_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ grid_shape grid) {
  if constexpr (arch::has_sm80) {
    grid_task<T, Parts> own(work, grid);
    const bool has_several = grid.tasks > grid.blocks;
    const auto for_each_task = [&](bool assigns, const auto& body) {
#pragma unroll 1
      for (auto task = static_cast<int>(blockIdx.x); task < grid.tasks; task = own.number() + grid.blocks) {
        if (assigns) own.assign(task);
        body();
      }
    };
    for_each_task(true, [&] { own.begin(); });
#pragma unroll 1
    for (int turn = 0; turn < own.turns(); ++turn) {
      for_each_task(has_several, [&] {
        if (turn == 0 || has_several) own.load_weights();
        own.take(turn);
      });
    }
    for_each_task(true, [&] { own.finish(); });
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
