// What every training class promises around its results.
#include <algorithm>

#include "fixture.hpp"
#include "support/busy_card.hpp"
#include "support/heap.hpp"

namespace training_test {
namespace {

template <class Model, class T = float>
struct subject {
  explicit subject(const Model& chosen = small_step::of(Model{})) : model(chosen) {}

  /// The same step, with `change` applied to one of its tensors.
  template <class Change>
  auto changed(std::size_t which, const Change& change) const {
    book again([&](const support::entry& /*request*/, std::size_t number) {
      footprint tensor = all.entries()[number].tensor;
      if (number == which) change(tensor);
      return tensor;
    });
    return model.template draw<T>(again).back;
  }

  std::vector<footprint> tensors(std::initializer_list<role> parts) const {
    std::vector<footprint> found;
    for (const support::entry& each : all.entries()) {
      if (std::count(parts.begin(), parts.end(), each.part) > 0) found.push_back(each.tensor);
    }
    return found;
  }

  Model model;
  support::device_pool gpu;
  book all = support::draw_on_device(gpu);
  runner<typename Model::template traits<T>> step{gpu, model.template draw<T>(all)};
};

TEMPLATE_LIST_TEST_CASE("a bad training call is refused, with nothing written", "[gpu][contract]", every_model) {
  REQUIRE_GPU();
  const subject<TestType> test;
  const auto& [call, layer, saved, workspace] = test.step;
  std::vector<double> host(1 << 16);
  for (std::size_t i = 0; i < test.all.entries().size(); ++i) {
    const support::entry& each = test.all.entries()[i];
    if (each.part == role::weight) continue;
    CAPTURE(each.name);
    const auto outcome = [&](const auto& change) {
      const auto back = test.changed(i, change);
      const bool is_of_forward = each.part == role::state || each.part == role::output;
      return is_of_forward ? test.step.layer.forward(back.forward, test.step.saved, test.step.workspace)
                           : test.step.layer.backward(back, test.step.saved, test.step.workspace);
    };
    REQUIRE_ERROR(outcome([](footprint& tensor) { tensor.data = nullptr; }), "is a null pointer");
    REQUIRE_ERROR(outcome([&](footprint& tensor) { tensor.data = host.data(); }), "points to host memory");
    REQUIRE_ERROR(outcome([](footprint& tensor) { tensor.extents[0] += 2; }), "; expected [");
    REQUIRE_ERROR(outcome([&](footprint& tensor) { tensor.data = test.step.workspace.data; }), "overlaps");
  }
  const tw::device_span short_workspace{workspace.data, workspace.bytes - 1};
  REQUIRE_ERROR(layer.forward(call.back.forward, saved, short_workspace), "workspace is");
  REQUIRE_ERROR(layer.backward(call.back, saved, short_workspace), "workspace is");
  if (saved.bytes > 0) {
    REQUIRE_ERROR(layer.forward(call.back.forward, {saved.data, saved.bytes - 1}, workspace), "saved is");
    REQUIRE_ERROR(layer.backward(call.back, {saved.data, saved.bytes - 1}, workspace), "saved is");
    REQUIRE_ERROR(layer.backward(call.back, {workspace.data, saved.bytes}, workspace), "overlaps");
  }
  CHECK(layer.workspace_bytes({}) == 0);
  support::require_device_checks([&] { return test.step.forward(); });
  support::require_device_checks([&] { return test.step.backward(); });
  for (const footprint& result : test.tensors({role::output, role::gradient, role::weight_gradient}))
    CHECK(support::written_bytes(result) == 0);
}

TEST_CASE("forward keeps its inputs, and settings that training cannot honour are refused", "[gpu][contract]") {
  REQUIRE_GPU();
  subject<triangle_model> update;
  auto args = update.step.call.back.forward;
  args.z = args.residual = args.out;
  REQUIRE_ERROR(update.step.layer.forward(args, update.step.saved, update.step.workspace), "out overlaps z");
  update.step.call.back.forward.workspace_limit = 1 << 30;
  REQUIRE_ERROR(update.step.forward(), "workspace_limit is");

  subject<mixer_model> mixer;
  auto& [weights, options, back] = mixer.step.call;
  weights.long_filters[0].taps =
      tw::hyena_silu_filter{mixer.gpu.linear<float>(4, 1), mixer.gpu.linear<float>(options.channels, 4)};
  REQUIRE_ERROR(tw::hyena_mixer_training<float>::create(weights, options), "training takes them as a view");
  const auto modes = mixer.gpu.normal<float>({options.channels, 4});
  weights.long_filters[0].taps = tw::hyena_modal_filter{modes, modes};
  REQUIRE_ERROR(tw::hyena_mixer_training<float>::create(weights, options), "is a modal filter");
  options.stateful = true, options.form = tw::hyena_form::causal, weights.gate_filters.resize(2);
  REQUIRE_ERROR(tw::hyena_mixer_training<float>::create(weights, options), "stateful is set");

  const auto refusal = [](const auto& change) {
    subject<stack_model> stack;
    change(stack.step.call.weights.back());
    return tw::dilated_conv_stack_training<float>::create(stack.step.call.weights).error();
  };
  REQUIRE_ERROR(refusal([](auto& stage) { stage.stride = 2; }), "stage 4: stride is set; it has no backward pass");
  REQUIRE_ERROR(refusal([](auto& stage) { stage.scale = 2; }), "stage 4: scale is set");
  REQUIRE_ERROR(refusal([](auto& stage) { stage.sample_bias = 0; }), "stage 4: sample_bias is set");

  subject<ode_model> solve;
  solve.step.call.back.forward.divergence = solve.gpu.poisoned<float>({6});
  REQUIRE_ERROR(solve.step.forward(), "divergence is given; it has no backward pass");
  solve.step.call.back.forward.adaptive.emplace();
  REQUIRE_ERROR(solve.step.forward(), "adaptive is set; it has no backward pass");

  subject<fft_conv_model> conv;
  conv.step.call.back.forward.pre_gate = {};
  REQUIRE_ERROR(conv.step.backward(), "d_pre_gate is given, but forward has no such input");
}

TEST_CASE("a stack sizes its buffers before its outputs exist", "[gpu][contract]") {
  REQUIRE_GPU();
  const subject<stack_model> stack;
  auto args = stack.step.call.back.forward;
  args.outputs.clear();
  CHECK(stack.step.layer.saved_bytes(args) == stack.step.saved.bytes);
  CHECK(stack.step.layer.workspace_bytes(args) == stack.step.workspace.bytes);
  REQUIRE_ERROR(stack.step.layer.forward(args, stack.step.saved, stack.step.workspace), "outputs has 0 entries");
}

TEST_CASE("an empty batch has zeros for its weights' gradients", "[gpu][contract]") {
  REQUIRE_GPU();
  const auto check = [](const auto& model) {
    const subject<std::decay_t<decltype(model)>> test(model);
    CHECK(test.step.saved.bytes + test.step.workspace.bytes == 0);
    REQUIRE_OK(test.step.forward());
    REQUIRE_OK(test.step.backward());
    for (const footprint& gradient : test.tensors({role::weight_gradient})) {
      const std::vector<double> values = support::device_values(gradient);
      CHECK(std::all_of(values.begin(), values.end(), [](double value) { return value == 0; }));
    }
  };
  check(fft_conv_model{0});
  check(hyena_model{{0}});
  check(triangle_model{0});
  check(conv_model{{}, {0}});
  check(stack_model{8, {0}});
  check(ode_model{{0}});
  check(gru_model{5, 0});
}

TEMPLATE_LIST_TEST_CASE("an infinite gradient reaches the weights' gradients", "[gpu][contract]", every_model) {
  REQUIRE_GPU();
  subject<TestType, __half> test;
  const footprint incoming = test.tensors({role::incoming}).front();
  std::vector<double> values = support::device_values(incoming);
  std::fill_n(values.begin(), 8, HUGE_VAL);
  support::write_device(incoming, values.data());
  REQUIRE_OK(test.step.whole_step());
  const auto is_spoilt = [](const footprint& gradient) {
    const std::vector<double> all = support::device_values(gradient);
    return std::any_of(all.begin(), all.end(), [](double value) { return !std::isfinite(value); });
  };
  CHECK(is_spoilt(test.tensors({role::weight_gradient}).front()));
  CHECK(is_spoilt(test.tensors({role::gradient}).front()));
}

TEMPLATE_LIST_TEST_CASE("a whole step replays from a graph, and leaves the heap alone", "[gpu][contract]",
                        every_model) {
  REQUIRE_GPU();
  subject<TestType, __nv_bfloat16> test;
  book copy = support::mirror_on_device(test.gpu, test.all);
  decltype(test.step) other(test.gpu, test.model.template draw<__nv_bfloat16>(copy));
  const support::unique_stream stream = support::make_stream();
  const auto graph = support::capture([&](cudaStream_t on) { return test.step.whole_step(on); }, stream.get());
  support::check_cuda(cudaDeviceSynchronize());
  support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));

  REQUIRE_OK(other.forward());
  REQUIRE_OK(other.backward());
  const int before = support::heap_allocations();
  const tw::status again = other.backward();  // which also shows that `saved` lasts
  const int by_backward = support::heap_allocations() - before;
  REQUIRE_OK(again);
  CHECK(by_backward == 0);
  for (std::size_t i = 0; i < copy.entries().size(); ++i) {
    CAPTURE(copy.entries()[i].name);
    if (copy.entries()[i].is_result())
      CHECK(support::same_bits(copy.entries()[i].tensor, test.all.entries()[i].tensor));
  }
}

TEMPLATE_LIST_TEST_CASE("a training class frees what it allocates", "[gpu][contract]", every_model) {
  REQUIRE_GPU();
  subject<TestType> test;
  support::require_clean_allocation([&](const tw::allocator& source) {
    test.step.call.options.allocator = source;
    return decltype(test.step.layer)::create(test.step.call.weights, test.step.call.options).error();
  });
}

template <class... MoreTypes, class Model>
void check_steady(const Model& model) {
  const auto check = [&](auto element) {
    subject<Model, decltype(element)> test(model);
    support::require_steady_on_busy_card({[&](cudaStream_t stream) { return test.step.whole_step(stream); },
                                          test.tensors({role::weight, role::input, role::incoming}),
                                          test.tensors({role::gradient, role::weight_gradient, role::output})});
  };
  check(__nv_bfloat16{});
  check(float{});
  (check(MoreTypes{}), ...);
}

TEST_CASE("a training step gives the same bits on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  const tw::dilated_conv_layer measured{2,   tw::conv_padding::same, 0, 0, kind::relu, kind::silu, kind::none, 1e-5,
                                        true};
  SECTION("fft_conv") { check_steady(fft_conv_model{3, 2, 2000, 2000, 2, 9}); }
  SECTION("hyena") { check_steady(hyena_model{{2, 16, 136, tw::hyena_form::base, 2, 7, GENERATE(3, 4)}}); }
  SECTION("fft_conv, with rows that add up their gradients") { check_steady(fft_conv_model{4, 264, 2056}); }
  SECTION("triangle") {
    check_steady<__half>(triangle_model{1, 24, 32, 16, tw::triangle_direction::outgoing, false, false, {}, 1});
  }
  SECTION("dilated_conv") { check_steady(conv_model{{16, 16, 3, measured}, {2, 700}}); }
  SECTION("ode") { check_steady(ode_model{{70, 8, {64, 64}}, 2, tw::ode_method::heun}); }
  SECTION("ode, with weights from the caches") { check_steady(ode_model{{70, 8, {64, 64}, kind::silu, 1, 2}, 2}); }
  SECTION("ode, with many samples for each block") { check_steady(ode_model{{1000, 8, {64}}, 7}); }
  SECTION("gru") { check_steady(gru_model{9, 20, 16, 64, "b"}); }
}

}  // namespace
}  // namespace training_test
