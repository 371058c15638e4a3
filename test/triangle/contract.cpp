// What the triangle update promises besides its result: clean failures, the same bits, and new weights in place.
#include <deque>
#include <thread>

#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

TEST_CASE("a failed triangle call writes nothing and leaves the operator usable", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp32> call({1, 20, 32, 16});
  auto update = call.create();
  const tw::device_span workspace = call.gpu.workspace(update.workspace_bytes(call.args) + tw::memory_alignment);
  const std::size_t needed = update.workspace_bytes(call.args);
  const auto changed = [&](const auto& change) {
    tw::triangle_args<float> args = call.args;
    change(args);
    return update.run(args, workspace);
  };
  const std::vector<float> host(static_cast<std::size_t>(call.z.size()));

  REQUIRE_ERROR(update.run(call.args), "workspace is 0 bytes");
  REQUIRE_ERROR(update.run(call.args, {workspace.data, needed - 1}), "this call needs " + std::to_string(needed));
  REQUIRE_ERROR(update.run(call.args, {static_cast<char*>(workspace.data) + 16, needed}), "multiple of 256 bytes");
  REQUIRE_ERROR(update.run(call.args, {call.args.out.data(), needed}), "overlaps");
  REQUIRE_ERROR(changed([](auto& args) { args.workspace_limit = 1; }), "workspace_limit is 1 bytes");
  REQUIRE_ERROR(changed([](auto& args) { args.z = args.z.slice(3, 0, 16); }), "expected [1, 20, 20, 32]");
  REQUIRE_ERROR(changed([](auto& args) { args.residual = args.out.flipped(1); }), "out overlaps residual");
  REQUIRE_ERROR(changed([&](auto& args) { args.z = tw::view(host.data(), 1, 20, 20, 32); }), "z points to host memory");
  REQUIRE_ERROR(changed([](auto& args) { args.mask = tw::view(static_cast<bool*>(nullptr), 1, 20, 20); }),
                "mask is a null pointer");
  support::require_device_checks([&] { return update.run(call.args, workspace); });
  support::require_device_checks([&] { return update.set_weights(call.weights); });
  CHECK(update.workspace_bytes({}) == 0);
  CHECK(update.describe({}).note.find("z is missing") != std::string::npos);
  CHECK(support::is_poisoned(call.args.out));

  REQUIRE_OK(update.run(call.args, workspace));
  CHECK(support::relative_error(call.cpu.copy(call.args.out), call.expected()) <= call.tolerance);
}

TEST_CASE("an empty triangle call succeeds", "[gpu]") {
  REQUIRE_GPU();
  const auto update = fixture<bf16>({1, 1, 32, 16}).create();
  const auto [batch, length] = GENERATE(std::pair(0, 5), std::pair(2, 0));
  tw::triangle_args<__nv_bfloat16> args;
  args.z = args.out = tw::view(static_cast<__nv_bfloat16*>(nullptr), batch, length, length, 32);
  CHECK(update.workspace_bytes(args) == 0);
  REQUIRE_OK(update.run(args));
}

TEST_CASE("triangle::create survives running out of memory", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp32> call({1, 1, 32, 16});
  support::require_clean_allocation([&](const tw::allocator& source) {
    call.options.allocator = source;
    return tw::triangle<float>::create(call.weights, call.options).error();
  });
}

TEMPLATE_TEST_CASE("triangle gives the same bits every time", "[gpu][repeat]", fp32, tf32, bf16) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  const int channels = GENERATE(128, 256, 384, 512);
  CAPTURE(portable, channels);
  fixture<TestType> call({2, 150, channels, 128});
  call.choose_path(portable);
  const auto update = call.create();
  support::require_repeatable([&](support::device_pool& gpu) {
    auto args = call.args;
    args.out = gpu.poisoned<typename TestType::type>(call.shape);
    const tw::device_span workspace = gpu.workspace(update.workspace_bytes(args));
    return support::call{
        [&update, args, workspace](cudaStream_t stream) { return update.run(args, workspace, stream); },
        {tw::detail::footprint::of(args.out)}};
  });
}

TEST_CASE("threads create and run triangles that share a kernel, in unequal shared memory", "[gpu]") {
  REQUIRE_GPU();
  constexpr int thread_count = 8;
  std::deque<fixture<fp32>> calls;
  for (index_t i = 1; i <= thread_count; ++i) calls.emplace_back(sizes{1, 6, 64 * i, 16});
  std::vector<tw::status> outcomes(thread_count);
  std::vector<std::thread> threads;
  threads.reserve(thread_count);
  for (std::size_t i = 0; i < calls.size(); ++i) {
    threads.emplace_back([&call = calls[i], &outcome = outcomes[i]] {
      for (int round = 0; round < 20 && outcome; ++round) {
        const auto update = tw::triangle<float>::create(call.weights, call.options);
        outcome = update ? update->run(call.args, tw::buffer(update->workspace_bytes(call.args))) : update.error();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const tw::status& outcome : outcomes) REQUIRE_OK(outcome);
  for (fixture<fp32>& call : calls) {
    CHECK(support::relative_error(call.cpu.copy(call.args.out), call.expected()) <= call.tolerance);
  }
}

TEST_CASE("a captured triangle call follows set_weights", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp16> call({1, 30, 64, 32});
  auto update = call.create();
  const tw::device_span workspace = call.gpu.workspace(update.workspace_bytes(call.args));
  const support::unique_stream stream = support::make_stream();
  const support::unique_graph graph =
      support::capture([&](cudaStream_t on) { return update.run(call.args, workspace, on); }, stream.get());

  call.weights = random_weights<double>(call.gpu, 64, 32, true);
  REQUIRE_ERROR(update.set_weights(random_weights<float>(call.gpu, 64, 48, true)), "expected [32, 64]");
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  REQUIRE_OK(update.set_weights(call.weights, stream.get()));
  REQUIRE(cudaGraphLaunch(graph.get(), stream.get()) == cudaSuccess);
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(support::relative_error(call.cpu.copy(call.args.out), call.expected()) <= call.tolerance);
}
