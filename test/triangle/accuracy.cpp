// The triangle update against float64, on both paths.
#include "../../examples/triangle/checkpoint.hpp"
#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

TEMPLATE_TEST_CASE("triangle kernels", "[gpu][sanitize]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  const sizes size = GENERATE(sizes{2, 13, 64, 40}, sizes{1, 9, 384, 64}, sizes{1, 3, 264, 1500});
  CAPTURE(portable, size.channels);
  fixture<TestType> call(size, portable);
  call.args.residual = call.args.z;
  call.check();
}

TEMPLATE_TEST_CASE("triangle shapes", "[gpu]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  const bool incoming = GENERATE(false, true);
  const sizes size = GENERATE(sizes{3, 1, 128, 128}, sizes{2, 7, 128, 128}, sizes{1, 33, 64, 128},
                              sizes{1, 17, 256, 256}, sizes{1, 12, 384, 384}, sizes{2, 21, 37, 19}, sizes{2, 5, 1, 1});
  CAPTURE(portable, incoming, size.length, size.channels, size.hidden);
  const tw::description told = fixture<TestType>(size, portable, incoming).check();
  CHECK((told.kernel.find("plain") != std::string::npos) == std::is_same_v<TestType, fp64>);
  if (portable) CHECK(told.path == tw::path::portable);
}

TEMPLATE_TEST_CASE("triangle at lengths off the tiles", "[gpu]", fp32, tf32, bf16) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  const bool incoming = GENERATE(false, true);
  CAPTURE(portable, incoming);
  fixture<TestType>({1, 257, 16, 16}, portable, incoming).check();
  fixture<TestType>({1, 1001, 128, 128}, portable, incoming).check_sample();
}

TEST_CASE("triangle where 32-bit offsets overflow", "[gpu][large]") {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  fixture<fp32>({1, 2897, 128, 128}, portable, true).check_sample();
  fixture<bf16>({1, 5120, 128, 128}, portable, portable).check_sample();
}

TEST_CASE("triangle matches OpenFold and Boltz", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file(GENERATE("triangle_openfold", "triangle_boltz"));
  const bool portable = GENERATE(false, true);
  const bool incoming = GENERATE(false, true);
  const tw::any_view<4> z = file.tensor<4>("z");
  fixture<fp32> call({z.extent(0), z.extent(1), z.extent(3), 1}, portable, incoming);
  call.weights = example::triangle_weights_in(file, "", [&](const auto& host) { return call.gpu.upload<float>(host); });
  call.options.precision = GENERATE(tw::precision::fp32, tw::precision::bf16);
  support::write(call.z, z);
  call.args.mask = call.gpu.upload<float>(file.tensor<3>("mask"));
  call.run();
  CHECK(support::relative_error(call.cpu.copy(call.args.out), file.tensor<4>(incoming ? "incoming" : "outgoing")) <=
        support::tolerance<float>(call.options.precision));
}

TEMPLATE_TEST_CASE("triangle options and layouts", "[gpu]", fp32, tf32, bf16, fp64) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  const bool portable = GENERATE(false, true);
  fixture<TestType> call({2, 19, 64, 32}, portable, GENERATE(false, true));
  SECTION("no mask and no biases") {
    call.args.mask = {};
    call.weights = random_weights<__nv_bfloat16>(call.gpu, 64, 32, false);
    call.weights.norm_in = {};
  }
  SECTION("a floating mask, broadcast over the batch and the rows") {
    call.args.mask = call.gpu.template uniform<__half>({19}, 0, 1).broadcast(0, 19).broadcast(0, 2);
  }
  SECTION("the gate reads raw z") {
    call.options.gate_reads_raw = true;
    call.args.z = call.gpu.template normal<T>(call.shape, 2, 0.5);
  }
  SECTION("weights stored [in, out] and interleaved") {
    const tw::any_view<2> both = call.gpu.template normal<float>({64, 64}, 0.125).transposed();
    call.weights.proj_a.weight = both.slice(0, 0, 32, 2);
    call.weights.proj_b.weight = both.slice(0, 1, 32, 2);
  }
  SECTION("the position axes of z swapped") { call.args.z = call.args.z.transposed(1, 2); }
  SECTION("channels first") {
    call.args.z = call.args.residual = call.gpu.template normal<T>(call.shape, 1, 0, {{0, 3, 1, 2}});
    call.args.out = call.gpu.template poisoned<T>(call.shape, {{0, 3, 1, 2}});
  }
  SECTION("z += update") { call.args.residual = call.args.out = call.z; }
  SECTION("another tensor += update") { call.args.residual = call.args.out = call.gpu.template normal<T>(call.shape); }
  call.check();
}

TEMPLATE_TEST_CASE("triangle in place under a workspace limit", "[gpu]", fp32, tf32, bf16, fp64) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  const bool incoming = GENERATE(false, true);
  const auto [size, share] = GENERATE(std::pair(sizes{2, 70, 32, 24}, 0.3), std::pair(sizes{1, 270, 16, 16}, 0.7),
                                      std::pair(sizes{5, 20, 32, 24}, 0.5));
  CAPTURE(portable, incoming, size.length);
  fixture<TestType> call(size, portable, incoming);
  call.args.residual = call.args.out = call.z;
  const auto update = call.create();
  call.args.workspace_limit = static_cast<std::size_t>(share * static_cast<double>(update.workspace_bytes(call.args)));
  CHECK(update.workspace_bytes(call.args) <= call.args.workspace_limit);
  CHECK((call.check().kernel.find("strips") != std::string::npos) == (size.batch < 5));
}

TEMPLATE_TEST_CASE("triangle on hard inputs", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  const bool portable = GENERATE(false, true);
  fixture<TestType> call({1, 40, 128, 64}, portable);
  SECTION("a mean a hundred times the spread") { call.args.z = call.gpu.template normal<T>(call.shape, 1, 100); }
  SECTION("the same, misaligned") { call.args.z = call.gpu.template normal<T>(call.shape, 1, 100, {{}, 1, 1}); }
  SECTION("heavy tails") {
    const tw::view<double, 4> z = call.cpu.normal(call.shape);
    for (index_t i = 0; i < z.size(); ++i) z.data()[i] = std::clamp(1 / z.data()[i], -6e4, 6e4);
    support::write(call.z, z);
  }
  SECTION("a mask of all zeros") { call.args.mask = call.gpu.template normal<float>({1, 40, 40}, 0); }
  SECTION("a, b and their sums pass 65504") {
    for (tw::linear_weights* layer : {&call.weights.proj_a, &call.weights.proj_b}) {
      *layer = {call.gpu.template normal<float>({64, 128}, 1e4), call.gpu.template normal<float>({64}, 1e5)};
    }
  }
  SECTION("tiny output weights") { call.weights.proj_out = {call.gpu.template normal<float>({128, 64}, 1e-4), {}}; }
  SECTION("output weights of zero, as AlphaFold initialises them") {
    call.weights.proj_out.weight = call.gpu.template normal<float>({128, 64}, 0);
  }
  call.check();
}

TEMPLATE_TEST_CASE("triangle on random shapes, strides and options", "[gpu][property]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  constexpr int forms = 5;
  const auto salt = static_cast<unsigned>(tw::element_type_of<T>) * 2 + static_cast<unsigned>(TestType::mode);
  for (int seed = 0; seed < tw::detail::ceil_div(support::property_cases(60), forms); ++seed) {
    std::mt19937 random(static_cast<unsigned>(seed) * 16 + salt);
    const auto between = [&](index_t low, index_t high) { return std::uniform_int_distribution(low, high)(random); };
    const auto coin = [&] { return between(0, 1) == 1; };
    // A norm over a handful of channels is ill-conditioned in any arithmetic.
    const auto width = [&] { return coin() ? 8 * between(2, 20) : between(16, 140); };
    const sizes size{between(1, 3), between(2, 24), width(), width()};
    CAPTURE(seed, size.batch, size.length, size.channels, size.hidden);
    for (const bool portable : {false, true}) {
      fixture<TestType> call(size, portable, coin(), random());
      const auto tensor = [&] {
        return call.gpu.template normal<T>(call.shape, 1, 0, support::random_placement(random, 4));
      };
      call.options.gate_reads_raw = coin();
      call.args.z = call.z = tensor();
      call.args.out = coin() ? call.z : call.gpu.template poisoned<T>(call.shape, support::random_placement(random, 4));
      if (coin()) call.args.residual = coin() ? call.z : tensor();
      if (coin()) {
        call.args.mask = call.gpu.template uniform<T>({size.batch, size.length, size.length}, 0, 1,
                                                      support::random_placement(random, 3));
      }
      if (size.length > 16 && coin()) call.args.workspace_limit = call.create().workspace_bytes(call.args) - 1;
      call.check();
    }
  }
}
