// The options of `splice`.
#pragma once

#include <string>
#include <vector>

#include "splice/scorer.hpp"

namespace splice_tool {

struct command_line {
  std::string model_path;
  std::string fasta_path;
  scorer_options scoring;
  int chunk = 1 << 20;
  std::string help;  ///< The text to print in place of a run, if it was asked for.
};

/// Throws an `example::error` that names the option.
command_line parse_command_line(const std::vector<std::string>& arguments);

}  // namespace splice_tool
