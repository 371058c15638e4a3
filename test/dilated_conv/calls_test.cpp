// The convolution's own promises around a call: the same bits, and no limit short of the stated ones.
#include "dilated_conv/fixture.hpp"

using namespace conv_test;

TEMPLATE_TEST_CASE("a sample has the same bits whatever the batch and its place in it", "[gpu]", float, __half) {
  REQUIRE_GPU();
  for (scenario each : {scenario(48, 32, 32, 4000, 41, 25), scenario(48, 128, 128, 1000, 3, 64)}) {
    for (const tw::common_options& variant : variants<TestType>()) {
      for (const support::placement& where : {channels_last(), support::placement{}}) {
        static_cast<tw::common_options&>(each.options) = variant;
        each.place_all(where);
        INFO(each.text());
        fixture<TestType> made(each);
        const tw::dilated_conv<TestType> conv = made.create();
        REQUIRE_OK(conv.run(made.args));
        for (const index_t sample : {0, 29, 47}) {
          tw::dilated_conv_args<TestType> alone;
          alone.x = alone.residual = made.args.x.slice(0, sample, 1);
          alone.y = made.gpu.template poisoned<TestType>({1, each.outputs, each.length}, where);
          REQUIRE_OK(conv.run(alone));
          CHECK(support::same_bits(alone.y, made.args.y.slice(0, sample, 1)));
        }
      }
    }
  }
}

TEMPLATE_TEST_CASE("joined samples keep their own bits, beside a NaN too", "[gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  scenario each(index_t{support::multiprocessors()} * 8 + 1, 72, 72, GENERATE(8, 13), 5, 4);
  each.place_all(GENERATE(channels_last(), support::placement{}));
  for (const tw::common_options& variant : variants<TestType>()) {
    static_cast<tw::common_options&>(each.options) = variant;
    INFO(each.text());
    fixture<TestType> made(each);
    support::write(made.x.slice(0, 6, 1), made.cpu.poisoned({1, each.inputs, each.length}));
    const tw::dilated_conv<TestType> conv = made.create();
    CHECK(conv.describe(made.args).kernel.find("joined") != std::string::npos);
    REQUIRE_OK(conv.run(made.args, made.gpu.workspace(conv.workspace_bytes(made.args))));
    for (const index_t sample : {index_t{0}, index_t{5}, index_t{7}, each.batch - 1}) {
      tw::dilated_conv_args<TestType> alone;
      alone.x = alone.residual = made.args.x.slice(0, sample, 1);
      alone.y = made.gpu.template poisoned<TestType>({1, each.outputs, each.length}, each.y_place);
      REQUIRE_OK(conv.run(alone));
      CHECK(support::same_bits(alone.y, made.args.y.slice(0, sample, 1)));
    }
    CHECK(made.gpu.guards_intact());
  }
}

TEMPLATE_TEST_CASE("a block gives the same bits from a graph and from eight threads", "[gpu][repeat]", float,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [channels, taps] = GENERATE(std::pair(32, 11), std::pair(64, 3), std::pair(96, 5), std::pair(256, 3));
  const support::placement where = GENERATE(channels_last(), support::placement{}, support::placement{{}, 1, 1});
  scenario each(2048 / channels, channels, channels, 3000, taps, 16);
  each.place_all(where);
  each.options.batch_statistics = channels == 96;
  for (const tw::common_options& variant : variants<TestType>()) {
    static_cast<tw::common_options&>(each.options) = variant;
    const fixture<TestType> made(each);
    const tw::dilated_conv<TestType> conv = made.create();
    INFO(each.text() << ": " << conv.describe(made.args).kernel);
    support::require_repeatable([&](support::device_pool& pool) {
      tw::dilated_conv_args<TestType> args;
      args.x = args.residual = made.args.x;
      args.y = pool.poisoned<TestType>({each.batch, each.outputs, each.length}, where);
      const tw::device_span workspace = pool.workspace(conv.workspace_bytes(args));
      return support::call{[&conv, args, workspace](cudaStream_t stream) { return conv.run(args, workspace, stream); },
                           {support::footprint::of(args.y)}};
    });
  }
}

TEST_CASE("a block takes new weights of another type", "[gpu]") {
  REQUIRE_GPU();
  fixture<float> made({2, 32, 32, 300, 3, 2});
  tw::dilated_conv<float> conv = made.create();
  made.weights = random_weights<__half>(made.gpu, 32, 32, 3);
  REQUIRE_OK(conv.set_weights(made.weights));
  made.check(conv);
}

TEST_CASE("empty tensors succeed, and padding alone gives the bias", "[gpu]") {
  REQUIRE_GPU();
  check_everywhere<float>({0, 8, 8, 100, 3, 2});
  check_everywhere<float>({2, 8, 8, 0, 3, 2});
  scenario padded(2, 8, 8, 0, 3, 2);
  padded.residual = residual_from::nothing;
  padded.options.padding = tw::conv_padding::custom;
  padded.options.pad_left = 12;
  check_everywhere<float>(padded);
}

TEST_CASE("describe names the path, and why it is not the fastest", "[gpu]") {
  REQUIRE_GPU();
  scenario each(2, 32, 32, 300, 3, 2);
  each.options.force_portable = true;
  const fixture<__half> made(each);
  const tw::description about = made.create().describe(made.args);
  CHECK(about.path == tw::path::portable);
  CHECK(about.kernel.rfind("mma 128x32", 0) == 0);
  CHECK(about.note == "force_portable is set");
  CHECK(about.held_bytes >= 32 * 32 * 3 * sizeof(__half));
}

TEST_CASE("a thousand lengths through one operator allocate nothing", "[gpu]") {
  REQUIRE_GPU();
  scenario each(2, 32, 32, 7000, 11, 4);
  int allocations = 0;
  each.options.allocator.context = &allocations;
  each.options.allocator.allocate = [](std::size_t bytes, cudaStream_t /*stream*/, void* count) {
    ++*static_cast<int*>(count);
    void* memory = nullptr;
    return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
  };
  each.options.allocator.deallocate = [](void* memory, std::size_t /*bytes*/, void* /*count*/) { cudaFree(memory); };
  fixture<__half> made(each);
  const tw::dilated_conv<__half> conv = made.create();
  const std::size_t held = conv.describe(made.args).held_bytes;
  for (index_t length = 1; length <= 7000; length += 7) {
    tw::dilated_conv_args<__half> part;
    part.x = part.residual = made.args.x.slice(2, 0, length);
    part.y = made.args.y.slice(2, 0, length);
    REQUIRE(conv.workspace_bytes(part) == 0);
    REQUIRE_OK(conv.run(part));
  }
  CHECK(allocations == 1);
  CHECK(conv.describe(made.args).held_bytes == held);
  made.check(conv);
}

TEST_CASE("tensors past 2^32 elements", "[gpu][large]") {
  REQUIRE_GPU();
  constexpr index_t length = (index_t{1} << 27) + 1000;
  support::device_pool gpu;
  support::host_pool cpu;
  const tw::dilated_conv_weights weights = random_weights<__half>(gpu, 32, 32, 3);
  const __half* x = gpu.normal<__half>({32 * length}).data();
  __half* y = gpu.poisoned<__half>({32 * length}).data();
  const auto lay_out = [&](auto* data, int which) {
    return which == 0   ? tw::view(data, 1, length, 32).transposed()
           : which == 1 ? tw::view(data, 1, 32, length)
                        : tw::view(data, 8, 32, length / 8);
  };
  for (const bool portable : {false, true}) {
    for (int which = 0; which < 3; ++which) {
      tw::dilated_conv_options options;
      options.dilation = portable ? 5 : 1000;
      options.force_portable = portable;
      const auto conv = tw::dilated_conv<__half>::create(weights, options);
      REQUIRE_OK(conv);
      tw::dilated_conv_args<__half> args;
      args.x = args.residual = lay_out(x, which);
      args.y = lay_out(y, which);
      REQUIRE_OK(conv->run(args));
      support::error_sum error;
      for (const index_t first : {index_t{0}, args.x.extent(2) / 2, args.x.extent(2) - 300}) {
        add_window_error(error, on_host(cpu, weights), options, args, args.x.extent(0) - 1, first, 300);
      }
      CHECK(error.relative() <= support::tolerance<__half>());
    }
  }
}
