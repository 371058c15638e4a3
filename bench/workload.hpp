// One row of a workloads file: what to time, in which precision, at which sizes.
#pragma once

#include <tileweld/core/options.cuh>

#include <iosfwd>
#include <map>
#include <string>
#include <vector>

namespace bench {

struct workload {
  std::string name;
  std::string operation;
  std::string precision;  // fp32, tf32, fp16 or bf16
  std::map<std::string, tileweld::index_t> shape;
  bool is_portable = false;

  /// Throws if the row has no such size.
  tileweld::index_t size(const std::string& key) const;
  tileweld::index_t size(const std::string& key, tileweld::index_t otherwise) const;

  /// Whether it times a whole training step.
  bool trains() const { return name.rfind("train_", 0) == 0; }

  /// For `common_options::precision`. A name that ends in `_fast` opts in to reduced arithmetic for 16-bit data too.
  tileweld::precision mode() const {
    const std::string suffix = "_fast";
    const bool is_fast = name.size() > suffix.size() && name.substr(name.size() - suffix.size()) == suffix;
    return precision == "tf32" || is_fast ? tileweld::precision::tf32 : tileweld::precision::fp32;
  }

  void configure(tileweld::common_options& options) const {
    options.precision = mode();
    options.force_portable = is_portable;
  }
};

/// Reads a CSV whose first columns are name,operator,precision,shape. A fault throws, naming `source` and the line.
std::vector<workload> read_workloads(std::istream& csv, const std::string& source);

}  // namespace bench
