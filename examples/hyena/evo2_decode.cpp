// Evo 2's three kinds of mixer at the sizes of its 7B model, with random weights. A prompt goes through in chunks, and
// then tokens follow one at a time. Each result is compared with that of one long call.
#include <random>

#include "common/example.hpp"
#include "hyena/evo2.hpp"

namespace {

using tw::index_t;
using element = __nv_bfloat16;

constexpr index_t channels = 4096;
constexpr index_t chunk = 512;
constexpr index_t prompt = 2 * chunk;
constexpr index_t length = prompt + 32;

class random_tensors : public example::device_memory {
 public:
  template <class T = float>
  tw::view<T, 2> uniform(index_t rows, index_t columns, float low, float high) {
    std::vector<float> values(static_cast<std::size_t>(rows * columns));
    for (float& value : values) value = std::uniform_real_distribution(low, high)(random_);
    return upload<T>(tw::view(values.data(), rows, columns));
  }

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): the same output every time.
};

double distance(const std::vector<element>& got, const std::vector<element>& want, index_t first_step, index_t steps) {
  double apart = 0;
  double size = 0;
  for (index_t i = first_step * channels; i < (first_step + steps) * channels; ++i) {
    const double wanted = __bfloat162float(want.data()[i]);
    apart += std::pow(__bfloat162float(got.data()[i]) - wanted, 2);
    size += wanted * wanted;
  }
  return std::sqrt(apart / size);
}

/// `projected` is [1, 3 channels, length].
bool decode(const char* name, const tw::hyena_mixer_weights& weights, const tw::view<element, 3>& projected) {
  tw::hyena_mixer_options options;
  options.form = tw::hyena_form::causal;
  options.max_length = length;
  options.stateful = true;
  const auto mixer = example::unwrap(tw::hyena_mixer<element>::create(weights, options));

  example::device_memory device;
  const auto run = [&](const tw::hyena_mixer_args<element>& args) {
    example::check(mixer.run(args, device.workspace(mixer.workspace_bytes(args))));
  };
  const auto whole = device.allocate<element>({1, length, channels});
  run(example::evo2_args(projected, whole.transposed()));

  const auto stepwise = device.allocate<element>({1, length, channels});
  const auto state = device.allocate<float>({1, channels, mixer.state_size()});
  for (index_t t = 0, steps = 0; t < length; t += steps) {
    steps = t < prompt ? chunk : 1;
    auto args = example::evo2_args(projected.slice(2, t, steps), stepwise.transposed().slice(2, t, steps));
    if (t > 0) args.initial_state = state;
    args.final_state = state;
    run(args);
  }

  const std::vector<element> got = example::device_memory::download(stepwise);
  const std::vector<element> want = example::device_memory::download(whole);
  const double errors[] = {distance(got, want, 0, prompt), distance(got, want, prompt, length - prompt)};
  std::printf("%-8s a state of %3lld a channel; the prompt is within %.0e of one call, and the tokens within %.0e\n",
              name, mixer.state_size(), errors[0], errors[1]);
  return errors[0] < 1e-2 && errors[1] < 1e-2;
}

}  // namespace

int main() {
  return example::guarded_main([] {
    if (!example::gpu_present()) return example::skip();
    random_tensors random;
    const auto projected =
        random.uniform<element>(length, example::evo2_streams * channels, -1, 1).transposed().broadcast(0);
    const tw::hyena_short_filter short_filters{random.uniform(example::evo2_streams * channels, 3, -1, 1), {}};
    const tw::any_view<1> skip = random.uniform(1, channels, -1, 1).select(0, 0);
    const std::pair<const char*, tw::hyena_filter> blocks[] = {
        {"7 taps", {random.uniform(256, 7, -1, 1), {}}},
        {"128 taps", {random.uniform(256, 128, -0.2F, 0.2F), skip}},
        {"16 modes",
         {tw::hyena_modal_filter{random.uniform(channels, 16, -0.3F, 0), random.uniform(channels, 16, -0.2F, 0.2F)},
          skip}}};
    bool all_agree = true;
    for (const auto& [name, filter] : blocks)
      all_agree = decode(name, example::evo2_weights(short_filters, filter), projected) && all_agree;
    return all_agree ? 0 : 1;
  });
}
