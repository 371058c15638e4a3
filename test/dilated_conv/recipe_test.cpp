// The manual's known models. Each case has a model's formula, layer by layer, beside the stages that the manual gives.
#include "dilated_conv/fixture.hpp"
#include "dilated_conv/plain.hpp"

using namespace conv_test;
using kind = tw::activation_kind;
using stage = tw::dilated_conv_stage;

namespace {

constexpr index_t batch = 2;
constexpr index_t bases = 4;
constexpr index_t width = 8;
constexpr double keras_epsilon = 1e-3;
constexpr double pytorch_epsilon = 1e-5;

class recipe {
 public:
  plain_tensor input(index_t channels, index_t length) { return layers.input(cpu_.normal({batch, channels, length})); }

  tw::dilated_conv_weights conv_weights(index_t outputs, index_t inputs, index_t taps) {
    tw::dilated_conv_weights made;
    made.weight = cpu_.normal({outputs, inputs, taps}, 1 / std::sqrt(static_cast<double>(inputs * taps)));
    made.bias = cpu_.normal({outputs}, 0.3);
    return made;
  }

  /// The variances are small enough for epsilon to show.
  tw::batch_norm_weights norm_weights(index_t channels) {
    return {cpu_.normal({channels}, 0.05, 0.2), cpu_.normal({channels}, 0.3), cpu_.normal({channels}, 0.3),
            cpu_.normal({channels}, 0.005, 0.05)};
  }

  plain_tensor conv(const plain_tensor& x, const tw::dilated_conv_weights& w, index_t dilation, index_t padding) {
    return layers.conv1d(x, w.weight, w.bias, dilation, padding, padding);
  }

  plain_tensor same_conv(const plain_tensor& x, const tw::dilated_conv_weights& w, index_t dilation = 1) {
    return conv(x, w, dilation, dilation * (w.weight.extent(2) - 1) / 2);
  }

  plain_tensor relu(const plain_tensor& x, double slope = 0) {
    return layers.map(x, [=](double value) { return value < 0 ? slope * value : value; });
  }

  /// The manual's stages have no `before` unless they name one.
  stage& add_stage(const tw::dilated_conv_weights& weights, index_t dilation = 1) {
    stage& added = stages.emplace_back();
    added.weights = weights;
    added.dilation = dilation;
    added.before = kind::none;
    return added;
  }

  int last_stage() const { return static_cast<int>(stages.size()) - 1; }

  /// The last stage's output is `want`, in the reference and on the card.
  void require_result(const plain_tensor& x, const plain_tensor& want) {
    stages.back().output = 0;
    const index_t extents[] = {batch, want.value.extent(1), want.value.extent(2)};
    const tw::view<double, 3> y = cpu_.poisoned(extents);
    REQUIRE_OK(tw::reference::dilated_conv_stack(stages, {}, {x.value, {y}, {}}));
    // A leaky ReLU's slope is a float.
    REQUIRE(support::relative_error(y, want.value) < 1e-7);

    REQUIRE_GPU();
    support::device_pool gpu;
    for (stage& each : stages) {
      each.weights = map_weights(each.weights, [&](const auto& tensor) { return gpu.upload<float>(tensor); });
    }
    for (const tw::common_options& variant : variants<float>()) {
      const tw::dilated_conv_stack<float> stack = create_stack<float>(stages, variant);
      const tw::dilated_conv_stack_args<float> args{gpu.upload<float>(x.value), {gpu.poisoned<float>(extents)}, {}};
      REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
      CHECK(support::relative_error(cpu_.copy(args.outputs[0]), want.value) <=
            support::tolerance<float>(variant.precision));
    }
  }

  plain_layers layers;
  std::vector<stage> stages;

 private:
  support::host_pool cpu_;
};

}  // namespace

TEST_CASE_METHOD(recipe, "SpliceAI's and OpenSpliceAI's recipes", "[gpu]") {
  const bool is_open = GENERATE(false, true);
  const double epsilon = is_open ? pytorch_epsilon : keras_epsilon;
  const plain_tensor x = input(bases, 90);

  const tw::dilated_conv_weights stem = conv_weights(width, bases, 1);
  const tw::dilated_conv_weights first_skip = conv_weights(width, width, 1);
  plain_tensor trunk = same_conv(x, stem);
  plain_tensor skip = same_conv(trunk, first_skip);
  add_stage(stem);
  int trunk_stage = last_stage();
  add_stage(first_skip);
  int skip_stage = last_stage();

  for (const index_t dilation : {1, 4}) {
    plain_tensor h = trunk;
    for (const int source : {trunk_stage, stage::previous}) {
      tw::dilated_conv_weights w = conv_weights(width, width, 11);
      w.norm = norm_weights(width);
      h = same_conv(relu(layers.batch_norm(h, w.norm, epsilon), is_open ? 0.1 : 0), w, dilation);
      stage& added = add_stage(w, dilation);
      added.input = source;
      added.before = is_open ? tw::activation(kind::leaky_relu, 0.1F) : kind::relu;
      if (!is_open) added.epsilon = 1e-3;
    }
    trunk = layers.add(h, trunk);
    stages.back().residual = std::exchange(trunk_stage, last_stage());

    const tw::dilated_conv_weights w = conv_weights(width, width, 1);
    skip = layers.add(skip, same_conv(trunk, w));
    add_stage(w).residual = skip_stage;
    skip_stage = last_stage();
  }
  const tw::dilated_conv_weights head = conv_weights(3, width, 1);
  add_stage(head);
  require_result(x, same_conv(skip, head));
}

TEST_CASE_METHOD(recipe, "BPNet's recipe", "[gpu]") {
  const plain_tensor x = input(bases, 70);
  const tw::dilated_conv_weights first = conv_weights(width, bases, 25);
  plain_tensor h = relu(same_conv(x, first));
  add_stage(first).after = kind::relu;
  for (const index_t dilation : {2, 4, 8}) {
    const tw::dilated_conv_weights w = conv_weights(width, width, 3);
    h = layers.add(h, relu(same_conv(h, w, dilation)));
    add_stage(w, dilation).after = kind::relu;
    stages.back().residual = stage::previous;
  }
  require_result(x, h);
}

TEST_CASE_METHOD(recipe, "ChromBPNet's recipe", "[gpu]") {
  const plain_tensor x = input(bases, 160);
  const tw::dilated_conv_weights first = conv_weights(width, bases, 21);
  plain_tensor h = relu(conv(x, first, 1, 0));
  add_stage(first).after = kind::relu;
  for (const index_t dilation : {2, 4, 8}) {
    const tw::dilated_conv_weights w = conv_weights(width, width, 3);
    const plain_tensor branch = relu(conv(h, w, dilation, 0));
    h = layers.add(branch, plain_layers::crop(h, dilation, branch.value.extent(2)));
    add_stage(w, dilation).after = kind::relu;
    stages.back().residual = stage::previous;
  }
  const tw::dilated_conv_weights profile = conv_weights(1, width, 75);
  add_stage(profile);
  for (stage& each : stages) each.padding = tw::conv_padding::valid;
  require_result(x, conv(h, profile, 1, 0));
}

TEST_CASE_METHOD(recipe, "Basenji's recipe, with either of its GELUs", "[gpu]") {
  const bool is_older = GENERATE(true, false);
  const auto gelu = [&](double v) {
    const double root = std::sqrt(2 / std::acos(-1.0));
    return is_older ? v / (1 + std::exp(-1.702 * v)) : v / 2 * (1 + std::tanh(root * (v + 0.044715 * v * v * v)));
  };
  const auto conv_block = [&](const plain_tensor& h, index_t outputs, index_t taps, index_t dilation) {
    tw::dilated_conv_weights w = conv_weights(outputs, h.value.extent(1), taps);
    w.bias = {};
    w.norm_after = norm_weights(outputs);
    add_stage(w, dilation).before = is_older ? kind::gelu_sigmoid : kind::gelu_tanh;
    stages.back().epsilon = 1e-3;
    return layers.batch_norm(same_conv(layers.map(h, gelu), w, dilation), w.norm_after, keras_epsilon);
  };
  const plain_tensor x = input(2 * width, 50);
  plain_tensor h = x;
  int trunk_stage = stage::stack_input;
  for (const index_t dilation : {1, 2, 3}) {
    h = layers.add(h, conv_block(conv_block(h, width, 3, dilation), 2 * width, 1, 1));
    stages.back().residual = std::exchange(trunk_stage, last_stage());
  }
  require_result(x, h);
}

TEST_CASE_METHOD(recipe, "the causal TCN's recipe", "[gpu]") {
  constexpr index_t length = 50;
  constexpr index_t taps = 4;
  const plain_tensor x = input(3, length);
  plain_tensor h = x;
  int trunk_stage = stage::stack_input;
  for (const index_t dilation : {1, 2, 4}) {
    plain_tensor residual = h;
    int residual_stage = trunk_stage;
    if (h.value.extent(1) != width) {
      const tw::dilated_conv_weights downsample = conv_weights(width, h.value.extent(1), 1);
      residual = conv(h, downsample, 1, 0);
      add_stage(downsample);
      residual_stage = last_stage();
    }
    for (const int source : {trunk_stage, stage::previous}) {
      const tw::dilated_conv_weights w = conv_weights(width, h.value.extent(1), taps);
      h = relu(plain_layers::crop(conv(h, w, dilation, (taps - 1) * dilation), 0, length));
      stage& added = add_stage(w, dilation);
      added.input = source;
      added.padding = tw::conv_padding::causal;
      added.after = kind::relu;
    }
    h = relu(layers.add(h, residual));
    stages.back().residual = residual_stage;
    stages.back().last = kind::relu;
    trunk_stage = last_stage();
  }
  require_result(x, h);
}

TEST_CASE_METHOD(recipe, "HiFi-GAN's recipe, with either of its blocks", "[gpu]") {
  constexpr index_t branch_taps[] = {3, 7, 11};
  constexpr double branches = std::size(branch_taps);
  const bool has_two_stages = GENERATE(true, false);
  const auto leaky_conv = [&](const plain_tensor& h, index_t taps, index_t dilation) {
    const tw::dilated_conv_weights w = conv_weights(width, width, taps);
    add_stage(w, dilation).before = {kind::leaky_relu, 0.1F};
    return same_conv(relu(h, 0.1), w, dilation);
  };
  const plain_tensor x = input(width, 60);
  plain_tensor sum;
  for (const index_t taps : branch_taps) {
    plain_tensor h = x;
    int trunk_stage = stage::stack_input;
    for (const index_t dilation : {1, 3, 5}) {
      plain_tensor change = leaky_conv(h, taps, dilation);
      stages.back().input = trunk_stage;
      if (has_two_stages) change = leaky_conv(change, taps, 1);
      h = layers.add(change, h);
      stages.back().residual = std::exchange(trunk_stage, last_stage());
    }
    stages.back().output = 0;
    stages.back().output_scale = 1 / branches;
    stages.back().accumulate = sum.value.present();
    sum = sum.value.present() ? layers.add(sum, h) : h;
  }
  require_result(x, layers.map(sum, [&](double value) { return value / branches; }));
}
