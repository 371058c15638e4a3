// FASTA, windows, sites and flags: all on the host.
#include <catch2/matchers/catch_matchers_string.hpp>
#include <sstream>

#include "scratch_file.hpp"
#include "splice/command_line.hpp"
#include "splice/scan.hpp"
#include "splice/site_writer.hpp"
#include "support/testing.hpp"

using namespace splice_tool;
using namespace Catch::Matchers;

namespace {

/// "name=BASES " for each record, or the error.
std::string parsed(const std::string& text) {
  try {
    std::stringbuf input(text);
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

TEST_CASE("FASTA may have empty records and every IUPAC code and X") {
  CHECK(parsed(">empty\n>codes\nRYSWKMBDHVNXx\n>last") == "empty= codes=NNNNNNNNNNNNN last= ");
}

TEST_CASE("a fault in FASTA is reported with its place") {
  CHECK(parsed(">a\nACGT>b\nAC\n") == "genes.fa, line 2, column 5: a header must start its own line");
  CHECK(parsed("> \nACGT\n") == "genes.fa, line 1, column 3: the header has no name");
  CHECK(parsed(">a\nAC\n>b one\nAC\n>B\n>b two\nGT\n") ==
        "genes.fa, line 6, column 2: the record on line 3 is named b too; each header needs a first word of its own");
}

TEST_CASE("for what is not FASTA, the error says what was found, where, and what is read") {
  const auto rejects = [](const std::string& text, const std::string& place, const std::string& found) {
    CHECK_THAT(parsed(text),
               StartsWith("genes.fa, " + place + ": ") &&
                   EndsWith("found " + found + "; splice reads FASTA, plain or compressed with gzip or bgzip"));
  };
  rejects("", "line 1, column 1", "no record");
  rejects("\nACGT\n", "line 2, column 1", "'A'");
  rejects("PK\x03\x04\x14", "line 1, column 1", "a zip archive");
  rejects("BZh91AY&SY", "line 1, column 1", "bzip2 data");
  rejects(
      "\xfd"
      "7zXZ",
      "line 1, column 1", "xz data");
  rejects("\x28\xb5\x2f\xfd", "line 1, column 1", "zstd data");
  rejects("\x1f\x8b\x08", "line 1, column 1", "damaged or nested gzip data");
  rejects("@read\nACGT\n+\nIIII\n", "line 1, column 1", "'@', as in FASTQ or SAM");
  rejects("LOCUS       U01317\n", "line 1, column 1", "a GenBank record");
  rejects("     1\t>a\n     2\tACGT\n", "line 1, column 6", "the digit '1', as in numbered lines");
  rejects(">a\n  1 acgtacgtac\n 11 acgt\n", "line 2, column 3", "the digit '1', as in numbered lines");
  rejects(">a\r\nACGT\r\nAC-T\r\n", "line 3, column 3", "'-'");
  rejects(">protein\nMKXLE\n", "line 2, column 4", "'L'");
}

TEST_CASE("held sites reach the output only at the finish") {
  const bool hold = GENERATE(false, true);
  const scratch_file file("sites.tsv", "");
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> output(std::fopen(file.path().c_str(), "w"), std::fclose);
  site_writer sites(output.get(), true, hold);
  std::string expected;
  for (int position = 1; position <= 1000; ++position) {
    sites.write("gene", position, {0, true, true, 0.75F});
    expected += "gene\t" + std::to_string(position) + "\tdonor\t0.750000\t-\n";
  }
  sites.flush();
  CHECK(file.bytes() == (hold ? "" : expected));
  sites.finish();
  CHECK(file.bytes() == expected);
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
  std::stringbuf input(text);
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
  CHECK(flags.chunk == 1 << 20);
  CHECK(parse_command_line({"m", "g", "--chunk=5", "--chunk", "7"}).chunk == 7);
  CHECK_THAT(parse_command_line({"--help"}).help, ContainsSubstring("--both-strands"));

  const auto rejects = [](const std::string& option, const std::string& value) {
    CHECK_THROWS_WITH(parse_command_line({"m", "g", option, value}),
                      ContainsSubstring(option) && ContainsSubstring(value));
  };
  for (const char* value : {"0,1", "nan", "1.5", "-0.1", "50%", ""}) rejects("--threshold", value);
  for (const char* value : {"0", "-1", "1.5", "99999999999"}) rejects("--chunk", value);
  rejects("--precision", "fp8");
  rejects("--fast", "extra");
  CHECK_THROWS_WITH(parse_command_line({"m", "g", "--chunk"}), ContainsSubstring("--chunk"));
  CHECK_THROWS_WITH(parse_command_line({"m"}), ContainsSubstring("GENES"));
}
