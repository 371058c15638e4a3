// cp.async, st.async, bulk copies and TMA. A late copy poisons its target in shared memory when it is issued, and reads
// its source when it is waited for: on the card it may land at any time in between.
//
// AddressSanitizer checks the global side of each, in `memcpy`.
#include <memory>

#include "emulator/tensor_map.hpp"

namespace emulator {
namespace {

constexpr u64 copy_units = 60;

void require_aligned(const void* global, int bytes, int alignment) {
  if ((reinterpret_cast<std::uintptr_t>(global) | bytes) % alignment == 0) return;
  fault("a copy of %d bytes at %p is not aligned to %d", bytes, global, alignment);
}

void start_load(const shared_place& to, int bytes, u32 barrier, action write) {
  require_sm90("bulk copies");
  if (locate(barrier, 0, 1).owner != to.owner) fault("a copy and its mbarrier are in different blocks");
  charge(copy_units + bytes / piece_bytes);
  const bool late = is_late(async_work::loads);
  if (late) std::memset(to.data, poison, bytes);
  transfer(barrier, bytes, 0, late, std::move(write));
}

/// A store has two steps, which can be waited for apart: it reads shared memory, and then `write` takes those bytes.
void start_store(const shared_place& from, int bytes, const std::function<void(const unsigned char*)>& write) {
  require_sm90("bulk copies");
  check_fenced("a bulk store", from, bytes, access::read);
  charge(copy_units + bytes / piece_bytes);
  if (!is_late(async_work::stores)) return write(from.data);
  const auto taken = std::make_shared<std::vector<unsigned char>>();
  running->store_reads.push([=] { taken->assign(from.data, from.data + bytes); });
  running->store_writes.push([=] { write(taken->data()); });
}

}  // namespace

void copy_async(u32 to, const void* from, int bytes, int valid_bytes) {
  const shared_place target = locate(to, bytes, bytes);
  if (valid_bytes < 0 || valid_bytes > bytes) fault("a copy of %d bytes has %d valid ones", bytes, valid_bytes);
  if (valid_bytes > 0) require_aligned(from, bytes, bytes);
  note_global_access(from, valid_bytes, access::read);
  charge(copy_units);
  const auto land = [=, by = running->in_warp] {
    std::memset(target.data, 0, bytes);
    if (valid_bytes > 0) std::memcpy(target.data, from, valid_bytes);
    note_plain_access(*by, target, bytes, access::write);
  };
  if (!is_late(async_work::loads)) return land();
  std::memset(target.data, poison, bytes);
  running->copies.push(land);
}

void commit_copies() { running->copies.commit(); }
void wait_for_copies(int pending) { running->copies.finish(running->copies.due(pending)); }

void store_async(u32 to, uint4 value, int bytes, u32 barrier) {
  const shared_place target = locate(to, bytes, bytes);
  start_load(target, bytes, barrier, [=] { std::memcpy(target.data, &value, bytes); });
}

void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  require_aligned(from, bytes, piece_bytes);
  note_global_access(from, bytes, access::read);
  const shared_place target = locate(to, bytes, piece_bytes);
  check_fenced("a bulk load", target, bytes, access::write);
  start_load(target, bytes, barrier, [=] { std::memcpy(target.data, from, bytes); });
}

void copy_between_blocks(u32 to, u32 from, int bytes, u32 barrier) {
  const shared_place source = locate(from, bytes, piece_bytes);
  check_fenced("a copy to another block", source, bytes, access::read);
  bulk_load(to, source.data, bytes, barrier);
}

void bulk_store(void* to, u32 from, int bytes) {
  require_aligned(to, bytes, piece_bytes);
  note_global_access(to, bytes, access::write);
  start_store(locate(from, bytes, piece_bytes), bytes, [=](const void* data) { std::memcpy(to, data, bytes); });
}

void bulk_prefetch(const void* from, int bytes) {
  require_sm90("bulk copies");
  require_aligned(from, bytes, piece_bytes);
}

void tensor_load(u32 tile, const CUtensorMap& map, const int* at, int rank, u32 barrier) {
  const box place(map, at, rank, tile);
  place.note_access(access::read);
  check_fenced("a TMA load", place.tile(), place.bytes(), access::write);
  start_load(place.tile(), place.bytes(), barrier, [=] { place.load(); });
}

void tensor_store(const CUtensorMap& map, const int* at, int rank, u32 tile) {
  if (*std::min_element(at, at + rank) < 0) fault("a stored box starts at a negative coordinate");
  const box place(map, at, rank, tile);
  place.note_access(access::write);
  start_store(place.tile(), place.bytes(), [=](const unsigned char* data) { place.store(data); });
}

void commit_stores() {
  running->store_reads.commit();
  running->store_writes.commit();
}

void wait_for_stores(int pending, bool reads_only) {
  running->store_reads.finish(running->store_reads.due(pending));
  if (!reads_only) running->store_writes.finish(running->store_writes.due(pending));
}

}  // namespace emulator
