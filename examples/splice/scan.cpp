#include "splice/scan.hpp"

#include <algorithm>
#include <deque>
#include <tuple>

namespace splice_tool {
namespace {

/// Positions count along the records laid end to end.
class scanner {
 public:
  scanner(std::size_t reach, std::size_t chunk, const window_scorer& score, const scan_callbacks& callbacks)
      : reach_(reach),
        capacity_(chunk + 2 * reach),
        score_(score),
        callbacks_(callbacks),
        window_(reach, base::unknown) {}

  void add_record(fasta_reader& reader) {
    ++totals_.records;
    records_.push_back({reader.name(), end(), end()});
    while (reader.read(window_, capacity_ - window_.size()) > 0) {
      records_.back().end = end();
      if (window_.size() == capacity_) flush();
    }
    for (std::size_t gap = 0; gap < reach_; ++gap) {
      window_.push_back(base::unknown);
      if (window_.size() == capacity_) flush();
    }
  }

  scan_totals finish() {
    if (window_.size() > 2 * reach_) flush();
    return totals_;
  }

 private:
  struct record {
    std::string name;
    long long begin;
    long long end;
  };

  long long end() const { return start_ + static_cast<long long>(window_.size()); }

  /// Scores the window, reports its middle, and keeps the bases that the next one needs.
  void flush() {
    const auto reach = static_cast<long long>(reach_);
    std::vector<hit> hits = score_(window_);
    std::sort(hits.begin(), hits.end(), [](const hit& a, const hit& b) {
      return std::tie(a.position, a.is_reverse, a.is_donor) < std::tie(b.position, b.is_reverse, b.is_donor);
    });
    auto next = hits.begin();
    for (const record& each : records_) {
      const long long first = std::max(each.begin, start_ + reach);
      const long long last = std::min(each.end, end() - reach);
      for (; next != hits.end() && start_ + next->position < last; ++next) {
        if (start_ + next->position < first) continue;
        callbacks_.on_site(each.name, start_ + next->position - each.begin + 1, *next);
        ++totals_.sites;
      }
      totals_.bases += std::max(last - first, 0LL);
    }
    callbacks_.on_progress(totals_.bases);

    // The last record may still be growing.
    while (records_.size() > 1 && records_.front().end <= end() - reach) records_.pop_front();
    start_ = end() - 2 * reach;
    window_.erase(window_.begin(), window_.end() - 2 * reach);
  }

  std::size_t reach_;
  std::size_t capacity_;
  const window_scorer& score_;
  const scan_callbacks& callbacks_;
  std::vector<base> window_;
  long long start_ = 0;         // of the window
  std::deque<record> records_;  // those not yet reported to their end
  scan_totals totals_;
};

}  // namespace

scan_totals scan(fasta_reader& reader, std::size_t reach, std::size_t chunk, const window_scorer& score,
                 const scan_callbacks& callbacks) {
  scanner windows(reach, chunk, score, callbacks);
  while (reader.next_record()) windows.add_record(reader);
  return windows.finish();
}

}  // namespace splice_tool
