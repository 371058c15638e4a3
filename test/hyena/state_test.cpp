// Modal filters, and calls that carry a state from one to the next.
#include <numeric>

#include "fixture.hpp"
#include "support/busy_card.hpp"
#include "support/plain.hpp"

namespace hyena_test {
namespace {

using tw::detail::footprint;

model stateful(taps_from source, index_t entries, index_t max_length, index_t order = 2, index_t channels = 6) {
  model shape{causal, order, channels, max_length, 3, source, entries};
  shape.network_width = entries;
  shape.stateful = true;
  return shape;
}

/// A mixer, with streams of `length` steps and the reference's result on them.
template <class T>
struct sequence {
  using real = tw::hyena_state_t<T>;

  sequence(const model& shape, index_t batch, index_t length, const call& how = {}, std::uint64_t seed = 1)
      : gpu(seed),
        weights(shape.weights<float>(gpu)),
        options(shape.options(how.portable)),
        mixer(example::unwrap(tw::hyena_mixer<T>::create(weights.mixer, options))) {
    const index_t extents[] = {batch, shape.channels, length};
    whole = {gpu.normal<T>(extents, 1, 0, how.x), {}, gpu.poisoned<T>(extents, how.y)};
    for (index_t i = 0; i < shape.order; ++i) whole.gates.push_back(gpu.normal<T>(extents, 1, 0, how.x));
  }

  tw::hyena_mixer_args<T> part(index_t first, index_t steps) const {
    tw::hyena_mixer_args<T> made{whole.value.slice(2, first, steps), {}, whole.y.slice(2, first, steps)};
    for (const auto& gate : whole.gates) made.gates.push_back(gate.slice(2, first, steps));
    return made;
  }

  tw::view<real, 3> fresh_state(const support::placement& where = {}) {
    return gpu.poisoned<real>({whole.y.extent(0), whole.y.extent(1), mixer.state_size()}, where);
  }

  tw::hyena_mixer_args<double> on_reference(const tw::hyena_mixer_args<T>& args) {
    tw::hyena_mixer_args<double> want = on_host(args, cpu);
    REQUIRE_OK(tw::reference::hyena_mixer(on_host(weights, cpu).mixer, options, want));
    return want;
  }

  void run(const tw::hyena_mixer_args<T>& args) {
    REQUIRE_OK(mixer.run(args, gpu.workspace(mixer.workspace_bytes(args))));
  }

  /// Calls of these lengths, one after the other, must give what one call without a state gives.
  void check_in_parts(const std::vector<index_t>& parts, bool in_place, const support::placement& where = {}) {
    const tw::view<double, 3> want = on_reference(whole).y;
    tw::view<real, 3> state;
    index_t first = 0;
    for (const index_t steps : parts) {
      tw::hyena_mixer_args<T> args = part(std::exchange(first, first + steps), steps);
      args.initial_state = state;
      args.final_state = state = in_place && state.present() ? state : fresh_state(where);
      run(args);
    }
    REQUIRE(first == whole.y.extent(2));
    CHECK(support::relative_error(cpu.copy(whole.y), want) < support::tolerance<T>());
    CHECK(gpu.guards_intact());
  }

  support::device_pool gpu;
  support::host_pool cpu;
  tw::hyena_weights weights;
  tw::hyena_mixer_options options;
  tw::hyena_mixer<T> mixer;
  tw::hyena_mixer_args<T> whole;
};

TEMPLATE_TEST_CASE("a prompt in chunks and then single steps give one long call's result", "[gpu][sanitize]", float,
                   __nv_bfloat16, double) {
  REQUIRE_GPU();
  const auto [source, entries] = GENERATE(table<taps_from, index_t>({{taps_from::view, 7}, {taps_from::modes, 5}}));
  sequence<TestType> test(stateful(source, entries, 2200, 2, 2), 1, 2200);
  test.check_in_parts({2, 2100, 0, 1, 1, 1, 94, 1}, true);
}

TEMPLATE_TEST_CASE("each single step is right by itself, after a past of any length", "[gpu]", float, __half) {
  REQUIRE_GPU();
  const auto [source, entries] = GENERATE(table<taps_from, index_t>({{taps_from::view, 1},
                                                                     {taps_from::view, 128},
                                                                     {taps_from::view, 400},
                                                                     {taps_from::view, 1500},
                                                                     {taps_from::modes, 16},
                                                                     {taps_from::modes, 64}}));
  sequence<TestType> test(stateful(source, entries, 8, GENERATE(2, 4, 9), 21), 3, 1);
  tw::hyena_mixer_args<TestType> args = test.whole;
  const support::placement layout{GENERATE(std::vector{0, 1, 2}, std::vector{0, 2, 1})};
  args.initial_state = args.final_state =
      test.gpu.template normal<float>({3, 21, test.mixer.state_size()}, 1, 0, layout);
  const tw::hyena_mixer_args<double> want = test.on_reference(args);
  test.run(args);
  INFO(test.mixer.describe(args).kernel);
  CHECK(support::relative_error(test.cpu.copy(args.y), want.y) < support::tolerance<TestType>());
  CHECK(support::relative_error(test.cpu.copy(args.final_state), want.final_state) < support::tolerance<TestType>());
  CHECK(test.gpu.guards_intact());
}

TEST_CASE("the samples of a batch may be at different positions", "[gpu]") {
  REQUIRE_GPU();
  const auto [source, entries] = GENERATE(table<taps_from, index_t>({{taps_from::view, 40}, {taps_from::modes, 4}}));
  sequence<float> test(stateful(source, entries, 300, 3), 4, 300);
  const tw::view<double, 3> want = test.on_reference(test.whole).y;
  const std::vector<int> lengths{299, 0, 1, 130};
  tw::hyena_mixer_args<float> prompts = test.whole;
  prompts.lengths = test.gpu.upload(lengths);
  prompts.final_state = test.fresh_state();
  test.run(prompts);
  CHECK(support::relative_error(test.cpu.copy(prompts.y), test.on_reference(prompts).y) < 1e-5);

  const auto next_of = [&](const tw::view<const double, 3>& all) {
    const tw::view<double, 3> next = test.cpu.poisoned({4, 6, 1});
    for (index_t i = 0; i < next.size(); ++i) next.data()[i] = all(i / 6, i % 6, lengths.data()[i / 6]);
    return next;
  };
  const auto next_input = [&](const auto& stream) { return test.gpu.upload<float>(next_of(test.cpu.copy(stream))); };
  tw::hyena_mixer_args<float> step{
      next_input(prompts.value), {}, test.gpu.poisoned<float>({4, 6, 1}), prompts.final_state};
  for (const auto& gate : prompts.gates) step.gates.emplace_back(next_input(gate));
  test.run(step);
  CHECK(support::relative_error(test.cpu.copy(step.y), next_of(want)) < 1e-5);
}

TEST_CASE("the whole layer carries a state too", "[gpu]") {
  REQUIRE_GPU();
  fixture<__half> test(stateful(GENERATE(taps_from::silu, taps_from::modes), 6, 200, 2, 16),
                       {2, 200, GENERATE(false, true)});
  const auto state = test.gpu.normal<float>({2, 16, test.layer.state_size()}, 0);
  for (const auto& [first, steps] : {std::pair{0, 136}, {136, 1}, {137, 63}}) {
    const tw::hyena_args<__half> args{test.args.x.slice(1, first, steps), test.args.y.slice(1, first, steps), state,
                                      state};
    REQUIRE_OK(test.layer.run(args, test.gpu.workspace(test.layer.workspace_bytes(args))));
  }
  test.check_output(test.args.x, test.args.y);
}

TEST_CASE("slow modes keep their digits over a long row, and hold no memory for its length", "[gpu]") {
  REQUIRE_GPU();
  const index_t length = GENERATE(20'001, 300'000);
  model shape = stateful(taps_from::modes, 2, length, 2, 2);
  sequence<float> test(shape, 1, length);
  const auto& modes = std::get<tw::hyena_modal_filter>(test.weights.mixer.long_filters[0].taps);
  support::rescale(modes.log_poles, 1e-4);
  REQUIRE_OK(test.mixer.set_weights(test.weights.mixer));
  test.check_in_parts({length - 50, 50}, false);
  shape.max_length = 16;
  const sequence<float> brief(shape, 1, 1);
  CHECK(brief.mixer.describe(brief.whole).held_bytes == test.mixer.describe(test.whole).held_bytes);
}

TEMPLATE_TEST_CASE("random mixers give the same in any parts", "[gpu][property]", float, __half, __nv_bfloat16,
                   double) {
  REQUIRE_GPU();
  constexpr int types = 4;
  for (int seed = static_cast<int>(tw::element_type_of<TestType>); seed < support::property_cases(60); seed += types) {
    std::mt19937 random(seed);
    const auto pick = [&](index_t low, index_t high) { return std::uniform_int_distribution(low, high)(random); };
    std::vector<index_t> parts(static_cast<std::size_t>(pick(2, 5)));
    for (index_t& steps : parts) steps = pick(0, 1) == 0 ? pick(0, 2) : pick(3, 400);
    parts[static_cast<std::size_t>(pick(0, 1))] += 40;
    const index_t length = std::accumulate(parts.begin(), parts.end(), index_t{0});
    model shape = stateful(static_cast<taps_from>(pick(0, 3)), pick(1, 20), length, pick(2, 4));
    shape.long_taps = pick(1, pick(0, 1) == 0 ? 140 : 2 * length);
    shape.group_size = pick(1, 3);
    shape.channels = shape.group_size * pick(3, 9);
    shape.form = pick(0, 3) == 0 ? base : causal;
    shape.short_taps = pick(0, shape.form == base ? 2 : 6);
    const call how{
        0, 0, pick(0, 2) == 0, fp32, support::random_placement(random, 3), support::random_placement(random, 3)};
    CAPTURE(seed, parts, shape.source, shape.form, shape.order, shape.long_taps, shape.short_taps);
    sequence<TestType>(shape, pick(1, 3), length, how, random())
        .check_in_parts(parts, pick(0, 1) == 0, support::random_placement(random, 3));
  }
}

TEST_CASE("the kernels with a state are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  const auto [source, length] =
      GENERATE(table<taps_from, index_t>({{taps_from::view, 50}, {taps_from::view, 1}, {taps_from::modes, 1100}}));
  sequence<__half> test(stateful(source, 4, length, 2, 2), 1, length);
  tw::hyena_mixer_args<__half> args = test.whole;
  args.initial_state = test.gpu.normal<float>({1, 2, test.mixer.state_size()});
  args.final_state = test.fresh_state();
  const tw::device_span workspace = test.gpu.workspace(test.mixer.workspace_bytes(args));
  support::require_steady_on_busy_card({[&](cudaStream_t stream) {
                                          TILEWELD_TRY(test.mixer.set_weights(test.weights.mixer, stream));
                                          return test.mixer.run(args, workspace, stream);
                                        },
                                        {footprint::of(args.value), footprint::of(args.initial_state),
                                         footprint::of(test.weights.mixer.long_filters[0].skip)},
                                        {footprint::of(args.y), footprint::of(args.final_state)}});
}

TEST_CASE("a state that cannot be carried is refused by name", "[gpu]") {
  REQUIRE_GPU();
  model shape = stateful(taps_from::modes, 3, 8);
  sequence<float> test(shape, 2, 8);
  tw::hyena_mixer_args<float> args = test.whole;
  args.final_state = test.fresh_state().slice(2, 0, 8);
  REQUIRE_ERROR(test.mixer.run(args), "final_state is [2, 6, 8]; expected [2, 6, 9]");
  shape.stateful = false;
  REQUIRE_ERROR(sequence<float>(shape, 2, 8).mixer.run(args), "create the operator with options.stateful");
  CHECK(support::is_poisoned(args.y));

  const auto create = [&](const model& each) {
    return tw::hyena_mixer<float>::create(each.weights<float>(test.gpu).mixer, each.options());
  };
  REQUIRE_ERROR(create(stateful(taps_from::modes, 65, 8)), "the number of modes is 65");
  shape.stateful = true, shape.form = base;
  REQUIRE_ERROR(create(shape), "reads later steps");
}

}  // namespace
}  // namespace hyena_test
