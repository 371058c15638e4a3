// What the lanes of a warp exchange.
#include <climits>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

void require_whole_warp(u32 mask) {
  if (mask != ~0U) fault("the mask is %#x; only whole warps are emulated", mask);
}

template <reduction Kind>
void reduce_lanes(void* const* lanes) {
  long long total = Kind == reduction::max ? LLONG_MIN : 0;
  for (int i = 0; i < warp_size; ++i) {
    if (const auto* each = static_cast<const long long*>(lanes[i])) {
      total = Kind == reduction::max ? std::max(total, *each) : total + *each;
    }
  }
  for (int i = 0; i < warp_size; ++i) {
    if (auto* each = static_cast<long long*>(lanes[i])) *each = total;
  }
}

}  // namespace

void sync_warp(u32 mask) {
  require_whole_warp(mask);
  converge("__syncwarp", [](void* const* /*lanes*/) {}, nullptr);
}

u64 shuffle(u32 mask, u64 bits, int source_lane) {
  struct exchange {
    u64 sent;
    u64 received;  // poison from a lane that has exited
    int source;
  } mine{bits, ~u64{0}, source_lane};
  const auto deliver = [](void* const* lanes) {
    for (int i = 0; i < warp_size; ++i) {
      auto* to = static_cast<exchange*>(lanes[i]);
      if (to != nullptr && lanes[to->source] != nullptr) to->received = static_cast<exchange*>(lanes[to->source])->sent;
    }
  };
  require_whole_warp(mask);
  converge("a shuffle", deliver, &mine);
  return mine.received;
}

long long reduce(u32 mask, reduction kind, long long value) {
  require_whole_warp(mask);
  converge("a warp's reduction", kind == reduction::max ? reduce_lanes<reduction::max> : reduce_lanes<reduction::sum>,
           &value);
  return value;
}

}  // namespace emulator
