// Counts what a thread takes from the heap through `new`.
#pragma once

namespace support {

int heap_allocations();

/// The emulator's runtime allocates under this, since the real one's memory is not the library's either.
class uncounted_heap {
 public:
  uncounted_heap();
  uncounted_heap(const uncounted_heap&) = delete;
  uncounted_heap& operator=(const uncounted_heap&) = delete;
  ~uncounted_heap();

 private:
  int before_;
};

}  // namespace support
