// Writes sites as tab-separated lines.
#pragma once

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>

#include "common/error.hpp"
#include "splice/scan.hpp"

namespace splice_tool {

class site_writer {
 public:
  /// With `hold`, the lines wait in a temporary file, and only `finish` passes them on.
  site_writer(std::FILE* output, bool with_strand, bool hold)
      : output_(output), held_(hold ? std::tmpfile() : nullptr, std::fclose), with_strand_(with_strand) {
    check(!hold || held_);
  }

  void write(const std::string& record, long long position, const hit& found) {
    const char* strand = !with_strand_ ? "" : found.is_reverse ? "\t-" : "\t+";
    check(std::fprintf(held_ ? held_.get() : output_, "%s\t%lld\t%s\t%.6f%s\n", record.c_str(), position,
                       found.is_donor ? "donor" : "acceptor", static_cast<double>(found.probability), strand) > 0);
  }

  void flush() { check(std::fflush(output_) == 0); }

  void finish() {
    if (held_) {
      check(std::fseek(held_.get(), 0, SEEK_SET) == 0);
      char piece[BUFSIZ];
      while (const std::size_t count = std::fread(piece, 1, sizeof piece, held_.get())) {
        check(std::fwrite(piece, 1, count, output_) == count);
      }
      check(std::ferror(held_.get()) == 0);
    }
    flush();
  }

 private:
  static void check(bool done) {
    if (!done) throw example::error(std::string("cannot write the sites: ") + std::strerror(errno));
  }

  std::FILE* output_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> held_;
  bool with_strand_;
};

}  // namespace splice_tool
