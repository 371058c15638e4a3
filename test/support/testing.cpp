#include "support/testing.hpp"

#include <algorithm>
#include <cstdlib>
#include <thread>

namespace support {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// Leaves someone else's error in the thread's last-error slot.
void plant_foreign_error() { REQUIRE(cudaSetDevice(-1) == cudaErrorInvalidDevice); }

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

int count_from_environment(const char* variable, int otherwise) {
  const std::string count = environment(variable);
  return count.empty() ? otherwise : std::stoi(count);
}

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

int multiprocessors() {
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return count;
}

int property_cases(int quick_count) { return count_from_environment("TILEWELD_PROPERTY_CASES", quick_count); }

void require_repeatable(const std::function<call(device_pool&)>& make_call) {
  device_pool gpu;
  const call direct = make_call(gpu);
  plant_foreign_error();
  REQUIRE_OK(direct.run(nullptr));
  REQUIRE(cudaGetLastError() == cudaErrorInvalidDevice);
  REQUIRE_FALSE(direct.outputs.empty());
  for (const footprint& output : direct.outputs) REQUIRE(written_bytes(output) > 0);

  struct runner {
    call own;
    unique_stream stream;
    tw::view<int, 1> differs;  // for each run
    tw::status outcome;
  };
  const auto make_runner = [&](std::size_t runs) {
    return runner{make_call(gpu), make_stream(), gpu.upload(std::vector<int>(runs)), {}};
  };
  const auto repeat = [&](runner& each, const enqueue_function& enqueue) {
    for (index_t run = 0; run < each.differs.size() && each.outcome; ++run) {
      each.outcome = enqueue(each.stream.get());
      for (std::size_t i = 0; i < direct.outputs.size(); ++i) {
        flag_difference(direct.outputs[i], each.own.outputs[i], each.differs.data() + run, each.stream.get());
      }
    }
  };
  const auto require_no_difference = [](const runner& each) {
    REQUIRE_OK(each.outcome);
    const std::vector<double> differs = device_values(footprint::of(each.differs));
    REQUIRE(std::count(differs.begin(), differs.end(), 1) == 0);
  };

  runner replayer = make_runner(2);
  const unique_graph graph = capture(replayer.own.run, replayer.stream.get());
  repeat(replayer, [&](cudaStream_t stream) {
    return tw::detail::from_cuda(cudaGraphLaunch(graph.get(), stream), "cudaGraphLaunch");
  });
  require_no_difference(replayer);

  constexpr int thread_count = 8;
  std::vector<runner> runners;
  std::vector<std::thread> threads;
  runners.reserve(thread_count);
  threads.reserve(thread_count);
  for (int i = 0; i < thread_count; ++i) runners.push_back(make_runner(count_from_environment("TILEWELD_REPEATS", 20)));
  for (runner& each : runners) threads.emplace_back([&] { repeat(each, each.own.run); });
  for (std::thread& thread : threads) thread.join();
  for (const runner& each : runners) require_no_difference(each);
  REQUIRE(gpu.guards_intact());
}

void require_clean_allocation(const std::function<tw::status(const tw::allocator&)>& create_with) {
  for (int allowed = 0;; ++allowed) {
    allocation_ledger ledger{allowed};
    plant_foreign_error();
    const tw::status outcome = create_with(allocator_for(ledger));
    REQUIRE(cudaGetLastError() == cudaErrorInvalidDevice);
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
