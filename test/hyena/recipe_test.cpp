// The manual's recipes for checkpoints, against outputs that each model's own formula gives.
#include "fixture.hpp"
#include "hyena/evo2.hpp"

namespace hyena_test {
namespace {

constexpr auto as_it_is = [](const auto& tensor) { return tensor; };

/// A stored layer, by the name that a test's generator gives it.
struct stored_layer {
  explicit stored_layer(const std::string& name)
      : file(name.rfind("hyenadna", 0) == 0 ? support::data_file(name) : support::case_file("hyena")),
        stored(name == "base"         ? base_case(file)
               : name == "standalone" ? hyenadna_case(file, "causal.")
               : name == "training"   ? training_case(file)
                                      : hyenadna_case(file)) {}

  static stored_case training_case(const example::safetensors& from) {
    stored_case made = hyenadna_case(from, "causal.");
    made.weights = example::load_hyenadna(from, "causal.", 0, as_it_is, example::hyenadna_code::training);
    made.y = from.tensor<3>("causal.y_training");
    return made;
  }

  example::safetensors file;
  stored_case stored;
};

tw::view<double, 3> in_double(const tw::any_view<3>& tensor, support::host_pool& cpu) {
  const tw::view<double, 3> made = cpu.poisoned({tensor.extent(0), tensor.extent(1), tensor.extent(2)});
  const std::vector<double> values = support::host_values(tw::detail::footprint::of(tensor));
  std::copy(values.begin(), values.end(), made.data());
  return made;
}

double reference_error(const stored_case& stored) {
  support::host_pool cpu;
  const tw::hyena_args<double> args{in_double(stored.x, cpu),
                                    cpu.poisoned({stored.y.extent(0), stored.y.extent(1), stored.y.extent(2)})};
  REQUIRE_OK(tw::reference::hyena(stored.weights, stored.options, args));
  return support::relative_error(args.y, stored.y);
}

void check_stored(const stored_case& stored, bool portable) {
  support::device_pool gpu;
  tw::hyena_options options = stored.options;
  options.force_portable = portable;
  const tw::hyena_weights weights =
      moved(stored.weights, [&](const auto& tensor) { return gpu.upload<float>(tensor); });
  const auto layer = example::unwrap(tw::hyena<float>::create(weights, options));
  const tw::hyena_args<float> args{gpu.upload<float>(stored.x),
                                   gpu.poisoned<float>({stored.y.extent(0), stored.y.extent(1), stored.y.extent(2)})};
  REQUIRE_OK(layer.run(args, gpu.workspace(layer.workspace_bytes(args))));
  CHECK(support::relative_error(support::host_pool().copy(args.y), stored.y) < 1e-5);
}

TEST_CASE("the Hyena reference matches PyTorch in the base form and in both of HyenaDNA's codes") {
  CHECK(reference_error(stored_layer(GENERATE("base", "standalone", "training")).stored) < 1e-12);
}

TEST_CASE("the Hyena reference matches HyenaDNA") {
  const stored_layer layer(GENERATE("hyenadna_order2", "hyenadna_order3"));
  CHECK(reference_error(layer.stored) < 1e-6);
}

TEST_CASE("hyena matches PyTorch in the base form and in both of HyenaDNA's codes", "[gpu][sanitize]") {
  REQUIRE_GPU();
  const stored_layer layer(GENERATE("base", "standalone", "training"));
  check_stored(layer.stored, GENERATE(false, true));
}

TEST_CASE("hyena matches HyenaDNA", "[gpu]") {
  REQUIRE_GPU();
  const stored_layer layer(GENERATE("hyenadna_order2", "hyenadna_order3"));
  check_stored(layer.stored, GENERATE(false, true));
}

TEST_CASE("a HyenaDNA layer of order 3 is not loaded without the name of its code") {
  CHECK_THROWS_AS(example::load_hyenadna(support::case_file("hyena"), "causal.", 0, as_it_is), example::error);
}

/// One kind of Evo 2's blocks, with its input and the model's output.
struct evo2_case {
  explicit evo2_case(const std::string& kind)
      : projected(file.tensor<3>("projected")),
        y(file.tensor<3>(kind + ".y")),
        weights(example::load_evo2(file, kind + '.', as_it_is)) {
    options.form = causal;
    options.max_length = y.extent(2);
  }

  example::safetensors file = support::case_file("evo2");
  tw::any_view<3> projected;
  tw::any_view<3> y;
  tw::hyena_mixer_weights weights;
  tw::hyena_mixer_options options;
};

TEST_CASE("the mixer's reference matches each kind of Evo 2's blocks") {
  const evo2_case block(GENERATE("short", "medium", "long"));
  support::host_pool cpu;
  const auto y = cpu.poisoned({block.y.extent(0), block.y.extent(1), block.y.extent(2)});
  REQUIRE_OK(
      tw::reference::hyena_mixer(block.weights, block.options, example::evo2_args(in_double(block.projected, cpu), y)));
  CHECK(support::relative_error(y, block.y) < 1e-6);
}

TEST_CASE("hyena_mixer matches each kind of Evo 2's blocks", "[gpu]") {
  REQUIRE_GPU();
  const evo2_case block(GENERATE("short", "medium", "long"));
  support::device_pool gpu;
  const auto weights =
      moved({{}, block.weights, {}}, [&](const auto& tensor) { return gpu.upload<float>(tensor); }).mixer;
  const auto mixer = example::unwrap(tw::hyena_mixer<float>::create(weights, block.options));
  const auto args = example::evo2_args(gpu.upload<float>(block.projected),
                                       gpu.poisoned<float>({block.y.extent(0), block.y.extent(1), block.y.extent(2)}));
  REQUIRE_OK(mixer.run(args, gpu.workspace(mixer.workspace_bytes(args))));
  CHECK(support::relative_error(support::host_pool().copy(args.y), block.y) < 1e-5);
}

}  // namespace
}  // namespace hyena_test
