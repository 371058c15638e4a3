// The manual's recipes for checkpoints, against each model's own formula.
#include <map>

#include "../../examples/triangle/checkpoint.hpp"
#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

namespace {

/// One model in one direction.
struct recipe {
  template <class Place>
  tw::triangle_weights weights(const Place& place) const {
    using example::deepmind_model;
    const std::map<std::string, deepmind_model> haiku = {{"alphafold_2", deepmind_model::alphafold_2},
                                                         {"multimer_v3", deepmind_model::multimer_v3},
                                                         {"alphafold_3", deepmind_model::alphafold_3}};
    return haiku.count(model) == 0 ? example::triangle_weights_in(file, prefix, place)
                                   : example::deepmind_weights_in(file, prefix, haiku.at(model), direction, place);
  }

  std::string model;
  tw::triangle_direction direction;
  std::string prefix = model + (direction == tw::triangle_direction::incoming ? ".incoming." : ".outgoing.");
  example::safetensors file = support::case_file("triangle_recipes");
  tw::any_view<4> update = file.tensor<4>(prefix + "update");
};

recipe each_recipe() {
  const char* model = GENERATE("openfold", "openfold_fused", "boltz", "alphafold_2", "multimer_v3", "alphafold_3");
  return {model, GENERATE(tw::triangle_direction::outgoing, tw::triangle_direction::incoming)};
}

}  // namespace

TEST_CASE("each triangle recipe gives its model's update in the reference") {
  const recipe chosen = each_recipe();
  INFO(chosen.prefix);
  support::host_pool cpu;
  tw::triangle_options options;
  options.direction = chosen.direction;
  const tw::triangle_args<double> args = host_args_in(chosen.file, cpu);
  REQUIRE_OK(tw::reference::triangle(chosen.weights([](const auto& host) { return host; }), options, args));
  CHECK(support::relative_error(args.out, chosen.update) < 1e-13);
}

TEST_CASE("each triangle recipe gives its model's update", "[gpu]") {
  REQUIRE_GPU();
  const recipe chosen = each_recipe();
  INFO(chosen.prefix);
  fixture<fp32> call({1, chosen.update.extent(1), chosen.update.extent(3), 1});
  call.options.direction = chosen.direction;
  call.weights = chosen.weights([&](const auto& host) { return call.gpu.upload<float>(host); });
  support::write(call.z, chosen.file.tensor<4>("z"));
  call.args.mask = call.gpu.upload<float>(chosen.file.tensor<3>("mask"));
  call.check(chosen.update);
}
