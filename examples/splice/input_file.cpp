#include "splice/input_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "common/error.hpp"

namespace splice_tool {
namespace {

constexpr int piece_bytes = 1 << 16;
// What zlib has read ahead is out of `check_ending`'s sight, so it reads ahead little.
constexpr int read_ahead_bytes = 512;
constexpr int extra_field_flag = 4;  // in a gzip header; bgzip names its field BC

}  // namespace

input_file::input_file(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      descriptor_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY)),
      file_(gzdopen(descriptor_, "rb"), gzclose),
      buffer_(piece_bytes) {
  if (!file_) fail_to_read();
  gzbuffer(file_.get(), read_ahead_bytes);
}

input_file::int_type input_file::underflow() {
  if (ended_) return traits_type::eof();
  const int count = gzread(file_.get(), buffer_.data(), piece_bytes);
  int outcome = Z_OK;
  gzerror(file_.get(), &outcome);
  if (outcome == Z_ERRNO) fail_to_read();
  if (outcome != Z_OK && outcome != Z_BUF_ERROR) fail("the gzip data is corrupt");
  bytes_read_ += count;
  ended_ = count == 0;
  if (ended_ && gzdirect(file_.get()) == 0) check_ending();
  setg(buffer_.data(), buffer_.data(), buffer_.data() + count);
  return ended_ ? traits_type::eof() : traits_type::to_int_type(buffer_[0]);
}

// A gzip file is a series of members. gzread takes it for whole if it is cut between two, or if the next is not gzip.
void input_file::check_ending() {
  // A member ends in its length, and bgzip closes a file with an empty one. On a pipe, `pread` fails.
  char unread = 0;
  char header[14] = {};
  std::uint32_t last_length = 0;
  const bool has_unread = read(descriptor_, &unread, 1) > 0;
  const bool is_bgzip = pread(descriptor_, header, sizeof header, 0) > 0 && (header[3] & extra_field_flag) != 0 &&
                        std::string_view(header + 12, 2) == "BC";
  if (pread(descriptor_, &last_length, 4, lseek(descriptor_, 0, SEEK_END) - 4) != 4) last_length = 0;

  if (!takes_another_member()) fail("the gzip data ends early; the file is truncated");
  if (has_unread || last_length > bytes_read_) {
    fail("the gzip data is followed by something else; the file is corrupt, or was joined with a plain one");
  }
  if (is_bgzip && last_length != 0) {
    fail("the bgzip data lacks its closing block; the file is truncated, or was joined with a gzip one");
  }
}

// Whether the last member was whole. Z_BUF_ERROR is no answer: it is missing where a cut falls on the edge of a read,
// and zlib 1.3.2 gives it for a whole file that ends on the edge of its buffer.
bool input_file::takes_another_member() {
  int ends[2];
  if (pipe(ends) != 0) fail_to_read();
  gzFile member = gzdopen(ends[1], "wb");
  gzputc(member, '!');
  gzclose(member);
  dup2(ends[0], descriptor_);
  close(ends[0]);
  gzclearerr(file_.get());
  return gzgetc(file_.get()) == '!' && gzgetc(file_.get()) == -1;
}

void input_file::fail_to_read() const { fail(std::string("cannot be read: ") + std::strerror(errno)); }

void input_file::fail(const std::string& cause) const { throw example::error(name_ + ": " + cause); }

}  // namespace splice_tool
