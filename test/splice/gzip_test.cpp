// Compressed input gives the whole text or an error, never a part of it.
#include <catch2/matchers/catch_matchers_string.hpp>

#include "scratch_file.hpp"
#include "splice/input_file.hpp"
#include "support/testing.hpp"

using Catch::Matchers::ContainsSubstring;

namespace {

// Without these zlib passes the bytes on as they are, and the FASTA reader refuses them.
constexpr std::size_t signature_bytes = 4;

std::string random_gene(std::size_t size) {
  std::mt19937 random(1);
  std::string text = ">gene\n";
  while (text.size() < size) text += "ACGT"[random() % 4];
  return text;
}

/// One gzip member. As a block of bgzip, its header has a field BC with its size less one.
std::string member(std::string text, bool is_block = false, int level = Z_DEFAULT_COMPRESSION) {
  constexpr int gzip_wrapper = 16;
  constexpr int memory_level = 8;
  std::string packed(text.size() + 1000, '\0');
  z_stream stream{};
  deflateInit2(&stream, level, Z_DEFLATED, MAX_WBITS + gzip_wrapper, memory_level, Z_DEFAULT_STRATEGY);
  Bytef field[] = {'B', 'C', 2, 0, 0, 0};
  gz_header header{};
  header.extra = field;
  header.extra_len = sizeof field;
  if (is_block) deflateSetHeader(&stream, &header);
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = static_cast<uInt>(text.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  REQUIRE(deflate(&stream, Z_FINISH) == Z_STREAM_END);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  if (is_block)
    packed.replace(16, 2, {static_cast<char>(packed.size() - 1), static_cast<char>((packed.size() - 1) >> 8)});
  return packed;
}

std::string bgzip(const std::string& text, std::size_t block) {
  std::string packed;
  for (std::size_t start = 0; start < text.size(); start += block) packed += member(text.substr(start, block), true);
  return packed + member("", true);
}

std::string text_at(const std::string& path) {
  splice_tool::input_file input(path);
  return {std::istreambuf_iterator<char>(&input), {}};
}

std::string unpacked(const std::string& bytes) { return text_at(scratch_file("genes.fa.gz", bytes).path()); }

std::string unpacked_from_pipe(const std::string& bytes) {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  const std::unique_ptr<int, void (*)(int*)> closer(ends, [](int* end) { close(*end); });
  REQUIRE(write(ends[1], bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()));
  close(ends[1]);
  return text_at("/dev/fd/" + std::to_string(ends[0]));
}

}  // namespace

TEST_CASE("plain, gzip, bgzip and joined files give the same text") {
  const std::string text = random_gene(GENERATE(10, 65535, 65536, 65537, 200000));
  CHECK(unpacked(text) == text);
  CHECK(unpacked(member(text)) == text);
  CHECK(unpacked(bgzip(text, 65280)) == text);
  CHECK(unpacked(member(text) + member(text)) == text + text);
  CHECK(unpacked(bgzip(text, 65280) + bgzip(text, 1000)) == text + text);
}

TEST_CASE("a compressed file that is cut anywhere is an error") {
  const std::string text = random_gene(3000);
  const std::string packed = GENERATE_COPY(member(text), bgzip(text, 1000));
  for (std::size_t size = signature_bytes; size < packed.size(); ++size) {
    INFO(size << " of " << packed.size() << " bytes");
    CHECK_THROWS_WITH(unpacked(packed.substr(0, size)),
                      ContainsSubstring("genes.fa.gz: ") && ContainsSubstring("gzip"));
  }
}

TEST_CASE("a whole file is read whatever its size") {
  for (std::size_t size = 8150; size < 8200; ++size) {
    const std::string text = random_gene(size);
    CHECK(unpacked(member(text, false, Z_NO_COMPRESSION)) == text);
  }
}

TEST_CASE("a cut is found where it falls just as a read is filled") {
  const std::string packed = member(random_gene(70000), false, Z_NO_COMPRESSION);
  for (std::size_t size = 65536; size < 65600; ++size) {
    CHECK_THROWS_WITH(unpacked(packed.substr(0, size)), ContainsSubstring("the file is truncated"));
  }
}

TEST_CASE("a damaged byte is an error or changes nothing") {
  const std::string text = random_gene(8000);
  const std::string packed = GENERATE_COPY(member(text), bgzip(text, 4000));
  for (std::size_t at = signature_bytes; at < packed.size(); ++at) {
    std::string damaged = packed;
    damaged[at] ^= 0x10;
    try {
      const bool is_whole = unpacked(damaged) == text;
      INFO("byte " << at);
      CHECK(is_whole);
    } catch (const example::error& fault) {
      CHECK_THAT(fault.what(), ContainsSubstring("gzip"));
    }
  }
}

TEST_CASE("plain text after gzip data is not dropped") {
  const std::string joined = member(random_gene(3000)) + random_gene(GENERATE(10, 3000));
  CHECK_THROWS_WITH(unpacked(joined), ContainsSubstring("followed by something else"));
}

TEST_CASE("a pipe is unpacked and checked too") {
  const std::string text = random_gene(3000);
  CHECK(unpacked_from_pipe(text) == text);
  CHECK(unpacked_from_pipe(bgzip(text, 1000)) == text);
  CHECK_THROWS_WITH(unpacked_from_pipe(member(text).substr(0, 500)), ContainsSubstring("truncated"));
  CHECK_THROWS_WITH(unpacked_from_pipe(member(text) + text), ContainsSubstring("followed by something else"));
}

TEST_CASE("a missing file and a folder are named, with the cause") {
  CHECK_THROWS_WITH(text_at("no/genes.fa"), "no/genes.fa: cannot be read: No such file or directory");
  CHECK_THROWS_WITH(text_at("."), ".: cannot be read: Is a directory");
}
