// One thread's asynchronous work of one kind, in the order of issue and in committed groups.
#pragma once

#include <cstddef>
#include <vector>

namespace emulator {

/// Places in the queue count from the first work that was ever pushed.
template <class Work>
class group_queue {
 public:
  void push(Work work) { waiting_.push_back(std::move(work)); }
  void commit() { group_ends_.push_back(issued()); }
  std::size_t issued() const { return done_ + waiting_.size(); }
  bool empty() const { return waiting_.empty(); }

  /// Where the work ends that is not in the last `pending` groups.
  std::size_t due(std::size_t pending) const {
    return pending < group_ends_.size() ? group_ends_.rbegin()[pending] : 0;
  }

  /// How much of the work before `end` is still to do.
  std::size_t left(std::size_t end) const { return end > done_ ? end - done_ : 0; }

  /// Counts from the first work that is still to do.
  const Work& operator[](std::size_t i) const { return waiting_[i]; }

  void drop(std::size_t count) {
    waiting_.erase(waiting_.begin(), waiting_.begin() + count);
    done_ += count;
  }

  void finish(std::size_t end) {
    for (std::size_t i = 0; i < left(end); ++i) waiting_[i]();
    drop(left(end));
  }

 private:
  std::vector<Work> waiting_;
  std::vector<std::size_t> group_ends_;
  std::size_t done_ = 0;
};

}  // namespace emulator
