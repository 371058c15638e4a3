// What needs no GPU: the reference, the argument checks, the division of work and the choice of kernel.
#include <tileweld/ode/backward/plan.cuh>
#include <tileweld/ode/general/plan.cuh>
#include <tileweld/ode/plan.cuh>

#include <set>

#include "fixture.hpp"
#include "support/cards.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)
namespace flow = tw::detail::ode;

namespace {

flow::network_shape shape_of(const std::vector<int>& widths) {
  flow::network_shape shape;
  shape.layers = static_cast<int>(widths.size()) - 1;
  std::copy(widths.begin(), widths.end(), shape.widths);
  return shape;
}

/// The committed PyTorch case: columns [conditioning, t, x].
struct pytorch_case {
  pytorch_case() {
    options.columns = tw::ode_columns{{3, 3}, {2, 1}, {0, 2}};
    args.x = widened(cpu, file.tensor<2>("x"));
    args.y = cpu.poisoned({5, 3});
    args.conditioning = widened(cpu, file.tensor<2>("conditioning"));
    args.times = support::host_values(tw::detail::footprint::of(file.tensor<1>("times")));
  }

  tw::status solve() const { return tw::reference::ode(weights, options, args); }

  example::safetensors file = support::case_file("ode");
  support::host_pool cpu;
  tw::ode_weights weights = layers_of(file);
  tw::ode_options options;
  tw::ode_args<double> args;
};

}  // namespace

TEST_CASE("ode reference: every method and activation matches PyTorch") {
  pytorch_case test;
  for (const auto& [name, method] : methods) {
    INFO(name);
    test.args.method = method;
    REQUIRE_OK(test.solve());
    CHECK(support::relative_error(test.args.y, test.file.tensor<2>(name)) < 1e-13);
  }
  for (const auto& [name, kind] : activations) {
    INFO(name);
    if (kind == tw::activation_kind::gelu_sigmoid) continue;  // PyTorch has no such module
    test.options.activation = kind;
    const tw::ode_field_args<double> field{test.args.x, test.args.y, 0.25, {}, test.args.conditioning};
    REQUIRE_OK(tw::reference::ode(test.weights, test.options, field));
    CHECK(support::relative_error(test.args.y, test.file.tensor<2>(name)) < 1e-13);
  }
}

TEST_CASE("ode reference: the trajectory is the unclamped state after the steps asked for") {
  pytorch_case test;
  test.args.trajectory_steps = {0, 4};
  test.args.trajectory = test.cpu.poisoned({2, 5, 3});
  test.args.clamp_low = test.args.clamp_high = 0.5;
  REQUIRE_OK(test.solve());
  CHECK(support::relative_error(test.args.trajectory.select(0, 0), test.args.x) == 0);
  CHECK(support::relative_error(test.args.trajectory.select(0, 1), test.file.tensor<2>("centred_euler")) < 1e-13);
  CHECK(support::relative_error(test.args.y, test.cpu.normal({5, 3}, 0, 0.5)) == 0);
}

TEST_CASE("ode reference: the layers' further parts and their divergence match PyTorch") {
  pytorch_case test;
  const example::safetensors& file = test.file;
  test.weights = {{}, file.tensor<1>("frequencies"), file.tensor<2>("shift"), file.tensor<2>("variance")};
  for (const std::string name : {"rich.0", "rich.1"}) {
    test.weights.layers.push_back(
        {file.linear(name), file.linear(name + ".time"), name == "rich.1",
         tw::layer_norm_weights{file.tensor<1>(name + ".norm.weight"), file.tensor<1>(name + ".norm.bias")}});
  }
  test.weights.layers.push_back({file.linear("rich.2")});
  test.options.columns.reset();
  tw::ode_field_args<double> field{test.args.x, test.args.y, 0.25, {}, {}, {}, test.cpu.poisoned({5})};
  REQUIRE_OK(tw::reference::ode(test.weights, test.options, field));
  CHECK(support::relative_error(field.y, file.tensor<2>("rich.velocity")) < 1e-13);
  CHECK(support::relative_error(field.divergence, file.tensor<1>("rich.divergence")) < 1e-13);
  field.noise = field.x;
  REQUIRE_OK(tw::reference::ode(test.weights, test.options, field));
  CHECK(support::relative_error(field.divergence, file.tensor<1>("rich.estimate")) < 1e-13);
}

TEST_CASE("ode reference: adaptive steps are as many as torchdiffeq's") {
  pytorch_case test;
  std::vector<int> counts(5);
  test.args.times = {0.9, -0.1};
  test.args.adaptive = {1e-8, 1e-9};
  test.args.step_counts = tw::view(counts.data(), 5);
  REQUIRE_OK(test.solve());
  CHECK(support::relative_error(test.args.step_counts, test.file.tensor<1>("dopri5.steps")) == 0);
  CHECK(support::relative_error(test.args.y, test.file.tensor<2>("dopri5")) < 1e-7);
}

TEST_CASE("ode: bad arguments are named") {
  pytorch_case test;
  tw::ode_args<double>& args = test.args;
  std::vector<int> counts(5);
  const auto refused = [&](const char* part) {
    REQUIRE_ERROR(test.solve(), part);
    CHECK(std::isnan(test.args.y(0, 0)));
    test = pytorch_case();
  };
  args.times[2] = std::nan(""), refused("times[2] is nan; expected a finite time");
  args.t0 = 1e308, refused("t0 is 1e+308; expected a finite time");
  args.times.clear(), refused("neither steps nor times");
  args.steps = 4, refused("both steps and times");
  args.times.clear(), args.steps = -1, refused("steps is -1");
  args.times.clear(), args.steps = 1, args.t1 = HUGE_VAL, refused("t1 is inf");
  args.method.a = {{0.5}}, refused("method.a[0][0] is 0.5; expected an explicit tableau");
  args.method.c = {0, 1}, refused("2 entries in c; expected 1");
  args.method.b = {HUGE_VAL}, refused("method.b[0] is inf");
  args.method.b.resize(17), refused("the number of stages of method is 17; the limit is 16");
  args.clamp_low = 1, args.clamp_high = 0, refused("clamp_low is 1");
  args.trajectory_steps = {2, 2}, refused("trajectory_steps holds 2");
  args.trajectory_steps = {5}, refused("from 0 to 4");
  args.trajectory_steps = {1}, refused("trajectory is missing; expected [1, 5, 3]");
  args.x = args.x.slice(1, 0, 2), refused("x is [5, 2]; expected [any, 3]");
  args.x = args.y.flipped(0), refused("y overlaps x");
  args.conditioning = {}, refused("conditioning is missing; expected [5, 2]");
  args.time_features = test.cpu.normal({3, 1}), refused("time_features is [3, 1]; expected [4, 1]");
  test.options.columns = tw::ode_columns{{3, 3}, {0, 3}, {}}, args.conditioning = {},
  refused("time_features is missing");
  test.options.columns = tw::ode_columns{{3, 3}, {3, 1}, {0, 2}}, refused("columns.state overlaps columns.time");
  test.options.columns = tw::ode_columns{{3, 3}, {}, {0, 2}}, refused("covers 5 of layer 0's 6 columns");
  test.options.columns = tw::ode_columns{{4, 3}, {2, 1}, {0, 2}}, refused("columns.state is 3 from column 4 on");
  test.options.columns.reset(), refused("3 outputs for a state of 5");
  test.options.activation = tw::activation_kind::softplus, refused("activation is kind");
  test.weights.layers.resize(1), refused("the output layer included, is 1");
  test.weights.layers[1] = test.weights.layers[0], refused("layer 1: linear.weight is [10, 6]; expected [10, 10]");
  test.weights.layers[1] = {}, refused("layer 1: linear.weight is [0, 0]");
  args.adaptive = {-1}, refused("rtol is -1");
  args.adaptive = {0, 0}, refused("atol is 0");
  args.adaptive = {0, 1, 0}, refused("adaptive.max_steps is 0");
  args.adaptive = tw::ode_adaptive{}, args.method = tw::ode_method::rk4, refused("expected no steps, method");
  args.step_counts = tw::view(counts.data(), 5), refused("expected neither without adaptive");
  args.divergence = test.cpu.poisoned({4}), refused("divergence is [4]; expected [5]");
  args.noise = args.x, refused("noise is given; expected it only with divergence");
  test.weights.layers[1].skip = true, refused("layer 1: skip is set");
  test.weights.layers[2].norm.emplace(), refused("expected none in the output layer");
  test.weights.layers[0].time_bias.weight = test.cpu.normal({10, 2}),
  refused("time_bias.weight is [10, 2]; expected [10, 1]");
  test.weights.time_frequencies = test.cpu.normal({2}), refused("time_frequencies gives 4 features");
  test.weights.input_variance = test.cpu.normal({2, 3}), refused("input_variance is [2, 3]; expected [3, 3]");
  test.options.epsilon = -1, refused("epsilon is -1");
  REQUIRE_ERROR(tw::ode<float>::create({}), "the output layer included, is 0");
}

TEST_CASE("ode: a fragment's words cover a unit") {
  std::set<std::pair<int, int>> pairs;
  for (int word = 0; word < 4 * tw::detail::warp_size * flow::unit_fragments; ++word) {
    const flow::unit_position at = flow::position_in_unit(word / 128, word / 4 % 32, word % 4);
    REQUIRE((at.output < flow::unit_width && at.input < flow::unit_width && at.input % 2 == 0));
    pairs.emplace(at.output, at.input);
  }
  CHECK(pairs.size() == flow::unit_width * flow::unit_width / 2);
}

TEST_CASE("ode: the warps of a cluster multiply every unit once, unless all blocks repeat the layer") {
  const auto widths =
      GENERATE(std::vector{64, 256, 256, 64}, std::vector{2, 600, 2}, std::vector{250, 520, 2048, 700, 200});
  const flow::packed_network network = flow::lay_out(shape_of(widths));
  for (const int cluster : {1, 2, 8}) {
    for (int layer = 0; layer < network.layers; ++layer) {
      std::vector<int> uses(network.first_unit[layer + 1] - network.first_unit[layer]);
      for (int warp = 0; warp < cluster * flow::block_warps; ++warp) {
        const flow::layer_share share = flow::share_of(network, layer, warp / flow::block_warps, cluster);
        const flow::warp_task task = flow::task_of(network, layer, share, warp % flow::block_warps);
        for (int i = 0; i < task.jobs * task.depth; ++i) {
          ++uses.at(task.unit - network.first_unit[layer] + i / task.depth * task.job_units + i % task.depth);
        }
      }
      const int expected = layer == 0 && widths[0] == 64 ? cluster : 1;
      CHECK(uses == std::vector<int>(uses.size(), expected));
    }
  }
}

TEST_CASE("ode: a streaming block waits for the others' inputs before it reads any") {
  const auto widths = GENERATE(std::vector{2, 40, 310, 2}, std::vector{150, 64, 300, 150}, std::vector{300, 630, 300});
  const int planes = GENERATE(1, 2);
  for (int cluster = 2; cluster <= flow::most_streaming_blocks; cluster *= 2) {
    const flow::stream_layout layout(shape_of(widths), planes, cluster);
    CHECK((layout.fits() || cluster > 2));
    for (int i = 0; layout.fits() && i < cluster * shape_of(widths).layers; ++i) {
      const flow::streamed_layer& layer = layout.layers[i / cluster];
      const int rank = i % cluster;
      const int share = flow::streaming_consumers * layer.input_slice / flow::slab_depth;
      const flow::stage_order order(layer, rank);
      CHECK(cluster * share >= layer.slabs);
      CHECK((order.own_first <= order.own_end && order.own_end <= layer.stages));
      for (int stage = order.own_first; stage < order.own_end; ++stage) {
        CHECK(stage << layer.stage_bits >= rank * share);
        CHECK(std::min((stage + 1) << layer.stage_bits, layer.slabs) <= (rank + 1) * share);
      }
    }
  }
}

TEST_CASE("ode: the kernel follows the shape") {
  using tw::ode_kernel;
  const flow::candidate all[] = {{ode_kernel::throughput, tw::path::hopper, 64, 64, 256, 2, 1, 132},
                                 {ode_kernel::block, tw::path::portable, 8, 0, 0, 1, 1, 132},
                                 {ode_kernel::cluster, tw::path::hopper, 8, 0, 0, 1, 16, 112},
                                 {ode_kernel::streaming, tw::path::hopper, 64, 256, 1024, 1, 2, 132},
                                 {ode_kernel::wide}};
  const auto family = [&](const std::vector<int>& widths, index_t batch,
                          const tw::detail::device_facts& device = support::h100) {
    flow::candidate_list able;
    for (const flow::candidate& kernel : all) {
      if (flow::can_run(kernel, shape_of(widths), 1, device)) able.push_back(kernel);
    }
    return able[flow::choose(able, shape_of(widths), 1, batch, device)].family;
  };
  CHECK(family({60, 250, 250, 60}, 50'000) == ode_kernel::throughput);
  CHECK(family({60, 250, 250, 60}, 900) == ode_kernel::block);
  CHECK(family({30, 512, 512, 512, 30}, 2) == ode_kernel::cluster);
  CHECK(family({200, 1000, 1000, 200}, 4000) == ode_kernel::streaming);
  CHECK(family({200, 2000, 2000, 200}, 4000) == ode_kernel::wide);
  CHECK(family({784, 512, 784}, 1) == ode_kernel::wide);
  CHECK(family({30, 512, 512, 512, 30}, 2, support::rtx4090) == ode_kernel::block);
  CHECK(family({30, 512, 512, 512, 30}, 2, support::rtx5090) == ode_kernel::cluster);
  CHECK(family({200, 1000, 1000, 200}, 4000, support::b200) != ode_kernel::streaming);
}

TEST_CASE("ode: the plans fit every card") {
  const tw::detail::device_facts device = support::any_card();
  const int layers = GENERATE(2, 3, 7);
  const int state = GENERATE(2, 100);
  for (int hidden = 1; hidden <= 4096; hidden += 1 + hidden / 4) {
    CAPTURE(hidden, layers, state, device.multiprocessors);
    std::vector<int> widths(static_cast<std::size_t>(layers) + 1, hidden);
    widths.front() = widths.back() = state;
    const flow::network_shape shape = shape_of(widths);

    const flow::layer_blocks spread = flow::divide_layers({tw::ode_kernel::spread}, shape, 1, device);
    CHECK(spread.first[layers] <= device.multiprocessors);
    for (int layer = 0; layer < layers; ++layer) {
      const int blocks = spread.first[layer + 1] - spread.first[layer];
      CHECK(blocks * spread.tiles[layer] * flow::tile_outputs >= shape.widths[layer + 1]);
    }

    const flow::general::tiling general(shape, sizeof(float), device);
    CHECK((general.rows > 0 || hidden > 512));
    for (const index_t batch : {1, 999, 100'000}) {
      const flow::backward::walk_shape walk(shape, 4, batch, sizeof(float), device);
      CHECK((!walk.is_shared || walk.block_bytes <= device.shared_bytes));
      if (general.rows == 0) continue;
      CHECK(flow::general::layout(shape, general.narrow, general.rows, sizeof(float)).bytes <= device.shared_bytes);
      for (const int sample_rows : {1, 2}) CHECK(general.samples_for(batch, sample_rows) * sample_rows <= general.rows);
    }
  }
}
