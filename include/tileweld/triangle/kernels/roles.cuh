// The roles and steps of the resident kernels that are the same in one block as in a cluster.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/triangle/kernels/ready.cuh>
#include <tileweld/triangle/kernels/tanh_gate.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// By `mask_warps` warps. They call each mask to L2 one piece before they read it.
template <class Ready>
TILEWELD_DEVICE void read_masks(const resident_first_params& params, Ready& ready) {
  const any_view<3>& mask = params.mask;
  const int position = static_cast<int>(threadIdx.x);
  // That order is its own inverse, so a multiplier finds the masks of its columns in runs.
  const int slot = run_order<piece_traits<operand>>()(position);
  const void* address = nullptr;
  bool inside = false;
  const auto look_at = [&](unsigned piece) {
    const piece_place place = params.order.locate(piece);
    inside = place.column + position < params.shape.columns;
    address = nullptr;
    if (place.column + position >= mask.extent(2)) return;
    address = static_cast<const char*>(mask.data()) +
              mask.offset(place.entry, place.row, place.column + position) * size_of(mask.type());
    arch::prefetch_to_l2(address);
  };
  look_at(blockIdx.y);
  tile::ring_position at;
  for_each_piece(params.order, [&](unsigned piece) {
    const float factor = address != nullptr ? load_element<float>(address, mask.type(), 0) : inside ? 1 : 0;
    look_at(least(piece + gridDim.y, params.order.count - 1));
    ready.ring.wait_until_free(at);
    ready.factors[at.stage][slot] = factor;
    ready.publish_factors(at);
  });
}

/// By each helper of the last stage, which measures 16 positions of the t that `wait_for_t()` returns. `Measured` is
/// the span that `measure_contracted` takes.
template <int Measured, class T, int Span, int Stages, class Wait>
TILEWELD_DEVICE void prepare_t(const resident_last_params& params, unsigned piece, int warp,
                               ready_ring<T, Span, Stages>& ready, tile::ring_position& at, const Wait& wait_for_t) {
  const piece_place place = params.order.locate(piece);
  const int first = warp * measured_positions;
  const float stored = piece_traits<T>::scaled
                           ? params.t_units.at(place.entry, place.row, place.column + first + measured_position())
                           : 1;
  const float unit = measure_contracted<Measured>(wait_for_t(), first, stored, params.weights);
  arch::fence_async_shared();  // the multipliers release t for these warps too
  ready.ring.wait_until_free(at);
  if (arch::lane_index() % 4 < 2) ready.factors[at.stage][first + measured_position()] = unit;
  ready.publish_factors(at);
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

/// Where the multipliers of the first stage gather their planes, for a helper to store.
template <class T, int Span>
struct plane_slots {
  using layout = plane_piece<T, held_bands(Span) * band_hidden>;
  static constexpr int stages = 2;

  alignas(1024) unsigned char data[stages][multipliers][layout::bytes];
  tile::ring<stages> ring;

  TILEWELD_DEVICE void init(const band_division& division) {
    ring.init(busy_here(division.multipliers) * warpgroup_warps, 1);
  }

  /// By a whole warp of a multiplier, once it has written its part.
  TILEWELD_DEVICE void publish(tile::ring_position at) {
    arch::fence_async_shared();
    __syncwarp();
    if (arch::elect_one()) ring.full[at.stage].arrive();
  }

  /// The role of one helper warp.
  TILEWELD_DEVICE void store(const resident_first_params& params) {
    tile::ring_position at;
    for_each_piece(params.order, [&](unsigned piece) {
      const piece_place place = params.order.locate(piece);
      ring.wait(at);
      __syncwarp();
      if (arch::elect_one()) {
#pragma unroll 1
        for (int multiplier = 0; multiplier < busy_here(params.division.multipliers); ++multiplier) {
          const band_share share = params.division.share_of(multiplier_number(multiplier), params.weights.width);
          arch::tma_store(params.sides[share.side],
                          {place.entry, share.first_band * band_hidden, place.row, place.column},
                          arch::shared_address(data[at.stage][multiplier]));
        }
        arch::commit_stores();
        arch::wait_for_store_reads();
        ring.release(at);
      }
      __syncwarp();
      at.advance(stages);
    });
  }
};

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

/// Those that meet at `weights_barrier`: the block's busy multipliers, and the warp that loads z.
TILEWELD_DEVICE int weights_threads(const band_division& division) {
  return busy_here(division.multipliers) * warpgroup_size + warp_size;
}

/// The role of that warp, which calls `load(piece, turn)`. All but the first piece wait for the weights, which would
/// otherwise queue behind the whole card's rings for as long as two pieces take.
template <class Load>
TILEWELD_DEVICE void load_pieces(const resident_first_params& params, const Load& load) {
  unsigned turn = 0;
  for_each_piece(params.order, [&](unsigned piece) {
    load(piece, turn);
    if (turn++ == 0) arch::sync_threads(weights_barrier, weights_threads(params.division));
  });
}

/// A multiplier of the first stage.
template <class T, int Span, int Stages>
TILEWELD_DEVICE void project_pieces(const resident_first_params& params, ready_ring<T, Span, Stages>& ready,
                                    plane_slots<T, Span>& slots, int multiplier) {
  using traits = piece_traits<T>;
  using layout = typename plane_slots<T, Span>::layout;
  constexpr int run = run_length<traits>;
  constexpr int max_bands = held_bands(Span);
  const widths width = params.weights.width;
  const int number = multiplier_number(multiplier);
  if (number >= params.division.multipliers) return;
  const band_share share = params.division.share_of(number, width);
  const int depth = padded_depth(width.channels);
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  resident_band<T, Span, Span - slab_depth> weights[max_bands];
  halved_terms terms[max_bands];
#pragma unroll
  for (int band = 0; band < max_bands; ++band) {
    const int packed_band = share.side * side_bands(width) + share.first_band + least(band, share.bands - 1);
    weights[band].load(params.weights.first, packed_band * (depth / slab_depth), depth);
    terms[band] = halved_terms(params.weights.first_terms[packed_band * band_hidden + thread / 4]);
  }
  if (terms[max_bands - 1].is_loaded()) arch::arrive_threads(weights_barrier, weights_threads(params.division));
  const int partner = number ^ 1;
  const product_turns turns(multiplier, partner < params.division.multipliers &&
                                            params.division.share_of(partner, width).bands == share.bands);

  // A warp holds 8 channels, and stores 32 of their positions at a time.
  std::uint32_t rows[2];
  for (int half = 0; half < 2; ++half)
    rows[half] = layout::offset(thread / warp_size * 8 + thread % 8, thread % warp_size / 8 * 8 + 4 * run * half);
  arch::pin(rows);  // or they would be worked out for each band
  tile::ring_position from;
  tile::ring_position to;
  for_each_piece(params.order, [&](unsigned piece) {
    const std::uint32_t slot = arch::shared_address(slots.data[to.stage][multiplier]);
    [[maybe_unused]] piece_amaxes amaxes;
    float masks[2][run];
    ready.ring.wait(from);
    for (int half = 0; half < 2; ++half)
      tile::load_vector(masks[half], ready.factors[from.stage] + (4 * half + thread % 4) * run);
    slots.ring.wait_until_free(to);
    static_assert(max_bands == 1 || max_bands == 2 || max_bands == 4);
    // The later pair of bands shares the first one's gates, because a short call waits for each new line of code.
    constexpr int pair = least(max_bands, 2);
#pragma unroll 1
    for (int first = 0; first < (max_bands > pair ? share.bands : 1); first += pair) {
#pragma unroll
      for (int later = 0; later < pair; ++later) {
        const int band = first + later;
        if (later > 0 && band >= share.bands) break;
        float sum[traits::sums];
        halved_terms own;
        const auto start = [&](int held) {
          own = terms[held];
          turns.wait();
          weights[held].start(sum, ready.x(from, width));
        };
        if (first == 0) {
          start(later);
        } else {
          start(max_bands - pair + later);
        }
        turns.pass();
        arch::wgmma_wait<0>(sum);
        float values[2 * run];
        float logits[2 * run];
#pragma unroll
        for (int i = 0; i < 2 * run; ++i) {
          values[i] = sum[i / 2 * 4 + i % 2];
          logits[i] = own.logit(sum[i / 2 * 4 + i % 2 + 2]);
        }
        with_gate(logits, values, [&](auto gate) {
          float gated[2 * run];
#pragma unroll
          for (int i = 0; i < 2 * run; ++i) gated[i] = gate(own.value(values[i]) * masks[i / run][i % run], logits[i]);
          if constexpr (traits::scaled) amaxes.scale(band, gated);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            std::uint32_t words[4];
            tile::pack_operand<narrow_plane<T>>(words, gated, half);
            arch::store_matrices(slot + layout::plain_offset(band * band_hidden, 0) + rows[half], words);
          }
        });
      }
    }
    ready.release_after_wgmma(from);
    slots.publish(to);
    if constexpr (traits::scaled) amaxes.record(params, share, params.order.locate(piece));
    from.advance(Stages);
    to.advance(slots.stages);
  });
  turns.finish();
}

/// What a multiplier of the last stage holds: one band, which is 64 channels of the output.
template <class T, int Span, int Hidden>
class output_band {
 public:
  using traits = piece_traits<T>;
  using layout = pair_piece<T, band_rows>;

  TILEWELD_DEVICE output_band(const resident_last_params& params, int band) : params_(params), band_(band) {
    const channel_terms<float>* terms = params.weights.last_terms + band * band_rows + own_channel();
    for (int i = 0; i < 2; ++i) terms_[i] = halved_terms(terms[i]);
    const widths width = params.weights.width;
    const int first_slab = band * (output_depth(width) / slab_depth);
    gate_.load(params.weights.last, first_slab, padded_depth(width.channels));
    projection_.load(params.weights.last, first_slab + ceil_div(width.channels, slab_depth),
                     padded_depth(width.hidden));
  }

  /// Computes the update of a ready piece, and releases that.
  template <class Ready>
  TILEWELD_DEVICE void update(Ready& ready, tile::ring_position at, const piece_operand<T, contiguous::mn>& t) {
    const auto x = ready.x(at, params_.weights.width);
    if constexpr (Span + Hidden < held_depth) {
      float logits[traits::sums] = {};
      gate_.start(logits, x);
      projection_.start(sum_, t);
      arch::wgmma_wait<1>(logits);
      if (params_.weights.gate_reads_raw) apply_units(logits, ready.x_units[at.stage]);
#pragma unroll
      for (int i = 0; i < traits::sums; ++i) logits[i] = terms_[i / 2 % 2].logit(logits[i]);
      arch::wgmma_wait<0>(sum_);
      with_gate(logits, sum_, [&](auto gate) {
        apply_units(sum_, ready.factors[at.stage]);
#pragma unroll
        for (int i = 0; i < traits::sums; ++i) sum_[i] = gate(terms_[i / 2 % 2].value(sum_[i]), logits[i]);
      });
      Span == block_span ? ready.release_after_wgmma(at) : ready.release(at);
    } else {
      projection_.multiply(sum_, t);
      apply_units(sum_, ready.factors[at.stage]);
      // Wide weights leave registers for only half of the logits, which are summed where the later values were, and
      // for only one kind of gate.
      constexpr int half = traits::sums / 2;
      auto& [earlier, later] = reinterpret_cast<float (&)[2][half]>(sum_);
      float later_values[half];
#pragma unroll
      for (int i = 0; i < half; ++i) later_values[i] = later[i];
      const auto gate_half = [&](float (&updates)[half], const float (&values)[half], float (&logits)[half],
                                 int first) {
        gate_.multiply(logits, x, first);
        if (params_.weights.gate_reads_raw) apply_units(logits, ready.x_units[at.stage] + first);
#pragma unroll
        for (int i = 0; i < half; ++i)
          updates[i] = gate_by_exponential()(terms_[i / 2 % 2].value(values[i]), terms_[i / 2 % 2].logit(logits[i]));
      };
      gate_half(earlier, earlier, later, 0);
      gate_half(later, later_values, later, piece_positions / 2);
      ready.release(at);
    }
  }

  /// Stores the update by way of `slot`, which holds the residual if there is one. Returns whether this thread did.
  TILEWELD_DEVICE bool store(unsigned char* slot, unsigned piece, int multiplier) {
    constexpr int pairs = traits::sums / 2;
    const auto first_of = [](int pair) { return pair / 2 * 4 + pair % 2; };  // the second channel's sum is 2 further
    const std::uint32_t own = layout::offset(sum_position(0), own_channel());
    unsigned char* const starts[] = {slot + own, slot + (own ^ layout::offset(1, 0))};
    const auto address_of = [&](int pair) {
      return reinterpret_cast<T*>(starts[pair % 2] + layout::plain_offset(pair / 2 * 8, 0));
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
    for_each_panel(slot, piece,
                   [&](std::uint32_t panel, const int (&box)[4]) { arch::tma_store(params_.out, box, panel); });
    arch::commit_stores();
    return true;
  }

  /// Calls `body(shared address, coordinates)` for each TMA box of the band.
  template <class Body>
  TILEWELD_DEVICE void for_each_panel(unsigned char* slot, unsigned piece, const Body& body) const {
    const piece_place place = params_.order.locate(piece);
#pragma unroll
    for (int panel = 0; panel < layout::panels; ++panel) {
      const int box[] = {place.entry, place.row, place.column, band_ * band_rows + panel * layout::panel_columns};
      body(arch::shared_address(slot) + panel * layout::panel_bytes, box);
    }
  }

 private:
  /// The first of the thread's two neighbouring channels, within the band.
  TILEWELD_DEVICE static int own_channel() { return arch::fresh_thread_index() % warpgroup_size / 4 * 2; }

  const resident_last_params& params_;
  int band_;
  halved_terms terms_[2];
  resident_band<T, Span, Span - slab_depth> gate_;
  resident_band<T, Hidden, Span == block_span ? Hidden - slab_depth : slab_depth> projection_;
  float sum_[traits::sums] = {};
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
