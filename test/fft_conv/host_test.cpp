// What needs no GPU: the reference, the choice of transform, and the checks.
#include <tileweld/fft_conv/plan.cuh>

#include <algorithm>
#include <set>

#include "fixture.hpp"

using namespace fft_conv_test;
namespace fft = tw::detail::fft_conv;

namespace {

/// A valid call on the host, for a test to spoil.
struct host_call {
  support::host_pool cpu;
  tw::fft_conv_weights weights{cpu.normal({2, 5}), cpu.normal({4})};
  tw::fft_conv_options options;
  tw::fft_conv_args<double> args{cpu.normal({3, 4, 10}), {}, {}, cpu.poisoned({3, 4, 10}), {}};

  host_call() {
    options.channels = 4;
    options.max_length = 10;
  }

  tw::status create() const { return tw::fft_conv<float>::create(weights, options).error(); }
  tw::status reference() const { return tw::reference::fft_conv(weights, options, args); }
};

void check_schedule(int outer_tiles, int inner_tiles, std::size_t slot_bytes) {
  constexpr int resident_blocks = 500;
  constexpr std::size_t l2_bytes = std::size_t{128} << 20;
  const fft::long_schedule schedule = fft::choose_schedule({outer_tiles, inner_tiles, outer_tiles}, fft::max_rows,
                                                           resident_blocks, static_cast<int>(l2_bytes / slot_bytes));
  CHECK(schedule.slots > 2 * schedule.lag);
  CHECK(slot_bytes * schedule.slots < max_workspace_bytes);
}

/// A pass's units hold each line of the tile once, and eight neighbouring lines of a unit share no bank.
void check_units(const fft::half_tile_shape& tile, const fft::half_pass& pass) {
  std::multiset<int> lines;
  std::multiset<int> reached;
  for (int line = 0; line < tile.points / fft::half_line_points; ++line) lines.insert(tile.line_offset(line));
  for (int unit = 0; unit < pass.units; ++unit) {
    for (int line = 0; line < pass.radix << pass.group_bits; ++line)
      reached.insert(pass.unit_offset(unit) + pass.line_offset(line));
  }
  CHECK(reached == lines);
  CHECK(*lines.rbegin() + fft::half_line_bytes <= tile.bytes);
  std::set<int> bank_groups;
  const int count = std::min(8, pass.radix << pass.group_bits);
  for (int line = 0; line < count; ++line) bank_groups.insert(pass.line_offset(line) / fft::bank_group_bytes % 8);
  CHECK(static_cast<int>(bank_groups.size()) == count);
}

}  // namespace

TEST_CASE("fft_conv: the reference agrees with PyTorch", "[fft_conv]") {
  const example::safetensors file = support::case_file("fft_conv");
  const std::string name = GENERATE("causal.", "two_sided.", "short.");
  support::host_pool cpu;
  const auto y = file.tensor<3>(name + "y");
  const index_t shape[] = {y.extent(0), y.extent(1), y.extent(2)};
  const auto widened = [&](const char* tensor) {
    const auto copy = cpu.poisoned(shape);
    const std::vector<double> values = support::host_values(support::footprint::of(file.tensor<3>(name + tensor)));
    std::copy(values.begin(), values.end(), copy.data());
    return copy;
  };
  tw::fft_conv_options options;
  options.channels = shape[1];
  options.max_length = shape[2];
  options.lead = file.tensor<1>(name + "lead").load<index_t>(0);
  const tw::fft_conv_args<double> args{
      widened("u"), widened("pre_gate"), widened("post_gate"), cpu.poisoned(shape), {}};
  REQUIRE_OK(tw::reference::fft_conv({file.tensor<2>(name + "filter"), file.tensor<1>(name + "skip")}, options, args));
  CHECK(support::relative_error(args.y, y) < 1e-13);
}

TEST_CASE("fft_conv: every length has a transform close above it, in bounded memory", "[fft_conv]") {
  const int block_points = GENERATE(10 * fft::warp_points, fft::max_block_points);
  for (int length = 1; length <= fft::max_length;) {
    const fft::transform_shape shape = fft::choose_shape(length, block_points);
    CAPTURE(length, block_points);
    REQUIRE(shape.points() >= length);
    CHECK(shape.points() <= std::max(768, length / 3 * 4 + 4));
    CHECK(shape.is_long() == (length > block_points));
    if (shape.is_long()) {
      const int bits = shape.outer_column_bits();
      CHECK(shape.pieces() << bits <= fft::outer_tile_points);
      check_schedule(shape.piece_points() >> bits, tw::detail::ceil_div(shape.points(), fft::long_tile_points),
                     2 * sizeof(float) * shape.points());
    } else {
      const int points = fft::rows_per_block(shape) * shape.points();
      CHECK(points % fft::warp_points == 0);
      CHECK(points <= block_points);
    }
    length = shape.points() + 1;
  }
}

TEST_CASE("fft_conv: a causal row overhangs a transform wherever a thread for each output allows", "[fft_conv]") {
  for (int length = 1; length <= 2 * fft::max_block_points; ++length) {
    const fft::transform_shape shape = fft::choose_causal_shape(length, fft::max_block_points, true);
    const int past = length - shape.points();
    const bool fits = past <= fft::most_overhang(shape) && shape.points() <= fft::choose_shape(length).points();
    if (!fits) FAIL("at a length of " << length);
  }
  for (const int points : {256, 1024, 4096, 16384}) {
    const int longest = points + fft::most_overhang(fft::choose_shape(points));
    CHECK(fft::choose_causal_shape(longest, fft::max_block_points, true).points() == points);
  }
}

TEST_CASE("fft_conv: every length has a transform in fp16, whose tiles fit and are covered", "[fft_conv]") {
  const int shared_bytes = GENERATE(as<int>{}, tw::detail::portable_shared_bytes, tw::detail::hopper_shared_bytes);
  const auto check_tile = [&](const fft::half_tile_shape& tile, bool has_coarse_pass) {
    CHECK(fft::shared_bytes_for(tile) <= shared_bytes);
    if (has_coarse_pass) check_units(tile, tile.coarse);
    if (tile.fine.radix > 1) check_units(tile, tile.fine);
  };
  for (int length = 1; length <= fft::max_length;) {
    const fft::half_shape shape = fft::choose_half_shape(length, tw::fft_conv_tiles::block_points, shared_bytes);
    CAPTURE(length, shared_bytes);
    REQUIRE(shape.points() >= length);
    CHECK(shape.points() <= length / 3 * 4 + fft::square_points);
    if (shape.is_long()) {
      const fft::half_tile_shape outer = shape.outer_tile();
      const fft::half_tile_shape inner = shape.inner_tile();
      check_tile(outer, true);
      check_tile(inner, shape.has_pass(2));
      CHECK(shape.points() % outer.points == 0);
      CHECK(shape.points() % inner.points == 0);
      CHECK(shape.points() / outer.points <= fft::max_half_outer_tiles);
      check_schedule(shape.points() / outer.points, shape.points() / inner.points,
                     std::size_t{fft::half_point_bytes} * shape.points());
    } else {
      check_tile(shape.block_tile(), true);
    }
    length = shape.points() + 1;
  }
}

TEST_CASE("fft_conv: the spectrum's order is a permutation of each segment", "[fft_conv]") {
  const int lines = GENERATE(fft::shortest_segment_lines, fft::short_segment_lines, fft::line_points);
  std::vector<int> seen(static_cast<std::size_t>(lines) * fft::line_points);
  for (int i = 0; i < lines * fft::line_points; ++i) ++seen.at(fft::spectrum_index(i % lines, i / lines, lines));
  CHECK(std::count(seen.begin(), seen.end(), 1) == lines * fft::line_points);
}

TEST_CASE("fft_conv: create names what is wrong", "[fft_conv]") {
  const auto spoiled = [](const auto& spoil) {
    host_call call;
    spoil(call);
    return call.create();
  };
  REQUIRE_ERROR(spoiled([](host_call& c) { c.weights.filter = {}; }), "filter is [0, 0]");
  REQUIRE_ERROR(
      spoiled([](host_call& c) { c.weights.filter = tw::view<float, 2>(static_cast<float*>(nullptr), 2, 5); }),
      "filter is a null pointer");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.weights.skip = c.cpu.normal({2}); }), "skip is [2]; expected [4]");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.channels = 5; }),
                "channels is 5; expected a multiple of the 2 filters");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.channels = -2; }), "channels is -2");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.max_length = 0; }), "max_length is 0");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.max_length = (1 << 22) + 1; }), "the limit is 4194304");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.lead = 5; }), "lead is 5; expected 0 to 4");
  REQUIRE_ERROR(spoiled([](host_call& c) { c.options.lengths = {4, 11}; }), "lengths holds 11");
}

TEST_CASE("fft_conv: the reference checks its arguments", "[fft_conv]") {
  host_call call;
  call.options.max_length = 9;
  REQUIRE_ERROR(call.reference(), "u has length 10; the operator was created with max_length 9");
  call.options.max_length = 10;
  call.args.post_gate = call.cpu.normal({3, 4, 9});
  REQUIRE_ERROR(call.reference(), "post_gate is [3, 4, 9]; expected [3, 4, 10]");
  call.args.post_gate = call.args.y;
  REQUIRE_ERROR(call.reference(), "y overlaps post_gate");
  CHECK(std::isnan(call.args.y(0, 0, 0)));
}
