// Streams never overlap on the emulated card, so there is no work beside a call. The seed varies its timing instead.
#include "support/background_load.hpp"

support::background_load::background_load() {
  for (std::future<void>& worker : workers_) worker = std::async(std::launch::deferred, [] {});
}
