// Every class against float64: each option and kernel on small steps, and the cuts of large ones.
#include "fixture.hpp"

namespace training_test {
namespace {

using tw::conv_padding;
using tw::hyena_form;

TEMPLATE_LIST_TEST_CASE("a small step is right in every format", "[gpu][sanitize]", every_model) {
  REQUIRE_GPU();
  check_step(small_step::of(TestType{}), next_setting());
}

TEMPLATE_LIST_TEST_CASE("gradients may be tiny or huge, and add to what is there", "[gpu]", every_model) {
  REQUIRE_GPU();
  const double scale = GENERATE(0x1p-20, 0x1p16);
  for (setting how : every_format()) {
    if (how.type == tw::element_type::float16 && scale > 1) continue;
    how.drawing.incoming_scale = scale;
    how.drawing.accumulates = scale > 1;
    check_step(small_step::of(TestType{}), how);
  }
}

TEST_CASE("fft_conv: every transform, and short filters", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(fft_conv_model{2, 3, 1000, 1000, 3, 0, false}, how);
  check_step(fft_conv_model{3, 2, 2100, 7, 1, 3}, how);
  check_step(fft_conv_model{2, 2, 700, 128, 2, 0, true, false, true, {700, 333}}, how);
  check_step(fft_conv_model{70, 2, 131, 400, 1, 150, false, true, false, {}, 5000}, how);
  check_step(fft_conv_model{2, 2, 4096}, how);
  check_step(fft_conv_model{5, 3, 601}, how);
}

TEST_CASE("fft_conv: rows of whole vectors, whose spectra are made again", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(fft_conv_model{3, 2, 264, 264, 1, 40, true, false, false}, how);
  check_step(fft_conv_model{2, 3, 1016, 500, 3, 0, false, true, false}, how);
  check_step(fft_conv_model{2, 1, 2056, 2056, 1, 0, true, false, true}, how);
}

TEST_CASE("fft_conv: long rows", "[gpu][sanitize]") {
  REQUIRE_GPU();
  const auto [length, lead] = GENERATE(std::pair(17'001, 900), std::pair(300'000, 0));
  check_step(fft_conv_model{2, 2, length, length, 1, lead}, next_setting());
}

TEST_CASE("hyena: both forms, with short and long filters", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(hyena_model{{2, 16, 264, hyena_form::base, 2, 264, 3, 16, true}}, how);
  check_step(hyena_model{{3, 12, 45, hyena_form::causal, 2, 7, 4, 3}, 9, 7}, how);
  check_step(mixer_model{2, 4, 1100, hyena_form::causal, 4, 1100, 70, 2}, how);
  check_step(mixer_model{1, 15, 2100, hyena_form::base, 4, 128, 1}, how);
  check_step(mixer_model{3, 6, 272, hyena_form::base, 2, 272, 21, 3}, how);
  check_step(mixer_model{70, 4, 5, hyena_form::base, 3, 5, 2, 2}, how);
}

TEST_CASE("triangle: both directions, the raw gate, residuals and dropout", "[gpu]") {
  REQUIRE_GPU();
  using residual_is = triangle_model::residual_is;
  const setting how = next_setting();
  check_step(triangle_model{1, 19, 32, 24, tw::triangle_direction::outgoing, false}, how);
  check_step(triangle_model{3, 7, 21, 37, tw::triangle_direction::incoming, true, true, residual_is::other, 2}, how);
  check_step(triangle_model{2, 5, 128, 72, tw::triangle_direction::incoming, true, true, residual_is::z, 1}, how);
  check_step(triangle_model{1, 67, 8, 16, tw::triangle_direction::incoming, true, false, residual_is::absent, 2}, how);
  check_step(triangle_model{1, 6, 300, 140, tw::triangle_direction::outgoing, true, false, residual_is::z}, how);
}

TEST_CASE("triangle: a small gradient keeps its bits beside large ones", "[gpu]") {
  REQUIRE_GPU();
  using support::role;
  // Pieces outnumber the multiprocessors, and each batch entry's gradient is larger than the last one's.
  const triangle_model model{36, 4, 16, 8};
  const index_t entry_size = model.length * model.length * model.channels;
  const setting how{tw::element_type::float32, GENERATE(tw::precision::tf32, tw::precision::fp32)};
  support::device_pool gpu;
  support::host_pool cpu;
  book got = support::draw_on_device(gpu);
  auto call = draw_step<float>(model, got, how);
  const auto edit = [](const auto& tensor, const auto& change) {
    std::vector<double> values = support::device_values(support::footprint::of(tensor));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = change(values[i], static_cast<index_t>(i));
    support::write_device(support::footprint::of(tensor), values.data());
  };
  // With a mask of zeros, d_z has only the output gate's share, which keeps to its own position. Without one, a row
  // of d_z is small where that row and that column of the incoming gradient are.
  const bool is_masked = GENERATE(false, true);
  edit(call.back.forward.mask, [&](double /*value*/, index_t /*at*/) { return is_masked ? 0 : 1; });
  edit(call.back.d_out, [&](double value, index_t at) {
    const index_t position = at / model.channels;
    const bool is_small = position % 2 == 0 || (!is_masked && position / model.length % 2 == 0);
    return std::ldexp(value, static_cast<int>(at / entry_size) - (is_small ? 50 : 10));
  });
  for (const auto& bias : {call.weights.gate_a.bias, call.weights.gate_out.bias})
    edit(bias, [](double value, index_t at) { return at % 2 == 0 ? value - 30 : value; });
  book want = support::mirror_on_host(cpu, got);
  REQUIRE_OK(run_reference(draw_step<double>(model, want, how)));
  run_step(gpu, call);

  for (std::size_t i = 0; i < got.entries().size(); ++i) {
    const support::entry& result = got.entries()[i];
    if (result.part < role::gradient || result.tensor.rank < 2) continue;
    const std::vector<double> values = support::device_values(result.tensor);
    const std::vector<double> exact = support::host_values(want.entries()[i].tensor);
    const auto row = static_cast<std::size_t>(result.tensor.extents[result.tensor.rank - 1]);
    int wrong_rows = 0;
    for (std::size_t first = 0; first < values.size(); first += row) {
      support::error_sum error;
      for (std::size_t k = first; k < first + row; ++k) error.add(values[k], exact[k]);
      wrong_rows += error.absolute() <= 10 * how.bound() * error.reference() ? 0 : 1;
    }
    INFO(result.name);
    CHECK(wrong_rows == 0);
  }
}

TEST_CASE("dilated_conv: every padding, layout and kind of statistics", "[gpu]") {
  REQUIRE_GPU();
  using residual_is = conv_model::residual_is;
  const setting how = next_setting();
  const kind kinked = how.is_exact() ? kind::relu : kind::silu;
  const tw::activation none = kind::none;
  check_step(conv_model{{32, 32, 5, {4, conv_padding::same, 0, 0, kind::relu, none, none, 1e-5, true}}, {2, 300}}, how);
  check_step(conv_model{{16, 16, 3, {8, conv_padding::valid, 0, 0, kind::gelu, none, none, 1e-3, true}},
                        {3, 96, true, {96, 5, 41}}},
             how);
  check_step(conv_model{{5, 43, 4, {7, conv_padding::causal, 0, 0, none, kinked, kinked}, true, true},
                        {2, 61, true},
                        residual_is::longer},
             how);
  check_step(
      conv_model{{140, 9, 2, {100, conv_padding::custom, 130, 1}, false}, {2, 20, false, {20, 3}}, residual_is::absent},
      how);
  check_step(stack_model{20, {3, 70}, kinked}, how);
}

TEST_CASE("dilated_conv: narrow layers' groups of channels, and a reach of several stages", "[gpu]") {
  REQUIRE_GPU();
  using residual_is = conv_model::residual_is;
  const setting how = next_setting();
  const tw::dilated_conv_layer measured{30, conv_padding::same, 0, 0, kind::silu, {}, {}, 1e-5, true};
  check_step(conv_model{{8, 8, 11, measured}, {3, 700, false, {700, 1, 333}}}, how);
  check_step(conv_model{{40, 40, 3, {70}}, {2, 301, true}}, how);
  check_step(conv_model{{72, 70, 2, measured}, {1, 150}, residual_is::absent}, how);
  check_step(conv_model{{8, 40, 5, {3, conv_padding::valid}}, {2, 300}, residual_is::absent}, how);
}

TEST_CASE("dilated_conv: every activation", "[gpu]") {
  REQUIRE_GPU();
  for (int number = 0; number <= static_cast<int>(kind::gelu_sigmoid); ++number) {
    const tw::activation function(static_cast<kind>(number), 0.1F);
    const conv_model model{{8, 8, 2, {1, conv_padding::same, 0, 0, function, function, function}}, {2, 20}};
    check_step(model, {});
    check_step(model, {tw::element_type::float64});
  }
}

TEST_CASE("ode: a field in bfloat16 reads more than eight bits of the time", "[gpu]") {
  REQUIRE_GPU();
  using T = __nv_bfloat16;
  // y = relu(1024 t - 512), or the same line as a time bias.
  support::device_pool gpu;
  support::host_pool cpu;
  const auto row = [&](const std::vector<float>& values) { return gpu.upload(values).broadcast(0); };
  const tw::linear_weights of_time{row({1024}), gpu.upload(std::vector<float>{-512})};
  tw::ode_weights weights{{{{row({0, 1024}), of_time.bias}}, {{row({1}), {}}}}};
  if (GENERATE(false, true)) weights.layers[0] = {{row({0, 0}), {}}, of_time};
  tw::ode_options options;
  options.activation = kind::relu;
  const auto field = example::unwrap(tw::ode_field_training<T>::create(weights, options));
  const tw::ode_field_args<T> args{row({0}), gpu.poisoned<float>({1, 1}), 0.5 + 0x1p-10, {}, {}};
  REQUIRE_OK(field.forward(args, gpu.workspace(field.saved_bytes(args)), gpu.workspace(field.workspace_bytes(args))));
  CHECK(cpu.copy(args.y)(0, 0) == 1);
}

TEST_CASE("ode: methods, grids, conditioning and the trajectory", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  const double clamp = how.is_exact() ? 1.2 : HUGE_VAL;
  check_step(ode_model{}, how);
  check_step(
      ode_model{{3, 40, {70}, kind::tanh, 4, 6, true}, 4, tw::ode_method::rk4_three_eighths, {1, 4}, true, clamp}, how);
  check_step(ode_model{{5, 4, {8}, kind::elu, 0}, 70, tw::ode_method::midpoint, {64}}, how);
  check_step(ode_model{{}, 0, {}, {0}}, how);
  if (how.is_exact()) check_step(ode_model{{9, 4, {24, 24}, kind::relu}, 2}, how);
  check_step(ode_model{{18, 6, {1100}}, 2}, how);
  check_step(ode_model{{21, 70, {300, 70, 90}, kind::silu, 1, 33}, 2, tw::ode_method::midpoint, {1}}, how);
  check_step(field_model{{70, 9, {33, 64, 20}, kind::gelu_tanh, 5, 2}, 40}, how);
  check_step(field_model{{}, 5, true}, how);
  check_step(ode_model{{19, 3, {50, 36, 36, 36}, kind::gelu, 0, 2, false, true}, 2, tw::ode_method::heun, {1}}, how);
  check_step(field_model{{35, 6, {140, 140}, kind::silu, 3, 0, false, true}}, how);
}

/// In float, a row and a column of each layer lie far below the others.
struct uneven_model : ode_model {
  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made = ode_model::draw<T>(from);
    for (index_t i = 0; std::is_same_v<T, float> && i < static_cast<index_t>(made.weights.layers.size()); ++i) {
      const tw::any_view<2>& weight = made.weights.layers[static_cast<std::size_t>(i)].linear.weight;
      for (const tw::any_view<1>& line : {weight.select(0, i), weight.select(1, i + 2)}) {
        for (index_t k = 0; k < line.size(); ++k) {
          float* element = static_cast<float*>(const_cast<void*>(line.data())) + line.offset(k);
          const float value = 1e-6F * static_cast<float>(k % 5 + 1);
          support::check_cuda(cudaMemcpy(element, &value, sizeof value, cudaMemcpyHostToDevice));
        }
      }
    }
    return made;
  }
};

TEST_CASE("ode: a small batch, with the weights in registers", "[gpu]") {
  REQUIRE_GPU();
  setting how = next_setting();
  check_step(ode_model{{19, 64, {256, 200}}, 2, tw::ode_method::rk4, {0, 1}, true}, how);
  check_step(ode_model{{9, 33, {130}, kind::tanh}, 66, {}, {1, 65}}, how);
  check_step(ode_model{{17, 3, {70, 30, 250, 64}, kind::gelu}, 2, tw::ode_method::midpoint}, how);
  check_step(uneven_model{}, how);
  for (const double scale : {0x1p-20, 0x1p15}) {
    how.drawing.incoming_scale = scale;
    check_step(ode_model{}, how);
  }
}

/// Enough for any network that the backward pass can hold on chip.
index_t on_chip_batch() {
  const int multiprocessors = support::multiprocessors();
  return index_t{125} * multiprocessors + 3;
}

TEST_CASE("ode: a small network's large batch, on chip", "[gpu]") {
  REQUIRE_GPU();
  const setting how{tw::element_type::bfloat16};
  const kind function = GENERATE(kind::silu, kind::gelu, kind::gelu_tanh, kind::tanh, kind::elu);
  const index_t batch = on_chip_batch();
  const auto check = [&](const auto& model) { check_step(model, how, against::double_on_device); };
  check(ode_model{{batch, 7, {70, 24}, function, 1, 3}, 3, {}, {0, 2}, true});
  if (function != kind::silu) return;
  check(ode_model{{batch, 3, {8, 9}, function, 4, 2, true}, 66, {}, {1, 65}});
  check(ode_model{{batch / 2, 62, {128, 128}}, 1});
  check(field_model{{2 * batch, 9, {33, 100}, function, 5, 2}, 40});
  check(field_model{{batch, 5, {16, 16}}, 5, true});
}

TEST_CASE("gru: directions, lengths, dropout and both forms of the cell", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(gru_model{}, how);
  check_step(gru_model{6, 4, 9, 40, "rbf", true, {6, 0, 3, 9}, true, tw::gru_gate_order::zrn}, how);
  check_step(gru_model{1, 2, 16, 64, "f"}, how);
  check_step(gru_model{5, 3, 8, 150, "b", false, {2, 5, 0}, false, tw::gru_gate_order::zrn}, how);
  check_step(gru_model{7, 5, 8, 40, "bf", false, {7, 3, 0, 7, 6}, false, {}, true}, how);
  check_step(gru_model{7, 5, 8, 24, "b", false, {}, true, {}, true}, how);
  check_step(gru_model{0, 2, 3, 8, "b"}, how);
}

TEST_CASE("gru: states that are read where they lie", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(gru_model{5, 3, 8, 32, "brf", true}, how);
  check_step(gru_model{4, 2, 8, 32, "bb", false, {}, true}, how);
  check_step(gru_model{66, 2, 8, 32, "rr"}, how);
}

TEST_CASE("gru: a gradient in __half that is far larger at one step", "[gpu]") {
  REQUIRE_GPU();
  gru_model model{10, 3, 8, GENERATE(20, 130), "bf"};
  model.spike = 1000;
  check_step(model, {tw::element_type::float16, tw::precision::fp32, GENERATE(false, true)});
}

TEST_CASE("gru: layers in one direction, as a wavefront", "[gpu]") {
  REQUIRE_GPU();
  const setting how = next_setting();
  check_step(gru_model{71, 2, 5, 20, "fff"}, how);
  check_step(gru_model{64, 3, 4, 9, "brrr", true, {64, 5, 40}, false, tw::gru_gate_order::zrn, true}, how);
  check_step(gru_model{70, 2, 4, 18, "ff", false, {33, 70}, true, {}, true}, how);
  check_step(gru_model{65, 2, 4, 130, "rr"}, how);
}

TEMPLATE_TEST_CASE("the triangle's fused backward stages, at their smallest", "[gpu][sanitize]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  check_step(triangle_model{1, 5, 16, 24, tw::triangle_direction::outgoing, true, false, {}, 1},
             setting{tw::element_type_of<TestType>});
}

TEST_CASE("the kernels that few shapes take, at their smallest", "[gpu][sanitize]") {
  REQUIRE_GPU();
  const setting how{tw::element_type::bfloat16};
  check_step(fft_conv_model{9, 2, 140, 140, 1}, how);
  check_step(ode_model{{3, 2, {8, 8}, kind::silu, 2, 0, false, true}, 1}, how);
  check_step(ode_model{{on_chip_batch(), 2, {8, 8}}, 1}, how);
  check_step(ode_model{{3, 2, {33, 40}}, 2}, how);
  check_step(ode_model{{3, 2, {33, 40}, kind::silu, 1, 2}, 2}, how);
  check_step(ode_model{{on_chip_batch() / 4, 2, {8}}, 2}, how);
  check_step(gru_model{3, 2, 4, 8, "f", false, {}, true}, how);
  check_step(gru_model{4, 10, 4, 70, "f"}, how);
  check_step(gru_model{4, 5, 4, 130, "f"}, how);
}

TEST_CASE("large steps, which take several chunks, strips and slices", "[gpu][large]") {
  REQUIRE_GPU();
  const auto check = [](const auto& model) {
    for (const setting& how : every_format()) {
      if (how.type != tw::element_type::float64) check_step(model, how, against::double_on_device);
    }
  };
  SECTION("fft_conv") {
    check(fft_conv_model{2100, 132, 131, 131, 66});
    check(fft_conv_model{6, 500, 4096});
    check(fft_conv_model{4, 264, 8192});
    check(fft_conv_model{4, 24, 40'000});
  }
  SECTION("hyena") { check(hyena_model{{3, 264, 3001, hyena_form::base}}); }
  SECTION("triangle") {
    check(triangle_model{1, 250, 128, 128, tw::triangle_direction::incoming});
    check(triangle_model{41, 45, 64, 32});
    check(triangle_model{1, 130, 136, 128});
  }
  SECTION("dilated_conv") {
    check(conv_model{{32, 32, 11, {4, conv_padding::same, 0, 0, kind::relu, {}, {}, 1e-5, true}}, {9, 15'001}});
    check(conv_model{{264, 264, 3, {64}}, {3, 2114, true}});
    check(conv_model{{136, 136, 5, {1, conv_padding::same, 0, 0, kind::silu, {}, kind::silu, 1e-5, true}},
                     {900, 9, true}});
  }
  SECTION("ode") { check(ode_model{{20'000, 30, {128, 200}}, 21, tw::ode_method::heun}); }
  SECTION("gru") {
    check(gru_model{40, 700, 64, 128, "b"});
    check(gru_model{30, 75, 32, 500, "f"});
    check(gru_model{12, 20, 32, 1100, "b"});
    check(gru_model{301, 11, 32, 280, "ffff", false, {}, false, {}, true});
    check(gru_model{20, 300, 32, 250, "ffff"});
  }
}

}  // namespace
}  // namespace training_test
