#include "emulator/fiber.hpp"

#include <sys/mman.h>

#include <utility>

#include "emulator/machine.hpp"

// Saves the callee-saved registers of x86-64 on this stack, and takes them from another. `swapcontext` would also make
// a system call, and a warp's instruction takes 32 switches.
extern "C" void emulator_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl emulator_switch
emulator_switch:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int saved_registers = 6;

std::vector<char*> free_stacks;  // by their tops

char* take_stack() {
  if (!free_stacks.empty()) {
    char* top = free_stacks.back();
    free_stacks.pop_back();
    return top;
  }
  void* memory = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fault("there is no memory for another thread's stack");
  constexpr u64 page_fault_units = 4000;
  charge(page_fault_units);
  constexpr int stagger_bytes = 320;  // keeps the lanes' frames out of each other's cache sets
  static int made = 0;
  return static_cast<char*>(memory) + stack_bytes - made++ % warp_size * stagger_bytes;
}

}  // namespace

void fiber::start(void (*entry)()) {
  stack_ = take_stack();
  auto** top = reinterpret_cast<void**>(stack_);
  *--top = nullptr;  // the return address at which a stack trace ends
  *--top = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(top - saved_registers);
}

void fiber::hand_over(fiber& heir) { heir.stack_ = std::exchange(stack_, nullptr); }
void fiber::end() { free_stacks.push_back(std::exchange(stack_, nullptr)); }
void fiber::switch_to(const fiber& next) { emulator_switch(&stack_pointer_, next.stack_pointer_); }

}  // namespace emulator
