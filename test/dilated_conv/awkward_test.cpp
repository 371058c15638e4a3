// Values that are easy to get wrong, where PyTorch in the same type gets them right.
#include "dilated_conv/rule.hpp"

using namespace conv_test;
using kind = tw::activation_kind;

namespace {

/// The convolution alone.
scenario bare(index_t channels, index_t length, index_t taps, index_t dilation = 1) {
  scenario made(1, channels, channels, length, taps, dilation);
  made.options.before = kind::none;
  made.has_norm = made.has_bias = false;
  made.residual = residual_from::nothing;
  return made;
}

template <class T>
void fill(const tw::view<T, 3>& device, double value, double spread = 0) {
  support::host_pool cpu;
  support::write(device, cpu.normal({device.extent(0), device.extent(1), device.extent(2)}, spread, value));
}

tw::batch_norm_weights uniform_norm(support::device_pool& gpu, index_t channels, double weight, double bias,
                                    double mean, double variance) {
  const auto all = [&](double value) { return gpu.normal<float>({channels}, 0, value); };
  return {all(weight), all(bias), all(mean), all(variance)};
}

}  // namespace

TEST_CASE("a norm after the convolution may scale by far less than __half holds", "[gpu]") {
  REQUIRE_GPU();
  const auto prepare = [](fixture<__half>& made) {
    fill(made.x, 3000);
    made.weights.weight = made.gpu.normal<__half>({8, 8, 1}, 0, 0.01);
    made.weights.norm_after = uniform_norm(made.gpu, 8, 0.001, 0, 0, 6e4);
  };
  for_each_variant<__half>(bare(8, 64, 1), prepare, [](fixture<__half>& made) {
    REQUIRE_OK(made.create().run(made.args));
    CHECK(support::relative_error(made.cpu.copy(made.args.y), made.cpu.normal({1, 8, 64}, 0, 0.00098)) < 1e-3);
  });
}

TEMPLATE_TEST_CASE("a norm after the convolution costs the weights nothing", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  const index_t channels = GENERATE(8, 128);
  SECTION("however large or small its scale") {
    for (const double scale : {0.0, 1e-7, 1e7}) {
      check_rule_everywhere<TestType>(bare(channels, 64, 3), [&](fixture<TestType>& made) {
        fill(made.x, 0, scale > 1 ? 1e-3 : 1e4);
        made.weights.norm_after = uniform_norm(made.gpu, channels, scale, scale == 0 ? 0.5 : 0, 0, 1);
      });
    }
  }
  SECTION("where its mean is all that the convolution gives") {
    check_rule_everywhere<TestType>(bare(channels, 64, 1), [&](fixture<TestType>& made) {
      fill(made.x, 96);
      made.weights.weight = made.gpu.template normal<TestType>({channels, channels, 1}, 0, 0.75);
      made.weights.norm_after = uniform_norm(made.gpu, channels, 0.7, 0.01, 72.0 * static_cast<double>(channels), 0);
    });
  }
}

TEMPLATE_TEST_CASE("a long sum does not round at the magnitude of the mean that follows", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  scenario each = bare(160, 64, 41);
  each.outputs = 8;
  check_rule_everywhere<TestType>(each, [](fixture<TestType>& made) {
    fill(made.x, 0, 1e-3);
    made.weights.norm_after = uniform_norm(made.gpu, 8, 1, 3, 3, 1);  // whose bias cancels its mean
  });
}

TEST_CASE("float weights outside the range of __half serve it", "[gpu]") {
  REQUIRE_GPU();
  for (const double scale : {1e-9, 1e9}) {
    check_everywhere<__half>({1, 16, 40, 100, 3, 2}, [&](fixture<__half>& made) {
      made.weights.weight = made.gpu.normal<float>({40, 16, 3}, scale);
      made.weights.bias = made.gpu.normal<float>({40}, scale);
      made.weights.norm_after.weight = made.gpu.normal<float>({40}, 1 / scale);
    });
  }
}

TEMPLATE_TEST_CASE("a filter that sums to zero removes an offset", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  scenario each = bare(1, 2000, 3);
  each.options.padding = tw::conv_padding::valid;
  each.has_norm_after = GENERATE(false, true);
  check_rule_everywhere<TestType>(each, [](fixture<TestType>& made) {
    constexpr double taps[] = {0.8371, -0.3127, -0.5244};
    fill(made.x, 200, 1);
    made.weights.weight = made.gpu.template upload<TestType>(tw::view(taps, 1, 1, 3));
  });
}

TEMPLATE_TEST_CASE("a constant channel gives its norm's bias", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (const support::placement& where : {channels_last(), support::placement{}, support::placement{{}, 1, 1}}) {
    for (const kind function : {kind::relu, kind::none, kind::tanh}) {
      scenario each = bare(8, 64, 1);
      each.place_all(where);
      each.options.before = function;
      each.options.batch_statistics = function == kind::none;
      check_rule_everywhere<TestType>(each, [&](fixture<TestType>& made) {
        fill(made.x, 992);
        made.weights.norm = uniform_norm(made.gpu, 8, 0.7, 0.01, 992, 0);
        if (each.options.batch_statistics) made.weights.norm.mean = made.weights.norm.variance = {};
      });
    }
  }
}

TEMPLATE_TEST_CASE("a norm is right at the input that it takes nearest to 0", "[gpu]", __half, __nv_bfloat16) {
  REQUIRE_GPU();
  constexpr index_t channels = 128;
  const double mean = GENERATE(3.0, 3000.0);
  check_rule_everywhere<TestType>(bare(channels, 32, 1), [&](fixture<TestType>& made) {
    const tw::view<float, 1> means = made.gpu.template normal<float>({channels}, mean);
    made.weights.norm = {{}, {}, means, made.gpu.template uniform<float>({channels}, 0, 1e-3)};
    support::write(made.x, made.cpu.copy(means).broadcast(0, 1).broadcast(2, 32));
    const tw::view<double, 3> identity = made.cpu.normal({channels, channels, 1}, 0);
    for (index_t c = 0; c < channels; ++c) identity(c, c, 0) = 1;
    made.weights.weight = made.gpu.template upload<TestType>(identity);
  });
}

TEMPLATE_TEST_CASE("activations keep their negative tail, and their slope at 0", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (int which = 0; which <= static_cast<int>(tw::detail::last_activation_kind); ++which) {
    for (const auto place :
         {&tw::dilated_conv_layer::before, &tw::dilated_conv_layer::after, &tw::dilated_conv_layer::last}) {
      INFO("activation " << which);
      scenario each = bare(1, 32, 1);
      each.batch = 4;
      each.options.*place = static_cast<kind>(which);
      check_rule_everywhere<TestType>(each, [](fixture<TestType>& made) {
        index_t sample = 0;
        for (const double level : {-1e-4, -4.0, -6.0, -20.0}) fill(made.x.slice(0, sample++, 1), level, level / 20);
        made.weights.weight = made.gpu.template normal<TestType>({1, 1, 1}, 0, 1);
      });
    }
  }
}

TEST_CASE("a NaN spoils the three outputs that three taps reach", "[gpu]") {
  REQUIRE_GPU();
  scenario each(1, 32, 32, 1000, 3, 4);
  each.options.padding = tw::conv_padding::causal;
  const auto prepare = [](fixture<__half>& made) { set_element(made.x, 0, 5, 500, std::nan("")); };
  for_each_variant<__half>(each, prepare, [](fixture<__half>& made) {
    REQUIRE_OK(made.create().run(made.args));
    const tw::view<double, 3> y = made.cpu.copy(made.args.y);
    std::vector<index_t> spoilt;
    for (index_t t = 0; t < y.extent(2); ++t) {
      if (!std::isfinite(y(0, 0, t))) spoilt.push_back(t);
    }
    CHECK(spoilt == std::vector<index_t>{500, 504, 508});
  });
}

TEMPLATE_TEST_CASE("a NaN or an infinity stays within its reach", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  scenario each =
      GENERATE(scenario(3, 32, 32, 400, 1, 1), scenario(3, 32, 32, 400, 2, 1), scenario(3, 8, 24, 400, 3, 4),
               scenario(3, 40, 8, 904, 12, 25), scenario(3, 8, 8, 400, 25, 3), scenario(3, 8, 8, 12000, 4, 7),
               scenario(3, 5, 3, 399, 3, 200), scenario(3, 37, 64, 200, 4, 8), scenario(3, 8, 96, 200, 3, 5),
               scenario(3, 8, 128, 200, 3, 16));
  const auto length = static_cast<int>(each.length);
  each.lengths = {length, length - 41, length};
  each.options.before = kind::none;
  for (const support::placement& where : {channels_last(), support::placement{}}) {
    each.place_all(where);
    each.options.padding = where.order.empty() ? tw::conv_padding::same : tw::conv_padding::causal;
    check_rule_everywhere<TestType>(each, [&](fixture<TestType>& made) {
      // The samples' ends adjoin a clean one, and the two in the middle are at odd and even multiples of the dilation.
      set_element(made.x, 0, each.inputs - 1, length - 1, std::nan(""));
      set_element(made.x, 2, 0, 0, -HUGE_VAL);
      set_element(made.x, 0, 0, length / 2, HUGE_VAL);
      set_element(made.x, 2, 1, (length / 2 + each.options.dilation) % length, std::nan(""));
    });
  }
}

TEMPLATE_TEST_CASE("a stack keeps a large bias, and a NaN's reach", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  support::device_pool gpu;
  support::host_pool cpu;
  std::vector<tw::dilated_conv_stage> stages(2);
  for (tw::dilated_conv_stage& stage : stages) {
    stage.weights = random_weights<TestType>(gpu, 32, 32, 11);
    stage.dilation = 3;
  }
  stages[0].weights.bias = stages[1].weights.norm.mean = gpu.normal<TestType>({32}, 0, 1e4);
  stages[1].residual = tw::dilated_conv_stage::stack_input;
  stages[1].output = 0;
  const tw::view<TestType, 3> x = gpu.normal<TestType>({2, 32, 300}, 1, 0, channels_last());
  set_element(x, 1, 7, 150, std::nan(""));

  const std::vector<tw::dilated_conv_stage> host = on_host(cpu, stages);
  for (const tw::common_options& variant : variants<TestType>()) {
    plain_layers plain(tw::element_type_of<TestType>, variant.precision);
    const plain_tensor input = plain.input(cpu.copy(x));
    const plain_tensor want =
        plain.block(plain.block(input, host[0].weights, host[0], {}), host[1].weights, host[1], input);
    const tw::dilated_conv_stack<TestType> stack = create_stack<TestType>(stages, variant);
    const tw::dilated_conv_stack_args<TestType> args{x, {gpu.poisoned<TestType>({2, 32, 300}, channels_last())}, {}};
    REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
    check_rule<TestType>(cpu.copy(args.outputs[0]), want.value, want.error, variant.precision);
  }
}
