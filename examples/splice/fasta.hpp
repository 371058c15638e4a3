// Reads FASTA as a stream, so that neither a record nor a line has to fit in memory.
#pragma once

#include <cstdint>
#include <streambuf>
#include <string>
#include <unordered_map>
#include <vector>

namespace splice_tool {

/// In the order of the model's input channels. U reads as T; `unknown` is N, X or another IUPAC code.
enum class base : std::uint8_t { a, c, g, t, unknown };

/// Takes either case, any line ending and width, blank lines, spaces, `;` comments, and a byte-order mark of UTF-8 or
/// UTF-16. Anything else, and a name that two records share, throws an `example::error` with the source, the line and
/// the column.
class fasta_reader {
 public:
  fasta_reader(std::streambuf& input, std::string source);

  /// Moves past the rest of this record to the next one; false at the end of the input.
  bool next_record();

  /// The header's first word.
  const std::string& name() const { return name_; }

  /// Appends up to `most` bases of this record, and returns how many. Fewer means that the record has ended.
  std::size_t read(std::vector<base>& bases, std::size_t most);

 private:
  enum class encoding { bytes, utf16_little, utf16_big };

  int next_unit();
  void advance();
  void skip_line();
  void skip_filler();
  [[noreturn]] void fail_on_start();
  [[noreturn]] void fail(const std::string& cause) const;

  std::streambuf* input_;
  std::string source_;
  std::string name_;
  std::unordered_map<std::string, long long> header_lines_;  // by name
  encoding encoding_ = encoding::bytes;
  int current_ = 0;  // the character at line_ and column_
  long long line_ = 1;
  long long column_ = 0;
  bool line_has_bases_ = false;
};

}  // namespace splice_tool
