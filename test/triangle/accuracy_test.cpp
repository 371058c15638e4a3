// The triangle update against float64, on both paths.
#include "../../examples/triangle/checkpoint.hpp"
#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

namespace {

bool names(const std::string& kernels, const char* part) { return kernels.find(part) != std::string::npos; }

template <class Form>
std::string check_adding_z(const sizes& size) {
  fixture<Form> call(size);
  call.args.residual = call.args.z;
  return call.check();
}

}  // namespace

TEST_CASE("each triangle kernel", "[gpu][sanitize]") {
  REQUIRE_GPU();
  const std::string resident = check_adding_z<bf16>({1, 41, 72, 40});
  CHECK(names(resident, "resident") == names(resident, "wgmma"));
  const std::string clusters = check_adding_z<tf32>({1, 39, 264, 48});
  CHECK(names(clusters, "clusters") == names(clusters, "wgmma"));
  check_adding_z<fp16>({2, 5, 64, 40});
  CHECK(names(check_adding_z<fp32>({1, 9, 64, 40}), "split"));
  CHECK(names(check_adding_z<fp64>({1, 5, 16, 8}), "plain"));
}

TEST_CASE("a split stage too wide for wgmma's tile takes mma's", "[gpu]") {
  REQUIRE_GPU();
  const std::string kernels = fixture<fp32>(GENERATE(sizes{1, 9, 520, 400}, sizes{1, 7, 1000, 40}), false).check();
  CHECK(names(kernels, "32 positions") == names(kernels, "wgmma"));  // other cards lack the shared memory
}

TEMPLATE_TEST_CASE("triangle shapes", "[gpu]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  const auto [size, incoming] =
      GENERATE(std::pair(sizes{3, 1, 128, 128}, false), std::pair(sizes{2, 7, 128, 128}, true),
               std::pair(sizes{1, 43, 64, 128}, true), std::pair(sizes{2, 45, 128, 24}, false),
               std::pair(sizes{1, 37, 72, 256}, true), std::pair(sizes{1, 35, 128, 150}, false),
               std::pair(sizes{1, 39, 136, 200}, false), std::pair(sizes{1, 17, 256, 256}, false),
               std::pair(sizes{1, 12, 384, 384}, true), std::pair(sizes{1, 6, 200, 72}, true),
               std::pair(sizes{1, 5, 456, 32}, false), std::pair(sizes{2, 21, 37, 19}, true),
               std::pair(sizes{1, 41, 200, 72}, true), std::pair(sizes{1, 34, 144, 128}, false),
               std::pair(sizes{2, 5, 1, 1}, false));
  CAPTURE(size.length, size.channels, size.hidden);
  CHECK(names(fixture<TestType>(size, incoming).check(), "plain") == std::is_same_v<TestType, fp64>);
}

TEMPLATE_TEST_CASE("triangle at widths beyond the tuned ones", "[gpu]", fp32, bf16) {
  REQUIRE_GPU();
  const sizes size = GENERATE(sizes{1, 4, 640, 64}, sizes{1, 3, 1088, 16}, sizes{1, 3, 264, 1500});
  CAPTURE(size.channels, size.hidden);
  check_adding_z<TestType>(size);
}

TEMPLATE_TEST_CASE("triangle at lengths off the tiles", "[gpu]", fp32, tf32, bf16) {
  REQUIRE_GPU();
  const bool incoming = GENERATE(false, true);
  CAPTURE(incoming);
  for (const index_t length : {100, 257, 430}) fixture<TestType>({1, length, 16, 16}, incoming).check();
  fixture<TestType>({1, 1001, 128, 128}, incoming).check_sample();
  fixture<TestType> wide({2, 203, incoming ? 256 : 384, incoming ? 256 : 128}, incoming);
  wide.args.residual = wide.args.z;
  wide.options.gate_reads_raw = true;
  wide.check_sample();
}

TEST_CASE("triangle in bf16 rounds only a, b and the output that coarsely", "[gpu]") {
  REQUIRE_GPU();
  // Three such roundings make 2.9e-3, and four 3.3e-3.
  fixture<bf16> call(GENERATE(sizes{1, 40, 128, 128}, sizes{1, 39, 136, 64}));
  call.weights = random_weights<__nv_bfloat16>(call.gpu, call.shape[3], call.hidden, false);
  const tw::view<double, 4> want = call.expected();
  call.on_both_paths([&](const auto& got) { CHECK(support::relative_error(got, want) <= 3e-3); });
}

TEST_CASE("triangle where 32-bit offsets overflow", "[gpu][large]") {
  REQUIRE_GPU();
  fixture<fp32>({1, 2897, 128, 128}, true).check_sample();
  fixture<bf16>({1, 5120, 128, 128}).check_sample();
}

TEST_CASE("triangle matches OpenFold and Boltz", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file(GENERATE("triangle_openfold", "triangle_boltz"));
  const bool incoming = GENERATE(false, true);
  const tw::any_view<4> z = file.tensor<4>("z");
  fixture<fp32> call({z.extent(0), z.extent(1), z.extent(3), 1}, incoming);
  call.weights = example::triangle_weights_in(file, "", [&](const auto& host) { return call.gpu.upload<float>(host); });
  call.options.precision = GENERATE(tw::precision::fp32, tw::precision::bf16);
  support::write(call.z, z);
  call.args.mask = call.gpu.upload<float>(file.tensor<3>("mask"));
  call.check(file.tensor<4>(incoming ? "incoming" : "outgoing"));
}

TEMPLATE_TEST_CASE("triangle options and layouts", "[gpu]", fp32, bf16, fp64) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  fixture<TestType> call({2, 43, 64, 32}, GENERATE(false, true));
  SECTION("no mask and no biases") {
    call.args.mask = {};
    call.weights = random_weights<__nv_bfloat16>(call.gpu, 64, 32, false);
    call.weights.norm_in = {};
  }
  SECTION("a floating mask, broadcast over the batch and the rows") {
    call.args.mask = call.gpu.template uniform<__half>({43}, 0, 1).broadcast(0, 43).broadcast(0, 2);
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
  const bool incoming = GENERATE(false, true);
  const auto [size, share, cut] =
      GENERATE(std::tuple(sizes{2, 70, 32, 24}, 0.25, "strips"), std::tuple(sizes{1, 140, 16, 20}, 0.7, "strips"),
               std::tuple(sizes{1, 40, 16, 20}, 0.8, "groups"), std::tuple(sizes{1, 48, 200, 72}, 0.55, "strips"),
               std::tuple(sizes{1, 100, 16, 32}, 0.53, "strips"), std::tuple(sizes{5, 20, 32, 24}, 0.5, "GEMM"));
  CAPTURE(incoming, size.length);
  fixture<TestType> call(size, incoming);
  call.args.residual = call.args.out = call.z;
  const auto update = call.create();
  call.args.workspace_limit = static_cast<std::size_t>(share * static_cast<double>(update.workspace_bytes(call.args)));
  CHECK(update.workspace_bytes(call.args) <= call.args.workspace_limit);
  CHECK(names(call.check(), cut));
}

TEMPLATE_TEST_CASE("triangle on hard inputs", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  fixture<TestType> call({1, 40, 128, 64});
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
