// The manual's recipes for ONNX and Keras, against those projects' own outputs. host_test.cpp has PyTorch's.
#include "gru/model.hpp"
#include "support/testing.hpp"

using namespace gru_fixture;

namespace {

constexpr double float_rounding = 1e-6;

template <int Rank>
tw::view<double, Rank> widened(support::host_pool& cpu, const tw::any_view<Rank>& tensor) {
  index_t extents[Rank];
  for (int axis = 0; axis < Rank; ++axis) extents[axis] = tensor.extent(axis);
  const tw::view<double, Rank> copy = cpu.poisoned(extents);
  const std::vector<double> values = support::host_values(support::footprint::of(tensor));
  std::copy(values.begin(), values.end(), copy.data());
  return copy;
}

}  // namespace

TEST_CASE("gru's recipe for ONNX", "[gru]") {
  const std::string name = GENERATE("onnx.bidirectional.", "onnx.reverse_linear.");
  const example::safetensors file = support::case_file("gru_recipes");
  const auto direction = [&](int d) -> tw::gru_weights {
    const auto biases = file.tensor<2>(name + "B").select(0, d);
    return {file.tensor<3>(name + "W").select(0, d), file.tensor<3>(name + "R").select(0, d), biases.chunk(0, 0, 2),
            biases.chunk(0, 1, 2)};
  };
  const bool both = name == "onnx.bidirectional.";
  const tw::gru_layer layer = both ? tw::gru_layer{direction(0), direction(1)} : tw::gru_layer{{}, direction(0)};
  tw::gru_options options;
  options.gate_order = tw::gru_gate_order::zrn;
  options.reset_before = both;  // that case leaves linear_before_reset at 0

  support::host_pool cpu;
  const auto want = file.tensor<4>(name + "Y");
  const auto y = cpu.poisoned({want.extent(0), want.extent(1), want.extent(2), want.extent(3)});
  tw::gru_args<double> args;
  args.x = widened(cpu, file.tensor<3>(name + "X"));
  args.y = y.transposed(1, 2);
  args.initial_state = file.tensor<3>(name + "initial_h");
  args.final_state = cpu.poisoned({want.extent(1), want.extent(2), want.extent(3)});
  args.lengths = {static_cast<const int*>(file.tensor<1>(name + "sequence_lens").data()), want.extent(2)};
  REQUIRE_OK(tw::reference::gru({layer}, options, args));
  CHECK(support::relative_error(y, want) < float_rounding);
  CHECK(support::relative_error(args.final_state, file.tensor<3>(name + "Y_h")) < float_rounding);
}

TEST_CASE("gru's recipe for Keras", "[gru]") {
  const std::string form = GENERATE("default", "reset_before", "go_backwards", "bidirectional");
  const std::string name = "keras." + form + ".";
  const example::safetensors file = support::case_file("gru_recipes");
  tw::gru_options options;
  options.gate_order = tw::gru_gate_order::zrn;
  options.reset_before = form == "reset_before";
  const auto cell = [&](const std::string& prefix) {
    tw::gru_weights made{file.tensor<2>(prefix + "kernel").transposed(),
                         file.tensor<2>(prefix + "recurrent_kernel").transposed(),
                         {},
                         {}};
    made.b_ih = options.reset_before ? file.tensor<1>(prefix + "bias") : file.tensor<2>(prefix + "bias").select(0, 0);
    if (!options.reset_before) made.b_hh = file.tensor<2>(prefix + "bias").select(0, 1);
    return made;
  };
  tw::gru_layer layer;
  (form == "go_backwards" ? layer.reverse : layer.forward) = cell(name);
  if (form == "bidirectional") layer.reverse = cell(name + "backward.");

  support::host_pool cpu;
  const auto want = file.tensor<3>(name + "y");
  const auto y = cpu.poisoned({want.extent(0), want.extent(1), want.extent(2)});
  tw::gru_args<double> args;
  args.x = widened(cpu, file.tensor<3>(name + "x")).transposed(0, 1);
  args.y = form == "go_backwards" ? y.transposed(0, 1).flipped(0) : y.transposed(0, 1);
  REQUIRE_OK(tw::reference::gru({layer}, options, args));
  CHECK(support::relative_error(y, want) < float_rounding);
}
