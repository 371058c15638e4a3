// The emulator notices what it claims to. Each kernel here keeps a rule, or breaks it on request.
#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/core/kernel.cuh>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <set>

#include "emulator/process.hpp"
#include "emulator/settings.hpp"
#include "support/launch.hpp"

namespace arch = tileweld::detail::arch;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr int threads = 64;
constexpr int words = 256;

struct storage {
  unsigned tile[words];
  arch::mbarrier full;
};

using rule = void (*)(unsigned* global, bool broken);

unsigned* allocate_words() {
  unsigned* global = nullptr;
  support::check_cuda(cudaMalloc(&global, words * sizeof(unsigned)));
  support::check_cuda(cudaMemset(global, 0, words * sizeof(unsigned)));
  return global;
}

void run(rule kernel, unsigned* global, bool broken = false, int blocks = 1) {
  support::launch(kernel, {blocks, threads, sizeof(storage)}, global, broken);
}

/// Requires that the kernels pass as they stand and fail when broken, and returns the report. All but the first overlap
/// those before them. Without a first, they follow a wait of the host.
std::string report_of(rule first, std::initializer_list<rule> overlapped = {}) {
  const auto run_all = [&](bool broken) {
    using namespace tileweld::detail;  // NOLINT(google-build-using-namespace)
    unsigned* global = allocate_words();
    if (first != nullptr) run(first, global, broken);
    if (first == nullptr) support::check_cuda(cudaDeviceSynchronize());
    const launch_config config(1, {threads, sizeof(storage), launch_mode::overlapped}, nullptr);
    for (const rule kernel : overlapped) support::check_cuda(cudaLaunchKernelEx(config.get(), kernel, global, broken));
  };
  run_all(false);
  const emulator::process_result result = emulator::run_in_process([&] {
    std::signal(SIGABRT, SIG_DFL);  // or Catch2 would count it as this case's failure
    run_all(true);
  });
  REQUIRE_FALSE(result.succeeded);
  return result.output;
}

storage& shared() { return *arch::dynamic_shared<storage>(); }

void load_tile(const unsigned* global) {
  shared().full.arrive_expecting(sizeof shared().tile);
  arch::bulk_load(arch::shared_address(shared().tile), global, sizeof shared().tile, shared().full);
}

}  // namespace

TEST_CASE("a deadlock says who waits for what, and the seed") {
  const std::string report = report_of([](unsigned* global, bool broken) {
    if (threadIdx.x == 0) shared().full.init(broken ? 2 : 1);
    __syncthreads();
    if (threadIdx.x == 0) load_tile(global);
    if (threadIdx.x < 32) shared().full.wait(0);
    arch::sync_threads(3, threads);
  });
  CHECK_THAT(report, ContainsSubstring("block 0, threads 0 to 31 wait for the mbarrier at offset 1024"));
  CHECK_THAT(report, ContainsSubstring("block 0, threads 32 to 63 wait for barrier 3"));
  CHECK_THAT(report, ContainsSubstring("under seed " + std::to_string(emulator::settings.seed)));
}

TEST_CASE("a loop that waits for a counter in vain is a deadlock") {
  const std::string report = report_of([](unsigned* global, bool broken) {
    if (threadIdx.x == 40 && !broken) arch::store_release(global, 1);
    while (threadIdx.x == 0 && arch::load_acquire(global) == 0) continue;
  });
  CHECK_THAT(report, ContainsSubstring("threads 0 to 0 wait for a counter in global memory"));
}

TEST_CASE("shared memory starts as NaN in every block, and is the block's own") {
  constexpr int blocks = 7;
  unsigned* global = allocate_words();
  const rule kernel = [](unsigned* right, bool /*broken*/) {
    __shared__ unsigned fixed[threads];
    right[blockIdx.x] += isnan(__uint_as_float(fixed[threadIdx.x]));
    right[blockIdx.x] += isnan(__uint_as_float(shared().tile[threadIdx.x]));
    fixed[threadIdx.x] = shared().tile[threadIdx.x] = blockIdx.x;
    __nanosleep(1);
    right[blockIdx.x] += fixed[threadIdx.x] == blockIdx.x && shared().tile[threadIdx.x] == blockIdx.x;
  };
  run(kernel, global, false, blocks);
  for (int block = 0; block < blocks; ++block) CHECK(global[block] == 3 * threads);
}

TEST_CASE("bounds and alignments are checked") {
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               *global = arch::dynamic_shared()[sizeof(storage) - (broken ? 0 : 1)];
             }),
             ContainsSubstring("1 bytes at offset 1032 are outside the 1032 of shared memory"));
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               __shared__ unsigned fixed[threads];
               fixed[threadIdx.x + broken] = *global;
             }),
             ContainsSubstring("index 64 out of bounds"));
  CHECK_THAT(report_of([](unsigned* global, bool broken) { global[0] = global[words - 1 + broken]; }),
             ContainsSubstring("heap-buffer-overflow"));
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               *global = reinterpret_cast<const uint4*>(shared().tile + (broken ? 2 : 4))->x;
             }),
             ContainsSubstring("requires 16 byte alignment"));
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               arch::copy_async(arch::shared_address(shared().tile + (broken ? 2 : 4)), global);
             }),
             ContainsSubstring("is not a multiple of 16"));
}

TEST_CASE("a bulk copy must not overtake plain accesses") {
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               shared().tile[threadIdx.x] = 1;
               if (!broken) arch::fence_async_shared();
               __syncthreads();
               if (threadIdx.x == 0) emulator::bulk_store(global, arch::shared_address(shared().tile), 16);
               arch::commit_stores();
               arch::wait_for_stores();
             }),
             ContainsSubstring("a bulk store may overtake a plain store by warp 0"));
  CHECK_THAT(report_of([](unsigned* global, bool broken) {
               if (threadIdx.x == 0) shared().full.init(1);
               if (threadIdx.x == 40) *global = shared().tile[threadIdx.x];
               if (!broken) arch::fence_async_shared();
               __syncthreads();
               if (threadIdx.x == 0) load_tile(global);
               shared().full.wait(0);
             }),
             ContainsSubstring("a bulk load may overtake a plain load by warp 1 at shared offset 160"));
}

TEST_CASE("an overlapped launch waits before it touches what an earlier one does") {
  constexpr int loaded = 0;
  constexpr int stored = 4;
  constexpr int untouched = 8;
  const rule earlier = [](unsigned* global, bool /*broken*/) { global[stored] = global[loaded]; };
  const rule load_early = [](unsigned* global, bool broken) {
    shared().tile[0] = global[broken ? stored : loaded];
    arch::wait_for_previous_grid();
  };
  const rule store_early = [](unsigned* global, bool broken) {
    global[broken ? loaded : untouched] = 1;
    arch::wait_for_previous_grid();
  };
  CHECK_THAT(report_of(earlier, {load_early}), ContainsSubstring("races with an earlier launch's store"));
  CHECK_THAT(report_of(earlier, {store_early}), ContainsSubstring("races with an earlier launch's load"));

  const rule one_thread_waits = [](unsigned* global, bool broken) {
    if (threadIdx.x == 0) arch::wait_for_previous_grid();
    if (!broken) __syncthreads();
    if (threadIdx.x != 40) return;
    shared().full.init(1);
    load_tile(global);
    shared().full.wait(0);
  };
  CHECK_THAT(report_of(nullptr, {one_thread_waits}), ContainsSubstring("races with the caller's last kernel"));

  const rule load_constant = [](unsigned* global, bool broken) {
    arch::wait_for_previous_grid();
    shared().tile[0] = broken ? __ldg(global + stored) : global[stored];
  };
  CHECK_THAT(report_of(earlier, {load_constant}), ContainsSubstring("a __ldg"));
}

TEST_CASE("a launch that lets the next start before its own wait lets it overlap two") {
  const rule write = [](unsigned* global, bool /*broken*/) { *global = 1; };
  const rule between = [](unsigned* /*global*/, bool broken) {
    if (broken) arch::let_next_grid_start();
    arch::wait_for_previous_grid();
  };
  const rule load_early = [](unsigned* global, bool /*broken*/) {
    shared().tile[0] = *global;
    arch::wait_for_previous_grid();
  };
  const rule never_wait = [](unsigned* /*global*/, bool broken) {
    if (!broken) arch::wait_for_previous_grid();
  };
  CHECK_THAT(report_of(write, {between, load_early}), ContainsSubstring("races with an earlier launch's store"));
  CHECK_THAT(report_of(write, {never_wait}), ContainsSubstring("ends without wait_for_previous_grid"));
}

TEST_CASE("the seed decides when a copy lands, and the order of warps") {
  const rule read_without_waiting = [](unsigned* global, bool /*broken*/) {
    if (threadIdx.x == 0) arch::copy_async(arch::shared_address(shared().tile), global + 4);
    if (threadIdx.x == 0) global[0] = shared().tile[0];
    global[1] = threadIdx.x / 32;
  };
  unsigned* global = allocate_words();
  for (const unsigned seed : {0, 1, 2}) {
    emulator::settings.seed = seed;
    std::set<unsigned> values;
    std::set<unsigned> last_warps;
    for (int launch = 0; launch < 20; ++launch) {
      run(read_without_waiting, global);
      values.insert(global[0]);
      last_warps.insert(global[1]);
    }
    CHECK(values.count(0) == (seed != 1));
    CHECK(values.count(~0U) == (seed != 0));
    CHECK(last_warps.size() == 2);
  }
}

TEST_CASE("a tensor map keeps the driver's rules") {
  auto* global = allocate_words();
  const auto encode = [](void* data, cuuint64_t pitch, cuuint32_t columns, cuuint32_t rows) {
    CUtensorMap map;
    const cuuint64_t extents[] = {64, 4};
    const cuuint32_t sides[] = {columns, rows};
    const cuuint32_t steps[] = {1, 1};
    return cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, data, extents, &pitch, sides, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_64B,
                                  CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CHECK(encode(global, 256, 16, 256) == CUDA_SUCCESS);
  CHECK(encode(global + 1, 256, 16, 256) == CUDA_ERROR_INVALID_VALUE);
  CHECK(encode(global, 264, 16, 256) == CUDA_ERROR_INVALID_VALUE);
  CHECK(encode(global, 256, 32, 256) == CUDA_ERROR_INVALID_VALUE);
  CHECK(encode(global, 256, 16, 257) == CUDA_ERROR_INVALID_VALUE);
}

TEST_CASE("each of two cards has its own limits") {
  emulator::settings.cards = emulator::parse_cards("rtx4090,h100:8");
  const rule ask_rank = [](unsigned* global, bool broken) { *global = broken ? arch::cluster_rank() : 0; };
  const auto allow = [&](int bytes) {
    return cudaFuncSetAttribute(ask_rank, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  const auto launch_with = [&](std::size_t bytes) {
    support::launch(ask_rank, {1, 1, bytes}, allocate_words(), false);
  };
  int multiprocessors = 0;
  support::check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 1));
  CHECK(multiprocessors == 8);
  CHECK(allow(227 << 10) == cudaSuccess);
  CHECK_NOTHROW(launch_with(227 << 10));

  support::check_cuda(cudaSetDevice(0));
  CHECK_THROWS(launch_with(99 << 10));
  CHECK(allow(100 << 10) == cudaErrorInvalidValue);
  CHECK(allow(99 << 10) == cudaSuccess);
  CHECK_NOTHROW(launch_with(99 << 10));
  CHECK_THAT(report_of(ask_rank), ContainsSubstring("the rtx4090 has no clusters"));
  CHECK_THROWS(emulator::parse_cards("h100:0"));
  CHECK_THROWS(emulator::parse_cards("h100,"));
}
