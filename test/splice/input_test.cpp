// FASTA, windows and flags: all on the host.
#include <catch2/matchers/catch_matchers_string.hpp>
#include <sstream>

#include "splice/command_line.hpp"
#include "splice/scan.hpp"
#include "support/testing.hpp"

using namespace splice_tool;

namespace {

/// "name=BASES " for each record, or the error.
std::string parsed(const std::string& text) {
  try {
    std::istringstream input(text);
    fasta_reader reader(input, "genes.fa");
    std::string records;
    while (reader.next_record()) {
      std::vector<base> bases;
      while (reader.read(bases, 3) > 0) {
      }
      records += reader.name() + '=';
      for (const base code : bases) records += "ACGTN"[static_cast<int>(code)];
      records += ' ';
    }
    return records;
  } catch (const example::error& fault) {
    return fault.what();
  }
}

std::string as_utf16(const std::string& text, bool little) {
  std::string wide = little ? "\xff\xfe" : "\xfe\xff";
  for (const char letter : text) wide += little ? std::string{letter, '\0'} : std::string{'\0', letter};
  return wide;
}

/// Stands in for the model: a score that depends on every base within the reach, and on how far away each is.
float local_score(const std::vector<base>& bases, int position, int reach) {
  int sum = 0;
  for (int at = position - reach; at <= position + reach; ++at) {
    sum =
        (sum * 5 + static_cast<int>(at < 0 || at >= static_cast<int>(bases.size()) ? base::unknown : bases[at])) % 9973;
  }
  return static_cast<float>(sum);
}

}  // namespace

TEST_CASE("FASTA gives the same records however it was saved") {
  const std::string plain = ">one first gene\nACGTAC\nGN\n>two\nTTGA\n";
  const std::string text = GENERATE_COPY(
      plain, std::string(">one\nacgtac\ngn\n>two\nttga"), std::string(">one\r\nACGTAC\r\nGN\r\n>two\r\nTTGA\r\n"),
      std::string(">one\rACGTACGN\r>two\rTTGA\r"), "\xef\xbb\xbf" + plain,
      std::string("\n\n> one\tgene \nACGT  \n\nAC GR\t\n \n; a comment\n\xef\xbb\xbf>two  \nU\nU\nG\nA\n\n"),
      as_utf16(plain, true), as_utf16(plain, false));
  CHECK(parsed(text) == "one=ACGTACGN two=TTGA ");
}

TEST_CASE("FASTA may have empty records and every IUPAC code") {
  CHECK(parsed(">empty\n>codes\nRYSWKMBDHVN\n>last") == "empty= codes=NNNNNNNNNNN last= ");
}

TEST_CASE("a fault in FASTA is reported with its place") {
  CHECK(parsed("") == "genes.fa, line 1, column 1: there is no record; expected a header that starts with '>'");
  CHECK(parsed("\nACGT\n") == "genes.fa, line 2, column 1: expected a header that starts with '>', but found 'A'");
  CHECK(parsed(">a\r\nACGT\r\nAC-T\r\n") == "genes.fa, line 3, column 3: '-' is not a nucleotide code (record a)");
  CHECK(parsed(">p\nMKLE\n") == "genes.fa, line 2, column 3: 'L' is not a nucleotide code (record p)");
  CHECK(parsed(">a\nACGT>b\nAC\n") == "genes.fa, line 2, column 5: a header must start its own line");
  CHECK(parsed("> \nACGT\n") == "genes.fa, line 1, column 3: the header has no name");
  CHECK(parsed("\x1f\x8b\x08") == "genes.fa, line 1, column 1: this is a gzip file; unpack it first");
}

TEST_CASE("windows of any size give each record the scores that it gets alone") {
  const int reach = GENERATE(0, 1, 6);
  const int chunk = GENERATE(1, 5, 12, 64, 1000);
  std::mt19937 random(reach * 1000 + chunk);
  std::string text;
  std::vector<std::tuple<std::string, long long, float>> expected;
  for (const int length : {30, 0, 1, 6, 12, 100, 0, 0, 7}) {
    const std::string name = "r" + std::to_string(random());
    std::vector<base> bases;
    text += '>' + name + '\n';
    for (int i = 0; i < length; ++i)
      text += "ACGTN"[static_cast<int>(bases.emplace_back(static_cast<base>(random() % 5)))];
    text += '\n';
    for (int i = 0; i < length; ++i) expected.emplace_back(name, i + 1, local_score(bases, i, reach));
  }

  const auto score = [&](const std::vector<base>& window) {
    REQUIRE(static_cast<int>(window.size()) <= chunk + 2 * reach);
    std::vector<hit> hits;
    for (int i = static_cast<int>(window.size()) - 1; i >= 0; --i)
      hits.push_back({i, false, false, local_score(window, i, reach)});
    return hits;
  };
  decltype(expected) reported;
  long long progress = 0;
  const scan_callbacks callbacks{[&](const std::string& record, long long position, const hit& found) {
                                   reported.emplace_back(record, position, found.probability);
                                 },
                                 [&](long long bases) { progress = bases; }};
  std::istringstream input(text);
  fasta_reader reader(input, "genes.fa");
  const scan_totals totals = scan(reader, reach, chunk, score, callbacks);
  CHECK(reported == expected);
  CHECK(totals.records == 9);
  CHECK(totals.bases == 156);
  CHECK(progress == 156);
}

TEST_CASE("flags are read in either form, and a wrong one is named") {
  const command_line flags =
      parse_command_line({"--threshold", "0.25", "m", "--precision=fp16", "-", "--both-strands"});
  CHECK(flags.model_path == "m");
  CHECK(flags.fasta_path == "-");
  CHECK(flags.scoring.threshold == 0.25F);
  CHECK(flags.scoring.precision == "fp16");
  CHECK(flags.scoring.both_strands);
  CHECK_THROWS_WITH(parse_command_line({"m", "g", "--threshold=0,5"}),
                    "--threshold is '0,5'; expected a probability from 0 to 1");
  CHECK_THROWS_WITH(parse_command_line({"m", "g", "--precision", "fp8"}),
                    "--precision is 'fp8'; expected fp32, tf32, fp16 or bf16");
  CHECK_THROWS_WITH(parse_command_line({"m", "g", "--chunk"}), "--chunk needs a value");
  CHECK_THROWS_WITH(parse_command_line({"m", "g", "--fast"}), "unknown option --fast; see splice --help");
}
