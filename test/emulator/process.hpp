// Runs a function in a process of its own.
#pragma once

#include <functional>
#include <string>

namespace emulator {

struct process_result {
  bool succeeded;      // the function returned, or called _exit(0)
  std::string output;  // both streams
  double seconds;      // of the CPU
};

process_result run_in_process(const std::function<void()>& work);

}  // namespace emulator
