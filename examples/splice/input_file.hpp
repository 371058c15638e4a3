// The bytes of a file or a pipe: plain, gzip or bgzip.
#pragma once

#include <zlib.h>

#include <memory>
#include <streambuf>
#include <string>
#include <vector>

namespace splice_tool {

/// A read throws an `example::error` where the compressed data is damaged or cut short.
class input_file : public std::streambuf {
 public:
  /// "-" is standard input.
  explicit input_file(const std::string& path);

  /// What messages call it.
  const std::string& name() const { return name_; }

 private:
  int_type underflow() override;
  void check_ending();
  bool takes_another_member();
  [[noreturn]] void fail_to_read() const;
  [[noreturn]] void fail(const std::string& cause) const;

  std::string name_;
  int descriptor_;  // owned by file_
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::vector<char> buffer_;
  long long bytes_read_ = 0;
  bool ended_ = false;
};

}  // namespace splice_tool
