// Kernels that run each instruction of arch/ on fixed operands. Each instruction fills one row of results.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/tile/swizzle.cuh>

namespace probes {

namespace arch = tileweld::detail::arch;
using tileweld::detail::all_lanes;
using u32 = std::uint32_t;

inline constexpr int threads = 128;
inline constexpr int most_blocks = 2;
inline constexpr int row_words = most_blocks * threads;
inline constexpr int words = 4096;  // of the operands, of the scratch and of a block's tiles
inline constexpr int shared_bytes = words * sizeof(u32) + sizeof(arch::mbarrier);

// The maps see the scratch as a matrix of floats, whose rows end inside their last 16 bytes.
inline constexpr int matrix_rows = 24;
inline constexpr int matrix_columns = 38;
inline constexpr int matrix_pitch = 40;
inline constexpr int box_rows = 16;
inline constexpr int swizzles[] = {16, 32, 64, 128};

struct bench {
  CUtensorMap swizzled[4];
  CUtensorMap rounding;  // to tf32, without a swizzle
  const u32* operands;   // awkward floats, and then random bits
  u32* scratch;          // random floats from 1 to 2
  u32* results;          // [row][row_words]
};

/// A thread's view of a probe.
class recorder {
 public:
  TILEWELD_DEVICE explicit recorder(const bench& at)
      : at_(at), next_(at.results + blockIdx.x * threads + threadIdx.x) {}

  TILEWELD_DEVICE u32 random(int i) const { return at_.operands[(2 * threads + i * threads + threadIdx.x) % words]; }
  TILEWELD_DEVICE static u32* tiles() { return arch::dynamic_shared<u32>(); }
  TILEWELD_DEVICE static u32 address(int word) { return arch::shared_address(tiles() + word); }
  TILEWELD_DEVICE static arch::mbarrier& barrier() { return *reinterpret_cast<arch::mbarrier*>(tiles() + words); }

  /// Ends a row with this thread's value, which is folded into one word.
  template <class T>
  TILEWELD_DEVICE void row(const T& value) {
    u32 parts[sizeof value / 4];
    memcpy(parts, static_cast<const void*>(&value), sizeof parts);
    u32 folded = 0;
    for (const u32 part : parts) folded = fold(folded, part);
    *next_ = folded;
    next_ += row_words;
  }

  /// Ends a row with all of the tiles or of the scratch, between two block barriers.
  TILEWELD_DEVICE void row_of(const u32* memory) {
    __syncthreads();
    u32 folded = 0;
    for (unsigned i = threadIdx.x; i < words; i += threads) folded = fold(folded, memory[i]);
    row(folded);
    publish();
  }

  /// Sets each word of the tiles to `make` of a random one.
  template <class Make>
  TILEWELD_DEVICE void fill(const Make& make) const {
    publish();
    for (int i = 0; i < words / threads; ++i) tiles()[i * threads + threadIdx.x] = make(random(i));
    publish();
  }

  TILEWELD_DEVICE void fill() const {
    fill([](u32 bits) { return bits; });
  }

 private:
  TILEWELD_DEVICE static u32 fold(u32 folded, u32 word) { return (folded << 5 | folded >> 27) * 0x9e3779b1U + word; }

  TILEWELD_DEVICE static void publish() {
    if constexpr (arch::has_sm90a) arch::fence_async_shared(), arch::fence_async_global();
    __syncthreads();
  }

  const bench& at_;
  u32* next_;
};

/// Small integers, whose sums are exact in any order. A float also has bits that the tensor cores must ignore.
template <class Operand>
TILEWELD_DEVICE u32 exact_operand(u32 bits) {
  const auto integer = [](u32 from) { return static_cast<float>(from % 15) - 7; };
  if constexpr (std::is_same_v<Operand, float>) {
    return __float_as_uint(integer(bits >> 16)) | (bits & 0x1fff);
  } else {
    return arch::pack<Operand>(integer(bits & 0xffff), integer(bits >> 16));
  }
}

template <class Operand>
TILEWELD_DEVICE void record_mma(recorder& out) {
  const auto operand = [&](int i) { return exact_operand<Operand>(out.random(i)); };
  float sum[] = {1, 2, 3, static_cast<float>(threadIdx.x)};
  arch::mma<Operand>(sum, {operand(0), operand(1), operand(2), operand(3)}, operand(4), operand(5));
  out.row(sum);
}

template <bool Transpose, int Count>
TILEWELD_DEVICE void record_ldmatrix(recorder& out) {
  u32 matrices[Count];
  arch::load_matrices<Transpose>(matrices, out.address(out.random(0) % words / 4 * 4));
  out.row(matrices);
}

template <class Operand, int Swizzle, arch::contiguous Major, bool AInRegisters = false>
TILEWELD_DEVICE void record_wgmma(recorder& out) {
  namespace tile = tileweld::detail::tile;
  out.fill([](u32 bits) { return exact_operand<Operand>(bits); });
  // Rows of a K-major operand may start anywhere. Panels are 4096 bytes apart, and groups of 8 rows follow each other.
  const int skipped = Major == arch::contiguous::k ? Swizzle / 4 : 0;
  const std::uint64_t a = tile::descriptor<Swizzle>(out.address(0), 4096, 8 * Swizzle);
  const std::uint64_t b = tile::descriptor<Swizzle>(out.address(words / 2 + 3 * skipped), 4096, 8 * Swizzle);
  u32 held[4];
  for (int i = 0; i < 4; ++i) held[i] = exact_operand<Operand>(out.random(i));
  float sum[24] = {1};
  arch::wgmma_fence(sum, held);
#pragma unroll
  for (int again = 0; again < 2; ++again) {
    if constexpr (AInRegisters) arch::wgmma<Operand, Major>(sum, held, b, again > 0);
    if constexpr (!AInRegisters) arch::wgmma<Operand, Major, Major>(sum, a, b, again > 0);
  }
  arch::wgmma_commit();
  arch::wgmma_wait<0>(sum, held);
  out.row(sum);
}

TILEWELD_DEVICE void arithmetic(const bench& at, recorder& out) {
  const float x = __uint_as_float(at.operands[threadIdx.x]);
  const float y = __uint_as_float(at.operands[threads + threadIdx.x]);
  out.row(arch::max_keeping_nan(x, y));
  out.row(arch::warp_amax(__uint_as_float(out.random(0) >> 1)));
  out.row(arch::round_to_tf32(x));
  out.row(arch::pack<__half>(x, y));
  out.row(arch::pack<__nv_bfloat16>(x, y));
  out.row(arch::pack_relu<__half>(x, y));
  out.row(arch::pack_relu<__nv_bfloat16>(x, y));
  constexpr u32 finite_halves = 0xbfffbfff;
  out.row(arch::unpack<__half>(out.random(0) & finite_halves));
  out.row(arch::unpack<__nv_bfloat16>(out.random(0)));
  __half2 pairs[3];
  const u32 bits[] = {out.random(0), out.random(1), out.random(2)};
  memcpy(static_cast<void*>(pairs), bits, sizeof bits);
  out.row(__hfma2(pairs[0], pairs[1], pairs[2]));
  out.row(__byte_perm(out.random(0), out.random(1), out.random(2) & 0x7777));
  out.row(__funnelshift_r(out.random(0), out.random(1), out.random(2)));
}

TILEWELD_DEVICE void warps(const bench& /*at*/, recorder& out) {
  const u32 x = out.random(0);
  out.row(int4{arch::lane_index(), arch::warp_index(), arch::warpgroup_index(), arch::fresh_thread_index()});
  out.row(uint2{__shfl_sync(all_lanes, x, x % 64), __shfl_sync(all_lanes, x, x % 64, 8)});
  out.row(
      uint3{__shfl_xor_sync(all_lanes, x, 5), __shfl_down_sync(all_lanes, x, 3), __shfl_up_sync(all_lanes, x, 3, 8)});
  out.row(uint2{__ballot_sync(all_lanes, x % 2), __reduce_min_sync(all_lanes, x)});
  out.fill();
  record_ldmatrix<false, 2>(out);
  record_ldmatrix<false, 4>(out);
  record_ldmatrix<true, 2>(out);
  record_ldmatrix<true, 4>(out);
  out.row(arch::transpose_matrix(x));
  record_mma<__half>(out);
  record_mma<__nv_bfloat16>(out);
  record_mma<float>(out);
  double sums[] = {1, 2};
  arch::mma(sums[0], sums[1], x % 1000, out.random(1) % 1000);
  out.row(sums);
  // Each sum gains 1.5, where rounding would make that 2 and truncation makes it 1.
  float large[] = {0x1p23F, 0x1p23F + 1, 0x1p23F + 2, 0x1p23F + 3};
  const u32 one = arch::lane_index() % 4 == 0 ? arch::pack<__half>(1, 0) : 0;
  arch::mma<__half>(large, {one, one, 0, 0}, arch::pack<__half>(1.5F, 0), 0);
  out.row(large);
}

TILEWELD_DEVICE void moves(const bench& at, recorder& out) {
  const int mine = 4 * threadIdx.x;
  const bool wanted = out.random(0) % 2 == 0;
  out.fill();
  arch::prefetch_to_l2(at.operands);
  arch::copy_async(out.address(mine), at.operands + mine, threadIdx.x % 17);
  arch::copy_async<8>(out.address(512 + mine), at.operands + mine, threadIdx.x % 9);
  arch::copy_async<4>(out.address(1024 + mine), at.operands + mine);
  arch::copy_async_if(wanted, out.address(1536 + mine), at.operands + mine);
  arch::commit_copies();
  arch::wait_for_copies();
  out.row_of(out.tiles());
  const uint4 loaded = arch::load_or_zero(arch::add_product(at.operands, 16, threadIdx.x), wanted);
  out.row(loaded);
  float floats[4];
  arch::load_shared(floats, arch::held_shared_address() + 4 * mine);
  out.row(floats);
  arch::store_shared_or_zero(out.address(mine), {1, 2, 3, out.random(1)}, wanted);
  out.row_of(arch::shared_pointer<u32>(out.address(0)));
  u32 vectors[2][4];
  arch::load_once(vectors[0], at.operands + mine);
  arch::load_and_keep(vectors[1], at.operands + 512 + mine);
  out.row(vectors);
  arch::store_if(wanted, at.scratch + mine, loaded);
  arch::store_global<true>(at.scratch + 512 + mine, loaded);
  arch::store_global<false>(at.scratch + 1024 + mine, loaded);
  arch::store_once(at.scratch + 1536 + mine, vectors[0]);
  arch::store_once<2>(at.scratch + 2048 + mine, {loaded.x, loaded.y});
  arch::store_once<1>(at.scratch + 2560 + mine, {loaded.z});
  out.row_of(at.scratch);

  const auto with_number = [&](u32 bits) { return isfinite(__uint_as_float(bits)) ? __uint_as_float(bits) : 1.5F; };
  const auto numbers = [&](const u32(&bits)[4]) {
    return float4{with_number(bits[0]), with_number(bits[1]), with_number(bits[2]), with_number(bits[3])};
  };
  __syncthreads();
  if (mine * sizeof(u32) % arch::cache_line_bytes == 0) arch::discard_line(at.scratch + mine);
  __syncthreads();
  *reinterpret_cast<float4*>(at.scratch + mine) = numbers(vectors[0]);
  arch::add_to_global(at.scratch + mine, numbers(vectors[1]));
  out.row(*reinterpret_cast<const uint4*>(at.scratch + mine));
  __syncthreads();

  if (threadIdx.x == 0) arch::store_release(at.scratch, 7);
  __syncthreads();
  arch::add_release(at.scratch, threadIdx.x);
  if (threadIdx.x < threads / 2) arch::arrive_threads(1, threads);
  if (threadIdx.x >= threads / 2) arch::sync_threads(1, threads);
  out.row(threadIdx.x < threads / 2 ? 0 : arch::load_acquire(at.scratch));
}

TILEWELD_DEVICE void warpgroups(const bench& at, recorder& out) {
  using arch::contiguous;
  out.row(u32{arch::elect_one()});
  out.row(arch::pack_tf32<false>(__uint_as_float(at.operands[threadIdx.x])));
  out.row(arch::pack_tf32<true>(__uint_as_float(at.operands[threadIdx.x])));
  out.fill();
  const u32 matrices[] = {out.random(0), out.random(1), out.random(2), out.random(3)};
  arch::store_matrices<false>(out.address(12 * threadIdx.x), matrices);
  out.row_of(out.tiles());
  arch::store_matrices<true>(out.address(12 * threadIdx.x), matrices);
  out.row_of(out.tiles());
  record_wgmma<__half, 16, contiguous::k>(out);
  record_wgmma<__half, 32, contiguous::k>(out);
  record_wgmma<__nv_bfloat16, 64, contiguous::k>(out);
  record_wgmma<float, 128, contiguous::k>(out);
  record_wgmma<__half, 64, contiguous::mn>(out);
  record_wgmma<__nv_bfloat16, 128, contiguous::mn>(out);
  record_wgmma<__half, 128, contiguous::mn, true>(out);
  record_wgmma<float, 64, contiguous::k, true>(out);
}

TILEWELD_DEVICE void bulk_copies(const bench& at, recorder& out) {
  arch::mbarrier& full = out.barrier();
  if (threadIdx.x == 0) full.init(1);
  arch::fence_barrier_init();
  out.fill();
  int parity = 0;
  const auto load = [&](int bytes, const auto& issue) {
    if (threadIdx.x == 0) {
      full.arrive_expecting(bytes);
      issue();
    }
    full.wait(parity++ % 2);
    out.row_of(out.tiles());
  };
  const auto store = [&](const auto& issue) {
    if (threadIdx.x == 0) {
      issue();
      arch::commit_stores();
      arch::wait_for_store_reads();
      arch::wait_for_stores();
      arch::fence_async_global();
    }
    out.row_of(at.scratch);
  };
  arch::prefetch_tensor_map(at.rounding);
  arch::bulk_prefetch_to_l2(at.scratch, 32);
  // Each box hangs over another edge of the matrix.
  load(box_rows * 16, [&] { arch::tma_load(out.address(0), at.swizzled[0], {-3, 36}, full); });
  load(box_rows * 32, [&] { arch::tma_load(out.address(0), at.swizzled[1], {12, -4}, full); });
  load(box_rows * 64, [&] { arch::tma_load(out.address(0), at.swizzled[2], {0, 28}, full); });
  load(box_rows * 128, [&] { arch::tma_load(out.address(256), at.swizzled[3], {9, 8}, full); });
  load(box_rows * 16, [&] { arch::tma_load(out.address(0), at.rounding, {1, 4}, full); });
  load(48, [&] { arch::bulk_load(out.address(4), at.operands + 8, 48, full); });
  store([&] { arch::tma_store(at.swizzled[3], {10, 12}, out.address(256)); });
}

TILEWELD_DEVICE void clusters(const bench& at, recorder& out) {
  arch::mbarrier& full = out.barrier();
  const int other = 1 - arch::cluster_rank();
  const u32 other_full = arch::address_in_block(full.address(), other);
  out.row(uint2{static_cast<u32>(arch::cluster_rank()), arch::fresh_block_index()});
  if (threadIdx.x == 0) full.init(1);
  arch::fence_barrier_init();
  arch::cluster_arrive_relaxed();
  arch::cluster_wait();
  out.fill([&](u32 bits) { return bits + other; });
  int parity = 0;
  // Where both blocks copy, each takes its own place, so that no source is another's target.
  const auto exchange = [&](const auto& issue) {
    arch::sync_cluster();
    if (threadIdx.x == 0) issue(64 * other);
    full.wait(parity++ % 2);
    arch::sync_cluster();
    out.row_of(out.tiles());
  };
  exchange([&](int place) {
    const u32 to = arch::address_in_block(out.address(place), other);
    full.arrive_expecting(28);
    arch::store_async(to, 1U, other_full);
    arch::store_async(to + 8, uint2{2, 3}, other_full);
    arch::store_async(to + 16, uint4{4, 5, 6, 7}, other_full);
  });
  exchange([&](int place) {
    arch::announce_to_block(other_full, 48);
    arch::mirror_to_block(out.address(128 + place), 48, other, other_full);
  });
  exchange([&](int /*place*/) {
    full.arrive_expecting(box_rows * 16);
    if (other == 0) arch::tma_load_multicast(out.address(512), at.swizzled[0], {2, 8}, full, 0b11);
  });
  exchange([&](int /*place*/) { full.arrive_in_block(other); });
}

enum class probe { arithmetic, warps, moves, warpgroups, bulk_copies, clusters };

template <probe Which>
__global__ void __launch_bounds__(threads) run(const __grid_constant__ bench at) {
  recorder out(at);
  if constexpr (arch::has_sm80 && Which == probe::arithmetic) arithmetic(at, out);
  if constexpr (arch::has_sm80 && Which == probe::warps) warps(at, out);
  if constexpr (arch::has_sm80 && Which == probe::moves) moves(at, out);
  if constexpr (arch::has_sm90a && Which == probe::warpgroups) warpgroups(at, out);
  if constexpr (arch::has_sm90a && Which == probe::bulk_copies) bulk_copies(at, out);
  if constexpr (arch::has_sm90a && Which == probe::clusters) clusters(at, out);
}

}  // namespace probes
