// A stack, and a place on it where execution can go on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

/// A default one stands for the host thread's own stack, or has yet to start.
inline constexpr std::size_t stack_bytes = std::size_t{256} << 10;  // a sanitizer's report is written on it too

class fiber {
 public:
  bool has_stack() const { return stack_ != nullptr; }
  /// Whether that byte is in the upper half of the stack, which is as deep as kernels go.
  bool holds(const void* byte) const {
    return reinterpret_cast<std::uintptr_t>(stack_) - reinterpret_cast<std::uintptr_t>(byte) < stack_bytes / 2;
  }

  /// The next switch to this fiber calls `entry`, which must not return.
  void start(void (*entry)());
  /// Lets a fiber that has not started go on from here, on this one's stack.
  void hand_over(fiber& heir);
  /// The fiber may still switch away, but not back.
  void end();

  /// Brings its innermost frames to the cache: a block's stacks are far more than that holds.
  void prefetch() const {
    for (int line = 0; line < 4; ++line) __builtin_prefetch(static_cast<const char*>(stack_pointer_) + 64 * line);
  }

  /// Called by the running fiber.
  void switch_to(const fiber& next);

 private:
  void* stack_pointer_ = nullptr;
  char* stack_ = nullptr;
};

}  // namespace emulator
