#include "splice/command_line.hpp"

#include <sstream>

namespace splice_tool {
namespace {

constexpr long long largest_chunk = 1 << 26;

[[noreturn]] void reject(const std::string& flag, const std::string& value, const std::string& expected) {
  throw example::error(flag + " is '" + value + "'; expected " + expected);
}

template <class Number>
Number parse_number(const std::string& flag, const std::string& value, Number low, Number high,
                    const std::string& expected) {
  std::istringstream text(value);
  Number number{};
  if (!(text >> number) || !text.eof() || number < low || number > high) reject(flag, value, expected);
  return number;
}

}  // namespace

command_line parse_command_line(const std::vector<std::string>& arguments) {
  command_line parsed;
  std::vector<std::string> files;
  for (auto next = arguments.begin(); next != arguments.end(); ++next) {
    const std::size_t equals = next->find('=');
    const std::string flag = next->substr(0, equals);
    const auto value = [&] {
      if (equals != std::string::npos) return next->substr(equals + 1);
      if (++next == arguments.end()) throw example::error(flag + " needs a value");
      return *next;
    };
    if (next->size() < 2 || next->front() != '-') {
      files.push_back(*next);
    } else if (*next == "--help" || *next == "-h") {
      parsed.help = true;
      return parsed;
    } else if (*next == "--both-strands") {
      parsed.scoring.both_strands = true;
    } else if (flag == "--threshold") {
      parsed.scoring.threshold = parse_number(flag, value(), 0.0F, 1.0F, "a probability from 0 to 1");
    } else if (flag == "--chunk") {
      parsed.chunk = static_cast<std::size_t>(
          parse_number(flag, value(), 1LL, largest_chunk, "a whole number from 1 to " + std::to_string(largest_chunk)));
    } else if (flag == "--precision") {
      const std::string& name = parsed.scoring.precision = value();
      if (name != "fp32" && name != "tf32" && name != "fp16" && name != "bf16")
        reject(flag, name, "fp32, tf32, fp16 or bf16");
    } else {
      throw example::error("unknown option " + *next + "; see splice --help");
    }
  }
  if (files.size() != 2) throw example::error("expected two files, MODEL.safetensors and GENES.fa; see splice --help");
  parsed.model_path = files[0];
  parsed.fasta_path = files[1];
  return parsed;
}

}  // namespace splice_tool
