// TMA and wgmma reach shared memory by another way than plain loads and stores do, and can overtake them whatever
// barrier lies between. So each 16 bytes of dynamic shared memory remember the warps that have read or written them
// since their last proxy fence. A later fence by the warp that issues the asynchronous work will do too.
#include "emulator/machine.hpp"

namespace emulator {
namespace {

u32 fences = 0;  // so far: the clock by which accesses and fences are ordered

bool is_tracked(const shared_place& place) {
  return current_launch->device->has_sm90() && place.address < shared_start + place.owner->shared_bytes;
}

void check_against(access earlier, const char* instruction, const shared_place& place, u32 bytes) {
  const std::vector<unfenced_accesses>& pieces = place.owner->unfenced[static_cast<int>(earlier)];
  if (pieces.empty()) return;
  for (u32 offset = place.offset(); offset < place.offset() + bytes; offset += piece_bytes) {
    const unfenced_accesses& piece = pieces[offset / piece_bytes];
    if (piece.warps == 0 || piece.latest < running->in_warp->last_fence) continue;
    fault("%s may overtake a plain %s by warp %d at shared offset %u: no fence_async_shared lies between", instruction,
          earlier == access::read ? "load" : "store", __builtin_ctz(piece.warps), offset);
  }
}

void forget(warp& lanes, block& owner, access kind) {
  std::vector<u32>& touched = lanes.unfenced[static_cast<int>(kind)];
  for (const u32 piece : touched) owner.unfenced[static_cast<int>(kind)][piece].warps &= ~(1U << lanes.number);
  touched.clear();
}

}  // namespace

void note_plain_access(warp& by, const shared_place& place, u32 bytes, access kind) {
  if (!is_tracked(place)) return;
  std::vector<unfenced_accesses>& pieces = place.owner->unfenced[static_cast<int>(kind)];
  if (pieces.empty()) pieces.resize(place.owner->shared_bytes / piece_bytes + 1);
  for (u32 i = place.offset() / piece_bytes; i * piece_bytes < place.offset() + bytes; ++i) {
    if ((pieces[i].warps >> by.number & 1) == 0) by.unfenced[static_cast<int>(kind)].push_back(i);
    pieces[i] = {pieces[i].warps | 1U << by.number, fences};
  }
}

void fence_async_shared() {
  require_sm90("fence.proxy.async");
  forget(*running->in_warp, *running->in_block, access::read);
  forget(*running->in_warp, *running->in_block, access::write);
  running->in_warp->last_fence = ++fences;
}

void check_fenced(const char* instruction, const shared_place& place, u32 bytes, access kind) {
  if (!is_tracked(place)) return;
  check_against(access::write, instruction, place, bytes);
  if (kind == access::write) check_against(access::read, instruction, place, bytes);
}

}  // namespace emulator
