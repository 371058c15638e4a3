#include "splice/fasta.hpp"

#include <array>
#include <cstdio>
#include <optional>
#include <string_view>

#include "common/error.hpp"

namespace splice_tool {
namespace {

constexpr int end_of_input = std::char_traits<char>::eof();
constexpr int ascii_count = 128;
constexpr const char* formats_read = "; splice reads FASTA, plain or compressed with gzip or bgzip";

bool is_line_end(int character) { return character == '\n' || character == '\r' || character == end_of_input; }
bool is_blank(int character) { return character == ' ' || character == '\t'; }
bool is_digit(int character) { return character >= '0' && character <= '9'; }

std::optional<base> base_of(int character) {
  static const auto table = [] {
    std::array<std::optional<base>, ascii_count> codes;
    const auto assign = [&](std::string_view letters, base code) {
      for (const char letter : letters) codes[letter] = codes[letter - 'A' + 'a'] = code;
    };
    assign("A", base::a);
    assign("C", base::c);
    assign("G", base::g);
    assign("TU", base::t);
    assign("NXRYSWKMBDHV", base::unknown);
    return codes;
  }();
  return character >= 0 && character < ascii_count ? table[character] : std::nullopt;
}

std::string shown(int character) {
  char text[32];
  const bool printable = character > ' ' && character < ascii_count - 1;
  std::snprintf(text, sizeof text, printable ? "'%c'" : "the character 0x%02x", character);
  return is_digit(character) ? std::string("the digit ") + text + ", as in numbered lines" : text;
}

/// For the message alone: what a file that starts this way is.
std::string what_starts_with(const std::u32string& start) {
  constexpr std::pair<std::u32string_view, const char*> formats[] = {{U"PK\3\4", "a zip archive"},
                                                                     {U"BZh", "bzip2 data"},
                                                                     {U"\3757zXZ", "xz data"},
                                                                     {U"(\265/\375", "zstd data"},
                                                                     {U"\37\213", "damaged or nested gzip data"},
                                                                     {U"@", "'@', as in FASTQ or SAM"},
                                                                     {U"LOCUS", "a GenBank record"}};
  for (const auto& [signature, format] : formats) {
    if (start.compare(0, signature.size(), signature) == 0) return format;
  }
  return shown(static_cast<int>(start[0]));
}

}  // namespace

fasta_reader::fasta_reader(std::streambuf& input, std::string source) : input_(&input), source_(std::move(source)) {
  advance();
  const int second = input_->sgetc();
  if ((current_ == 0xff && second == 0xfe) || (current_ == 0xfe && second == 0xff)) {
    encoding_ = current_ == 0xff ? encoding::utf16_little : encoding::utf16_big;
    input_->sbumpc();
    column_ = 0;
    advance();
  }
  skip_filler();
  if (current_ == end_of_input) fail(std::string("found no record") + formats_read);
  if (current_ != '>') fail_on_start();
}

int fasta_reader::next_unit() {
  const int first = input_->sbumpc();
  if (encoding_ == encoding::bytes || first == end_of_input) return first;
  const int second = input_->sbumpc();
  if (second == end_of_input) fail("the file ends inside a UTF-16 character; it is truncated");
  return encoding_ == encoding::utf16_little ? second << 8 | first : first << 8 | second;
}

void fasta_reader::advance() {
  const int previous = current_;
  current_ = next_unit();
  ++column_;
  if (previous == '\n' || (previous == '\r' && current_ != '\n')) {
    ++line_;
    column_ = 1;
    line_has_bases_ = false;
  }
}

void fasta_reader::skip_line() {
  while (!is_line_end(current_)) advance();
}

// Moves to the next base, header or fault.
void fasta_reader::skip_filler() {
  while (current_ != end_of_input) {
    if (is_blank(current_) || is_line_end(current_)) {
      advance();
    } else if (current_ == ';' && !line_has_bases_) {
      skip_line();
    } else if (current_ == 0xef && column_ == 1) {
      // A UTF-8 byte-order mark. Files that were joined have one before each part.
      if (next_unit() != 0xbb || next_unit() != 0xbf) fail("found a broken byte-order mark");
      column_ = 0;
      advance();
    } else {
      return;
    }
  }
}

bool fasta_reader::next_record() {
  constexpr std::size_t piece = 1 << 16;
  for (std::vector<base> rest; read(rest, piece) == piece;) rest.clear();
  if (current_ == end_of_input) return false;

  advance();
  while (is_blank(current_)) advance();
  const long long name_column = column_;
  name_.clear();
  for (; !is_blank(current_) && !is_line_end(current_); advance()) {
    if (current_ < ' ' || (encoding_ != encoding::bytes && current_ >= ascii_count)) {
      fail(shown(current_) + " cannot be part of a record's name; save the file as UTF-8 text");
    }
    name_.push_back(static_cast<char>(current_));
  }
  if (name_.empty()) fail("the header has no name");
  if (const auto [first, is_new] = header_lines_.emplace(name_, line_); !is_new) {
    column_ = name_column;
    fail("the record on line " + std::to_string(first->second) + " is named " + name_ +
         " too; each header needs a first word of its own");
  }
  skip_line();
  return true;
}

std::size_t fasta_reader::read(std::vector<base>& bases, std::size_t most) {
  std::size_t count = 0;
  while (count < most) {
    if (const std::optional<base> code = base_of(current_)) {
      bases.push_back(*code);
      ++count;
      line_has_bases_ = true;
      advance();
      continue;
    }
    skip_filler();
    if (current_ == end_of_input || (current_ == '>' && !line_has_bases_)) break;
    if (current_ == '>') fail("a header must start its own line");
    if (!base_of(current_)) {
      fail("expected a nucleotide code in record " + name_ + ", but found " + shown(current_) + formats_read);
    }
  }
  return count;
}

void fasta_reader::fail_on_start() {
  constexpr std::size_t longest_signature = 5;
  std::u32string start(1, static_cast<char32_t>(current_));
  while (start.size() < longest_signature) start += static_cast<char32_t>(next_unit());
  fail("expected a header that starts with '>', but found " + what_starts_with(start) + formats_read);
}

void fasta_reader::fail(const std::string& cause) const {
  throw example::error(source_ + ", line " + std::to_string(line_) + ", column " + std::to_string(column_) + ": " +
                       cause);
}

}  // namespace splice_tool
