// The layout and the schedule of the gating projection, an in-projection that also applies the short filters and
// may multiply two of the streams. All of it runs without a GPU.
#pragma once

#include <tileweld/hyena/plan.cuh>
#include <tileweld/hyena/problem.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

inline constexpr int window = 3;  // the most taps
inline constexpr int line_bytes = 128;
inline constexpr int block_rows = 128;
inline constexpr int cluster_blocks = 2;
inline constexpr int cluster_rows = cluster_blocks * block_rows;
inline constexpr int warp_rows = 16;
inline constexpr int strip_rows = warp_rows / 2;
inline constexpr int tile_tokens = 128;
inline constexpr int tile_runs = 4;  // the lanes that share a row of sums
inline constexpr int run_tokens = tile_tokens / tile_runs;
inline constexpr int loaded_run_tokens = run_tokens + window - 1;
inline constexpr int loaded_tokens = tile_runs * loaded_run_tokens;  // with the filters' halo
/// Weights stay on the chip, in stages that are `line_bytes` deep: these many in registers, and the rest in shared
/// memory.
inline constexpr int register_stages = 8;
inline constexpr int max_stages = 12;
inline constexpr int stage_depth = line_bytes / 2;
inline constexpr int max_inputs = max_stages * stage_depth;

/// Whether two streams are stored as their product. The causal form defines its own: the value times the last gate. The
/// base form applies its gates one by one, so the product of two needs a type with float's exponents.
template <class T>
constexpr bool stores_product(hyena_form form) {
  return form == hyena_form::causal || !std::is_same_v<T, __half>;
}

/// A tile's sample and its first token there.
struct tile_place {
  int sample;
  int token;
};

/// Eight neighbouring channels of one stream.
struct strip {
  int stream;
  int first_channel;
};

/// The order of the packed weights. A warp has two strips: the same channels of the two streams that are multiplied, or
/// sixteen channels of another stream. Neighbouring warps take turns, so that all blocks store equally much.
struct row_order {
  row_order() = default;
  row_order(const sizes& size, bool with_product)
      : streams(static_cast<int>(size.streams())),
        first_factor(streams),
        clusters(static_cast<int>(ceil_div(streams * round_up(size.channels, warp_rows), cluster_rows))) {
    if (!with_product) return;
    first_factor = static_cast<int>(size.form == hyena_form::base ? size.gate_stream(0) : size.value_stream() - 1);
  }

  TILEWELD_HOST_DEVICE bool multiplies(int warp) const {
    return warp % streams == first_factor || warp % streams == first_factor + 1;
  }

  TILEWELD_HOST_DEVICE strip strip_of(int warp, int half) const {
    const int first_channel = warp / streams * warp_rows;
    const int turn = warp % streams;
    if (multiplies(warp)) return {first_factor + half, first_channel + (turn - first_factor) * strip_rows};
    return {turn, first_channel + half * strip_rows};
  }

  int streams = 0;
  int first_factor = 0;  // the product of this stream and the next takes this one's place; `streams` for none
  int clusters = 0;      // that hold all the weights between them
};

/// What follows the product in one row: out[t] = offset + sum over k of taps[k] (unit sum[t + k - left] + bias).
struct alignas(16) row_filter {
  float taps[window];
  float offset;
  float unit;  // what 1 in the row's weights stands for
  float bias;
};

/// The operands' type. Floats are scaled to __half beforehand.
template <class T>
using operand_t = std::conditional_t<is_16_bit<T>, T, __half>;

/// Whether the weights suit it, on a card that holds `clusters` at once. Whole copies of them must fill most of those.
///
/// A short filter is padded to the window with zeros, which carry a NaN past its reach. Only a long filter that goes
/// through a transform, and so spreads the NaN over its row anyway, allows that.
inline bool takes_weights(const problem& size, const row_order& order, int clusters) {
  constexpr int fewest_copies = 3;
  bool may_pad = false;
  for (const filter_size& filter : size.long_filters) may_pad = may_pad || filter.taps > fft_conv::max_direct_taps;
  const auto fits = [&](const filter_size& filter) { return may_pad ? filter.taps <= window : filter.taps == window; };
  return size.inputs <= max_inputs && fewest_copies * order.clusters <= clusters && fits(size.value_filter) &&
         std::all_of(size.gate_filters.begin(), size.gate_filters.end(), fits);
}

/// Whether the input suits it. Each sample ends in a ragged tile, which may add half to the work. The streams of short
/// samples have no gaps, so their rows must be whole units of a store.
template <class T>
bool takes_input(const view<const T, 3>& x) {
  constexpr index_t stored_tokens = is_16_bit<T> ? tma_alignment / sizeof(T) : run_tokens;
  const index_t length = x.extent(1);
  const index_t padded = round_up(length, tile_tokens);
  return (!is_16_bit<T> || fits_tma(x)) && (length >= short_length || length % stored_tokens == 0) && length > 0 &&
         2 * padded <= 3 * length && x.extent(0) * padded <= max_joined_tokens;
}

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
