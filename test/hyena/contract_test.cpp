#include "support/contract.hpp"

#include "hyena/model.hpp"

namespace {

using contract::stretched;

/// A chain of two convolutions, which needs a workspace in the mixer too.
constexpr hyena_test::model chain{tw::hyena_form::causal, 3, 8, 16};

struct layer : contract::subject<tw::hyena<__half>> {
  static auto weights(support::device_pool& gpu) { return chain.weights<__half>(gpu); }
  static tw::hyena_options options() { return static_cast<const tw::hyena_options&>(chain.options()); }
  static tw::hyena_args<__half> args(support::device_pool& gpu) {
    return {gpu.normal<__half>({2, 16, 8}), gpu.poisoned<__half>({2, 16, 8})};
  }

  template <class Visit>
  static void each_tensor(tw::hyena_args<__half>& call, const Visit& visit) {
    visit("x", call.x, 0), visit("y", call.y, 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::hyena_weights& given, const Change& change) {
    given.out_proj.weight = change(given.out_proj.weight);
    return "out_proj.weight";
  }

  static std::vector<tw::status> past_limits(const op& made, tw::hyena_args<__half> call, tw::hyena_weights given) {
    tw::hyena_options longer = options();
    longer.max_length = (1 << 22) + 1;
    const tw::status too_long = op::create(given, longer).error();
    given.in_proj.weight = stretched(given.in_proj.weight, 1, (1 << 24) + 1);
    call.x = stretched(call.x, 0, (1 << 27) + 1);
    return {too_long, made.run(call), op::create(given, options()).error()};
  }
};

struct mixer : contract::subject<tw::hyena_mixer<__half>> {
  static auto weights(support::device_pool& gpu) { return chain.weights<__half>(gpu).mixer; }
  static auto options() { return chain.options(); }

  static tw::hyena_mixer_args<__half> args(support::device_pool& gpu) {
    const auto stream = [&] { return gpu.normal<__half>({2, 8, 16}); };
    return {stream(), {stream(), stream(), stream()}, gpu.poisoned<__half>({2, 8, 16})};
  }

  template <class Visit>
  static void each_tensor(tw::hyena_mixer_args<__half>& call, const Visit& visit) {
    visit("value", call.value, 0), visit("y", call.y, 0);
    visit("gates[0]", call.gates[0], 0), visit("gates[1]", call.gates[1], 0), visit("gates[2]", call.gates[2], 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::hyena_mixer_weights& given, const Change& change) {
    given.long_filters[1].skip = change(given.long_filters[1].skip);
    return "long filter 1: skip";
  }

  static std::vector<tw::status> past_limits(const op& made, tw::hyena_mixer_args<__half> call,
                                             tw::hyena_mixer_weights given) {
    given.value_filter.weight = stretched(given.value_filter.weight, 1, 65537);
    const tw::status too_many_taps = op::create(given, options()).error();
    given.gate_filters.resize(65);
    call.value = stretched(call.value, 0, (1 << 27) + 1);
    return {too_many_taps, made.run(call), op::create(given, options()).error()};
  }
};

using subjects = std::tuple<layer, mixer>;

}  // namespace

CONTRACT_CASES(subjects)
