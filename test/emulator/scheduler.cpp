// A fiber for each CUDA thread. A warp runs until none of its lanes can move, and a block until none of its warps can:
// the most lopsided order that the card allows, and so the likeliest to show a missing barrier.
#include <list>
#include <utility>

#include "emulator/machine.hpp"

uint3 threadIdx, blockIdx;  // NOLINT(readability-identifier-naming)
dim3 blockDim, gridDim;     // NOLINT(readability-identifier-naming)

namespace emulator {

const grid_launch* current_launch = nullptr;
thread* running = nullptr;

namespace {

constexpr std::size_t resident_clusters = 3;  // unless the launch is cooperative
constexpr int most_idle_rounds = 1000;        // in which threads only poll
constexpr u64 switch_units = 16;
constexpr u64 thread_units = 60;

fiber scheduler;
const action* kernel_body = nullptr;
bool lanes_ascend = false;
std::vector<block*> ready_blocks;
wait_list giving_way;
int idle_rounds = 0;

template <class T>
T& take_any(std::vector<T*>& list) {
  std::swap(list[draw_below(list.size())], list.back());
  T& taken = *list.back();
  list.pop_back();
  return taken;
}

void make_ready(thread& which) {
  which.in_warp->ready |= 1U << which.lane;
  if (!std::exchange(which.in_warp->scheduled, true)) which.in_block->ready.push_back(which.in_warp);
  if (!std::exchange(which.in_block->scheduled, true)) ready_blocks.push_back(which.in_block);
}

int first_lane(u32 mask) { return lanes_ascend ? __builtin_ctz(mask) : warp_size - 1 - __builtin_clz(mask); }

/// Makes the warp's next ready lane the running thread, or else none.
void take_lane(warp& from) {
  running = nullptr;
  if (from.ready == 0) return;
  running = &from.lanes[first_lane(from.ready)];
  from.ready &= ~(1U << running->lane);
  if (from.ready != 0) from.lanes[first_lane(from.ready)].context.prefetch();
  threadIdx = running->index;
}

void run_threads();

void switch_to_running(fiber& from) {
  if (running != nullptr && !running->context.has_stack()) running->context.start(run_threads);
  from.switch_to(running != nullptr ? running->context : scheduler);
}

void suspend(const char* reason, int at) {
  thread& self = *running;
  self.waits_for = reason;
  self.waits_at = at;
  charge(switch_units);
  take_lane(*self.in_warp);
  switch_to_running(self.context);
}

void execute(warp& lanes) {
  lanes.instruction(lanes.operands);
  lanes.ready |= std::exchange(lanes.arrived, 0) & ~(1U << running->lane);
}

void retire(thread& self) {
  if (!self.products.empty()) fault("the thread exits with a wgmma in flight");
  if (!self.store_reads.empty()) fault("the thread exits while a bulk store may still read shared memory");
  self.store_writes.finish(self.store_writes.issued());
  self.waits_for = nullptr;
  warp& lanes = *self.in_warp;
  lanes.live &= ~(1U << self.lane);
  lanes.operands[self.lane] = nullptr;
  if (lanes.arrived != 0 && lanes.arrived == lanes.live) execute(lanes);
  leave_barriers(*self.in_block);
  note_progress();
}

/// A fiber's whole life. It goes on with lanes that have not started, so a kernel that never waits needs no switch.
void run_threads() {
  for (;;) {
    thread& self = *running;
    (*kernel_body)();
    retire(self);
    take_lane(*self.in_warp);
    if (running != nullptr && !running->context.has_stack()) {
      self.context.hand_over(running->context);
    } else {
      self.context.end();
      switch_to_running(self.context);
    }
  }
}

uint3 unravel(u64 position, dim3 size) {
  return make_uint3(position % size.x, position / size.x % size.y, position / size.x / size.y);
}

void start_block(block& fresh, const grid_launch& launch) {
  fresh.live = launch.threads();
  charge(fresh.live * thread_units);
  allocate_shared(fresh, launch.shared_bytes);
  fresh.warps.resize((fresh.live + warp_size - 1) / warp_size);
  for (int i = 0; i < fresh.live; ++i) {
    warp& lanes = fresh.warps[i / warp_size];
    lanes.number = i / warp_size;
    lanes.live |= 1U << i % warp_size;
    thread& one = lanes.lanes[i % warp_size];
    one.in_warp = &lanes;
    one.in_block = &fresh;
    one.index = unravel(i, launch.block);
    one.lane = i % warp_size;
    make_ready(one);
  }
}

void start_cluster(cluster& fresh, u64 first_block, const grid_launch& launch) {
  fresh.blocks.resize(launch.cluster);
  fresh.live = launch.cluster * launch.threads();
  fresh.is_early = launch.overlapped;
  for (int rank = 0; rank < launch.cluster; ++rank) {
    block& each = fresh.blocks[rank];
    each.in_cluster = &fresh;
    each.index = unravel(first_block + rank, launch.grid);
    each.rank = rank;
    start_block(each, launch);
  }
}

void run_block(block& owner) {
  blockIdx = owner.index;
  enter_shared(owner);
  while (!owner.ready.empty()) {
    warp& next = take_any(owner.ready);
    lanes_ascend = draw_below(2) == 0;
    take_lane(next);
    switch_to_running(scheduler);
    next.scheduled = false;
  }
  owner.scheduled = false;
  if (owner.live > 0) return;
  let_next_grid_start(owner);
  free_shared(owner);
}

/// No thread can move, so this is the latest moment for the work that one waits for.
void end_round(std::list<cluster>& resident) {
  for (cluster& group : resident) {
    for (block& each : group.blocks) complete_awaited_transfers(each);
  }
  if (ready_blocks.empty()) {
    for (cluster& group : resident) end_previous_grid(group);
  }
  ++idle_rounds;
  if (idle_rounds > (giving_way.empty() ? 1 : most_idle_rounds)) {
    std::string waits;
    for (const cluster& group : resident) {
      for (const block& each : group.blocks) waits += describe_waits(each);
    }
    fault("deadlock%s", waits.c_str());
  }
  wake(giving_way);
}

}  // namespace

void run_grid(const grid_launch& launch, const action& body) {
  current_launch = &launch;
  kernel_body = &body;
  gridDim = launch.grid;
  blockDim = launch.block;
  draw_launch_timing();
  begin_launch();
  charge_for_accesses(true);
  std::list<cluster> resident;
  for (u64 started = 0; started < launch.blocks() || !resident.empty();) {
    while (started < launch.blocks() && (launch.cooperative || resident.size() < resident_clusters)) {
      start_cluster(resident.emplace_back(), started, launch);
      started += launch.cluster;
      note_progress();
    }
    while (!ready_blocks.empty()) run_block(take_any(ready_blocks));
    resident.remove_if([](const cluster& group) { return group.live == 0; });
    end_round(resident);
  }
  charge_for_accesses(false);
  end_launch();
  current_launch = nullptr;
}

int lane() { return running->lane; }
void note_progress() { idle_rounds = 0; }
void give_way(const char* reason) { sleep_on(giving_way, reason); }

long long read_clock() {
  constexpr long long cycles_between_readings = 1LL << 24;
  static long long now = 0;
  return now += cycles_between_readings;
}

void sleep_on(wait_list& list, const char* reason, int at) {
  list.push_back(running);
  suspend(reason, at);
}

void wake(wait_list& list) {
  for (thread* each : list) make_ready(*each);
  list.clear();
}

void converge(const char* name, warp_instruction instruction, void* operands) {
  warp& lanes = *running->in_warp;
  if (lanes.arrived != 0 && lanes.instruction != instruction) {
    fault("this lane is at %s, but others of its warp are at %s", name,
          lanes.lanes[__builtin_ctz(lanes.arrived)].waits_for);
  }
  lanes.instruction = instruction;
  lanes.operands[running->lane] = operands;
  lanes.arrived |= 1U << running->lane;
  if (lanes.arrived == lanes.live) return execute(lanes);
  suspend(name, -1);
}

}  // namespace emulator
