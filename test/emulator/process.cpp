#include "emulator/process.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

namespace emulator {
namespace {

template <class T>
T checked(T returned, const char* call) {
  if (returned == -1) throw std::system_error(errno, std::generic_category(), call);
  return returned;
}

double seconds_of(timeval time) { return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec); }

/// An exception must not unwind into the parent's code.
[[noreturn]] void be_child(const std::function<void()>& work, int output) noexcept {
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  work();
  std::fflush(stdout);
  _exit(0);
}

}  // namespace

process_result run_in_process(const std::function<void()>& work) {
  int ends[2];
  checked(pipe(ends), "pipe");
  std::fflush(stdout);
  const pid_t child = checked(fork(), "fork");
  if (child == 0) be_child(work, ends[1]);
  close(ends[1]);
  std::string output;
  char piece[4096];
  while (const ssize_t bytes = checked(read(ends[0], piece, sizeof piece), "read")) output.append(piece, bytes);
  close(ends[0]);
  int status = 0;
  rusage used{};
  checked(wait4(child, &status, 0, &used), "wait4");
  return {status == 0, output, seconds_of(used.ru_utime) + seconds_of(used.ru_stime)};
}

}  // namespace emulator
