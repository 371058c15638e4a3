// Stacks against the reference and against a trained SpliceAI and Piper, on both paths.

#include "dilated_conv/fixture.hpp"
#include "dilated_conv/piper.hpp"

using namespace conv_test;
using kind = tw::activation_kind;
using stage = tw::dilated_conv_stage;

namespace {

/// The promised error is for one block, and each stage in a row may add as much again. The outputs hold values already.
template <class T>
void check_stack(support::device_pool& gpu, const std::vector<stage>& stages,
                 const tw::dilated_conv_stack_args<T>& args, int depth) {
  support::host_pool cpu;
  tw::dilated_conv_stack_args<double> host{cpu.copy(args.x), {}, cpu.copy<int>(args.lengths)};
  std::vector<tw::view<double, 3>> before;
  for (const tw::view<T, 3>& output : args.outputs) {
    host.outputs.push_back(cpu.copy(output));
    before.push_back(cpu.copy(output));
  }
  for (const tw::any_view<2>& bias : args.sample_biases) host.sample_biases.emplace_back(cpu.copy(bias));
  REQUIRE_OK(tw::reference::dilated_conv_stack(on_host(cpu, stages), {}, host));

  for (const tw::common_options& variant : variants<T>()) {
    const tw::dilated_conv_stack<T> stack = create_stack<T>(stages, variant);
    INFO(stack.describe(args).kernel);
    REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
    for (std::size_t index = 0; index < args.outputs.size(); ++index) {
      CHECK(support::relative_error(cpu.copy(args.outputs[index]), host.outputs[index]) <=
            std::sqrt(depth) * support::tolerance<T>(variant.precision));
      support::write(args.outputs[index], before[index]);
    }
  }
  CHECK(gpu.guards_intact());
}

template <class T>
stage& add_stage(std::vector<stage>& stages, support::device_pool& gpu, index_t outputs, index_t inputs, index_t taps,
                 index_t dilation) {
  stage& added = stages.emplace_back();
  added.weights = random_weights<T>(gpu, outputs, inputs, taps);
  added.dilation = dilation;
  return added;
}

template <class T>
std::vector<stage> residual_tower(support::device_pool& gpu, index_t channels) {
  std::vector<stage> stages;
  int trunk = stage::stack_input;
  for (const index_t dilation : {1, 4, 25}) {
    add_stage<T>(stages, gpu, channels, channels, 11, dilation);
    add_stage<T>(stages, gpu, channels, channels, 11, dilation).residual = trunk;
    trunk = static_cast<int>(stages.size()) - 1;
  }
  stages.back().output = 0;
  return stages;
}

std::vector<stage> spliceai(const example::safetensors& file, support::device_pool& gpu) {
  std::vector<stage> stages;
  const auto add = [&](const std::string& conv, const std::string& norm, index_t dilation, int input, int residual) {
    stage& added = stages.emplace_back();
    added.weights.weight = file.tensor<3>(conv + ".weight");
    added.weights.bias = file.tensor<1>(conv + ".bias");
    if (!norm.empty()) {
      added.weights.norm = {file.tensor<1>(norm + ".weight"), file.tensor<1>(norm + ".bias"),
                            file.tensor<1>(norm + ".running_mean"), file.tensor<1>(norm + ".running_var")};
    }
    added.weights = map_weights(added.weights, [&](const auto& tensor) { return gpu.upload<float>(tensor); });
    added.before = norm.empty() ? kind::none : kind::relu;
    added.dilation = dilation;
    added.input = input;
    added.residual = residual;
    return static_cast<int>(stages.size()) - 1;
  };
  int trunk = add("stem", "", 1, stage::stack_input, stage::none);
  int skip = add("skip.0", "", 1, trunk, stage::none);
  int unit = 0;
  for (const index_t dilation : {1, 4, 10, 25}) {
    for (int i = 0; i < 4; ++i) {
      const std::string name = "unit." + std::to_string(unit++);
      add(name + ".conv1", name + ".bn1", dilation, trunk, stage::none);
      trunk = add(name + ".conv2", name + ".bn2", dilation, stage::previous, trunk);
    }
    skip = add("skip." + std::to_string(unit / 4), "", 1, trunk, skip);
  }
  add("head", "", 1, skip, stage::none);
  stages.back().output = 0;
  return stages;
}

/// The error of the logits of a gene with `flank` unknown bases on each side, which are then cropped.
template <class T>
double logit_error(const std::vector<stage>& model, const tw::common_options& variant, const example::safetensors& gene,
                   const char* logits, index_t flank) {
  support::device_pool gpu;
  support::host_pool cpu;
  const tw::any_view<1> bases = gene.tensor<1>("sequence");
  const index_t length = bases.extent(0) + 2 * flank;
  const tw::view<double, 3> one_hot = cpu.normal({1, 4, length}, 0);
  for (index_t t = 0; t < bases.extent(0); ++t) {
    for (int base = 0; base < 4; ++base) one_hot(0, base, flank + t) = bases.load<int>(t) == "ACGT"[base] ? 1 : 0;
  }
  const tw::dilated_conv_stack<T> stack = create_stack<T>(model, variant);
  const tw::dilated_conv_stack_args<T> args{gpu.upload<T>(one_hot), {gpu.poisoned<T>({1, 3, length})}, {}};
  REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
  return support::relative_error(cpu.copy(args.outputs[0].select(0, 0).slice(1, flank, bases.extent(0)).transposed()),
                                 gene.tensor<2>(logits));
}

tw::dilated_conv_weights stored_layer(const example::safetensors& file, const std::string& name,
                                      support::device_pool& gpu) {
  tw::dilated_conv_weights weights;
  weights.weight = gpu.upload<float>(file.tensor<3>(name + ".weight"));
  if (file.has(name + ".bias")) weights.bias = gpu.upload<float>(file.tensor<1>(name + ".bias"));
  return weights;
}

/// Holds the outputs, which the file has under these names, to the bound on every path.
template <class T>
void check_stored(const std::vector<stage>& stages, const example::safetensors& file, const std::string& input,
                  const std::vector<std::string>& outputs) {
  for (const tw::common_options& variant : variants<T>()) {
    support::device_pool gpu;
    tw::dilated_conv_stack_args<T> args{gpu.upload<T>(file.tensor<3>(input)), {}, {}};
    for (const std::string& name : outputs) {
      const tw::any_view<3> want = file.tensor<3>(name);
      args.outputs.push_back(gpu.poisoned<T>({want.extent(0), want.extent(1), want.extent(2)}));
    }
    const tw::dilated_conv_stack<T> stack = create_stack<T>(stages, variant);
    REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      INFO(outputs[i] << ", " << name_of(variant.precision) << (variant.force_portable ? ", portable" : ""));
      CHECK(support::relative_error(support::host_pool().copy(args.outputs[i]), file.tensor<3>(outputs[i])) <=
            support::tolerance<T>(variant.precision));
    }
    CHECK(gpu.guards_intact());
  }
}

}  // namespace

TEMPLATE_TEST_CASE("a stack joins its short samples, through a stride and upsampling", "[gpu]", float, __half) {
  REQUIRE_GPU();
  support::device_pool gpu;
  const index_t batch = index_t{support::multiprocessors()} * 8;
  std::vector<stage> stages;
  add_stage<TestType>(stages, gpu, 72, 72, 5, 1).residual = stage::stack_input;
  add_stage<TestType>(stages, gpu, 72, 72, 3, 1).stride = 2;
  add_stage<TestType>(stages, gpu, 72, 72, 4, 1).upsample = 2;
  add_stage<TestType>(stages, gpu, 72, 72, 3, 2).output = 0;
  const tw::dilated_conv_stack_args<TestType> args{
      gpu.normal<TestType>({batch, 72, 6}), {gpu.poisoned<TestType>({batch, 72, 6})}, {}};
  CHECK(create_stack<TestType>(stages, {}).describe(args).kernel.find("joined") != std::string::npos);
  check_stack(gpu, stages, args, 4);
}

TEMPLATE_TEST_CASE("Piper's decoder gives its voice's audio", "[gpu][data]", float, __half) {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file("piper_decoder");
  support::device_pool gpu;
  std::vector<stage> stages =
      example::piper_decoder([&](const example::piper_layer& layer) { return stored_layer(file, layer.name, gpu); });
  stages[8].output = 1, stages[14].output = 2;
  check_stored<TestType>(stages, file, "short.z", {"short.audio", "short.ups.1", "short.stage.1"});
  stages[8].output = stages[14].output = stage::none;
  check_stored<TestType>(stages, file, "z", {"audio"});
}

TEMPLATE_TEST_CASE("Piper's gated WaveNet layers", "[gpu][data]", float, __half) {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file("piper_wavenet");
  support::device_pool gpu;
  std::vector<stage> stages;
  int trunk = stage::stack_input;
  for (const int gated : {0, 3}) {
    const std::string number = std::to_string(gated / 3);
    stages.emplace_back().weights = stored_layer(file, "in_layers." + number, gpu);
    stages.back().gate = true;
    const tw::dilated_conv_weights both = stored_layer(file, "res_skip_layers." + number, gpu);
    for (const int part : {0, 1}) {
      stages.emplace_back().weights = {{}, both.weight.chunk(0, part, 2), both.bias.chunk(0, part, 2), {}};
      stages.back().input = gated;
    }
    stages[gated].input = stages[gated + 1].residual = std::exchange(trunk, gated + 1);
    stages.back().output = 0;
    stages.back().accumulate = gated > 0;
  }
  stages[0].output = 1, stages[4].output = 2;
  for (stage& each : stages) each.before = kind::none;
  check_stored<TestType>(stages, file, "x", {"skip", "gated.0", "x_out"});
}

TEMPLATE_TEST_CASE("down by a stride and up again, with lengths, a speaker's bias and a mean of branches",
                   "[gpu][sanitize]", float, __half, double) {
  REQUIRE_GPU();
  support::device_pool gpu;
  std::vector<stage> stages;
  add_stage<TestType>(stages, gpu, 16, 8, 4, 1).stride = 2;
  add_stage<TestType>(stages, gpu, 32, 16, 3, 2).gate = true;
  stages.back().sample_bias = 0, stages.back().residual = stage::previous;
  for (const index_t taps : {5, 6}) {
    stage& up = add_stage<TestType>(stages, gpu, 8, 16, taps, 1);
    up.weights.weight = up.weights.weight.transposed(0, 1);
    up.upsample = 3, up.input = 1;
  }
  for (const int branch : {2, 3}) {
    stage& each = add_stage<TestType>(stages, gpu, 8, 8, 3, 1);
    each.input = each.residual = branch;
    each.scale = 0.5;
  }
  stages.back().addend = stage::previous, stages.back().output = 0;
  const std::vector<int> lengths = {51, 0, 20};
  const tw::view<TestType, 3> x = gpu.normal<TestType>({3, 8, 51});
  poison_tails(x, lengths);
  check_stack<TestType>(
      gpu, stages, {x, {gpu.poisoned<TestType>({3, 8, 78})}, gpu.upload(lengths), {gpu.normal<float>({3, 32})}}, 4);
}

TEST_CASE("SpliceAI gives the logits of HBB, with and without flanks", "[gpu][data]") {
  REQUIRE_GPU();
  const example::safetensors hbb = support::data_file("splice_hbb");
  support::device_pool gpu;
  const std::vector<stage> model = spliceai(support::data_file("spliceai_10k"), gpu);
  for (const tw::common_options& variant : variants<float>()) {
    const double tolerance = support::tolerance<float>(variant.precision);
    CHECK(logit_error<float>(model, variant, hbb, "logits_noflank", 0) <= tolerance);
    CHECK(logit_error<float>(model, variant, hbb, "logits", 5000) <= tolerance);
  }
  for (const tw::common_options& variant : variants<__half>()) {
    CHECK(logit_error<__half>(model, variant, hbb, "logits_noflank", 0) <= support::tolerance<__half>());
  }
}

TEMPLATE_TEST_CASE("a residual tower, with lengths", "[gpu][sanitize]", float, __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  support::device_pool gpu;
  const std::vector<int> lengths = {700, 0, 333};
  const tw::view<TestType, 3> x = gpu.normal<TestType>({3, 32, 700}, 1, 0, channels_last());
  poison_tails(x, lengths);
  check_stack<TestType>(gpu, residual_tower<TestType>(gpu, 32),
                        {x, {gpu.poisoned<TestType>({3, 32, 700})}, gpu.upload(lengths)}, 6);
}

TEMPLATE_TEST_CASE("narrow branches run as one chain, over several tiles", "[gpu][sanitize]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  support::device_pool gpu;
  const index_t channels = GENERATE(24, 64);
  std::vector<stage> stages = branching_stages<TestType>(gpu, channels, 2, 2);
  stages[2].weights.norm = {};  // which leaves a bare leaky ReLU
  stages[4].weights.norm_after = random_norm(gpu, channels);
  stages[5].weights = random_weights<TestType>(gpu, 4, channels, 4);
  stages[5].weights.norm_after = random_norm(gpu, 4);
  stages[5].dilation = 3;
  const std::vector<int> lengths = {1100, 7};
  const tw::view<TestType, 3> x = gpu.normal<TestType>({2, 4, 1100});
  poison_tails(x, lengths);
  const tw::dilated_conv_stack_args<TestType> args{x, {gpu.poisoned<TestType>({2, 4, 1100})}, gpu.upload(lengths)};
  check_stack<TestType>(gpu, stages, args, 4);
  tw::common_options fast;
  fast.precision = tw::precision::tf32;
  const tw::description account = create_stack<TestType>(stages, fast).describe(args);
  const char* chain = channels <= 32 ? "chain of 5" : "chain of 4";  // with the head, or without
  CHECK((account.path != tw::path::hopper || account.kernel.find(chain) != std::string::npos));
}

TEST_CASE("a long chain's blocks each end on a short tile", "[gpu]") {
  REQUIRE_GPU();
  constexpr index_t length = 75000;
  support::device_pool gpu;
  const std::vector<int> lengths = {length, 40001};
  const tw::view<__half, 3> x = gpu.normal<__half>({2, 4, length});
  poison_tails(x, lengths);
  check_stack<__half>(gpu, branching_stages<__half>(gpu, 8, 1, 2),
                      {x, {gpu.poisoned<__half>({2, 4, length})}, gpu.upload(lengths)}, 4);
}

TEMPLATE_TEST_CASE("randomly wired narrow stacks match the reference", "[gpu][property]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  for (int seed = 0; seed < support::property_cases(60) / 3; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(3 * seed + static_cast<unsigned>(tw::element_type_of<TestType>));
    const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    support::device_pool gpu(random());
    const index_t channels = index_t{8} * between(1, 8);
    std::vector<stage> stages;
    add_stage<TestType>(stages, gpu, channels, 4, 1, 1);
    const int count = between(2, 10);
    for (int index = 1; index <= count; ++index) {
      stage& added =
          add_stage<TestType>(stages, gpu, channels, channels, between(1, 9), between(1, between(1, 3) == 1 ? 20 : 3));
      const auto earlier = [&] {
        return between(0, 2) == 0 ? stage::none : between(std::max(index - 3, 0), index - 1);
      };
      added.padding = between(0, 3) == 0 ? tw::conv_padding::causal : tw::conv_padding::same;
      added.before = {static_cast<kind>(between(0, 5)), 0.2F};
      if (between(0, 2) == 0) added.before = {kind::leaky_relu, 0.15F * static_cast<float>(between(-1, 8))};
      if (between(0, 1) == 0) added.weights.norm = {};
      added.residual = earlier();
      if (between(0, 2) == 0) added.addend = stage::previous, added.input = between(0, index - 1), added.scale = 0.5;
      if (between(0, 3) == 0) added.weights.norm_after = random_norm(gpu, channels);
    }
    const index_t outputs = between(1, 6);
    add_stage<TestType>(stages, gpu, outputs, channels, between(1, 7), 1).output = 0;
    stages.back().after = between(0, 1) == 0 ? kind::none : kind::tanh;
    const int length = between(100, 1500);
    const std::vector<int> lengths = {between(0, length), length};
    const tw::view<TestType, 3> x = gpu.normal<TestType>({2, 4, length});
    poison_tails(x, lengths);
    check_stack<TestType>(gpu, stages, {x, {gpu.poisoned<TestType>({2, outputs, length})}, gpu.upload(lengths)},
                          count + 2);
  }
}

TEMPLATE_TEST_CASE("HiFi-GAN's averaged branches", "[gpu]", float, __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  support::device_pool gpu;
  std::vector<stage> stages;
  for (const index_t taps : {3, 7, 11}) {
    int trunk = stage::stack_input;
    for (const index_t dilation : {1, 3}) {
      add_stage<TestType>(stages, gpu, 40, 40, taps, dilation).input = trunk;
      add_stage<TestType>(stages, gpu, 40, 40, taps, 1).residual = trunk;
      trunk = static_cast<int>(stages.size()) - 1;
    }
    stages.back().output = 0;
    stages.back().output_scale = 1.0 / 3;
    stages.back().accumulate = taps != 3;
  }
  for (stage& each : stages) {
    each.weights.norm = {};
    each.before = {kind::leaky_relu, 0.1F};
  }
  check_stack<TestType>(gpu, stages, {gpu.normal<TestType>({2, 40, 504}), {gpu.poisoned<TestType>({2, 40, 504})}, {}},
                        4);
}

TEMPLATE_TEST_CASE("ChromBPNet's valid convolutions, with two outputs", "[gpu]", float, __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  support::device_pool gpu;
  std::vector<stage> stages;
  add_stage<TestType>(stages, gpu, 64, 4, 21, 1);
  for (const index_t dilation : {2, 4, 8})
    add_stage<TestType>(stages, gpu, 64, 64, 3, dilation).residual = stage::previous;
  stages.back().output = 0;
  add_stage<TestType>(stages, gpu, 1, 64, 75, 1).output = 1;
  for (stage& each : stages) {
    each.weights.norm = {};
    each.padding = tw::conv_padding::valid;
    each.before = kind::none;
    each.after = each.output == 1 ? kind::none : kind::relu;
  }
  stages.back().accumulate = true;
  stages[2].batch_statistics = true;
  check_stack<TestType>(gpu, stages,
                        {gpu.normal<TestType>({3, 4, 422}),
                         {gpu.poisoned<TestType>({3, 64, 374}, channels_last()), gpu.normal<TestType>({3, 1, 300})},
                         gpu.upload(std::vector<int>{422, 90, 250})},
                        5);
}

TEST_CASE("a stack gives a sample the same bits in any batch, and repeats them", "[gpu][repeat]") {
  REQUIRE_GPU();
  support::device_pool gpu;
  const std::vector<stage> stages = residual_tower<__half>(gpu, 32);
  const tw::dilated_conv_stack<__half> stack = create_stack<__half>(stages);
  const auto call_on = [&](support::device_pool& pool, const tw::view<const __half, 3>& x) {
    const tw::view<__half, 3> y = pool.poisoned<__half>({x.extent(0), 32, x.extent(2)}, channels_last());
    const tw::dilated_conv_stack_args<__half> args{x, {y}, {}};
    const tw::device_span workspace = pool.workspace(stack.workspace_bytes(args));
    return support::call{[&stack, args, workspace](cudaStream_t stream) { return stack.run(args, workspace, stream); },
                         {support::footprint::of(y)}};
  };
  const tw::view<__half, 3> x = gpu.normal<__half>({40, 32, 5000}, 1, 0, channels_last());
  const support::call whole = call_on(gpu, x);
  REQUIRE_OK(whole.run(nullptr));
  for (const index_t sample : {0, 21, 39}) {
    const support::call alone = call_on(gpu, x.slice(0, sample, 1));
    REQUIRE_OK(alone.run(nullptr));
    CHECK(support::same_bits(support::view_of<__half, 3>(whole.outputs[0]).slice(0, sample, 1),
                             support::view_of<__half, 3>(alone.outputs[0])));
  }
  support::require_repeatable([&](support::device_pool& pool) { return call_on(pool, x.slice(0, 0, 9)); });
}

TEST_CASE("a stack refuses other stages, and outputs that are missing or overlap", "[gpu]") {
  REQUIRE_GPU();
  support::device_pool gpu;
  std::vector<stage> stages = residual_tower<float>(gpu, 8);
  tw::dilated_conv_stack<float> stack = create_stack<float>(stages);
  const tw::view<float, 3> x = gpu.normal<float>({2, 8, 100});
  REQUIRE_ERROR(stack.run({x, {x}, {}}, gpu.workspace(stack.workspace_bytes({x, {}, {}}))), "outputs[0] overlaps x");
  CHECK(stack.describe({x, {}, {}}).note == "outputs has 0 entries; expected 1");
  stages[3].dilation = 2;
  REQUIRE_ERROR(stack.set_weights(stages), "stage 3: differs from create's");
}
