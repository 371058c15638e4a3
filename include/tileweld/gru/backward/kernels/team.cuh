// The recurrence backwards with W_hh in registers: of one block for H up to 128, and from sm_90 on of a cluster for H
// up to 512.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/gru/backward/kernels/cell.cuh>
#include <tileweld/gru/kernels/partials.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

struct team_launch {
  int slices;
  int samples;  // of each team
};

/// What both roles of a block's warps know. Shared memory holds, for each turn:
///
///     unscales    [slice][column]
///     operands    [band][gate][part][column][unit]
///     inbox       [slice that sent it][band][sample][unit]
template <int Parts, int Units, int Tiles, bool IsCluster>
struct team_place {
  static constexpr int parts = Parts;
  static constexpr int units = Units;
  static constexpr int tiles = Tiles;
  static constexpr bool is_cluster = IsCluster;
  static constexpr team_form form{Parts, Units, Tiles, IsCluster, arch::has_sm90a};
  static constexpr int unscale_bytes = group_samples * static_cast<int>(sizeof(float));
  static constexpr int band_bytes = gates * Parts * team_form::chunk_bytes;
  static constexpr int operand_bytes = form.operand_bytes();
  static constexpr int sender_bytes = form.block_bands() * team_form::box_bytes;
  static constexpr int inbox_bytes = form.inbox_bytes();
  static constexpr int inboxes = form.inboxes();
  static constexpr int output_bands = Tiles * tile_units / band_units;  // of a warp that multiplies
  static constexpr int operands_barrier = 1;
  static constexpr int inbox_barrier = 2;  // of a lone block

  template <class T>
  TILEWELD_DEVICE team_place(const recurrence<T>& all, const team_launch& shape)
      : slices(shape.slices),
        bands(all.padded / band_units),
        first_sample(static_cast<int>(arch::fresh_block_index()) / (IsCluster ? slices : 1) * shape.samples),
        count(least(shape.samples, all.batch - first_sample)) {
    if constexpr (IsCluster) rank = arch::cluster_rank();
  }

  TILEWELD_DEVICE int block_slices() const { return IsCluster ? 1 : slices; }
  TILEWELD_DEVICE int multiplying_warps() const { return block_slices() * ceil_div(bands, output_bands); }
  TILEWELD_DEVICE int walking_warps() const { return block_slices() * count; }
  TILEWELD_DEVICE int threads() const { return (multiplying_warps() + walking_warps()) * warp_size; }

  TILEWELD_DEVICE static int turn_of(int walked) { return IsCluster ? walked & 1 : 0; }
  TILEWELD_DEVICE static arch::mbarrier& arrived(int turn) { return arch::dynamic_shared<arch::mbarrier>()[turn]; }

  /// Of four units in a box. The swizzle spreads four samples' stores over the banks.
  TILEWELD_DEVICE static int piece_offset(int sample, int piece) {
    return (sample * (band_units / 4) + (piece ^ sample % half_group * 2)) * tile::vector_bytes;
  }

  int slices;
  int bands;  // of the whole cell
  int first_sample;
  int count;
  int rank = 0;
};

/// One slice's gradients times their rows of W_hh, for some bands of its columns.
template <class Team>
class slice_product {
  static constexpr int parts = Team::parts;
  static constexpr int depth = Team::form.depth();
  static constexpr int parking = Team::form.parking();
  static constexpr int owners = Team::output_bands / Team::units;
  using sums_type = tile_sums<parts, Team::tiles>;

 public:
  TILEWELD_DEVICE slice_product(const Team& team, const uint4* matrix, int warp)
      : slice_(warp % team.block_slices()),
        first_band_(warp / team.block_slices() * Team::output_bands),
        bands_(team.bands - first_band_),
        samples_(team.count - arch::lane_index() % half_group),
        operands_(team_form::operands + slice_ * Team::band_bytes + arch::lane_index() * tile::vector_bytes),
        unscales_(team_form::unscales + slice_ * Team::unscale_bytes +
                  arch::lane_index() % half_group * static_cast<int>(sizeof(float2))),
        box_(Team::inboxes + (team.rank + slice_) * Team::sender_bytes +
             (Team::is_cluster ? 0 : first_band_ * team_form::box_bytes) +
             Team::piece_offset(arch::lane_index() % half_group, arch::lane_index() / half_group)) {
    if constexpr (Team::is_cluster) {
#pragma unroll
      for (int i = 0; i < owners; ++i) {
        const int owner = least(first_band_ / Team::units + i, team.slices - 1);
        boxes_[i] = arch::address_in_block(box_.address(), owner);
        barriers_[i] = arch::address_in_block(Team::arrived(0).address(), owner);
      }
    }
    const int band = (team.rank + slice_) * Team::units;
    const uint4* own = matrix + (first_band_ * team.bands + band) * band_fragments(parts) + arch::lane_index();
    weights_.load(
        arch::dynamic_shared<uint4>() + parking / std::size_t{tile::vector_bytes} + warp * weights_.parked_fragments,
        [&](int k, int part, int tile) {
          const bool exists = band + k / band_depths < team.bands && tile / band_tiles < bands_;
          return arch::load_or_zero(own + tile / band_tiles * team.bands * band_fragments(parts) +
                                        ((k * parts + part) * band_tiles + tile % band_tiles) * warp_size,
                                    exists);
        });
  }

  TILEWELD_DEVICE void run(int steps, int threads) const {
#pragma unroll 1
    for (int walked = 0; walked < steps; ++walked) {
      const int turn = Team::turn_of(walked);
      arch::sync_threads(Team::operands_barrier, threads);
      float unscales[2];
      tile::load_vector(unscales, unscales_.at<float>(turn * Team::unscale_bytes));
      hand_on(multiply(turn), unscales, turn);
      if constexpr (!Team::is_cluster) arch::arrive_threads(Team::inbox_barrier, threads);
    }
  }

 private:
  TILEWELD_DEVICE sums_type multiply(int turn) const {
    sums_type sums;
#pragma unroll
    for (int chunk = 0; chunk < depth / 2; ++chunk) {
      uint2 halves[2][parts];
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        const uint4 row =
            *operands_.at<uint4>(turn * Team::operand_bytes + (chunk * parts + part) * team_form::chunk_bytes);
        halves[0][part] = {row.x, row.y};
        halves[1][part] = {row.z, row.w};
      }
      weights_.add_product(sums, 2 * chunk, halves[0]);
      weights_.add_product(sums, 2 * chunk + 1, halves[1]);
    }
    return sums;
  }

  /// To the inboxes of the columns' owners. A lone block has a box for every sum, wanted or not.
  TILEWELD_DEVICE void hand_on(const sums_type& sums, const float (&unscales)[2], int turn) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if ((Team::is_cluster || half > 0) && half * half_group >= samples_) break;
#pragma unroll
      for (int band = 0; band < Team::output_bands; ++band) {
        const auto bits = [&](int u) {
          return __float_as_uint(sums.total(band_tiles * band + u / 2, half, u % 2) * unscales[half]);
        };
        const uint4 piece{bits(0), bits(1), bits(2), bits(3)};
        const int offset = turn * Team::inbox_bytes + half * team_form::box_bytes / 2;
        if constexpr (Team::is_cluster) {
          if (band > 0 && band >= bands_) break;
          arch::store_async(boxes_[band / Team::units] + offset + band % Team::units * team_form::box_bytes, piece,
                            barriers_[band / Team::units] + turn * static_cast<int>(sizeof(arch::mbarrier)));
        } else {
          *box_.at<uint4>(offset + band * team_form::box_bytes) = piece;
        }
      }
    }
  }

  int slice_;  // in the block
  int first_band_;
  int bands_;    // from there on
  int samples_;  // from this lane's first one on
  shared_place operands_;
  shared_place unscales_;
  shared_place box_;
  std::uint32_t boxes_[owners] = {};  // in the owners' blocks
  std::uint32_t barriers_[owners] = {};
  warp_weights<parts, depth, Team::form.held(), Team::tiles> weights_;
};

/// Where a lane that walks belongs. One past the last unit shadows the first.
struct lane_place {
  int sample;  // in the team
  int unit;    // in the block
  int sample_in_batch;
  int unit_in_cell;
  bool exists;

  template <class Team>
  TILEWELD_DEVICE lane_place(const Team& team, int thread)
      : sample(thread / warp_size / team.block_slices()),
        unit(thread / warp_size % team.block_slices() * band_units + thread % warp_size * Team::units),
        sample_in_batch(team.first_sample + sample),
        unit_in_cell(team.rank * Team::units * band_units + unit),
        exists(Team::units == 1 || unit_in_cell < team.bands * band_units) {
    if (!exists) unit_in_cell = 0;
  }
};

/// One slice of one sample, from step to step.
template <class T, class Team>
class slice_walk {
  static constexpr int units = Team::units;
  static constexpr int most_slices = Team::form.most_slices();
  static constexpr int prefetched_steps = 6;
  /// The rows of W_hh are packed with this amax.
  static constexpr auto row_amax = static_cast<float>(1 << operand_exponent);
  using walk = unit_walk<T, units>;

 public:
  TILEWELD_DEVICE slice_walk(const recurrence<T>& all, const cell_walk<T>& cell, const lane_place& me)
      : own_(all, cell, me.sample_in_batch, me.unit_in_cell, me.exists),
        sectors_(own_.sectors()),
        operand_(team_form::operands + me.unit / band_units * Team::band_bytes +
                 (column_of(me.sample) * band_units + me.unit % band_units) * half_bytes),
        unscale_(team_form::unscales + me.unit / (units * band_units) * Team::unscale_bytes +
                 column_of(me.sample) * static_cast<int>(sizeof(float))),
        box_(Team::inboxes + me.unit / band_units * team_form::box_bytes +
             Team::piece_offset(me.sample, me.unit % band_units / 4) + me.unit % 4 * static_cast<int>(sizeof(float))) {
#pragma unroll
    for (int i = 0; i < gates * units; ++i) {
      row_scales_[i / units][i % units] =
          row_amax * cell.packed.constant(recurrent_unscales + i / units, me.unit_in_cell + i % units);
    }
    tile::load_vector(d_h_, carried_by(all, cell, me.sample_in_batch, me.unit_in_cell, carried_state));
  }

  /// `expected` is the inbox's bytes in one thread of a cluster's block, and otherwise 0.
  TILEWELD_DEVICE void run(int steps, int threads, int slices, int expected) {
    own_.fetch(0);
#pragma unroll
    for (int walked = 1; walked < prefetched_steps; ++walked) prefetch(least(walked, steps - 1));
    prepare(0, steps);
    post(0, threads);
#pragma unroll 1
    for (int walked = 0;; ++walked) {
      const int turn = Team::turn_of(walked);
      if constexpr (Team::is_cluster) {
        if (expected > 0) Team::arrived(turn).arrive_expecting(expected);
      }
      const bool is_cut = leave(walked);
      prepare(walked + 1, steps);
      if constexpr (Team::is_cluster) {
        Team::arrived(turn).wait(walked >> 1 & 1);
      } else {
        arch::sync_threads(Team::inbox_barrier, threads);
      }
      receive(turn, slices, is_cut);
      if (walked + 1 == steps) return;
      post(Team::turn_of(walked + 1), threads);
    }
  }

  TILEWELD_DEVICE void finish(const recurrence<T>& all, const cell_walk<T>& cell, const lane_place& me) const {
    if constexpr (narrows_gradients<T>) raise_amax(cell.range->amax, amax_);
    if (!me.exists) return;
    const auto carried = [&](int kind) { return carried_by(all, cell, me.sample_in_batch, me.unit_in_cell, kind); };
    tile::store_vector(carried(carried_state), d_h_);
    float totals[gradient_kinds][units];
#pragma unroll
    for (int kind = 0; kind < gradient_kinds; ++kind) tile::load_vector(totals[kind], carried(kind));
#pragma unroll
    for (int kind = 0; kind < gradient_kinds; ++kind) {
#pragma unroll
      for (int u = 0; u < units; ++u) totals[kind][u] += sums_[kind][u];
      tile::store_vector(carried(kind), totals[kind]);
    }
  }

 private:
  TILEWELD_DEVICE void prefetch(int walked) const {
    arch::prefetch_to_l2(
        arch::add_product(static_cast<const char*>(sectors_.start), sectors_.pitch, own_.position_after(walked)));
    arch::prefetch_to_l2(own_.mark_after(walked));
  }

  /// Nothing reads it, but ptxas must compute it here. It would otherwise put the arithmetic off until its use.
  TILEWELD_DEVICE static void settle(float value) {
    arch::dynamic_shared<volatile float>()[team_form::sink / sizeof(float) + threadIdx.x % block_threads] = value;
  }

  /// All of a step that does not depend on the step after it. The next one's loads start as early as they can.
  TILEWELD_DEVICE void prepare(int walked, int steps) {
    cell_terms<float> step[units];
    float sum = 0;
#pragma unroll
    for (int u = 0; u < units; ++u) {
      step[u] = own_.terms(u);
      sum += (step[u].logits[0] + step[u].logits[1]) + (step[u].logits[2] + step[u].recurrent) +
             (step[u].previous + step[u].d_y);
    }
    is_cut_ = step[0].is_cut;
    if constexpr (units == 1 || !is_16_bit<T>) settle(sum);  // pairs take fewer registers as they were loaded
    if (walked == steps) return;
    own_.fetch(least(walked + 1, steps - 1));
    prefetch(least(walked + prefetched_steps, steps - 1));
    sum = 0;
#pragma unroll
    for (int u = 0; u < units; ++u) {
      d_h_[u] += step[u].d_y;
      slopes_[u] = cell_slopes<float>::of<unit_terms<Team::parts>::level>(step[u], false);
#pragma unroll
      for (int gate = 0; gate < gates; ++gate)
        sum += terms_[gate][u] = slopes_[u].gradient(gate == new_gate ? recurrent_new : gate, row_scales_[gate][u]);
    }
    settle(sum);
  }

  /// Adds up the slices' sums in a fixed order. The boxes of slices that do not exist hold zeros.
  TILEWELD_DEVICE void receive(int turn, int slices, bool is_cut) {
    constexpr int run = least(most_slices, 8);
    float totals[units] = {};
#pragma unroll
    for (int first = 0; first < most_slices; first += run) {
      if (first > 0 && first >= slices) break;
      float sums[run][units];
#pragma unroll
      for (int i = 0; i < run; ++i)
        tile::load_vector(sums[i], box_.at<float>(turn * Team::inbox_bytes + (first + i) * Team::sender_bytes));
#pragma unroll
      for (int i = 0; i < run / 4 * units; ++i) {
        const auto* four = sums + i / units * 4;
        const int u = i % units;
        const float sum = (four[0][u] + four[1][u]) + (four[2][u] + four[3][u]);
        totals[u] = first == 0 && i < units ? sum : totals[u] + sum;
      }
    }
#pragma unroll
    for (int u = 0; u < units; ++u) d_h_[u] = is_cut ? d_h_[u] : fmaf(totals[u], 1 / row_amax, d_h_[u]);
  }

  /// Writes the gradients of W_hh h as operands, under the scale that brings the slice's largest to 2^14.
  TILEWELD_DEVICE void post(int turn, int threads) const {
    constexpr std::uint32_t exponent_bits = 0x7f800000;
    constexpr std::uint32_t headroom = (operand_exponent - 1) << 23;
    float terms[gates][units];
    float amax = 0x1p-112F;  // so that the scale and its inverse are both normal
#pragma unroll
    for (int i = 0; i < gates * units; ++i) {
      terms[i / units][i % units] = d_h_[i % units] * terms_[i / units][i % units];
      amax = fmaxf(amax, fabsf(terms[i / units][i % units]));
    }
    const float unscale = __uint_as_float((__float_as_uint(arch::warp_amax(amax)) & exponent_bits) - headroom);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      store_operands<Team::parts>(operand_.at(turn * Team::operand_bytes + gate * Team::parts * team_form::chunk_bytes),
                                  team_form::chunk_bytes, terms[gate], exact_inverse(unscale));
    }
    if (arch::lane_index() == 0) *unscale_.at<float>(turn * Team::unscale_bytes) = unscale;
    arch::arrive_threads(Team::operands_barrier, threads);
  }

  /// Writes a step's gradients, and keeps what its update gate lets through. Returns whether the step is cut.
  TILEWELD_DEVICE bool leave(int walked) {
#pragma unroll
    for (int kind = 0; kind < gradient_kinds; ++kind) {
      float gradients[units];
#pragma unroll
      for (int u = 0; u < units; ++u) {
        gradients[u] = slopes_[u].gradient(kind, d_h_[u]);
        sums_[kind][u] += gradients[u];
        if (narrows_gradients<T> && kind != recurrent_new) amax_ = fmaxf(amax_, fabsf(gradients[u]));
      }
      own_.store(walked, kind, gradients);
    }
#pragma unroll
    for (int u = 0; u < units; ++u) d_h_[u] = is_cut_ ? 0 : d_h_[u] * slopes_[u].kept;
    return is_cut_;
  }

  walk own_;
  typename walk::column sectors_;
  shared_place operand_;
  shared_place unscale_;
  shared_place box_;
  float row_scales_[gates][units];
  cell_slopes<float> slopes_[units];
  float terms_[gates][units];  // the slopes of W_hh h, times their rows' scales
  bool is_cut_ = false;
  float d_h_[units];
  float amax_ = 0;
  float sums_[gradient_kinds][units] = {};
};

// A team takes a few samples of cell blockIdx.y. It cuts the units into slices, and a block holds its slices' rows of
// W_hh. So the product is split-K over the slices, and what they exchange is partial sums: a third as many as there are
// gradients.
//
//     up to 8 warps walk:       add up the inbox -> d_h -> operands; then write the gradients and prepare the next step
//     up to 8 warps multiply:   operands times W_hh -> the inbox of each column's owner
//
// Gradients have no bound, so each step of each sample's slice measures its own scale for the __half operands.
//
// In a cluster the sums travel by st.async. A block sends only after it has read its inbox, and goes on only when all
// have sent: so of two inboxes taken in turn, none is written while it is read.
template <class T, int Parts, int Units, int Tiles, bool IsCluster>
__global__ void __launch_bounds__(IsCluster ? cluster_bound(team_threads) : team_threads, 1)
    recur_in_team(const __grid_constant__ recurrence<T> all, const __grid_constant__ team_launch shape) {
  if constexpr (IsCluster ? arch::has_sm90 : arch::has_sm80) {
    using place = team_place<Parts, Units, Tiles, IsCluster>;
    constexpr int cleared = place::form.parking() / static_cast<int>(sizeof(uint4));
    constexpr int walking_registers = place::form.walking_registers();
    constexpr int multiplying_registers = place::form.multiplying_registers();
    const cell_walk<T>& cell = all.walks[blockIdx.y];
    for (auto i = static_cast<int>(threadIdx.x) + 1; i < cleared; i += team_threads)
      arch::dynamic_shared<uint4>()[i] = {};
    if constexpr (IsCluster) {
      if (threadIdx.x == 0) place::arrived(0).init(1), place::arrived(1).init(1), arch::fence_barrier_init();
      arch::sync_cluster();
    } else {
      __syncthreads();
    }

    if (arch::warpgroup_index() < block_threads / warpgroup_size) {
      arch::claim_registers<multiplying_registers>();
      const place team(all, shape);
      const int warp = arch::warp_index();
      if (warp >= team.multiplying_warps()) return;
      // The weights need no wait: they are older than the copies into `carried`, which wait before this can start.
      const slice_product<place> product(team, cell.fragments, warp);
      arch::let_next_grid_start();
      product.run(cell.steps, team.threads());
    } else {
      arch::release_registers<walking_registers>();
      const place team(all, shape);
      if (arch::warp_index() - block_warps >= team.walking_warps()) return;
      arch::wait_for_previous_grid();
      arch::let_next_grid_start();
      const int thread = static_cast<int>(threadIdx.x) - block_threads;
      const int sample_bytes = least(Units, team.bands - team.rank * Units) * team_form::box_bytes / group_samples;
      slice_walk<T, place> own(all, cell, {team, thread});
      own.run(cell.steps, team.threads(), team.slices, thread == 0 ? team.slices * team.count * sample_bytes : 0);
      own.finish(all, cell, {place(all, shape), arch::fresh_thread_index() - block_threads});
    }
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
