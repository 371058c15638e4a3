// A programmatic dependent launch may start while earlier ones still run. Launches take turns here, so each 16 bytes of
// memory remember the last launches that read and wrote them, and what a kernel touches before its
// `wait_for_previous_grid` is held against those. That wait ends only when no thread can move without it.
#include <array>
#include <unordered_map>
#include <utility>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

constexpr u64 page_pieces = 256;

struct last_launches {
  u32 reader = 0;
  u32 writer = 0;
};

using page = std::array<last_launches, page_pieces>;

u32 launches = 0;  // so far: the number of the running one
bool has_waited = false;
bool holds_next_back = false;  // until the earlier launches have ended

/// The first launch that may still run when this thread's next starts. 0 stands for any of the caller's own kernels.
thread_local u32 first_unfinished = 0;

last_launches& record_of(u64 piece) {
  static auto& pages = *new std::unordered_map<u64, page>;
  static std::pair<u64, page*> recent[1024];
  const u64 number = piece / page_pieces;
  auto& [known, found] = recent[number % std::size(recent)];
  if (found == nullptr || known != number) known = number, found = &pages[number];
  return (*found)[piece % page_pieces];
}

bool may_be_running(u32 launch) { return launch >= first_unfinished && launch != launches; }

void check_early(const char* what, const void* start, const last_launches& last, access kind) {
  const bool is_written = may_be_running(last.writer);
  if (!(is_written || (kind == access::write && may_be_running(last.reader))) || !is_allocated(start)) return;
  fault("%s before wait_for_previous_grid races with %s", what,
        first_unfinished == 0 ? "the caller's last kernel"
        : is_written          ? "an earlier launch's store"
                              : "an earlier launch's load");
}

}  // namespace

void note_global_access(const void* start, std::size_t bytes, access kind) {
  if (bytes == 0) return;
  const auto address = reinterpret_cast<u64>(start);
  const bool is_early = running->in_block->in_cluster->is_early;
  for (u64 piece = address / piece_bytes; piece * piece_bytes < address + bytes; ++piece) {
    last_launches& last = record_of(piece);
    if (is_early) check_early(kind == access::read ? "a load" : "a store", start, last, kind);
    (kind == access::read ? last.reader : last.writer) = launches;
  }
}

void note_hoistable_load(const void* start) {
  if (!current_launch->overlapped) return;
  check_early("a __ldg, which may move", start, record_of(reinterpret_cast<u64>(start) / piece_bytes), access::read);
}

void wait_for_previous_grid() {
  cluster& group = *running->in_block->in_cluster;
  if (group.is_early) sleep_on(group.awaiting_previous_grid, "the previous grid");
}

void end_previous_grid(cluster& group) {
  if (group.awaiting_previous_grid.empty()) return;
  group.is_early = false;
  has_waited = true;
  wake(group.awaiting_previous_grid);
  note_progress();
}

void let_next_grid_start() { let_next_grid_start(*running->in_block); }

void let_next_grid_start(block& owner) {
  if (!std::exchange(owner.lets_next_start, true) && !owner.in_cluster->is_early) holds_next_back = true;
}

void begin_launch() {
  ++launches;
  has_waited = holds_next_back = false;
}

void end_launch() {
  if (current_launch->overlapped && !has_waited)
    fault("an overlapped launch ends without wait_for_previous_grid, so waiting for it says nothing of earlier ones");
  if (holds_next_back) first_unfinished = launches;
}

void end_all_launches() { first_unfinished = launches + 1; }
void expect_callers_kernel() { first_unfinished = 0; }

}  // namespace emulator
