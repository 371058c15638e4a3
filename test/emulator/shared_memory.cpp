// Shared memory and its addresses:
//
//     0x00aaaaaa  dynamic, in this block      0xRRaaaaaa  in the block of rank RR - 1      from 0x80000000  static
//
// A block's dynamic memory lies in a slot of its own, far from any other. Static variables exist once, so the values of
// the block that runs are swapped into them.
#include <sys/mman.h>

#include "emulator/machine.hpp"

extern "C" unsigned char emulator_static_shared_begin[], emulator_static_shared_end[];  // from static_shared.ld

namespace emulator {

address_range shared_arena;

namespace {

constexpr int rank_shift = 24;
constexpr u32 static_window = 0x80000000;
constexpr u32 described_mask = (1U << 18) - 1;
constexpr std::size_t slot_bytes = std::size_t{1} << 20;
constexpr std::size_t most_slots = 1 << 14;
constexpr u32 most_static_bytes = 48 * 1024;  // of one kernel

std::vector<unsigned char*> free_slots;
block* static_holder = nullptr;  // whose values are in the static variables
u32 last_static_address = static_window;

std::size_t static_bytes() { return emulator_static_shared_end - emulator_static_shared_begin; }

unsigned char* take_slot() {
  if (shared_arena.bytes == 0) {
    const std::size_t bytes = most_slots * slot_bytes;
    void* arena = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) fault("there is no address space for shared memory");
    shared_arena = {reinterpret_cast<std::uintptr_t>(arena), bytes};
    for (std::size_t i = 1; i < most_slots; ++i)
      free_slots.push_back(static_cast<unsigned char*>(arena) + i * slot_bytes);
  }
  if (free_slots.empty()) fault("more than %zu blocks are resident", most_slots);
  unsigned char* slot = free_slots.back();
  free_slots.pop_back();
  return slot;
}

}  // namespace

void allocate_shared(block& owner, u32 bytes) {
  owner.shared = take_slot();
  owner.shared_bytes = bytes;
  std::memset(owner.shared, poison, bytes);
  charge(bytes / 8);
}

void declare_static_shared() {
  running->in_block->has_static_shared = true;
  enter_shared(*running->in_block);
}

void enter_shared(block& owner) {
  if (!owner.has_static_shared || static_holder == &owner) return;
  if (static_holder != nullptr) {
    static_holder->static_shared.assign(emulator_static_shared_begin, emulator_static_shared_end);
  }
  std::copy(owner.static_shared.begin(), owner.static_shared.end(), emulator_static_shared_begin);
  if (owner.static_shared.empty()) std::memset(emulator_static_shared_begin, poison, static_bytes());
  static_holder = &owner;
  charge(static_bytes() / 16);
}

void free_shared(block& owner) {
  for (const auto& [address, traffic] : owner.mbarriers) {
    if (traffic.bytes_in_flight == 0) continue;
    fault("block %u exits with a copy in flight to the mbarrier at offset %u", owner.index.x, address - shared_start);
  }
  // A late copy to another block may still read it.
  if (owner.in_cluster->live > 0) std::memset(owner.shared, poison, owner.shared_bytes);
  free_slots.push_back(owner.shared);
  if (static_holder == &owner) static_holder = nullptr;
}

unsigned char* dynamic_shared() { return running->in_block->shared; }

int cluster_rank() {
  require_sm90("clusters");
  return running->in_block->rank;
}

u32 address_in_block(u32 local, int rank) {
  require_sm90("clusters");
  if (local >= static_window) fault("another block's static shared memory is not emulated");
  return local % (1U << rank_shift) | static_cast<u32>(rank + 1) << rank_shift;
}

u32 shared_address(const void* pointer) {
  const auto* byte = static_cast<const unsigned char*>(pointer);
  if (byte >= emulator_static_shared_begin && byte < emulator_static_shared_end) {
    return last_static_address = static_window + (byte - emulator_static_shared_begin);
  }
  const std::ptrdiff_t offset = byte - running->in_block->shared;
  const auto reach = static_cast<std::ptrdiff_t>(slot_bytes / 2);
  if (offset < -std::ptrdiff_t{shared_start} || offset > reach)
    fault("%p is not in this block's shared memory", pointer);
  return shared_start + offset;
}

shared_place locate(u32 address, u32 bytes, u32 alignment) {
  block* owner = running->in_block;
  if ((address & (alignment - 1)) != 0) fault("shared address %#x is not a multiple of %u", address, alignment);
  if (address >= static_window) {
    const std::size_t offset = address - static_window;
    if (offset + bytes > static_bytes()) fault("%u bytes at %#x are outside shared memory", bytes, address);
    return {owner, address, emulator_static_shared_begin + offset};
  }
  if (const u32 remote = address >> rank_shift; remote != 0) {
    std::vector<block>& blocks = owner->in_cluster->blocks;
    if (remote > blocks.size()) fault("the cluster has no block of rank %u", remote - 1);
    owner = &blocks[remote - 1];
    if (owner->live == 0) fault("the block of rank %u has exited", remote - 1);
    address %= 1U << rank_shift;
  }
  const shared_place place{owner, address, owner->shared + address - shared_start};
  if (bytes > 0 && (address < shared_start || address + bytes > shared_start + owner->shared_bytes)) {
    fault("%u bytes at offset %d are outside the %u of shared memory", bytes, place.offset(), owner->shared_bytes);
  }
  return place;
}

shared_place locate_described(u32 address, u32 bytes) {
  if (running->in_block->shared_bytes > 0) return locate(address, bytes, 1);
  // The other bits are those of the static addresses that the kernel has taken.
  const u32 lowest = last_static_address - most_static_bytes;
  return locate(lowest + ((address - lowest) & described_mask), bytes, 1);
}

unsigned char* shared_pointer(u32 address, u32 bytes, u32 alignment) { return locate(address, bytes, alignment).data; }

}  // namespace emulator
