// Named barriers, the cluster's barrier and mbarriers.
#include <utility>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

void open_if_complete(named_barrier& barrier, const block& owner) {
  const int expected = barrier.expected == whole_block ? owner.live : barrier.expected;
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  barrier.arrived = 0;
  wake(barrier.waiting);
  note_progress();
}

void open_if_complete(cluster& group) {
  if (group.arrived == 0 || group.arrived < group.live) return;
  group.arrived = 0;
  ++group.phase;
  wake(group.waiting);
  note_progress();
}

struct mbarrier_state {
  long long pending : 20;
  long long arrivals : 20;  // negative in poison
  long long bytes : 23;
  unsigned long long parity : 1;
};
static_assert(sizeof(mbarrier_state) == sizeof(u64));

shared_place locate_mbarrier(u32 barrier) { return locate(barrier, sizeof(u64), sizeof(u64)); }

mbarrier_state& state_at(const shared_place& place) {
  auto& state = *reinterpret_cast<mbarrier_state*>(place.data);
  if (state.arrivals <= 0) fault("the mbarrier at offset %d is not initialised", place.offset());
  return state;
}

void count(const shared_place& place, int arrivals, int bytes) {
  mbarrier_state& state = state_at(place);
  if (state.pending < arrivals) fault("the mbarrier at offset %d has too many arrivals", place.offset());
  state.pending -= arrivals;
  state.bytes += bytes;
  if (state.pending != 0 || state.bytes != 0) return;
  state.pending = state.arrivals;
  state.parity ^= 1;
  wake(place.owner->mbarriers[place.address].waiting);
  note_progress();
}

}  // namespace

void arrive_at_barrier(int id, int threads, bool wait) {
  block& owner = *running->in_block;
  if (id < 0 || id >= static_cast<int>(std::size(owner.barriers))) fault("there is no barrier %d", id);
  named_barrier& barrier = owner.barriers[id];
  // The card counts whole warps, so a lane that does not wait must not arrive again before the others have.
  if (!wait) sync_warp();
  if (barrier.arrived++ > 0 && barrier.expected != threads) fault("threads disagree on the count of barrier %d", id);
  barrier.expected = threads;
  open_if_complete(barrier, owner);
  if (wait && barrier.arrived > 0) sleep_on(barrier.waiting, "barrier", id);
}

void cluster_arrive() {
  require_sm90("clusters");
  cluster& group = *running->in_block->in_cluster;
  running->cluster_phase = group.phase;
  ++group.arrived;
  open_if_complete(group);
}

void cluster_wait() {
  cluster& group = *running->in_block->in_cluster;
  if (group.phase == running->cluster_phase) sleep_on(group.waiting, "the cluster's barrier");
}

void leave_barriers(block& owner) {
  --owner.live;
  --owner.in_cluster->live;
  open_if_complete(owner.barriers[0], owner);
  open_if_complete(*owner.in_cluster);
}

void mbarrier_init(u32 barrier, int arrivals) {
  *reinterpret_cast<mbarrier_state*>(locate_mbarrier(barrier).data) = {arrivals, arrivals, 0, 0};
}

void mbarrier_arrive(u32 barrier, int expected_bytes) { count(locate_mbarrier(barrier), 1, expected_bytes); }

void mbarrier_wait(u32 barrier, int parity) {
  require_sm90("mbarrier.try_wait");
  const shared_place place = locate_mbarrier(barrier);
  while (state_at(place).parity == (parity & 1)) {
    sleep_on(place.owner->mbarriers[place.address].waiting, "the mbarrier at offset", place.offset());
  }
}

void transfer(u32 barrier, int bytes, int arrivals, bool late, action write) {
  const shared_place place = locate_mbarrier(barrier);
  mbarrier_traffic& traffic = place.owner->mbarriers[place.address];
  traffic.bytes_in_flight += bytes;
  auto complete = [=, &traffic, write = std::move(write)] {
    write();
    traffic.bytes_in_flight -= bytes;
    count(place, arrivals, -bytes);
  };
  if (!late) return complete();
  traffic.transfers.emplace_back(std::move(complete));
}

void complete_awaited_transfers(block& owner) {
  for (auto& [address, traffic] : owner.mbarriers) {
    if (traffic.waiting.empty() || traffic.transfers.empty()) continue;
    enter_shared(owner);
    for (const action& complete : std::exchange(traffic.transfers, {})) complete();
    return note_progress();
  }
}

}  // namespace emulator
