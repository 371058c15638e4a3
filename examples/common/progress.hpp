// A progress bar on standard error. It appears once the work has taken a second.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace example {

class progress_bar {
 public:
  /// A total of 0 means that it is not known.
  explicit progress_bar(long long total) : total_(total) {}

  double seconds() const { return std::chrono::duration<double>(clock::now() - start_).count(); }

  /// Beside the bar stands `figure`, in the `printf` format `label`.
  void update(long long done, const char* label, double figure) {
    constexpr std::size_t width = 30;
    constexpr double terminal_period = 0.1;
    constexpr double log_period = 10;
    if (seconds() < next_draw_) return;
    next_draw_ = seconds() + (on_terminal_ ? terminal_period : log_period);
    clear();
    if (total_ > 0) {
      const double share = static_cast<double>(done) / static_cast<double>(total_);
      std::string bar(static_cast<std::size_t>(share * width), '#');
      bar.resize(width, '.');
      std::fprintf(stderr, "[%s] %3.0f%%  ", bar.c_str(), 100 * share);
    }
    std::fprintf(stderr, label, figure);
    if (!on_terminal_) std::fputc('\n', stderr);
    drawn_ = on_terminal_;
  }

  /// Frees the line for other output.
  void clear() {
    if (drawn_) std::fputs("\r\033[K", stderr);
    drawn_ = false;
  }

 private:
  using clock = std::chrono::steady_clock;

  long long total_;
  clock::time_point start_ = clock::now();
  double next_draw_ = 1;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool drawn_ = false;
};

}  // namespace example
