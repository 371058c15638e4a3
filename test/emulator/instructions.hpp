// What the emulated card can do, as plain functions of the running CUDA thread. Shared addresses are 32 bits wide.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names. The scheduler rewrites them at every switch.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace emulator {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

/// Cuts the bytes short, or pads them with zeros, where the sizes differ.
template <class To, class From>
To bit_cast(const From& from) {
  To to{};
  std::memcpy(static_cast<void*>(&to), static_cast<const void*>(&from),
              sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

/// Prints the message, with the seed, the kernel, the thread and its stack, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

/// Runs `body` once for each thread of the grid, or records that in the stream's graph.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body);

/// Fault unless the card is sm_90 or later, and unless it is an H100.
void require_sm90(const char* instruction);
void require_hopper(const char* instruction);

// ---- Shared memory
u32 shared_address(const void* pointer);
/// Checks that `bytes` at the address are in bounds, and aligned to `alignment`.
unsigned char* shared_pointer(u32 address, u32 bytes = 0, u32 alignment = 1);
unsigned char* dynamic_shared();
/// Comes before each static `__shared__` variable.
void declare_static_shared();
int cluster_rank();
u32 address_in_block(u32 local, int rank);
/// Orders the warp's plain accesses to shared memory before later ones by TMA or wgmma.
void fence_async_shared();

// ---- Warps
int lane();
void sync_warp(u32 mask = ~0U);
u64 shuffle(u32 mask, u64 bits, int source_lane);

enum class reduction { max, sum };
long long reduce(u32 mask, reduction kind, long long value);

// ---- Barriers
inline constexpr int whole_block = 0;
void arrive_at_barrier(int id, int threads, bool wait);
void cluster_arrive();
void cluster_wait();
void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, int expected_bytes = 0);
void mbarrier_wait(u32 barrier, int parity);
/// Lets every other thread go as far as it can. A loop that waits on memory must call it.
void give_way(const char* reason);
/// Says that something happened which such a loop may be waiting for.
void note_progress();
/// A clock that jumps at each reading, so that a loop which waits for it soon ends.
long long read_clock();

// ---- Overlapped launches
void wait_for_previous_grid();
void let_next_grid_start();
/// For a load that the compiler may move above the wait.
void note_hoistable_load(const void* start);

// ---- Asynchronous copies
void copy_async(u32 to, const void* from, int bytes, int valid_bytes);
void commit_copies();
void wait_for_copies(int pending);
void store_async(u32 to, uint4 value, int bytes, u32 barrier);
void copy_between_blocks(u32 to, u32 from, int bytes, u32 barrier);
void bulk_load(u32 to, const void* from, int bytes, u32 barrier);
void bulk_store(void* to, u32 from, int bytes);
void bulk_prefetch(const void* from, int bytes);
/// `at` has the map's rank, outermost axis first.
void tensor_load(u32 tile, const CUtensorMap& map, const int* at, int rank, u32 barrier);
void tensor_store(const CUtensorMap& map, const int* at, int rank, u32 tile);
void commit_stores();
void wait_for_stores(int pending, bool reads_only);

// ---- Number formats
enum class format : unsigned char { f16, bf16, tf32 };

/// Rounds to nearest even. Every NaN becomes 0x7fff, as on the card.
std::uint16_t narrow(format type, float value);
float widen(format type, std::uint16_t bits);
/// Rounds to nearest, keeping `kept` bits of the fraction. Ties go to even, or else away from zero.
u32 round_fraction(float value, int kept, bool to_even);
/// a b + c in two pairs of `__half`, rounded once.
u32 multiply_add_halves(u32 a, u32 b, u32 c);

// ---- Tensor cores
void load_matrices(u32* to, int count, u32 row, bool transpose);
void store_matrices(u32 row, const u32* from, int count, bool transpose);
u32 transpose_matrix(u32 pair);
void mma(format type, float* sums, const u32* a, u32 b0, u32 b1);
void mma(double& even, double& odd, double a, double b);

/// One thread's part in a wgmma.
struct product {
  format type;
  int columns;
  float* sums;
  bool accumulate;
  u64 b;
  bool b_is_mn_major;
  u64 a;  // a descriptor, or 0 for `a_registers`
  bool a_is_mn_major;
  u32 a_registers[4];
};

void wgmma(const product& part);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
