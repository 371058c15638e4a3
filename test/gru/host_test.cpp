// The GRU against PyTorch's results and a trained model, and all of it that runs without a GPU.
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/gru/plan.cuh>

#include <set>

#include "gru/g2p_model.hpp"
#include "gru/model.hpp"
#include "support/cards.hpp"
#include "support/testing.hpp"

namespace {

using namespace gru_fixture;
namespace inner = tw::detail::gru;

/// A stack stored under nn.GRU's names. `place` takes each tensor to where it is needed.
template <class Place>
std::vector<tw::gru_layer> stored_layers(const example::safetensors& file, const std::string& prefix,
                                         const Place& place) {
  const auto cell = [&](const std::string& suffix) -> tw::gru_weights {
    if (!file.has(prefix + "weight_ih" + suffix)) return {};
    return {place(file.tensor<2>(prefix + "weight_ih" + suffix)), place(file.tensor<2>(prefix + "weight_hh" + suffix)),
            place(file.tensor<1>(prefix + "bias_ih" + suffix)), place(file.tensor<1>(prefix + "bias_hh" + suffix))};
  };
  std::vector<tw::gru_layer> layers;
  const auto has_layer = [&](const std::string& suffix) { return file.has(prefix + "weight_ih" + suffix); };
  for (std::string suffix = "_l0"; has_layer(suffix); ++suffix.back()) {
    layers.push_back({cell(suffix), cell(suffix + "_reverse")});
  }
  return layers;
}

tw::gru_options stored_options(const std::string& prefix) {
  tw::gru_options options;
  options.reset_before = prefix == "onnx.";
  options.gate_order = prefix == "onnx." ? tw::gru_gate_order::zrn : tw::gru_gate_order::rzn;
  return options;
}

/// The plan of a float stack in one direction, with one block to a multiprocessor.
struct planned {
  planned(int layers, int hidden, int batch, int parts, const tw::detail::device_facts& device) {
    stack.hidden = hidden;
    stack.cells = layers;
    for (int i = 0; i < layers; ++i) stack.layers.push_back({i, 1, false, hidden});
    menu.parts = parts;
    menu.wide = true;
    menu.grid_chains = true;
    int kernel = 0;
    for (const auto& [depth, splits] : {std::pair{4, 1}, {8, 1}, {4, 4}, {8, 2}, {8, 4}}) {
      menu.offer(kernel++, {depth, splits, parts, 4, device.hopper}, hidden, device);
    }
    for (inner::team_shape& team : menu.teams) team.at_once = device.multiprocessors / team.blocks;
    choice = inner::plan<float>{stack, menu, device, batch}.segment_from(0).choice;
  }

  inner::stack_shape stack;
  inner::kernel_menu menu;
  inner::kernel_choice choice;
};

}  // namespace

TEST_CASE("the gru reference matches PyTorch", "[gru]") {
  const std::string prefix = GENERATE("stack.", "onnx.");
  const example::safetensors file = support::case_file("gru");
  const auto x = file.tensor<3>(prefix + "x");
  const auto y = file.tensor<3>(prefix + "y");
  const auto state = file.tensor<3>(prefix + "state");
  support::host_pool cpu;
  tw::gru_args<double> args;
  args.x = {static_cast<const double*>(x.data()), x.extent(0), x.extent(1), x.extent(2)};
  args.y = cpu.poisoned({y.extent(0), y.extent(1), y.extent(2)});
  args.initial_state = file.tensor<3>(prefix + "h0");
  args.final_state = cpu.poisoned({state.extent(0), state.extent(1), state.extent(2)});
  if (file.has(prefix + "lengths"))
    args.lengths = {static_cast<const int*>(file.tensor<1>(prefix + "lengths").data()), x.extent(1)};
  REQUIRE_OK(tw::reference::gru(stored_layers(file, prefix, [](const auto& host) { return host; }),
                                stored_options(prefix), args));
  CHECK(support::relative_error(args.y.joined(), y) < 1e-13);
  CHECK(support::relative_error(args.final_state, state) < 1e-13);
}

TEST_CASE("gru matches PyTorch, batch first and with transposed weights", "[gru][gpu]") {
  REQUIRE_GPU();
  const std::string prefix = GENERATE("stack.", "onnx.");
  const example::safetensors file = support::case_file("gru");
  support::device_pool gpu;
  support::host_pool cpu;
  tw::gru_options options = stored_options(prefix);
  options.force_portable = GENERATE(false, true);
  const auto upload = [&](const auto& host) {
    return gpu.upload<float>(host, host.rank == 2 ? support::placement{{1, 0}} : support::placement{});
  };
  const auto gru = tw::gru<float>::create(stored_layers(file, prefix, upload), options);
  REQUIRE_OK(gru);

  const auto y = file.tensor<3>(prefix + "y");
  tw::gru_args<float> args;
  args.x = gpu.upload<float>(file.tensor<3>(prefix + "x"), {{1, 0, 2}});
  args.y = gpu.poisoned<float>({y.extent(0), y.extent(1), y.extent(2)}, {{1, 0, 2}});
  args.final_state = gpu.upload<float>(file.tensor<3>(prefix + "h0"));
  args.initial_state = args.final_state;
  if (file.has(prefix + "lengths")) args.lengths = gpu.upload<int>(file.tensor<1>(prefix + "lengths"));
  REQUIRE_OK(gru->run(args, gpu.workspace(gru->workspace_bytes(args))));
  CHECK(support::relative_error(cpu.copy(args.y.joined()), y) < 1e-5);
  CHECK(support::relative_error(cpu.copy(args.final_state), file.tensor<3>(prefix + "state")) < 1e-5);
  CHECK(gpu.guards_intact());
}

TEST_CASE("gru runs the trained g2p model", "[gru][gpu][data]") {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file("g2p_gru");
  tw::gru_options options;
  options.force_portable = GENERATE(false, true);
  const auto letters = file.tensor<2>("letters");
  const auto phonemes = file.tensor<2>("phonemes");
  std::vector<g2p::tokens> words(static_cast<std::size_t>(letters.extent(1)));
  std::vector<g2p::tokens> wanted(words.size());
  for (std::size_t i = 0; i < words.size(); ++i) {
    for (int t = 0; t < file.tensor<1>("lengths").load<int>(i); ++t) words[i].push_back(letters.load<int>(t, i));
    for (int t = 0; t < phonemes.extent(0) && phonemes.load<int>(t, i) > g2p::end_of_phonemes; ++t) {
      wanted[i].push_back(phonemes.load<int>(t, i));
    }
    REQUIRE_FALSE(wanted[i].empty());
  }

  const g2p::model model(file, options);
  example::device_memory memory;
  support::host_pool cpu;
  const g2p::encoding encoded = model.encode(words, memory);
  CHECK(support::relative_error(cpu.copy(encoded.outputs), file.tensor<3>("encoder_output")) < 1e-5);
  CHECK(support::relative_error(cpu.copy(encoded.state.select(0, 0)), file.tensor<2>("encoder_state")) < 1e-5);
  CHECK(model.decode(encoded.state, memory) == wanted);
}

TEST_CASE("gru names what is wrong with its weights and arguments", "[gru]") {
  support::host_pool cpu;
  const tw::gru_weights cell{cpu.normal({12, 4}), cpu.normal({12, 4}), cpu.normal({12}), {}};
  const auto create = [](const std::vector<tw::gru_layer>& layers) { return tw::gru<float>::create(layers); };
  REQUIRE_ERROR(create({}), "the number of layers is 0");
  REQUIRE_ERROR(create({{cell, {}}, {}}), "layer 1: no weights are given");
  REQUIRE_ERROR(create({{{cell.w_ih, cpu.normal({11, 4}), {}, {}}, {}}}),
                "layer 0: w_hh is [11, 4]; expected [3 H, H]");
  REQUIRE_ERROR(create({{cell, {}}, {{cell.w_ih, cpu.normal({12, 3}), {}, {}}, {}}}),
                "layer 1: w_hh is [12, 3]; expected [12, 4]");
  REQUIRE_ERROR(create({{cell, cell}, {cell, {}}}), "layer 1: w_ih is [12, 4]; expected [12, 8]");
  REQUIRE_ERROR(create({{cell, {cell.w_ih, cell.w_hh, {}, cpu.normal({4})}}}),
                "layer 0: reverse.b_hh is [4]; expected [12]");

  tw::gru_args<double> good;
  good.x = cpu.normal({5, 2, 4});
  const auto with = [&](const auto& change) {
    tw::gru_args<double> args = good;
    change(args);
    return tw::reference::gru({{cell, cell}}, {}, args);
  };
  REQUIRE_OK(with([&](auto& args) { args.y = cpu.poisoned({5, 2, 2, 4}); }));
  REQUIRE_ERROR(with([&](auto& args) { args.y = cpu.poisoned({5, 2, 4}); }), "y is [5, 2, 4]; expected [5, 2, 8]");
  REQUIRE_ERROR(with([&](auto& args) { args.initial_state = cpu.normal({1, 2, 4}); }), "expected [2, 2, 4]");
  REQUIRE_ERROR(with([](auto& args) { args.x = args.x.slice(0, 3, 9); }), "an extent is negative");
  REQUIRE_ERROR(with([](auto& args) { args.x = args.x.select(1, 0).broadcast(1, index_t{1} << 25); }),
                "the batch of x is 33554432; the limit is 16777216");
  REQUIRE_ERROR(with([&](auto& args) {
                  args.final_state = cpu.normal({2, 2, 4});
                  args.initial_state = args.final_state.flipped(0);
                }),
                "final_state overlaps initial_state");
}

TEST_CASE("gru's index maps are permutations", "[gru]") {
  std::set<int> places;
  for (int i = 0; i < 3 * 64; ++i) places.insert(inner::projection_column(i / 64, i % 64));
  CHECK((places.size() == 3 * 64U && *places.rbegin() == 3 * 64 - 1));
  places.clear();
  for (int i = 0; i < 32 * 8; ++i)
    places.insert(inner::fragment_unit(i / 8, i % 4) * 16 + inner::fragment_k(i / 8, i % 4) + i / 4 % 2);
  CHECK((places.size() == 256 && *places.rbegin() == 255));
  for (int sample = 0; sample < inner::group_samples; ++sample)
    CHECK(inner::sample_of(inner::column_of(sample)) == sample);
}

TEST_CASE("gru picks kernels that suit the shape", "[gru]") {
  using inner::kernel_kind;
  CHECK(planned(6, 256, 10, 2, support::h100).choice.chained);
  CHECK(planned(6, 250, 11, 1, support::h100).choice.chained);
  CHECK(planned(2, 1000, 200, 1, support::h100).choice.kind == kernel_kind::wide);
  CHECK(planned(2, 1000, 200, 1, support::rtx4090).choice.kind == kernel_kind::wide);
  CHECK(planned(1, 2048, 4, 2, support::h100).choice.kind == kernel_kind::grid);
  CHECK(planned(1, 100, 4, 1, support::rtx4090).choice.kind == kernel_kind::resident);
  CHECK(planned(2, 256, 10, 1, support::rtx4090).choice.kind == kernel_kind::grid);
  CHECK(planned(2, 256, 10, 1, support::b200).choice.team.blocks > 1);
  CHECK(planned(2, 256, 10, 1, support::rtx5090).choice.team.blocks > 1);
}

TEST_CASE("gru's plans fit every card", "[gru]") {
  using inner::kernel_kind;
  const tw::detail::device_facts device = support::any_card();
  const int parts = GENERATE(1, 2);
  const int batch = GENERATE(1, 9, 300);
  for (int hidden = 1; hidden < 2100; hidden += 1 + hidden / 8) {
    CAPTURE(hidden, batch, parts, device.multiprocessors);
    const planned plan(3, hidden, batch, parts, device);
    const inner::kernel_choice& choice = plan.choice;
    if (choice.kind == kernel_kind::resident) {
      CHECK(choice.team.memory(choice.chained).bytes <= device.shared_bytes);
      CHECK(choice.team.blocks * choice.team.tiles * inner::tile_units >= hidden);
      CHECK(choice.team.blocks <= (device.clusters ? device.multiprocessors : 1));
    }
    if (choice.kind == kernel_kind::wide) {
      CHECK(choice.wide.shared_bytes <= device.shared_bytes);
      CHECK(choice.wide.teams * choice.wide.blocks <= device.multiprocessors);
      CHECK((choice.wide.rows <= inner::wide_samples && choice.wide.groups * choice.wide.rows >= batch));
    }
    CHECK(inner::choose_grid(hidden, batch, 2, false, device).blocks <= device.multiprocessors);
    const inner::backward::recurrence_shape backwards(hidden, batch, 2, 4, device);
    CHECK(backwards.blocks <= device.multiprocessors);
    CHECK(backwards.cached_bytes < device.shared_bytes);
    const auto bytes = [&](index_t steps) {
      return inner::scratch<float>(nullptr, {plan.stack, plan.menu, device, batch}, steps).bytes;
    };
    CHECK(bytes(index_t{1} << 21) == bytes(index_t{1} << 30));
    CHECK(bytes(index_t{1} << 30) <= std::size_t{256} << 20);
  }
}

TEST_CASE("gru goes backwards as a wavefront where the batch leaves room for one", "[gru]") {
  namespace backward = inner::backward;
  const tw::detail::device_facts& device = support::h100;
  backward::team_kind cluster({1, 1, 4, true, true}, 256);
  cluster.at_once = 15;
  backward::team_menu menu;
  menu.push_back(cluster);
  const inner::stack_shape stack{
      256, 5, {{0, 2, false, 8}, {2, 1, false, 512}, {3, 1, false, 256}, {4, 1, false, 256}}};

  const backward::front few = backward::choose_front(stack, 4, 600, 10, menu, device);
  CHECK((few.first_layer == 1 && few.layers == 3));
  CHECK((few.chunk_steps < 600 && 600 % few.chunk_steps == 0));
  CHECK(backward::choose_front(stack, 4, 600, 120, menu, device).layers == 1);
  CHECK(backward::choose_front(stack, 1, 600, 10, menu, device).layers == 1);
  CHECK(backward::choose_front(stack, 4, 0, 10, {}, device).chunk_steps == 1);
}
