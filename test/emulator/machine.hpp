// The state of a running launch, shared by the emulator's own sources.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "emulator/fiber.hpp"
#include "emulator/group_queue.hpp"
#include "emulator/instructions.hpp"
#include "emulator/settings.hpp"

namespace emulator {

inline constexpr int warp_size = 32;
inline constexpr int piece_bytes = 16;     // the unit of bulk copies, swizzles and matrix rows
inline constexpr int poison = 0xff;        // NaN in every floating type
inline constexpr u32 shared_start = 1024;  // the card keeps the first kilobyte for itself

using action = std::function<void()>;
struct warp;
struct block;
struct cluster;

struct thread {
  fiber context;
  warp* in_warp = nullptr;
  block* in_block = nullptr;
  uint3 index{};
  int lane = 0;
  const char* waits_for = nullptr;  // null before its start and after its exit
  int waits_at = -1;                // which barrier
  unsigned cluster_phase = 0;       // the one that it last arrived in
  group_queue<action> copies, store_reads, store_writes;
  group_queue<product> products;
};

using wait_list = std::vector<thread*>;

/// Does an instruction for a whole warp. `operands` has a pointer for each lane, null for one that has exited.
using warp_instruction = void (*)(void* const* operands);

enum class access { read, write };

struct warp {
  int number = 0;  // in its block
  u32 live = 0;    // masks of lanes
  u32 ready = 0;
  u32 arrived = 0;
  bool scheduled = false;
  warp_instruction instruction = nullptr;
  void* operands[warp_size] = {};
  std::vector<u32> unfenced[2];  // the pieces of shared memory that it has read, and written, since its last fence
  u32 last_fence = 0;
  thread lanes[warp_size];
};

struct named_barrier {
  int arrived = 0;
  int expected = whole_block;
  wait_list waiting;
};

/// What is outstanding at an mbarrier. Its counts are in shared memory.
struct mbarrier_traffic {
  wait_list waiting;
  std::vector<action> transfers;
  int bytes_in_flight = 0;
};

/// The plain accesses of one kind to a piece of shared memory that no proxy fence has followed.
struct unfenced_accesses {
  u32 warps = 0;
  u32 latest = 0;
};

struct block {
  cluster* in_cluster = nullptr;
  uint3 index{};
  int rank = 0;
  int live = 0;  // threads
  bool scheduled = false;
  bool lets_next_start = false;
  std::vector<warp> warps;
  std::vector<warp*> ready;
  unsigned char* shared = nullptr;  // dynamic
  u32 shared_bytes = 0;
  bool has_static_shared = false;
  std::vector<unsigned char> static_shared;  // while another block's is in the variables
  std::vector<unfenced_accesses> unfenced[2];
  named_barrier barriers[16];
  std::map<u32, mbarrier_traffic> mbarriers;
};

struct cluster {
  std::vector<block> blocks;
  int live = 0;  // threads
  int arrived = 0;
  unsigned phase = 0;
  wait_list waiting;
  bool is_early = false;  // earlier launches may still run
  wait_list awaiting_previous_grid;
};

struct grid_launch {
  const void* kernel = nullptr;
  const card* device = nullptr;
  dim3 grid, block;
  u32 shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
  bool overlapped = false;

  int threads() const { return static_cast<int>(block.x * block.y * block.z); }
  u64 blocks() const { return u64{grid.x} * grid.y * grid.z; }
};

// ---- scheduler.cpp
extern const grid_launch* current_launch;
extern thread* running;  // null between threads

void run_grid(const grid_launch& launch, const action& body);
void sleep_on(wait_list& list, const char* reason, int at = -1);
void wake(wait_list& list);
/// Waits for the warp's other lanes. The last to come calls `instruction`.
void converge(const char* name, warp_instruction instruction, void* operands);

// ---- chance.cpp
enum class async_work { loads, stores, products };

void draw_launch_timing();
/// Whether a piece of work is put off for as long as it may be, or else done at once.
bool is_late(async_work kind);
std::size_t draw_below(std::size_t count);

// ---- report.cpp
/// A line for each run of the block's threads that wait for the same thing.
std::string describe_waits(const block& owner);

/// A lane's operands, for an instruction that needs all 32.
template <class Operands>
Operands& operands_of(void* const* lanes, int lane) {
  if (lanes[lane] == nullptr) fault("lane %d has exited before a matrix instruction", lane);
  return *static_cast<Operands*>(lanes[lane]);
}

// ---- accesses.cpp
/// Counts work, and passes it on to `settings.on_work` now and then.
void charge(u64 units);
/// Says whether this host thread's plain accesses are a kernel's, and passes on all work so far.
void charge_for_accesses(bool in_kernel);
/// Reports any of these bytes that AddressSanitizer knows to be outside an allocation.
void check_global(const void* start, std::size_t bytes, access kind);

// ---- shared_memory.cpp
struct shared_place {
  block* owner;
  u32 address;  // in its owner
  unsigned char* data;

  int offset() const { return static_cast<int>(address - shared_start); }
};

/// Where every block's dynamic shared memory lies.
struct address_range {
  std::uintptr_t start = 0;
  std::uintptr_t bytes = 0;
};
extern address_range shared_arena;

/// `shared_pointer` for an address that may be in another block of the cluster.
shared_place locate(u32 address, u32 bytes, u32 alignment);
/// `locate` for the 18 bits of an address that a wgmma descriptor keeps.
shared_place locate_described(u32 address, u32 bytes);
void allocate_shared(block& owner, u32 bytes);
/// Puts the block's values into the static shared variables, where it has any.
void enter_shared(block& owner);
void free_shared(block& owner);

// ---- proxy_fences.cpp
void note_plain_access(warp& by, const shared_place& place, u32 bytes, access kind);
/// Faults where the running thread's TMA or wgmma `instruction` may overtake a plain access to these bytes.
void check_fenced(const char* instruction, const shared_place& place, u32 bytes, access kind);

// ---- overlaps.cpp
/// By the running thread, when it issues the access. Faults where that races with an earlier launch.
void note_global_access(const void* start, std::size_t bytes, access kind);
/// Ends the cluster's `wait_for_previous_grid`, if a thread is in it.
void end_previous_grid(cluster& group);
/// A block's exit does this too.
void let_next_grid_start(block& owner);
void begin_launch();
void end_launch();
/// After work that is no kernel, which nothing overlaps.
void end_all_launches();
/// After the host has waited. In another program a kernel that touches anything could come next.
void expect_callers_kernel();

// ---- runtime/memory.cpp
/// Whether the runtime gave out this byte. For running work, which holds the runtime's lock.
bool is_allocated(const void* byte);

// ---- barriers.cpp
/// Runs `write`, now or later, and then counts `bytes` and `arrivals` at the mbarrier.
void transfer(u32 barrier, int bytes, int arrivals, bool late, action write);
/// Completes the transfers to one mbarrier that a thread of the block waits at.
void complete_awaited_transfers(block& owner);
/// Barriers do not wait for a thread that has exited.
void leave_barriers(block& owner);

}  // namespace emulator
