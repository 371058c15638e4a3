// The GRU's kernels against the reference, on both paths.
#include <algorithm>
#include <catch2/generators/catch_generators_range.hpp>
#include <limits>
#include <random>

#include "gru/fixture.hpp"

namespace {

using namespace gru_fixture;

/// One shape for each kernel, and for each way that it can be launched.
const std::vector<shape>& every_kernel() {
  static const std::vector<shape> shapes{{9, 3, 7, 20, "b"},    {7, 530, 16, 100, "b"}, {11, 5, 24, 256, "rr"},
                                         {5, 3, 9, 200, "bf"},  {4, 2, 8, 400, "f"},    {3, 70, 8, 544, "b"},
                                         {1, 4, 13, 70, "fbr"}, {11, 19, 20, 7, "rrb"}, {9, 3, 5, 16, "bf"},
                                         {1, 150, 8, 200, "b"}, {1, 11, 16, 40, "ff"}};
  return shapes;
}

/// Checks a call with resets and lengths.
template <class T>
tw::description check_ragged(const shape& sizes, const tw::gru_options& options = {}) {
  INFO(sizes.text());
  support::device_pool gpu;
  std::mt19937 random(3);
  const auto layers = random_layers<T>(gpu, sizes);
  tw::gru_args<T> args = random_args<T>(gpu, sizes);
  args.resets = random_resets(gpu, sizes, 5);
  args.lengths = gpu.upload(random_lengths(random, sizes));
  check_call(gpu, layers, options, args);
  const auto gru = tw::gru<T>::create(layers, options);
  REQUIRE_OK(gru);
  return gru->describe(args);
}

}  // namespace

TEMPLATE_TEST_CASE("gru reaches every kernel", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  for (const shape& sizes : every_kernel()) check_shape<TestType>(sizes);
  check_shape<TestType>({4, 18, 5, 40, "bf"}, true);
  check_shape<TestType>({4, 3, 5, 9, "bf"}, true);
}

TEMPLATE_TEST_CASE("gru matches the reference", "[gru][gpu][shapes]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  check_shape<TestType>(GENERATE(
      shape{40, 4, 3, 1, "fb"}, shape{33, 13, 1, 5, "bb"}, shape{30, 100, 10, 64, "fff"}, shape{30, 7, 130, 128, "ff"},
      shape{10, 300, 10, 128, "br"}, shape{25, 10, 128, 256, "fff"}, shape{4, 200, 32, 250, "f"},
      shape{12, 7, 64, 330, "rr"}, shape{4, 64, 40, 512, "f"}, shape{10, 3, 50, 700, "r"}, shape{1, 1, 256, 256, "ff"},
      shape{1, 9, 5, 1, "bf"}, shape{1, 2, 700, 300, "f"}, shape{1, 100, 8, 200, "ff"}, shape{1, 1000, 256, 256, "ff"},
      shape{20, 5, 33, 12, "fb"}, shape{9, 70, 8, 1024, "ff"}));
}

TEST_CASE("gru in fp32 takes a wavefront up to H = 320, and few rows of the wide kernel", "[gru][gpu][shapes]") {
  REQUIRE_GPU();
  check_ragged<float>(GENERATE(shape{10, 7, 8, 300, "ff"}, shape{5, 27, 8, 530, "r"}, shape{5, 30, 8, 480, "rr"}));
}

TEMPLATE_TEST_CASE("gru runs wide layers and large batches", "[gru][gpu][shapes]", float, __half) {
  REQUIRE_GPU();
  check_shape<TestType>(GENERATE(shape{3, 130, 16, 1024, "f"}, shape{3, 2000, 8, 270, "f"}));
}

TEMPLATE_TEST_CASE("gru takes a large batch on the wide kernel without Hopper", "[gru][gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  CHECK(check_ragged<TestType>({2, 603, 8, 136, "r"}, options_for(true)).kernel.find("wide") != std::string::npos);
}

TEMPLATE_TEST_CASE("gru's warpgroups take turns on the wide kernel without Hopper", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const shape sizes = GENERATE(shape{3, 900, 8, 136, "f"}, shape{4, 1000, 8, 330, "b"});
  CHECK(check_ragged<TestType>(sizes, options_for(true)).kernel.find("wide") != std::string::npos);
}

TEMPLATE_TEST_CASE("gru takes large batches as a wavefront on the wide kernel", "[gru][gpu][shapes]", float, __half) {
  REQUIRE_GPU();
  const tw::description chosen = check_ragged<TestType>(
      GENERATE(shape{6, 300, 8, 200, "ffff"}, shape{2, 900, 8, 250, "rr"}, shape{5, 190, 8, 330, "rrr"}));
  CAPTURE(chosen.kernel);
  CHECK((chosen.kernel.find("layers, wide") != std::string::npos || !chosen.note.empty()));
}

TEST_CASE("gru's large step kernel, at its smallest", "[gru][gpu][sanitize]") {
  REQUIRE_GPU();
  const shape sizes{1, 380, 8, 490, "f"};
  support::device_pool gpu;
  check_call(gpu, random_layers<float>(gpu, sizes), {}, random_args<float>(gpu, sizes));
}

TEST_CASE("gru takes a single step of a large batch", "[gru][gpu][shapes]") {
  REQUIRE_GPU();
  check_shape<float>({1, 800, 9, 490, "f"});
  check_shape<float>({1, 1400, 300, 256, "bfr"});
  const shape sizes{1, 450, 30, 449, "bf"};
  tw::gru_options options;
  options.gate_order = tw::gru_gate_order::zrn;
  CHECK(check_ragged<float>(sizes, options).kernel.find("step") != std::string::npos);
  support::device_pool gpu;
  tw::gru_args<float> args = random_args<float>(gpu, sizes);
  args.initial_state = {};
  check_call(gpu, random_layers<float>(gpu, sizes), options, args);
}

TEST_CASE("gru runs in double", "[gru][gpu][sanitize]") {
  REQUIRE_GPU();
  check_shape<double>({12, 19, 11, 70, "bfr"});
  check_shape<double>({6, 3, 4, 33, "ff"}, true);
}

TEST_CASE("gru runs a layer too wide for the card to hold", "[gru][gpu][large]") {
  REQUIRE_GPU();
  check_shape<float>({4, 3, 12, 2048, "r"});
}

TEMPLATE_TEST_CASE("gru takes one direction at a time where the card holds only one", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const index_t hidden = (support::multiprocessors() / 2 + 3) * index_t{16} + 1;
  const tw::description chosen = check_ragged<TestType>({5, GENERATE(3, 20), 9, hidden, "bb"}, options_for(true));
  CAPTURE(chosen.kernel);
  CHECK((chosen.kernel.find("one direction") != std::string::npos || chosen.kernel.find("grid") == std::string::npos));
  check_ragged<TestType>({5, 20, 9, hidden, "b"});
}

TEST_CASE("gru takes a single step of a layer too wide for the card to hold", "[gru][gpu][large]") {
  REQUIRE_GPU();
  CHECK(check_ragged<__half>({1, 70, 40, support::multiprocessors() * index_t{16} + 9, "f"}).kernel == "step kernel");
}

TEMPLATE_TEST_CASE("gru starts from zero at a reset, even after a NaN", "[gru][gpu]", float, __half, double) {
  REQUIRE_GPU();
  shape sizes = GENERATE(from_range(every_kernel()));
  if (sizes.steps > 1 && sizes.batch <= 20 && sizes.hidden <= 256) sizes.steps += 60;  // past two words of resets
  tw::gru_options options = options_for(GENERATE(false, true));
  options.reset_before = options.force_portable && sizes.hidden < 50;
  INFO(sizes.text());
  support::device_pool gpu;
  support::host_pool cpu;
  std::mt19937 random(3);
  tw::gru_args<TestType> args = random_args<TestType>(gpu, sizes);
  args.resets = random_resets(gpu, sizes, 5);
  std::vector<int> lengths = random_lengths(random, sizes);
  lengths.front() = static_cast<int>(sizes.steps);
  args.lengths = gpu.upload(lengths);
  support::rescale(args.initial_state.select(1, 0), 0, std::nan(""));
  for (const index_t end : {index_t{0}, sizes.steps - 1})
    support::write(args.resets.slice(0, end, 1).slice(1, 0, 1), cpu.normal({1, 1}, 0, 1));
  check_call(gpu, random_layers<TestType>(gpu, sizes), options, args);
}

TEMPLATE_TEST_CASE("gru stops at each sample's length, whatever the padding holds", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const shape sizes = GENERATE(from_range(every_kernel()));
  const tw::gru_options options = options_for(GENERATE(false, true));
  INFO(sizes.text());
  support::device_pool gpu;
  support::host_pool cpu;
  std::mt19937 random(3);
  std::vector<int> lengths = random_lengths(random, sizes);
  lengths.front() = static_cast<int>(sizes.steps) - 1;
  lengths.back() = 0;
  const auto x = cpu.normal({sizes.steps, sizes.batch, sizes.inputs});
  for (index_t i = 0; i < x.size(); ++i) {
    if (i / sizes.inputs / sizes.batch >= lengths.data()[i / sizes.inputs % sizes.batch]) x.data()[i] = std::nan("");
  }
  tw::gru_args<TestType> args = random_args<TestType>(gpu, sizes);
  args.x = gpu.upload<TestType>(x);
  args.lengths = gpu.upload(lengths);
  check_call(gpu, random_layers<TestType>(gpu, sizes), options, args);

  const auto past_the_end = cpu.copy(args.y.by_direction().select(0, sizes.steps - 1).select(0, 0));
  CHECK(std::all_of(past_the_end.data(), past_the_end.data() + past_the_end.size(), [](double y) { return y == 0; }));
  CHECK(support::relative_error(cpu.copy(args.final_state.select(1, sizes.batch - 1)),
                                cpu.copy(args.initial_state.select(1, sizes.batch - 1))) == 0);
}

TEMPLATE_TEST_CASE("gru streams in chunks with the state in place", "[gru][gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const shape sizes{23, 3, 24, GENERATE(48, 256, 400), "ff"};
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  const auto layers = random_layers<TestType>(gpu, sizes);
  tw::gru_args<TestType> whole = random_args<TestType, float>(gpu, sizes);
  whole.final_state = gpu.normal<float>({sizes.cells(), sizes.batch, sizes.hidden});
  whole.initial_state = whole.final_state;
  expectation expected(layers, options, whole);

  const auto gru = tw::gru<TestType>::create(layers, options);
  REQUIRE_OK(gru);
  index_t done = 0;
  for (const index_t steps : {1, 1, 0, 7, 2, 11, 1}) {
    tw::gru_args<TestType> chunk = whole;
    chunk.x = whole.x.slice(0, done, steps);
    chunk.y = whole.y.by_direction().slice(0, done, steps);
    run(*gru, chunk);
    done += steps;
  }
  check_outputs(expected, options, whole);
}

TEST_CASE("gru keeps its accuracy from a state far outside [-1, 1]", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{12, 70, 16, GENERATE(48, 256, 600), "f"};
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  support::host_pool cpu;
  auto layers = random_layers<float>(gpu, sizes);
  // With these weights a state of a million does not saturate the gates, so its every bit matters. The second sample
  // is ordinary, and must not suffer from its neighbours.
  layers[0].forward.w_hh = gpu.normal<float>({3 * sizes.hidden, sizes.hidden}, 1e-7);
  const auto state = cpu.normal({1, sizes.batch, sizes.hidden}, 1e6);
  for (index_t unit = 0; unit < sizes.hidden; ++unit) state(0, 1, unit) *= 1e-6;
  tw::gru_args<float> args = random_args<float>(gpu, sizes);
  args.initial_state = gpu.upload<float>(state);
  check_call(gpu, layers, options, args);
  expectation ordinary(layers, options, some_samples(args, 1, 1));
  check_outputs(ordinary, options, some_samples(args, 1, 1));
}

TEST_CASE("gru meets an elementwise bound through six layers and 512 steps", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes{512, 10, 128, 256, "ffffff"};
  support::device_pool gpu;
  support::host_pool cpu;
  const auto layers = random_layers<float>(gpu, sizes);
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  expectation expected(layers, {}, args);
  for (const bool portable : {false, true}) {
    support::write(args.y.by_direction(), cpu.poisoned({sizes.steps, sizes.batch, 1, sizes.hidden}));
    run(layers, options_for(portable), args);
    check_outputs(expected, {}, args);
    const auto got = cpu.copy(args.y.by_direction());
    index_t outside = 0;
    for (index_t i = 0; i < got.size(); ++i) {
      const double want = expected.y.data()[i];
      outside += std::abs(got.data()[i] - want) <= 1e-4 + 1e-4 * std::abs(want) ? 0 : 1;
    }
    CHECK(outside == 0);
  }
}

TEST_CASE("gru runs 70,000 steps", "[gru][gpu][large]") {
  REQUIRE_GPU();
  check_shape<float>({70000, 2, 4, 12, "fb"});
  check_shape<float>({70000, 2, 4, 20, "fb"});
  check_shape<__half>({70000, 1, 4, 66, "ff"});
}

TEST_CASE("gru carries its state from chunk to chunk of a long call", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes = GENERATE(shape{700, 600, 5, 64, "ffbrr"}, shape{150, 260, 8, 640, "rr"});
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  std::mt19937 random(5);
  const auto layers = random_layers<float>(gpu, sizes);
  tw::gru_args<float> args = random_args<float>(gpu, sizes);
  args.lengths = gpu.upload(random_lengths(random, sizes));
  run(layers, options, args);
  const auto part = some_samples(args, 2, 4, sizes.batch / 4);
  expectation expected(layers, options, part);
  check_outputs(expected, options, part);
}

TEST_CASE("gru writes outputs past 2^31 elements, in a bounded workspace", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes{2100, 16384, 2, 64, "f"};
  support::device_pool gpu;
  const auto layers = random_layers<__half>(gpu, sizes);
  const tw::gru_args<__half> args = random_args<__half>(gpu, sizes);
  REQUIRE(args.y.by_direction().size() > std::numeric_limits<int>::max());
  const auto gru = tw::gru<__half>::create(layers);
  REQUIRE_OK(gru);
  CHECK(gru->workspace_bytes(args) <= std::size_t{256} << 20);
  run(*gru, args);
  const auto part = some_samples(args, 0, 2, sizes.batch - 1);
  expectation expected(layers, {}, part);
  check_outputs(expected, {}, part);
}
