#include "support/testing.hpp"

#include <cstdlib>
#include <thread>

namespace support {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void require_same_outputs(const call& first, const call& other) {
  for (std::size_t i = 0; i < first.outputs.size(); ++i) REQUIRE(same_bits(first.outputs[i], other.outputs[i]));
}

struct allocation_ledger {
  int allowed = 0;
  int live = 0;
  bool refused = false;
};

tw::allocator allocator_for(allocation_ledger& ledger) {
  tw::allocator counted;
  counted.context = &ledger;
  counted.allocate = [](std::size_t bytes, cudaStream_t, void* context) -> void* {
    auto& books = *static_cast<allocation_ledger*>(context);
    void* data = nullptr;
    if (books.allowed-- > 0 && cudaMalloc(&data, bytes) == cudaSuccess) ++books.live;
    books.refused = books.refused || data == nullptr;
    return data;
  };
  counted.deallocate = [](void* data, std::size_t, void* context) {
    if (cudaFree(data) == cudaSuccess) --static_cast<allocation_ledger*>(context)->live;
  };
  return counted;
}

}  // namespace

void require_gpu() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0) return;
  if (environment("TILEWELD_REQUIRE_GPU") == "1") FAIL("there is no GPU, and TILEWELD_REQUIRE_GPU is set");
  SKIP("there is no GPU");
}

example::safetensors data_file(const std::string& name) {
  const std::string folder = environment("TILEWELD_DATA");
  if (folder.empty()) SKIP("TILEWELD_DATA does not name a folder of trained models");
  return example::safetensors(folder + '/' + name + ".safetensors");
}

example::safetensors case_file(const std::string& name) {
  const std::string folder = environment("TILEWELD_CASES");
  return example::safetensors((folder.empty() ? TILEWELD_CASES_FOLDER : folder) + '/' + name + ".safetensors");
}

int property_cases(int quick_count) {
  const std::string count = environment("TILEWELD_PROPERTY_CASES");
  return count.empty() ? quick_count : std::stoi(count);
}

void require_repeatable(const std::function<call(device_pool&)>& make_call) {
  device_pool gpu;
  const call direct = make_call(gpu);
  REQUIRE_OK(direct.run(nullptr));
  REQUIRE_FALSE(direct.outputs.empty());
  for (const footprint& output : direct.outputs) REQUIRE(written_bytes(output) > 0);

  const call replayed = make_call(gpu);
  const unique_stream stream = make_stream();
  const unique_graph graph = capture(replayed.run, stream.get());
  for (int replay = 0; replay < 2; ++replay) {
    check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
    require_same_outputs(direct, replayed);
  }

  struct worker {
    call own;
    unique_stream stream;
    tw::status outcome;
  };
  constexpr int thread_count = 8;
  constexpr int repeats = 3;
  std::vector<worker> workers;
  std::vector<std::thread> threads;
  workers.reserve(thread_count);
  threads.reserve(thread_count);
  for (int i = 0; i < thread_count; ++i) workers.push_back({make_call(gpu), make_stream(), {}});
  for (worker& each : workers) {
    threads.emplace_back([&each] {
      for (int i = 0; i < repeats && each.outcome; ++i) each.outcome = each.own.run(each.stream.get());
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const worker& each : workers) {
    REQUIRE_OK(each.outcome);
    require_same_outputs(direct, each.own);
  }
  REQUIRE(gpu.guards_intact());
}

void require_clean_allocation(const std::function<tw::status(const tw::allocator&)>& create_with) {
  for (int allowed = 0;; ++allowed) {
    allocation_ledger ledger{allowed};
    const tw::status outcome = create_with(allocator_for(ledger));
    REQUIRE(ledger.live == 0);
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    if (!ledger.refused) {
      REQUIRE_OK(outcome);
      REQUIRE(allowed > 0);
      return;
    }
    REQUIRE(outcome.code() == tw::errc::out_of_memory);
  }
}

}  // namespace support
