// What needs no GPU: the model of PyTorch, the checks, the layouts and the choice of kernels.
#include <tileweld/hyena/kernels/gating_geometry.cuh>

#include <set>

#include "plain.hpp"

namespace hyena_test {
namespace {

TEST_CASE("the model of plain PyTorch has the reference's values, and its type's error") {
  const example::safetensors file = support::case_file("hyena");
  stored_case stored = GENERATE(false, true) ? base_case(file) : hyenadna_case(file, "causal.");
  support::host_pool cpu;
  const index_t taps = GENERATE(20, 150);
  stored.options.max_length = 150;
  for (tw::hyena_filter& filter : stored.weights.mixer.long_filters) filter.taps = cpu.normal({8, taps}, 0.1);
  const tw::view<double, 3> x = cpu.normal({2, 150, 8});
  const tw::view<double, 3> y = cpu.poisoned({2, 150, 8});
  REQUIRE_OK(tw::reference::hyena(stored.weights, stored.options, {x, y}));

  plain_hyena model(tw::element_type::bfloat16, stored.options);
  const plain_result result = model.layer(stored.weights, x);
  CHECK(support::relative_error(result.want, y) < 1e-12);
  CHECK(support::relative_error(result.plain, y) > 0x1p-9);
  CHECK(support::relative_error(result.plain, y) < 0x1p-6);
}

TEST_CASE("create names what is wrong with Hyena's weights and options") {
  const example::safetensors file = support::case_file("hyena");
  const stored_case good = hyenadna_case(file, "causal.");
  stored_case bad = good;
  tw::hyena_mixer_weights& mixer = bad.weights.mixer;
  const auto sine = [&]() -> tw::hyena_sine_filter& {
    return std::get<tw::hyena_sine_filter>(mixer.long_filters[1].taps);
  };
  const auto rejected = [&](const char* message) {
    REQUIRE_ERROR(tw::hyena<float>::create(bad.weights, bad.options), message);
    bad = good;
  };

  sine().shift.reset();
  rejected("long filter 1: shift is not set");
  sine().shift = std::nan("");
  rejected("shift is nan");
  bad.options.max_length = 91;
  rejected("features has 90 positions; expected at least max_length, 91");
  bad.options.max_length = 0;
  rejected("max_length is 0");
  bad.options.lengths = {76};
  rejected("lengths holds 76");
  bad.options.form = tw::hyena_form::base;
  rejected("long_filters has 2 entries; this form takes 1 at order 3");
  mixer.gate_filters.resize(1);
  rejected("the number of gate_filters, is 1");
  bad.weights.in_proj.weight = good.weights.in_proj.weight.slice(0, 0, 24);
  rejected("in_proj.weight is [24, 8]; expected [32, 8]");
  bad.weights.out_proj = {};
  rejected("columns of out_proj.weight is 0");
  mixer.gate_filters[2] = {mixer.gate_filters[2].weight.slice(0, 0, 3), {}};
  rejected("gate_filters[2].weight is [3, 3]; expected at least one tap, and groups that divide the 8 channels");
  mixer.value_filter.weight = {};
  rejected("value_filter.weight is missing");
  sine().layers.clear();
  rejected("the number of layers is 0");
  sine().frequency = {};
  rejected("frequency is missing; expected [16]");
  sine().layers[1] = sine().layers[0];
  rejected("layers[1].weight is [16, 5]; expected [16, 16]");
  mixer.long_filters[0].taps = tw::any_view<2>();
  rejected("long filter 0: taps is [0, 0]");

  tw::hyena_mixer_options options{good.options};
  options.channels = 12;
  REQUIRE_ERROR(tw::hyena_mixer<float>::create(good.weights.mixer, options), "divide the 12 channels");
}

TEST_CASE("Hyena's streams are gapless where that pays, in a size that the shape alone decides") {
  const auto sample_stride = [](index_t length, bool joinable) {
    tw::detail::arena one;
    tw::detail::arena other;
    const bool gapless = tw::detail::hyena::prefers_gapless<__half>(length, joinable);
    const auto streams = tw::detail::hyena::carve_streams<__half>(one, 5, 3, length, gapless);
    tw::detail::hyena::carve_streams<__half>(other, 5, 3, length, !gapless);
    CHECK(one.bytes() == other.bytes());
    CHECK(tw::detail::footprint::of(streams).elements_are_distinct());
    CHECK(tw::detail::footprint::of(streams).span() <= static_cast<index_t>(one.bytes()));
    return streams.stride(0);
  };
  CHECK(sample_stride(2048, false) == 2048);
  CHECK(sample_stride(1026, true) == 1026);
  CHECK(sample_stride(1026, false) == 1088);
  CHECK(sample_stride(1023, true) == 1024);
  CHECK(sample_stride(1, false) == 1);
}

TEST_CASE("the gating projection's rows hold each strip once, and pair the same channels") {
  namespace gating = tw::detail::hyena::gating;
  tw::detail::hyena::sizes size;
  size.form = GENERATE(tw::hyena_form::base, tw::hyena_form::causal);
  size.gate_filters.resize(GENERATE(2, 5));
  size.channels = 104;
  const gating::row_order order(size, GENERATE(false, true));
  std::multiset<std::pair<int, int>> seen;
  for (int warp = 0; warp < order.clusters * gating::cluster_rows / gating::warp_rows; ++warp) {
    const gating::strip first = order.strip_of(warp, 0);
    const gating::strip second = order.strip_of(warp, 1);
    CHECK(order.multiplies(warp) == (first.first_channel == second.first_channel));
    seen.insert({{first.stream, first.first_channel}, {second.stream, second.first_channel}});
  }
  for (int stream = 0; stream < size.streams(); ++stream) {
    for (int channel = 0; channel < size.channels; channel += gating::strip_rows)
      CHECK(seen.count({stream, channel}) == 1);
  }
}

}  // namespace
}  // namespace hyena_test
