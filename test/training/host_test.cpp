// What needs no GPU: the references against finite differences, the inference references and PyTorch; and the plans.
#include <tileweld/fft_conv/backward/plan.cuh>
#include <tileweld/reference/dilated_conv.cuh>
#include <tileweld/reference/gru.cuh>
#include <tileweld/reference/hyena.cuh>
#include <tileweld/reference/ode.cuh>
#include <tileweld/reference/triangle.cuh>
#include <tileweld/training/plan.cuh>

#include <set>

#include "fixture.hpp"

namespace training_test {
namespace {

double* data_of(const support::entry& each) { return static_cast<double*>(const_cast<void*>(each.tensor.data)); }

const support::entry* find(const book& all, const std::string& name) {
  for (const support::entry& each : all.entries()) {
    if (each.name == name) return &each;
  }
  return nullptr;
}

/// The outputs times their gradients. Padding holds NaN there.
double loss_of(const book& all) {
  double loss = 0;
  for (const support::entry& each : all.entries()) {
    if (each.part != role::incoming) continue;
    const double* output = data_of(*find(all, each.name.substr(2)));
    for (index_t i = 0; i < support::element_count(each.tensor); ++i)
      loss += std::isnan(data_of(each)[i]) ? 0 : data_of(each)[i] * output[i];
  }
  return loss;
}

template <class Model>
void check_differences(const Model& model) {
  constexpr double width = 1e-6;
  support::host_pool cpu;
  book all = support::draw_on_host(cpu);
  const auto call = model.template draw<double>(all);
  for (const support::entry& each : all.entries()) {
    const support::entry* gradient = find(all, "d_" + each.name);
    if (each.part > role::input || gradient == nullptr) continue;
    const index_t count = support::element_count(each.tensor);
    const auto direction = cpu.normal({count});
    const auto loss_after = [&](double distance) {
      for (index_t i = 0; i < count; ++i) data_of(each)[i] += distance * direction(i);
      REQUIRE_OK(run_reference(call));
      return loss_of(all);
    };
    const double ahead = loss_after(width);
    const double slope = (ahead - loss_after(-2 * width)) / (2 * width);
    loss_after(width);
    const double length = std::sqrt(tw::reference::detail::dot(data_of(*gradient), data_of(*gradient), count));
    CAPTURE(each.name, slope, length);
    CHECK(length > 0);
    CHECK(std::abs(tw::reference::detail::dot(data_of(*gradient), direction.data(), count) - slope) < 1e-5 * length);
  }
}

TEMPLATE_LIST_TEST_CASE("a reference's gradients are the slopes of its outputs", "", every_model) {
  check_differences(small_step::of(TestType{}));
}

TEST_CASE("the same holds for the other options") {
  check_differences(
      triangle_model{1, 4, 6, 5, tw::triangle_direction::outgoing, true, true, triangle_model::residual_is::other, 2});
  check_differences(gru_model{3, 2, 4, 5, "rf", false, {}, true, tw::gru_gate_order::zrn, true});
  check_differences(ode_model{{4, 3, {6}, kind::tanh, 2, 2, true}, 2, tw::ode_method::heun, {2}, true, 1});
  check_differences(ode_model{{4, 3, {6, 6, 6}, kind::gelu, 2, 2, false, true}, 2, tw::ode_method::heun});
  for (int function = 0; function <= static_cast<int>(kind::gelu_sigmoid); ++function) {
    const conv_block block{4, 5, 2, {2, tw::conv_padding::custom, 4, 1, static_cast<kind>(function)}};
    check_differences(conv_model{block, {2, 9, false, {9, 4}}, conv_model::residual_is::longer});
  }
}

template <class Model, class Inference>
void check_forward(const Model& model, const Inference& inference) {
  support::host_pool cpu;
  book all = support::draw_on_host(cpu);
  const auto call = model.template draw<double>(all);
  REQUIRE_OK(inference(call.weights, call.options, call.back.forward));
  std::vector<std::vector<double>> outputs;
  for (const support::entry& each : all.entries()) {
    outputs.push_back(support::host_values(each.tensor));
    if (each.part == role::output) std::fill_n(data_of(each), outputs.back().size(), std::nan(""));
  }
  REQUIRE_OK(run_reference(call));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    support::error_sum error;
    const support::entry& each = all.entries()[i];
    for (std::size_t k = 0; each.part == role::output && k < outputs[i].size(); ++k)
      error.add(data_of(each)[k], outputs[i][k]);
    CAPTURE(each.name);
    CHECK(error.relative() < 1e-13);
  }
}

TEST_CASE("a training reference's outputs are the inference reference's") {
  namespace ref = tw::reference;
  const auto ode = [](const auto& weights, const auto& options, const auto& args) {
    return ref::ode(weights, options, args);
  };
  check_forward(small_step::of(fft_conv_model{}), ref::fft_conv);
  check_forward(small_step::of(mixer_model{}), ref::hyena_mixer);
  check_forward(small_step::of(hyena_model{}), ref::hyena);
  check_forward(
      triangle_model{1, 4, 6, 5, tw::triangle_direction::incoming, true, true, triangle_model::residual_is::z},
      ref::triangle);
  check_forward(small_step::of(conv_model{}), ref::dilated_conv);
  check_forward(small_step::of(stack_model{}), ref::dilated_conv_stack);
  check_forward(small_step::of(ode_model{}), ode);
  check_forward(field_model{{}, 7, true}, ode);
  check_forward(field_model{{4, 3, {6, 6, 6}, kind::gelu, 0, 2, false, true}}, ode);
  check_forward(gru_model{3, 2, 4, 5, "bf", false, {3, 1}, true, tw::gru_gate_order::zrn, true}, ref::gru);
}

/// test/cases/training.py has the same sizes and names.
template <class Model>
void check_case(const std::string& prefix, const Model& model) {
  const example::safetensors file = support::case_file("training");
  const auto stored = [&](const std::string& name) {
    return support::host_values(footprint::of(file.tensor<1>(prefix + name)));
  };
  support::host_pool cpu;
  book all([&](const support::entry& request, std::size_t /*number*/) {
    const auto count = static_cast<std::size_t>(support::element_count(request.tensor));
    const std::vector<double> values = request.part <= role::state ? stored(request.name) : std::vector<double>(count);
    REQUIRE(values.size() == count);
    return support::place_on_host(cpu, request.tensor, values);
  });
  REQUIRE_OK(run_reference(model.template draw<double>(all)));
  for (const support::entry& each : all.entries()) {
    if (!each.is_result()) continue;
    const std::vector<double> want = stored(each.part == role::state ? each.name + ".after" : each.name);
    CAPTURE(prefix, each.name);
    CHECK(support::relative_error(tw::view(data_of(each), support::element_count(each.tensor)),
                                  tw::view(want.data(), want.size())) < 1e-12);
  }
}

TEST_CASE("the references' gradients are PyTorch's") {
  check_case("fft_conv.", fft_conv_model{2, 4, 9, 6, 2, 2});
  check_case("hyena.", hyena_model{{2, 3, 7, tw::hyena_form::causal, 3}, 4, 5});
  check_case("triangle.", triangle_model{1, 4, 6, 5, tw::triangle_direction::incoming, true, false,
                                         triangle_model::residual_is::z, 1});
  check_case(
      "dilated_conv.",
      conv_model{{4, 4, 3, {2, tw::conv_padding::same, 0, 0, kind::relu, kind::gelu, kind::none, 1e-5, true}}, {2, 9}});
  check_case("ode.", ode_model{{3, 2, {5}, kind::silu, 1, 2}, 2, tw::ode_method::midpoint, {1}});
  check_case("gru.", gru_model{4, 3, 5, 6, "bb", false, {2, 4, 1}});
}

TEST_CASE("split-K covers k, fills the card, and stays within its room") {
  using namespace tw::detail::training;  // NOLINT(google-build-using-namespace)
  const index_t step = GENERATE(1, 8);
  index_t room = 0;
  for (const index_t k : {0, 1, 7, 300, 5000, 65'537, 1'920'000, 40'000'001}) {
    const index_t most = most_slices(128, 512, k, 132);
    const k_slices cut = slice_k(k, most, step);
    CAPTURE(k, most, cut.slices, cut.depth);
    CHECK(most >= std::exchange(room, most));
    CHECK(cut.slices * cut.depth + cut.rest == k);
    CHECK(cut.count() <= most + 1);
    CHECK((cut.count() <= 1 || cut.depth % step == 0));
    CHECK((k < 65'000 || 4 * cut.slices >= 132 * 7 / 8));
    CHECK(cut.depth <= 75'000);
  }
}

TEST_CASE("rows add up their filter's gradient only with their own filter's, and where the card stays full") {
  using tw::detail::fft_conv::backward::choose_summed_rows;
  constexpr int resident = 528;
  for (index_t filter_rows = 1; filter_rows < 40; ++filter_rows) {
    for (const index_t filters : {1, 13, 768}) {
      const int summed = choose_summed_rows(filters * filter_rows, filter_rows, resident, filters % 2 == 0);
      CHECK(filter_rows % summed == 0);
      CHECK((summed == 1 || filters * filter_rows > resident));
    }
  }
  CHECK(choose_summed_rows(12'288, 16, resident, false) == 4);
  CHECK(choose_summed_rows(12'288, 16, resident, true) == 8);
}

TEST_CASE("a convolution's steps each have one row, and an output's taps read neighbouring rows") {
  const auto [taps, dilation, length] = GENERATE(table<int, int, int>({{3, 4, 18}, {5, 1, 7}, {2, 50, 9}, {1, 1, 3}}));
  const tw::detail::dilated_conv::backward::phase_order order({1, 1, taps, dilation}, length);
  std::set<int> rows;
  for (int index = 0; index < order.sample_rows(); ++index) {
    const auto at = order.nth(index);
    rows.insert(at.row);
    CHECK(order.of_step(at.step).row == at.row);
  }
  CHECK(*rows.rbegin() + 1 == order.sample_rows());
  CHECK(static_cast<index_t>(rows.size()) == order.sample_rows());
  for (int step = 0; step < length; ++step) {
    for (int tap = 0; tap < taps; ++tap)
      CHECK(order.of_step(step + tap * dilation).row == order.of_step(step).row + tap);
  }
}

}  // namespace
}  // namespace training_test
