// The flags of `splice`.
#pragma once

#include <string>
#include <vector>

#include "splice/scorer.hpp"

namespace splice_tool {

inline constexpr const char* usage = R"(usage: splice [OPTIONS] MODEL.safetensors GENES.fa

Prints each splice site as one tab-separated line: record, 1-based position, acceptor or donor, probability.

  --threshold P    the least probability to print (0.5)
  --both-strands   also score the reverse complement; adds a fifth column, + or -
  --precision NAME fp32 (the default), tf32, fp16 or bf16
  --chunk BASES    bases scored at a time, which bounds memory and changes no score (1048576)
  --help           this text

GENES.fa may be - for standard input.
)";

struct command_line {
  std::string model_path;
  std::string fasta_path;
  scorer_options scoring;
  std::size_t chunk = std::size_t{1} << 20;
  bool help = false;
};

/// Throws an `example::error` that names the flag.
command_line parse_command_line(const std::vector<std::string>& arguments);

}  // namespace splice_tool
