// The Hopper kernel's products: a slab's shifts times a piece of the weights, both in shared memory.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/dilated_conv/kernels/load.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// A warpgroup's rows, of which product m takes the groups m, m + products, ...
template <class Tile>
TILEWELD_DEVICE std::uint64_t input_descriptor(std::uint32_t rows) {
  return tile::descriptor<row_bytes>(rows, vector_bytes, Tile::products * group_bytes);
}

TILEWELD_DEVICE std::uint64_t weights_descriptor(std::uint32_t tap) {
  return tile::descriptor<row_bytes>(tap, vector_bytes, group_bytes);
}

/// A descriptor as a value that the compiler holds on to rather than working it out at every use. By a whole warp.
TILEWELD_DEVICE std::uint64_t held_descriptor(std::uint64_t operand) {
  return operand >> 32 << 32 | __shfl_sync(all_lanes, static_cast<std::uint32_t>(operand), 0);
}

/// Starts the products of one shift. Sums of whole descriptors take fewer instructions here than `tile::advance`,
/// but in a pairing kernel's loop they lengthen the way to the first product.
template <class T, int Pairing = 1, int Products, int Count>
TILEWELD_DEVICE void issue_shift(float (&sums)[Products][Count], std::uint64_t input, std::uint64_t weights,
                                 bool accumulate = true) {
  constexpr int depth_bytes = 32;
  const auto on = [](std::uint64_t operand, int bytes) {
    return Pairing == 1 ? operand + bytes / vector_bytes : tile::advance(operand, bytes);
  };
  arch::wgmma_fence(sums);
#pragma unroll
  for (int k = 0; k < row_bytes; k += depth_bytes) {
#pragma unroll
    for (int m = 0; m < Products; ++m)
      arch::wgmma<T>(sums[m], on(input, m * group_bytes + k), on(weights, k), accumulate || k > 0);
  }
  arch::wgmma_commit();
}

/// A multiplying warpgroup's walk through its slabs.
template <class Tile>
class slab_multiplier {
  using T = typename Tile::element;
  using sums_t = typename Tile::sums;

 public:
  TILEWELD_DEVICE explicit slab_multiplier(const schedule& order) : order_(order) {}

  /// Turns to a new slab, whose first shift has this input.
  TILEWELD_DEVICE void open(std::uint64_t input) { input_ = {input, 0}; }

  /// Whether a piece's products may start before the last one's end. Split and pairing tiles move their sums
  /// between pieces, and the tallest tile is slower for it.
  static constexpr bool overlaps_pieces = !Tile::split && Tile::pairing == 1 && Tile::products <= 2;

  /// Starts the slab's next `count` shifts, and calls `meanwhile` once the first is under way.
  template <class Meanwhile>
  TILEWELD_DEVICE void start_piece(sums_t& sums, std::uint64_t weights, int count, const Meanwhile& meanwhile) {
    issue_shift<T>(sums, take(input_), weights);
    meanwhile();
    weights = tile::advance(weights, Tile::tap_bytes);
    if (count > 1) issue_shifts(sums, input_, weights, count - 1);
  }

  /// Adds the slab's next `count` shifts, and waits for them. `first_shift` counts from the chunk's first.
  TILEWELD_DEVICE void add_piece(sums_t& sums, std::uint64_t weights, int first_shift, int count) {
    if constexpr (Tile::split) {
      // The tensor cores truncate as they add. So the small terms go first, and each piece has a sum of its own.
      sums_t partial;
      issue_low_terms(partial, input_, weights, count);
      issue_shifts(partial, input_, weights, count);
      arch::wgmma_wait<0>(partial);
      sum_map<Tile>::add(sums, partial);
    } else if constexpr (Tile::pairing == 1) {
      issue_shifts(sums, input_, weights, count);
      arch::wgmma_wait<0>(sums);
    } else {
      // The first tap alone is the earlier step's, in the last columns, and the last tap alone is the later step's.
      const bool opens = first_shift == 0;
      const bool closes = first_shift + count == order_.shifts;
      const int pairs = count - (opens ? 1 : 0) - (closes ? 1 : 0);
      if (opens) multiply_lone_tap<Tile::channels>(sums, take(input_), weights);
      if (pairs > 0) {
        issue_shifts(sums, input_, weights, pairs);
        arch::wgmma_wait<0>(sums);
      }
      if (closes) multiply_lone_tap<0>(sums, take(input_), weights);
    }
  }

 private:
  /// The input of the next shift. A pairing kernel takes its parts in turn.
  struct input_cursor {
    std::uint64_t operand;
    unsigned part;
  };

  /// `tile::advance` by rows, forwards or backwards.
  TILEWELD_DEVICE static std::uint64_t moved(std::uint64_t operand, int rows) {
    return operand >> 32 << 32 | (static_cast<std::uint32_t>(operand) + rows * vectors_per_row);
  }

  /// Returns a shift's input, and moves on to the next one's.
  TILEWELD_DEVICE std::uint64_t take(input_cursor& input) const {
    const std::uint64_t operand = input.operand;
    input.part = (input.part + 1) % Tile::pairing;
    const int rows = input.part == 0 ? order_.shift_rows - (Tile::pairing - 1) * order_.slab_rows : order_.slab_rows;
    input.operand = moved(operand, rows);
    return operand;
  }

  /// Starts those of `count` shifts, at least one, and moves both operands on.
  TILEWELD_DEVICE void issue_shifts(sums_t& sums, input_cursor& input, std::uint64_t& weights, int count) const {
#pragma unroll 1
    do {
      issue_shift<T, Tile::pairing>(sums, take(input), weights);
      weights = tile::advance(weights, Tile::tap_bytes);
    } while (--count > 0);
  }

  /// Starts the small terms of the fp32 mode, which overwrite the sums.
  TILEWELD_DEVICE void issue_low_terms(sums_t& sums, input_cursor input, std::uint64_t weights, int count) const {
    const auto issue_both = [&](bool accumulate) {
      const std::uint64_t high = take(input);
      issue_shift<T>(sums, moved(high, order_.slab_rows), weights, accumulate);
      issue_shift<T>(sums, high, tile::advance(weights, Tile::part_bytes));
      weights = tile::advance(weights, Tile::tap_bytes);
    };
    issue_both(false);
#pragma unroll 1
    while (--count > 0) issue_both(true);
  }

  /// In a pairing kernel, adds one tap to the step whose columns start at `FirstColumn`. Adding 0 gives a value a new
  /// name: ptxas serialises every product if it has to find one's registers inside another's.
  template <int FirstColumn>
  TILEWELD_DEVICE static void multiply_lone_tap(sums_t& sums, std::uint64_t input, std::uint64_t weights) {
    constexpr int count = Tile::channels / 2;
    const auto sum = [&](int i) -> float& { return sums[i / count][FirstColumn / 2 + i % count]; };
    float own[Tile::products][count];
#pragma unroll
    for (int i = 0; i < Tile::products * count; ++i) {
      own[i / count][i % count] = FirstColumn == 0 ? sum(i) : sum(i) + 0.0F;
    }
    issue_shift<T, Tile::pairing>(own, input, weights);
    arch::wgmma_wait<0>(own);
#pragma unroll
    for (int i = 0; i < Tile::products * count; ++i) sum(i) = own[i / count][i % count] + 0.0F;
  }

  const schedule& order_;
  input_cursor input_{};
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
