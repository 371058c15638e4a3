#include "support/heap.hpp"

#include <cstdlib>
#include <new>

namespace {

thread_local int allocations = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

int support::heap_allocations() { return allocations; }
support::uncounted_heap::uncounted_heap() : before_(allocations) {}
support::uncounted_heap::~uncounted_heap() { allocations = before_; }

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
