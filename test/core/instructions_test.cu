// Holds the emulator's twins to the card, instruction by instruction. Each digest is of the bits that an H200 gave, and
// the same cases run on both. A new row starts as 0: its failure on a card prints the digest.
#include <tileweld/arch/math.cuh>
#include <tileweld/core/inspect.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/core/tensor_map.cuh>

#include <cstring>
#include <sstream>

#include "core/instruction_probes.cuh"
#include "support/launch.hpp"
#include "support/testing.hpp"

using namespace probes;

namespace {

struct recorded {
  const char* instruction;
  u32 digest;
};

/// Zeros, subnormals, infinities, NaNs, the ends of the narrow types' ranges and ties of each width, then random bits.
std::vector<u32> make_operands() {
  constexpr u32 awkward[] = {0x00000000, 0x00000001, 0x007fffff, 0x33000000, 0x33c00000, 0x3f801000,
                             0x3f803000, 0x3f801001, 0x3f808000, 0x3f818000, 0x477fe000, 0x477ff000,
                             0x7f7fffff, 0x7f800000, 0x7fc00000, 0x7fffffff};
  constexpr u32 count = std::size(awkward);
  std::mt19937 random(1);
  std::vector<u32> operands(words);
  for (u32& each : operands) each = static_cast<u32>(random());
  for (u32 i = 0; i < 4 * count; ++i) {
    operands[i] = awkward[i % count] | (i / count % 2) << 31;
    operands[threads + i] = awkward[(i + i / (2 * count)) % count] | (i / count == 1 ? 0 : 1U << 31);
  }
  return operands;
}

u32* upload(support::device_pool& gpu, const std::vector<u32>& values) {
  void* memory = gpu.workspace(values.size() * sizeof(u32)).data;
  support::check_cuda(cudaMemcpy(memory, values.data(), values.size() * sizeof(u32), cudaMemcpyHostToDevice));
  return static_cast<u32*>(memory);
}

void make_maps(bench& at, const tw::detail::device_facts& device) {
  using tw::detail::make_tensor_map;
  const auto floats =
      tw::view(reinterpret_cast<float*>(at.scratch), matrix_rows, matrix_pitch).slice(1, 0, matrix_columns);
  for (int i = 0; i < 4; ++i) {
    REQUIRE_OK(make_tensor_map(at.swizzled[i], device, floats, {box_rows, swizzles[i] / 4}, swizzles[i]));
  }
  REQUIRE_OK(make_tensor_map(at.rounding, device, floats, {box_rows, 4}, 16, true));
}

template <probe Which>
void check(const std::vector<recorded>& rows) {
  REQUIRE_GPU();
  const auto device = tw::detail::inspect_device<recorded>({});
  REQUIRE_OK(device);
  if (Which >= probe::warpgroups && !device->hopper) SKIP(device->why_portable);
  support::device_pool gpu;
  std::vector<u32> operands = make_operands();
  std::vector<u32> results((rows.size() + 1) * row_words);
  bench at{};
  at.operands = upload(gpu, operands);
  for (u32& each : operands) each = 0x3f800000 | (each & 0x007fbfff);  // finite as pairs of halves too
  at.scratch = upload(gpu, operands);
  at.results = upload(gpu, results);
  if (device->hopper) make_maps(at, *device);
  const int blocks = Which == probe::clusters ? most_blocks : 1;
  tw::detail::kernel<void (*)(bench)> probes(run<Which>, {threads, shared_bytes, {}, blocks});
  REQUIRE_ERROR(probes.launch(blocks, nullptr, at), "had not loaded");
  REQUIRE_OK(probes.load(*device));
  REQUIRE_OK(probes.launch(blocks, nullptr, at));
  support::check_cuda(cudaMemcpy(results.data(), at.results, results.size() * sizeof(u32), cudaMemcpyDeviceToHost));

  for (std::size_t row = 0; row < rows.size(); ++row) {
    u32 digest = 0x811c9dc5;
    std::ostringstream text;
    for (int i = 0; i < row_words; ++i) {
      digest = (digest << 13 | digest >> 19) * 0x01000193 + results[row * row_words + i];
      if (i < threads / 2) text << ' ' << std::hex << results[row * row_words + i];
    }
    INFO(rows[row].instruction << " has the digest 0x" << std::hex << digest << ", from" << text.str() << " ...");
    CHECK(digest == rows[row].digest);
  }
  CHECK(results[rows.size() * row_words] == 0);  // no row is without its digest
  CHECK(gpu.guards_intact());
}

__global__ void approximate(tw::view<const float, 1> x, tw::view<float, 2> y) {
  if constexpr (arch::has_sm80) {
    tw::detail::for_each_index(x.size(), [&](tw::index_t i) {
      y(i, 0) = arch::tanh_approx(x(i));
      y(i, 1) = arch::exp2_approx(x(i));
      y(i, 2) = arch::reciprocal_approx(x(i));
    });
  }
}

}  // namespace

TEST_CASE("instructions: arithmetic", "[gpu][instructions]") {
  check<probe::arithmetic>({
      {"max_keeping_nan", 0xc52576e7},
      {"warp_amax", 0xdf0de920},
      {"round_to_tf32", 0xf8049eb3},
      {"pack, __half", 0x8236c777},
      {"pack, bfloat16", 0xe04adee8},
      {"pack_relu, __half", 0x78774735},
      {"pack_relu, bfloat16", 0x905a6672},
      {"unpack, __half", 0xe18f459e},
      {"unpack, bfloat16", 0x3ea91498},
      {"__hfma2", 0x661da534},
      {"__byte_perm", 0xda4b6bfe},
      {"__funnelshift_r", 0x68f96de6},
  });
}

TEST_CASE("instructions: a warp's exchanges and products", "[gpu][instructions]") {
  check<probe::warps>({
      {"a thread's indices", 0x493d9f03},
      {"__shfl_sync", 0x4d7eaa90},
      {"relative shuffles", 0xf23695fa},
      {"votes and reductions", 0x4af909a2},
      {"load_matrices, 2", 0xbdbe623a},
      {"load_matrices, 4", 0x8b83f0b2},
      {"load_matrices, 2 transposed", 0xeb45a42c},
      {"load_matrices, 4 transposed", 0x192236c6},
      {"transpose_matrix", 0x0b4eff4e},
      {"mma, __half", 0x101846e2},
      {"mma, bfloat16", 0x101846e2},
      {"mma, tf32", 0xca4c40bd},
      {"mma, double", 0x3f5f460f},
      {"mma's truncated sums", 0x3794f416},
  });
}

TEST_CASE("instructions: loads and stores", "[gpu][instructions]") {
  check<probe::moves>({
      {"copy_async and copy_async_if", 0xe728241a},
      {"load_or_zero and add_product", 0xdf70185c},
      {"load_shared", 0x5de0a7f2},
      {"store_shared_or_zero", 0x88acbe40},
      {"load_once and load_and_keep", 0xa27e4f37},
      {"store_if, store_global and store_once", 0x49f6309c},
      {"discard_line and add_to_global", 0xa44c9765},
      {"counters and named barriers", 0x3d7649c7},
  });
}

TEST_CASE("instructions: a warpgroup's products", "[gpu][instructions]") {
  check<probe::warpgroups>({
      {"elect_one", 0x0175f484},
      {"pack_tf32", 0x8c139ce5},
      {"pack_tf32 with a ReLU", 0xaea83647},
      {"store_matrices", 0xe872055f},
      {"store_matrices, transposed", 0x8198430f},
      {"wgmma, K-major, no swizzle", 0x67afbf56},
      {"wgmma, K-major, 32 bytes", 0x3884c65f},
      {"wgmma, K-major, 64 bytes", 0x3081396c},
      {"wgmma, K-major, 128 bytes, tf32", 0xb886ea14},
      {"wgmma, MN-major, 64 bytes", 0xb21f72bb},
      {"wgmma, MN-major, 128 bytes", 0x29b16173},
      {"wgmma, A in registers", 0xbd97ec31},
      {"wgmma, A in registers, tf32", 0x4fd3da7a},
  });
}

TEST_CASE("instructions: bulk copies", "[gpu][instructions]") {
  check<probe::bulk_copies>({
      {"tma_load, no swizzle", 0x39957b39},
      {"tma_load, 32 bytes", 0xf02fb03a},
      {"tma_load, 64 bytes", 0xeb3fc804},
      {"tma_load, 128 bytes", 0x805464fe},
      {"tma_load, rounding to tf32", 0x26996aac},
      {"bulk_load", 0x4d46375b},
      {"tma_store", 0x0d9de938},
  });
}

TEST_CASE("instructions: a cluster's copies", "[gpu][instructions]") {
  check<probe::clusters>({
      {"cluster_rank", 0x7ed83324},
      {"store_async", 0x695fdf43},
      {"mirror_to_block and announce_to_block", 0x3757574f},
      {"tma_load_multicast", 0x7d97b626},
      {"arrive_in_block", 0x7d97b626},
  });
}

// A twin cannot have these instructions' bits, so both are held to the error that the wrapper states.
TEST_CASE("instructions: approximations", "[gpu][instructions]") {
  REQUIRE_GPU();
  constexpr tw::index_t count = 4096;
  support::device_pool gpu;
  support::host_pool cpu;
  const auto x = gpu.normal<float>({count}, 4);
  const auto y = gpu.poisoned<float>({count, 3});
  support::launch(approximate, {1, threads}, x, y);
  const auto inputs = cpu.copy(x);
  const auto got = cpu.copy(y);
  const auto is_within = [](double value, double exact, int bits) {
    return std::abs(value - exact) <= std::ldexp(std::abs(exact), -bits);
  };
  for (tw::index_t i = 0; i < count; ++i) {
    CAPTURE(inputs(i));
    REQUIRE(is_within(got(i, 0), std::tanh(inputs(i)), 11));
    REQUIRE(is_within(got(i, 1), std::exp2(inputs(i)), 22));
    REQUIRE(is_within(got(i, 2), 1 / inputs(i), 23));
  }
}
