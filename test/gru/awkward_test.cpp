// Awkward values, in every kernel.
#include <catch2/generators/catch_generators_range.hpp>

#include "gru/fixture.hpp"

using namespace gru_fixture;

namespace {

/// The resident kernel, a wavefront of clusters, the wide, step and tiny kernels. On the portable path the second
/// and third take the grid kernel.
const std::vector<shape>& kernel_shapes() {
  static const std::vector<shape> shapes{
      {6, 5, 7, 40, "b"}, {5, 3, 9, 136, "ff"}, {3, 2, 8, 800, "f"}, {1, 3, 13, 70, "f"}, {6, 3, 7, 12, "ff"}};
  return shapes;
}

/// A random stack and call, for a test to spoil. The state is float.
template <class T>
struct awkward_call {
  explicit awkward_call(const shape& chosen, bool biased = true)
      : sizes(chosen), layers(random_layers<T>(gpu, sizes, biased)), args(random_args<T, float>(gpu, sizes)) {}

  template <class Change>
  void for_each_cell(const Change& change) {
    for (const tw::gru_layer& layer : layers) {
      for (const tw::gru_weights& cell : {layer.forward, layer.reverse}) {
        if (cell.w_hh.present()) change(cell);
      }
    }
  }

  void shift_gate(int gate, double bias) {
    for_each_cell([&](const tw::gru_weights& cell) { rescale(cell.b_ih.chunk(0, gate, 3), 1, bias); });
  }

  /// Against the rule, or with `bound_only` against the bound, in each precision and on both paths.
  void check(bool bound_only = false) {
    INFO(sizes.text());
    const auto options = [&](bool portable, tw::precision mode) {
      tw::gru_options made = options_for(portable, mode);
      made.reset_before = reset_before;
      return made;
    };
    expectation expected(layers, options(false, tw::precision::fp32), args);
    for (const tw::precision mode : {tw::precision::fp32, tw::precision::tf32}) {
      if (mode == tw::precision::tf32 && !std::is_same_v<T, float>) break;
      const expectation plain(layers, options(false, mode), args, plain_gru<T>);
      for (const bool portable : {false, true}) {
        args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions(), sizes.hidden});
        args.final_state = gpu.poisoned<float>({sizes.cells(), sizes.batch, sizes.hidden});
        const std::string kernel = run(layers, options(portable, mode), args);
        CAPTURE(kernel, tw::name_of(mode));
        check_stretches(expected, bound_only ? expected : plain, mode, args);
      }
    }
    CHECK(gpu.guards_intact());
  }

  bool reset_before = false;
  shape sizes;
  support::device_pool gpu;
  std::vector<tw::gru_layer> layers;
  tw::gru_args<T> args;
};

/// How far apart values can lie in an element type.
template <class T>
constexpr double spread = std::is_same_v<T, __half> ? 1e3 : 1e10;

constexpr int reset_gate = 0;
constexpr int update_gate = 1;
constexpr int new_gate = 2;

}  // namespace

TEMPLATE_TEST_CASE("gru keeps a tiny state, or adds to it, behind a shut update gate", "[gru][gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())));
  const auto [bias, size] = GENERATE(table<double, double>({{10, 0}, {40, 1e-12}}));
  call.shift_gate(update_gate, bias);
  rescale(call.args.initial_state, size);
  call.check(std::is_same_v<TestType, float> || size > 0);
}

TEMPLATE_TEST_CASE("gru forgets a large state behind an open update gate and a shut reset gate", "[gru][gpu]", float,
                   __half, __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())));
  call.shift_gate(reset_gate, -12);
  call.shift_gate(update_gate, -40);
  call.for_each_cell([&](const tw::gru_weights& cell) { rescale(cell.w_hh.slice(0, 0, 2 * call.sizes.hidden), 0); });
  rescale(call.args.initial_state, 1e4);
  call.check();
}

TEMPLATE_TEST_CASE("gru integrates through a nearly shut gate for 2000 steps", "[gru][gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call({2000, 1, 4, 32, "f"});
  call.shift_gate(update_gate, 10);
  rescale(call.args.initial_state, 0.01);
  check_call(call.gpu, call.layers, {}, call.args);
}

TEST_CASE("gru stays near plain float's error on inputs with a large offset", "[gru][gpu]") {
  REQUIRE_GPU();
  const auto [sizes, allowance] = GENERATE(table<shape, double>({{{10, 9, 3, 102, "b"}, 1.2},
                                                                 {{10, 9, 20, 102, "b"}, 1.2},
                                                                 {{10, 9, 32, 102, "b"}, 1.2},
                                                                 {{10, 9, 33, 102, "b"}, 2.5},
                                                                 {{10, 9, 129, 102, "b"}, 2.5},
                                                                 {{1, 90, 20, 102, "b"}, 2.5},
                                                                 {{1, 380, 20, 490, "f"}, 2.5}}));
  awkward_call<float> call(sizes);
  rescale(call.args.x, 1, 500);
  expectation expected(call.layers, {}, call.args);
  const expectation plain(call.layers, {}, call.args, plain_gru<float>);
  for (const bool portable : {false, true}) {
    const std::string kernel = run(call.layers, options_for(portable), call.args);
    CAPTURE(sizes.text(), kernel);
    CHECK(expected.output_error(call.args) <= allowance * support::relative_error(plain.y, expected.y));
  }
}

TEMPLATE_TEST_CASE("gru resolves samples that are tiny throughout", "[gru][gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())), false);
  const double size = GENERATE(1e-10, 1e-20);
  rescale(call.args.x.select(1, 0), size);
  rescale(call.args.initial_state.select(1, 0), size);
  // This one wakes up at its last step.
  rescale(call.args.x.select(1, 1).slice(0, 0, call.sizes.steps - 1), 0);
  rescale(call.args.initial_state.select(1, 1), 0);
  call.check();
}

TEMPLATE_TEST_CASE("gru follows a faint state that grows until it saturates", "[gru][gpu][sanitize]", float,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [sizes, reset_before] = GENERATE(
      table<shape, bool>({{{12, 3, 4, 20, "b"}, false}, {{12, 3, 4, 20, "r"}, true}, {{12, 3, 4, 136, "ff"}, false}}));
  awkward_call<TestType> call(sizes, false);
  call.reset_before = reset_before;
  // A unit's own state comes back 16-fold at each step, so no sign is in doubt.
  call.for_each_cell([&](const tw::gru_weights& cell) {
    const tw::any_view<2> rows = cell.w_hh.chunk(0, new_gate, 3);
    rescale(rows, 0.1);
    for (index_t unit = 0; unit < call.sizes.hidden; ++unit) rescale(rows.select(0, unit).slice(0, unit, 1), 0, 64);
  });
  rescale(call.args.x.slice(1, 1, 2), 1e-14);
  rescale(call.args.initial_state.slice(1, 1, 2), 1e-13, 1e-12);
  call.args.lengths = call.gpu.upload(std::vector<int>{1, 12, 9});
  call.check();
  CHECK(std::abs(support::host_pool().copy(call.args.final_state)(0, 1, 0)) > 0.5);
}

TEMPLATE_TEST_CASE("gru's rows of weights keep their bits beside far larger ones", "[gru][gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())));
  call.for_each_cell([&](const tw::gru_weights& cell) {
    // The unit keeps its state, so the signs of these rows' sums do not matter.
    constexpr index_t unit = 3;
    rescale(cell.b_ih.slice(0, update_gate * call.sizes.hidden + unit, 1), 0, 40);
    rescale(cell.w_hh.select(0, new_gate * call.sizes.hidden + unit), 10 * spread<TestType>);
    rescale(cell.w_ih.select(0, new_gate * call.sizes.hidden + unit), 10 * spread<TestType>);
  });
  call.check();
}

TEMPLATE_TEST_CASE("gru's other units keep their bits beside an outlier in the state", "[gru][gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())));
  constexpr index_t unit = 5;
  const double outlier = GENERATE(std::min(spread<TestType>, 1e6), spread<TestType>);
  rescale(call.args.initial_state.select(2, unit), 0, outlier);
  call.for_each_cell([&](const tw::gru_weights& cell) {
    rescale(cell.w_hh.select(1, unit), 1 / outlier);
    rescale(cell.w_ih.select(1, unit), 1 / outlier);
  });
  call.check();
}

TEMPLATE_TEST_CASE("gru keeps a NaN or an outlier in its own sample", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(from_range(kernel_shapes())));
  const auto gru = tw::gru<TestType>::create(call.layers, options_for(GENERATE(false, true)));
  REQUIRE_OK(gru);
  run(*gru, call.args);
  const auto clean = some_samples(call.args, 1, call.sizes.batch - 1);
  for (const double value : {6e4, std::nan("")}) {
    rescale(call.args.x.select(1, 0).select(1, 2), 0, value);
    rescale(call.args.initial_state.select(1, 0).select(1, 2), 0, 1e20 * value);
    call.args.y = random_args<TestType>(call.gpu, call.sizes).y;
    INFO(run(*gru, call.args));
    CHECK(
        support::same_bits(some_samples(call.args, 1, call.sizes.batch - 1).y.by_direction(), clean.y.by_direction()));
    CHECK(std::isnan(support::host_pool().copy(call.args.y.by_direction())(0, 0, 0, 0)) == std::isnan(value));
  }
}
