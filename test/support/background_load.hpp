// Other work for the card, under which a kernel's loads, stores and blocks take unusual times.
#pragma once

#include <atomic>
#include <future>

namespace support {

/// While it lives, one stream copies memory and another runs cuBLAS GEMMs. Work that synchronises the device waits for
/// them.
class background_load {
 public:
  background_load();
  background_load(const background_load&) = delete;
  background_load& operator=(const background_load&) = delete;
  ~background_load() { stopping_ = true; }

  /// Stops the work, and throws if any of it failed.
  void finish() {
    stopping_ = true;
    for (std::future<void>& worker : workers_) worker.get();
  }

 private:
  std::atomic<bool> stopping_ = false;
  std::future<void> workers_[2];
};

}  // namespace support
