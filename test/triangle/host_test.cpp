// What can be tested without a GPU: the reference, argument checks, index maps, tiles and schedules.
#include <tileweld/triangle/plan.cuh>

#include <set>

#include "../../examples/triangle/checkpoint.hpp"
#include "support/cards.hpp"
#include "triangle/fixture.hpp"

namespace triangle = tw::detail::triangle;
using tw::index_t;

namespace {

tw::triangle_weights weights_in(const example::safetensors& file) {
  return example::triangle_weights_in(file, "", [](const auto& host) { return host; });
}

double reference_error(const example::safetensors& file, bool incoming, bool raw) {
  support::host_pool cpu;
  tw::triangle_options options;
  options.direction = incoming ? tw::triangle_direction::incoming : tw::triangle_direction::outgoing;
  options.gate_reads_raw = raw;
  const tw::triangle_args<double> args = triangle_support::host_args_in(file, cpu);
  REQUIRE_OK(tw::reference::triangle(weights_in(file), options, args));
  const std::string name = std::string(incoming ? "incoming" : "outgoing") + (raw ? "_raw_gate" : "");
  return support::relative_error(args.out, file.tensor<4>(name));
}

}  // namespace

TEST_CASE("the triangle reference matches PyTorch") {
  const bool incoming = GENERATE(false, true);
  const bool raw = GENERATE(false, true);
  CHECK(reference_error(support::case_file("triangle"), incoming, raw) < 1e-13);
}

TEST_CASE("the triangle reference matches OpenFold and Boltz") {
  const example::safetensors file = support::data_file(GENERATE("triangle_openfold", "triangle_boltz"));
  const bool incoming = GENERATE(false, true);
  CHECK(reference_error(file, incoming, false) < 1e-6);
}

TEST_CASE("triangle::create names a wrong weight or option") {
  const example::safetensors file = support::case_file("triangle");
  tw::triangle_weights weights = weights_in(file);
  tw::triangle_options options;
  const auto create = [&] { return tw::triangle<float>::create(weights, options); };
  SECTION("a missing layer") {
    weights.gate_b = {};
    REQUIRE_ERROR(create(), "gate_b.weight is missing; expected [10, 12]");
  }
  SECTION("no weights at all") {
    weights = {};
    REQUIRE_ERROR(create(), "proj_a.weight is [0, 0]");
  }
  SECTION("a layer stored [in, out]") {
    weights.proj_out.weight = weights.proj_out.weight.transposed();
    REQUIRE_ERROR(create(), "proj_out.weight is [10, 12]; expected [12, 10]");
  }
  SECTION("the wrong norm") {
    weights.norm_out = weights.norm_in;
    REQUIRE_ERROR(create(), "norm_out.weight is [12]; expected [10]");
  }
  SECTION("too wide") {
    weights.proj_a.weight = weights.norm_in.weight.broadcast(0, 2000);
    REQUIRE_ERROR(create(), "H is 2000; the limit is 1536");
  }
  SECTION("epsilon") {
    options.epsilon = -1;
    REQUIRE_ERROR(create(), "epsilon is -1");
  }
}

TEST_CASE("a triangle call names a wrong argument") {
  const example::safetensors file = support::case_file("triangle");
  support::host_pool cpu;
  tw::triangle_args<double> args = triangle_support::host_args_in(file, cpu);
  const auto run = [&] { return tw::reference::triangle(weights_in(file), {}, args); };
  SECTION("z is not square") {
    args.z = args.z.slice(2, 0, 4);
    REQUIRE_ERROR(run(), "z is [2, 5, 4, 12]; expected [2, 5, 5, 12]");
  }
  SECTION("a negative size") {
    args.z = tw::view(args.z.data(), -1, 5, 5, 12);
    REQUIRE_ERROR(run(), "an extent is negative");
  }
  SECTION("a size that overflows") {
    args.z = tw::view(args.z.data(), index_t{1} << 60, 5, 5, 12);
    REQUIRE_ERROR(run(), "at most 2^40 elements");
  }
  SECTION("the mask") {
    args.mask = args.mask.slice(0, 0, 1);
    REQUIRE_ERROR(run(), "mask is [1, 5, 5]; expected [2, 5, 5]");
  }
  SECTION("no output") {
    args.out = {};
    REQUIRE_ERROR(run(), "out is missing");
  }
  SECTION("an output that is z transposed") {
    args.z = args.out.transposed(1, 2);
    REQUIRE_ERROR(run(), "out overlaps z");
  }
}

TEST_CASE("packed triangle weights fill their fragments exactly once") {
  constexpr int rows = 128;
  constexpr int depth = 128;
  const int parts = GENERATE(1, 2);
  std::set<int> first;
  std::set<int> last;
  for (int channel = 0; channel < rows; ++channel) {
    for (int i = 0; i < depth * parts; ++i) {
      const int first_row = triangle::first_stage_row(channel / 2, channel % 2 == 1);
      first.insert(triangle::fragment_index(first_row, i / parts, depth, i % parts, parts));
      last.insert(triangle::fragment_index(triangle::last_stage_row(channel), i / parts, depth, i % parts, parts));
    }
  }
  CHECK(first == last);
  CHECK(static_cast<int>(first.size()) == rows * depth * parts);
  CHECK(*first.rbegin() == rows * depth * parts - 1);
}

TEST_CASE("triangle tiles fit their card, for every width that models use") {
  const tw::detail::device_facts device = support::any_card();
  const bool split = GENERATE(false, true);
  for (const int channels : {64, 128, 256, 384}) {
    for (const int hidden : {64, 128, 256, 384}) {
      REQUIRE(triangle::fits({channels, hidden}, triangle::narrow_positions(device.hopper, split), split, device));
      for (const triangle::stage which : {triangle::stage::first, triangle::stage::last}) {
        const triangle::stage_tile tile = triangle::choose_tile(which, {channels, hidden}, split, device);
        CHECK(tile.shared_bytes <= device.shared_bytes);
        CHECK(tile.warpgroups >= 1);
        CHECK(tile.warpgroups <= triangle::max_warpgroups(which, tile.positions, split));
      }
    }
  }
}

TEST_CASE("the resident triangle kernels take each band once, within a cluster") {
  const auto [has_a, has_b] = GENERATE(std::pair(true, true), std::pair(true, false), std::pair(false, true));
  for (const int channels : {8, 128, 136, 256, 384}) {
    for (int hidden = 1; triangle::resident_span({channels, hidden}) != 0; hidden += 31) {
      const triangle::widths width{channels, hidden};
      const int span = triangle::resident_span(width);
      const triangle::band_division division(width, span, has_a, has_b);
      CHECK(division.multipliers <=
            triangle::multipliers *
                (span == triangle::block_span ? tw::detail::ceil_div(hidden, span) : triangle::max_cluster));
      int taken[2] = {};
      for (int multiplier = 0; multiplier < division.multipliers; ++multiplier) {
        const triangle::band_share share = division.share_of(multiplier, width);
        CHECK(share.first_band == taken[share.side]);
        CHECK((share.bands >= 1 && share.bands <= triangle::held_bands(span)));
        taken[share.side] += share.bands;
      }
      CHECK(taken[0] == (has_a ? triangle::side_bands(width) : 0));
      CHECK(taken[1] == (has_b ? triangle::side_bands(width) : 0));
    }
  }
}

namespace {

constexpr int plane_count = 128;
constexpr int plane_element_bytes = 2;
constexpr triangle::plane_format unscaled{plane_count, plane_element_bytes, false};
constexpr triangle::plane_format scaled{plane_count, plane_element_bytes, true};

/// The workspace of a call whose rows may be padded by a sixth.
double bytes(index_t batch, int length, double limit, const triangle::plane_format& format = unscaled) {
  const auto most = static_cast<std::size_t>(limit);
  const auto plan = triangle::choose_schedule(batch, length, format, most);
  REQUIRE_OK(plan);
  const triangle::schedule padded = triangle::with_rows_on_lines(*plan, length / 6, format, most);
  return static_cast<double>(triangle::workspace_size(padded, format));
}

}  // namespace

TEST_CASE("a triangle workspace serves every smaller call") {
  const triangle::plane_format format = GENERATE(unscaled, scaled);
  for (const index_t batch : {1, 2, 3, 5, 8, 13, 40}) {
    for (int length = 1; length < 2100; ++length) {
      CAPTURE(batch, length);
      REQUIRE(bytes(batch, length, 0, format) <= bytes(batch, length + 1, 0, format));
      REQUIRE(bytes(batch, length, 0, format) <= bytes(batch + 1, length, 0, format));
    }
  }
}

TEST_CASE("a triangle schedule keeps to its memory") {
  const auto unit = [](int length) {
    const auto padded = static_cast<double>(tw::detail::round_up(length, 16));
    return padded * padded * plane_count * plane_element_bytes;
  };
  for (int length = 1; length < 6000; length += 37) {
    for (const index_t batch : {1, 50}) {
      CHECK(bytes(batch, length, 0) <= 3.1 * unit(length) * static_cast<double>(batch) + 32e6);
    }
    if (length > 128) CHECK(bytes(3, length, 1.3 * unit(length)) <= 1.3 * unit(length));
  }
  CHECK(bytes(1, 2048, 1.3 * unit(2048)) == (1 + 1.125 * 512 / 2048) * unit(2048));
  CHECK(bytes(1, 1001, 0) == 3.0 * 1001 * 1024 * plane_count * plane_element_bytes);
  CHECK(bytes(1, 1024, 0, scaled) <= 1.003 * bytes(1, 1024, 0));
  CHECK(bytes(5, 64, 7 * unit(64)) == 6 * unit(64));
  REQUIRE_ERROR(triangle::choose_schedule(1, 64, unscaled, 1000), "N = 64 needs at least 1343488");
}
