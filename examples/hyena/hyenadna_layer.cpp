// Runs one layer of a HyenaDNA checkpoint on the GPU, and checks it.
//
//     hyenadna_layer MODEL.safetensors SHIFT [PREFIX [CODE]]
//
// SHIFT is added to the filters' decay, and PREFIX opens the layer's tensor names. CODE, `standalone` or `training`, is
// the implementation that made the checkpoint, which matters from order 3. If the file has tensors PREFIXx and PREFIXy,
// they are the input and the expected output. Otherwise the input is random and the host reference decides.
#include <tileweld/hyena.cuh>
#include <tileweld/reference/hyena.cuh>

#include <cmath>
#include <cstdlib>
#include <random>

#include "common/example.hpp"
#include "hyena/hyenadna.hpp"

namespace {

constexpr double tolerance = 1e-5;
constexpr tw::index_t longest_random_input = 4096;

/// An input and the output that it should give, both dense [batch, length, channels].
struct sample {
  tw::index_t batch = 1;
  tw::index_t length = 0;
  std::vector<double> x;
  std::vector<double> y;
};

std::vector<double> values_of(const tw::any_view<3>& dense) {
  const tw::any_view<1> flat(dense.data(), dense.type(), {dense.size()}, {1});
  std::vector<double> values(static_cast<std::size_t>(flat.size()));
  for (tw::index_t i = 0; i < flat.size(); ++i) values[i] = flat.load<double>(i);
  return values;
}

sample stored_sample(const example::safetensors& file, const std::string& prefix, tw::index_t channels) {
  const tw::any_view<3> x = file.tensor<3>(prefix + "x");
  const tw::any_view<3> y = file.tensor<3>(prefix + "y");
  if (x.size() == 0 || x.extent(2) != channels || y.size() != x.size()) {
    file.fail(prefix + "x and y must both be [batch, length, " + std::to_string(channels) + "], and not empty");
  }
  return {x.extent(0), x.extent(1), values_of(x), values_of(y)};
}

sample random_sample(const tw::hyena_weights& host, tw::hyena_options options, tw::index_t channels) {
  const auto& network = std::get<tw::hyena_sine_filter>(host.mixer.long_filters.front().taps);
  sample made;
  made.length = options.max_length = std::clamp<tw::index_t>(network.times.size(), 1, longest_random_input);
  std::mt19937 random;
  std::normal_distribution<float> draw;
  for (tw::index_t i = 0; i < made.length * channels; ++i) made.x.push_back(draw(random));
  made.y.resize(made.x.size());
  example::check(tw::reference::hyena(
      host, options,
      {tw::view(made.x.data(), 1, made.length, channels), tw::view(made.y.data(), 1, made.length, channels)}));
  return made;
}

double relative_error(const std::vector<float>& got, const std::vector<double>& want) {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    difference = std::hypot(difference, got[i] - want[i]);
    size = std::hypot(size, want[i]);
  }
  return difference / size;
}

example::hyenadna_code code_named(const std::string& name) {
  if (name == "standalone") return example::hyenadna_code::standalone;
  if (name == "training") return example::hyenadna_code::training;
  throw example::error("CODE is \"" + name + "\"; expected standalone or training");
}

int run_layer(const example::safetensors& file, double shift, const std::string& prefix,
              std::optional<example::hyenadna_code> code) {
  const tw::hyena_weights host =
      example::load_hyenadna(file, prefix, shift, [](const auto& tensor) { return tensor; }, code);
  const tw::index_t channels = host.out_proj.weight.extent(1);
  if (!example::gpu_present()) return example::skip();

  tw::hyena_options options;
  options.form = tw::hyena_form::causal;
  const sample test =
      file.has(prefix + "x") ? stored_sample(file, prefix, channels) : random_sample(host, options, channels);
  options.max_length = test.length;

  example::device_memory gpu;
  const tw::hyena_weights weights =
      example::load_hyenadna(file, prefix, shift, [&](const auto& tensor) { return gpu.upload(tensor); }, code);
  const tw::hyena<float> layer = example::unwrap(tw::hyena<float>::create(weights, options));

  tw::hyena_args<float> args;
  args.x = gpu.upload(tw::view(test.x.data(), test.batch, test.length, channels));
  args.y = gpu.allocate<float>({test.batch, test.length, channels});
  example::check(layer.run(args, gpu.workspace(layer.workspace_bytes(args))));

  const double error = relative_error(example::device_memory::download(args.y), test.y);
  std::printf("order %zu, [%lld, %lld, %lld]\n%s\nrelative error %.2e\n", weights.mixer.gate_filters.size(), test.batch,
              test.length, channels, layer.describe(args).kernel.c_str(), error);
  if (error <= tolerance) return 0;
  throw example::error("the output is not the expected one; check SHIFT and CODE");
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc < 3 || argc > 5) throw example::error("usage: hyenadna_layer MODEL.safetensors SHIFT [PREFIX [CODE]]");
    char* end = nullptr;
    const double shift = std::strtod(argv[2], &end);
    if (end == argv[2] || *end != '\0')
      throw example::error(std::string("SHIFT is \"") + argv[2] + "\"; expected a number");
    return run_layer(example::safetensors(argv[1]), shift, argc > 3 ? argv[3] : "",
                     argc > 4 ? std::optional(code_named(argv[4])) : std::nullopt);
  });
}
