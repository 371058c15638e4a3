// Reads safetensors files. Every fault throws an `example::error` that names the file, the place and the cause.
#pragma once

#include <tileweld/core/layers.cuh>

#include <map>
#include <string>
#include <vector>

#include "common/error.hpp"

namespace example {

class safetensors {
 public:
  /// Reads and checks the header. A tensor is read when it is first asked for.
  explicit safetensors(std::string path);

  const std::string& path() const { return path_; }
  bool has(const std::string& name) const { return entries_.count(name) != 0; }
  const std::string& metadata(const std::string& key) const;

  /// A dense host view, valid as long as this object.
  template <int Rank>
  tileweld::any_view<Rank> tensor(const std::string& name) const {
    const entry& found = load(name, Rank);
    tileweld::index_t extents[Rank];
    tileweld::index_t strides[Rank];
    tileweld::index_t step = 1;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      extents[axis] = found.shape[static_cast<std::size_t>(axis)];
      strides[axis] = step;
      step *= extents[axis];
    }
    return {found.bytes.data(), type_of(name), extents, strides};
  }

  /// `name`.weight, and `name`.bias if the file has it.
  tileweld::linear_weights linear(const std::string& name) const {
    return {tensor<2>(name + ".weight"), has(name + ".bias") ? tensor<1>(name + ".bias") : tileweld::any_view<1>()};
  }

  /// Throws with the file's name in front.
  [[noreturn]] void fail(const std::string& what) const;

 private:
  struct entry {
    std::string type;
    std::vector<tileweld::index_t> shape;
    std::size_t begin = 0;  // in the file
    std::size_t end = 0;
    mutable std::vector<char> bytes;
  };

  void parse_header(const std::string& text, std::size_t data_start, std::size_t file_size);
  void check_apart() const;
  tileweld::element_type type_of(const std::string& name) const;
  const entry& load(const std::string& name, int rank) const;

  std::string path_;
  std::map<std::string, entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace example
