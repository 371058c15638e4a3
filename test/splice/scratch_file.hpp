// A temporary file that removes itself.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

class scratch_file {
 public:
  scratch_file(const std::string& name, const std::string& bytes)
      : path_(std::filesystem::temp_directory_path() / (std::to_string(getpid()) + '-' + name)) {
    std::ofstream(path_, std::ios::binary) << bytes;
  }
  scratch_file(const scratch_file&) = delete;
  ~scratch_file() { std::remove(path_.c_str()); }

  const std::string& path() const { return path_; }

  std::string bytes() const {
    std::ifstream file(path_, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string path_;
};
