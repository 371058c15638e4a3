// The roles and steps of the resident kernels that are the same in one block as in a cluster.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/triangle/kernels/ready.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// By `mask_warps` warps. They call each mask to L2 one piece before they read it, and leave its `divisor_of`.
template <class Ready>
TILEWELD_DEVICE void read_masks(const resident_first_params& params, Ready& ready) {
  const any_view<3>& mask = params.mask;
  const int position = static_cast<int>(threadIdx.x);
  // That order is its own inverse, so a multiplier finds the divisors of its columns in runs.
  const int slot = run_order<piece_traits<operand>>()(position);
  const auto address_in = [&](piece_place place) -> const void* {
    if (place.column + position >= mask.extent(2)) return nullptr;
    return static_cast<const char*>(mask.data()) +
           mask.offset(place.entry, place.row, place.column + position) * size_of(mask.type());
  };
  piece_place next = params.order.locate(blockIdx.y);
  const void* next_address = address_in(next);
  tile::ring_position at;
  for_each_piece(params.order, [&](unsigned piece) {
    const piece_place place = next;
    const void* address = next_address;
    next = params.order.locate(least(piece + gridDim.y, params.order.count - 1));
    next_address = address_in(next);
    if (next_address != nullptr) arch::prefetch_to_l2(next_address);
    const bool inside = place.column + position < params.shape.columns;
    const float factor = address != nullptr ? load_element<float>(address, mask.type(), 0) : inside ? 1 : 0;
    ready.ring.wait_until_free(at);
    ready.factors[at.stage][slot] = gated_value::divisor_of(factor);
    ready.publish_factors(at, place);
  });
}

/// By each helper of the last stage, which measures 16 positions of the t that `wait_for_t()` returns.
template <class T, int Span, int Stages, class Wait>
TILEWELD_DEVICE void prepare_t(const resident_last_params& params, unsigned piece, int warp,
                               ready_ring<T, Span, Stages>& ready, tile::ring_position& at, const Wait& wait_for_t) {
  const piece_place place = params.order.locate(piece);
  const int first = warp * measured_positions;
  const float stored = piece_traits<T>::scaled
                           ? params.t_units.at(place.entry, place.row, place.column + first + measured_position())
                           : 1;
  const float unit = measure_contracted<Span != block_span>(wait_for_t(), first, stored, params.weights);
  arch::fence_async_shared();  // the multipliers release t for these warps too
  ready.ring.wait_until_free(at);
  if (arch::lane_index() % 4 < 2) ready.factors[at.stage][first + measured_position()] = unit;
  ready.publish_factors(at, place);
}

/// Has a block's two multipliers take the tensor cores in turn, so that one's gates overlap the other's products. Left
/// alone they keep in step.
class product_turns {
 public:
  /// `in_use` says whether both take the same number of turns.
  TILEWELD_DEVICE product_turns(int multiplier, bool in_use) : multiplier_(multiplier), in_use_(in_use) {
    if (multiplier_ == 1) pass();
  }

  TILEWELD_DEVICE void wait() const {
    if (in_use_) arch::sync_threads(turn_barriers + multiplier_, multipliers * warpgroup_size);
  }

  /// It comes before the wait for the products. After it, the compiler would move it in among the gates.
  TILEWELD_DEVICE void pass() const {
    if (in_use_) arch::arrive_threads(turn_barriers + 1 - multiplier_, multipliers * warpgroup_size);
  }

  TILEWELD_DEVICE void finish() const {
    if (multiplier_ == 0) wait();
  }

 private:
  int multiplier_;
  bool in_use_;
};

/// Where the multipliers of the first stage gather their planes, in two slots each.
template <class T, int Span>
using plane_slots = unsigned char[multipliers][2][plane_piece<T, held_bands(Span) * band_hidden>::bytes];

/// The amaxes of a warp's cells in one piece. A band's four cells share one, and lane 4 b + c keeps cell c of band b.
class piece_amaxes {
 public:
  template <int Count>
  TILEWELD_DEVICE void scale(int band, float (&values)[Count]) {
    const cell_amax amax(arch::warp_amax(amax_of(values)));
    amax.scale(values);
    if (band == 0 || arch::lane_index() / cells == band) exponent_ = amax.exponent();
  }

  TILEWELD_DEVICE void record(const resident_first_params& params, const band_share& share, piece_place place) const {
    const int band = arch::lane_index() / cells;
    const int column = place.column + arch::lane_index() % cells * cell_positions;
    if (band >= share.bands || column >= params.shape.pitch) return;
    const int channel = (share.first_band + band) * band_hidden + static_cast<int>(threadIdx.x % warpgroup_size / 4);
    params.amaxes[share.side][cell_index(params.shape, params.weights.width.hidden, place.entry,
                                         place.row * params.shape.pitch + column, channel)] = exponent_;
  }

 private:
  static constexpr int cells = piece_positions / cell_positions;

  std::uint8_t exponent_ = 0;
};

/// A multiplier of the first stage.
template <class T, int Span, int Stages>
TILEWELD_DEVICE void project_pieces(const resident_first_params& params, ready_ring<T, Span, Stages>& ready,
                                    plane_slots<T, Span>& slots, int multiplier) {
  using traits = piece_traits<T>;
  constexpr int run = run_length<traits>;
  constexpr int max_bands = held_bands(Span);
  using layout = plane_piece<T, max_bands * band_hidden>;
  const widths width = params.weights.width;
  const int number = multiplier_number(multiplier);
  if (number >= params.division.multipliers) return;
  const band_share share = params.division.share_of(number, width);
  const int depth = padded_depth(width.channels);
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  resident_band<T, Span, Span - slab_depth> weights[max_bands];
  gated_value gated[max_bands];
#pragma unroll
  for (int band = 0; band < max_bands; ++band) {
    const int packed_band = share.side * side_bands(width) + share.first_band + least(band, share.bands - 1);
    weights[band].load(params.weights.first, packed_band * (depth / slab_depth), depth);
    gated[band] = gated_value(params.weights.first_terms[packed_band * band_hidden + thread / 4]);
  }
  const int partner = number ^ 1;
  const product_turns turns(multiplier, partner < params.division.multipliers &&
                                            params.division.share_of(partner, width).bands == share.bands);

  // A warp holds 8 channels, and stores 32 of their positions at a time.
  const std::uint32_t rows[2] = {layout::offset(thread / warp_size * 8 + thread % 8, thread % warp_size / 8 * 8),
                                 layout::offset(thread / warp_size * 8 + thread % 8, thread % warp_size / 8 * 8 + 32)};
  tile::ring_position at;
  int slot_number = 0;
  float sum[traits::sums] = {};
  for_each_piece(params.order, [&](unsigned /*piece*/) {
    const std::uint32_t slot = arch::shared_address(slots[multiplier][slot_number]);
    [[maybe_unused]] piece_amaxes amaxes;
    ready.ring.wait(at);
#pragma unroll
    for (int band = 0; band < max_bands; ++band) {
      if (band > 0 && band >= share.bands) break;
      turns.wait();
      weights[band].start(sum, ready.x(at, width));
      turns.pass();
      float divisors[2][run];  // read before the wait, or the gates would queue behind them
      for (int half = 0; half < 2; ++half)
        tile::load_vector(divisors[half], ready.factors[at.stage] + (4 * half + thread % 4) * run);
      arch::wgmma_wait<0>(sum);
      float values[traits::sums / 2];
#pragma unroll
      for (int i = 0; i < traits::sums / 2; ++i)
        values[i] = gated[band](sum[i / 2 * 4 + i % 2], sum[i / 2 * 4 + i % 2 + 2], divisors[i / run][i % run]);
      if constexpr (traits::scaled) amaxes.scale(band, values);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        std::uint32_t words[4];
        tile::pack_operand<narrow_plane<T>>(words, values, half);
        arch::store_matrices(slot + layout::plain_offset(band * band_hidden, 0) + rows[half], words);
      }
    }
    const piece_place place = ready.places[at.stage];
    arch::wait_for_store_reads();  // which frees the other slot, for the next piece
    ready.release(at);             // whose fence also publishes the slot
    if (gather_for_store(multiplier)) {
      arch::tma_store(params.sides[share.side], {place.entry, share.first_band * band_hidden, place.row, place.column},
                      slot);
      arch::commit_stores();
    }
    if constexpr (traits::scaled) amaxes.record(params, share, place);
    at.advance(Stages);
    slot_number ^= 1;
  });
  turns.finish();
  arch::wait_for_store_reads();
}

/// What a multiplier of the last stage holds: one band, which is 64 channels of the output.
template <class T, int Span>
class output_band {
 public:
  using traits = piece_traits<T>;
  using layout = pair_piece<T, band_rows>;

  TILEWELD_DEVICE output_band(const resident_last_params& params, int band)
      : params_(params), band_(band), mine_(params.weights, band) {
    const widths width = params.weights.width;
    const int first_slab = band * (output_depth(width) / slab_depth);
    gate_.load(params.weights.last, first_slab, padded_depth(width.channels));
    projection_.load(params.weights.last, first_slab + ceil_div(width.channels, slab_depth),
                     padded_depth(width.hidden));
  }

  /// Computes the update of a ready piece, releases that, and returns its place.
  template <class Ready>
  TILEWELD_DEVICE piece_place update(Ready& ready, tile::ring_position at, const piece_operand<T, contiguous::mn>& t) {
    const auto x = ready.x(at, params_.weights.width);
    if constexpr (Span == block_span) {
      float gates[traits::sums] = {};
      gate_.start(gates, x);
      projection_.start(sum_, t);
      arch::wgmma_wait<0>(gates, sum_);
      apply_units(sum_, ready.factors[at.stage]);
      mine_.gate(sum_, sum_, gates, ready.x_units[at.stage]);
    } else {
      projection_.multiply(sum_, t);
      apply_units(sum_, ready.factors[at.stage]);
      // Wide weights leave registers for only half of the gates. Those are summed where the later values were.
      constexpr int half = traits::sums / 2;
      auto& [earlier, later] = reinterpret_cast<float (&)[2][half]>(sum_);
      float later_values[half];
#pragma unroll
      for (int i = 0; i < half; ++i) later_values[i] = later[i];
      gate_.multiply(later, x);
      mine_.gate(earlier, earlier, later, ready.x_units[at.stage]);
      gate_.multiply(later, x, piece_positions / 2);
      mine_.gate(later, later_values, later, ready.x_units[at.stage] + piece_positions / 2);
    }
    const piece_place place = ready.places[at.stage];
    ready.release(at);
    return place;
  }

  /// Stores the update by way of `slot`, which holds the residual if there is one. Returns whether this thread did.
  TILEWELD_DEVICE bool store(unsigned char* slot, piece_place place, int multiplier) {
    constexpr int pairs = traits::sums / 2;
    const auto first_of = [](int pair) { return pair / 2 * 4 + pair % 2; };  // the second channel's sum is 2 further
    const auto address_of = [&](int pair) {
      return reinterpret_cast<T*>(slot + layout::plain_offset(pair / 2 * 8, 0) +
                                  layout::offset(sum_position(pair % 2), mine_.first % band_rows));
    };
    if (params_.has_residual) {
#pragma unroll
      for (int pair = 0; pair < pairs; ++pair) {
        float residual[2];
        tile::load_vector(residual, address_of(pair));
        sum_[first_of(pair)] += residual[0];
        sum_[first_of(pair) + 2] += residual[1];
      }
    }
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      tile::store_vector(address_of(pair), {sum_[first_of(pair)], sum_[first_of(pair) + 2]});
    }
    arch::fence_async_shared();
    if (!gather_for_store(multiplier)) return false;
    for_each_panel(slot, place,
                   [&](std::uint32_t panel, const int (&box)[4]) { arch::tma_store(params_.out, box, panel); });
    arch::commit_stores();
    return true;
  }

  /// Calls `body(shared address, coordinates)` for each TMA box of the band.
  template <class Body>
  TILEWELD_DEVICE void for_each_panel(unsigned char* slot, piece_place place, const Body& body) const {
#pragma unroll
    for (int panel = 0; panel < layout::panels; ++panel) {
      const int box[] = {place.entry, place.row, place.column, band_ * band_rows + panel * layout::panel_columns};
      body(arch::shared_address(slot) + panel * layout::panel_bytes, box);
    }
  }

 private:
  const resident_last_params& params_;
  int band_;
  output_channels<traits> mine_;
  resident_band<T, Span, Span - slab_depth> gate_;
  resident_band<T, max_resident_hidden(Span)> projection_;
  float sum_[traits::sums] = {};
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
