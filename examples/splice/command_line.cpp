#include "splice/command_line.hpp"

#include <CLI/CLI.hpp>
#include <sstream>

namespace splice_tool {
namespace {

constexpr int largest_chunk = 1 << 26;

/// CLI::Range lets "nan" through, and reads "0,1" as 1.
std::string fault_in_probability(const std::string& value) {
  std::istringstream text(value);
  double number = 0;
  const bool valid = text >> number && text.eof() && number >= 0 && number <= 1;
  return valid ? "" : "'" + value + "' is not a probability from 0 to 1, such as 0.25";
}

}  // namespace

command_line parse_command_line(const std::vector<std::string>& arguments) {
  command_line parsed;
  CLI::App app(
      "Prints each splice site as one tab-separated line: record, 1-based position, acceptor or donor, probability.",
      "splice");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("MODEL", parsed.model_path, "A safetensors file, as convert_openspliceai.py writes")->required();
  app.add_option("GENES", parsed.fasta_path, "FASTA: plain, gzip or bgzip; - for standard input")->required();
  app.add_option("--threshold", parsed.scoring.threshold, "The least probability to print")
      ->check(fault_in_probability);
  app.add_flag("--both-strands", parsed.scoring.both_strands,
               "Also score the reverse complement; adds a fifth column, + or -");
  app.add_option("--precision", parsed.scoring.precision, "The arithmetic")
      ->check(CLI::IsMember({"fp32", "tf32", "fp16", "bf16"}));
  app.add_option("--chunk", parsed.chunk, "Bases scored at a time, which bounds memory and changes no score")
      ->check(CLI::Range(1, largest_chunk));
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));  // CLI11 takes them from the back
  } catch (const CLI::CallForHelp&) {
    parsed.help = app.help();
  } catch (const CLI::ParseError& fault) {
    throw example::error(std::string(fault.what()) + "; see splice --help");
  }
  return parsed;
}

}  // namespace splice_tool
