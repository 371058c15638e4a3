// Random shapes, strides, options, and choices of gradients.
#include "fixture.hpp"

namespace training_test {
namespace {

class dice {
 public:
  explicit dice(int seed) : random_(static_cast<unsigned>(seed)), how(random_setting(random_)) {}

  index_t between(index_t low, index_t high) { return low + static_cast<index_t>(random_() % (high - low + 1)); }
  bool coin() { return between(0, 1) == 1; }
  /// Mostly up to `usual`. The larger sizes take other kernels.
  index_t size(index_t low, index_t usual, index_t high) { return between(low, between(0, 3) == 0 ? high : usual); }

  std::vector<int> lengths(index_t batch, index_t longest) {
    std::vector<int> drawn(coin() ? 0 : static_cast<std::size_t>(batch));
    for (int& length : drawn) length = static_cast<int>(&length == drawn.data() ? longest : between(0, longest));
    return drawn;
  }

  /// A rounded input may fall on the other side of a kink. Among many units, one does so even in float.
  kind function() {
    constexpr kind smooth[] = {kind::silu, kind::gelu, kind::gelu_tanh, kind::gelu_sigmoid, kind::elu, kind::tanh};
    return how.type == tw::element_type::float64 && coin() ? kind::relu : smooth[between(0, 5)];
  }

  fft_conv_model draw(const fft_conv_model& /*tag*/) {
    fft_conv_model model{between(1, 4), 2 * between(2, 4), coin() ? between(5, 200) : size(5, 3000, 20'000)};
    model.taps = coin() ? between(3, 128) : between(129, 3000);
    model.groups = model.channels / between(1, 2);
    model.lead = coin() ? 0 : between(0, model.taps - 1);
    model.has_skip = coin(), model.has_pre_gate = coin(), model.has_post_gate = coin();
    model.lengths = lengths(model.batch, model.length);
    model.max_length = model.length + between(0, 2000);
    return model;
  }

  mixer_model draw(const mixer_model& /*tag*/) {
    mixer_model model{between(1, 3), 2 * between(4, 9), size(20, 300, 2200),
                      coin() ? tw::hyena_form::base : tw::hyena_form::causal};
    model.order = static_cast<std::size_t>(between(2, 3));
    model.taps = coin() ? size(3, 20, 140) : model.length;
    model.short_taps = size(2, 5, 12);
    model.groups = model.channels / between(1, 2);
    model.is_plain = coin();
    return model;
  }

  hyena_model draw(const hyena_model& /*tag*/) { return {draw(mixer_model{}), between(4, 24), between(4, 24)}; }

  triangle_model draw(const triangle_model& /*tag*/) {
    const index_t step = coin() ? 8 : 1;
    const index_t length = size(5, 12, 45);
    return {between(1, length > 20 ? 1 : 3),
            length,
            size(8, 40, 140) / step * step,
            size(16, 40, 140) / step * step,
            static_cast<tw::triangle_direction>(coin()),
            coin(),
            coin(),
            static_cast<triangle_model::residual_is>(between(0, 2)),
            static_cast<int>(between(0, 2))};
  }

  conv_model draw(const conv_model& /*tag*/) {
    conv_block block{size(4, 40, 150),
                     size(4, 40, 150),
                     between(1, 6),
                     {between(1, 9), static_cast<tw::conv_padding>(between(0, 3))},
                     coin(),
                     coin(),
                     coin()};
    tw::dilated_conv_layer& layer = block.layer;
    if (layer.padding == tw::conv_padding::custom) layer.pad_left = between(0, 50), layer.pad_right = between(0, 5);
    layer.before = coin() ? kind::relu : function();
    if (coin()) layer.after = function();
    if (coin()) layer.last = function();
    layer.batch_statistics = coin();
    const auto residual = static_cast<conv_model::residual_is>(between(0, block.growth() > 0 ? 0 : 2));
    if (residual == conv_model::residual_is::x) block.outputs = block.inputs;
    sequences all{between(1, 4), size(60, 200, 700), coin()};
    // A residual is read wherever y is written, and padding is NaN.
    if (residual != conv_model::residual_is::x || block.growth() == 0) all.lengths = lengths(all.batch, all.length);
    return {block, all, residual};
  }

  stack_model draw(const stack_model& /*tag*/) {
    stack_model model{between(8, 40), {between(1, 3), between(30, 120), coin()}, function()};
    model.all.lengths = lengths(model.all.batch, model.all.length);
    return model;
  }

  ode_network network() {
    ode_network drawn{between(4, 70), size(4, 40, 140),           {},     function(),
                      between(0, 3),  coin() ? 0 : between(4, 9), coin(), coin()};
    std::generate_n(drawn.hidden.begin(), between(1, 3), [&] { return coin() ? 44 : size(8, 80, 300); });
    return drawn;
  }

  ode_model draw(const ode_model& /*tag*/) {
    ode_model model{network(), between(1, 4), static_cast<tw::ode_method>(between(0, 5)), {}, coin()};
    for (index_t step = 0; step <= model.steps; ++step) {
      if (between(0, 2) == 0) model.trajectory_steps.push_back(step);
    }
    return model;
  }

  field_model draw(const field_model& /*tag*/) { return {network(), between(4, 40), coin()}; }

  gru_model draw(const gru_model& /*tag*/) {
    const index_t hidden = size(4, 70, 300);
    const bool is_long = hidden < 40 && coin();  // enough for a wavefront
    gru_model model{between(1, is_long ? 90 : 8), between(1, is_long ? 4 : 20), between(3, 30), hidden, "", coin()};
    for (index_t layers = between(1, 3); layers > 0; --layers)
      model.layers += model.layers.empty() || coin() ? "frb"[between(0, 2)] : model.layers.back();
    model.lengths = lengths(model.batch, model.steps);
    model.reset_before = between(0, 3) == 0;
    model.gate_order = static_cast<tw::gru_gate_order>(coin());
    model.has_resets = coin();
    return model;
  }

 private:
  std::mt19937 random_;

 public:
  setting how;
};

TEMPLATE_LIST_TEST_CASE("random steps are right", "[gpu][property]", every_model) {
  REQUIRE_GPU();
  for (int seed = 0; seed < support::property_cases(30); ++seed) {
    CAPTURE(seed);
    dice drawn(seed);
    check_step(drawn.draw(TestType{}), drawn.how);
  }
}

}  // namespace
}  // namespace training_test
