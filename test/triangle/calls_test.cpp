// The triangle update's own promises around a call: the same bits, kernels shared by threads, and weights of any type.
#include <deque>
#include <thread>

#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

TEST_CASE("a triangle call refuses a limit that is too small, and takes no positions", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp32> call({1, 20, 32, 16});
  const auto update = call.create();
  call.args.workspace_limit = 1;
  REQUIRE_ERROR(update.run(call.args), "workspace_limit is 1 bytes");
  CHECK(update.workspace_bytes(call.args) == 0);
  CHECK(update.describe(call.args).note.find("workspace_limit is 1 bytes") == 0);
  CHECK(support::is_poisoned(call.args.out));

  tw::triangle_args<float> empty;
  empty.z = empty.out = tw::view(static_cast<float*>(nullptr), 2, 0, 0, 32);
  CHECK(update.workspace_bytes(empty) == 0);
  REQUIRE_OK(update.run(empty));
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

TEST_CASE("a triangle takes new weights of another type", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp16> call({1, 30, 64, 32});
  auto update = call.create();
  call.weights = random_weights<double>(call.gpu, 64, 32, true);
  REQUIRE_OK(update.set_weights(call.weights));
  REQUIRE_OK(update.run(call.args, call.gpu.workspace(update.workspace_bytes(call.args))));
  CHECK(support::relative_error(call.cpu.copy(call.args.out), call.expected()) <= call.tolerance);
}
