#include "common/safetensors.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <tuple>

namespace example {

using tileweld::element_type;

safetensors::safetensors(std::string path) : path_(std::move(path)) {
  std::error_code problem;
  const std::size_t size = std::filesystem::file_size(path_, problem);
  std::ifstream file(path_, std::ios::binary);
  if (problem || !file) fail("cannot be read: " + (problem ? problem.message() : "it does not open"));

  // Eight bytes give the header's length, least significant first.
  unsigned char prefix[8] = {};
  if (!file.read(reinterpret_cast<char*>(prefix), sizeof prefix)) {
    fail("ends after " + std::to_string(size) + " bytes, inside the header's length; the file is truncated");
  }
  std::size_t length = 0;
  for (int byte = 7; byte >= 0; --byte) length = length << 8 | prefix[byte];
  constexpr std::size_t longest_header = 100'000'000;  // the format's own limit
  if (length > longest_header) fail("bytes 0 to 7 are not the length of a header; this is not a safetensors file");
  if (length > size - sizeof prefix) {
    fail("ends at byte " + std::to_string(size) + ", inside a header of " + std::to_string(length) +
         " bytes; the file is truncated");
  }
  std::string text(length, '\0');
  file.read(text.data(), static_cast<std::streamsize>(length));
  parse_header(text, sizeof prefix + length, size);
  check_apart();
}

void safetensors::parse_header(const std::string& text, std::size_t data_start, std::size_t file_size) {
  std::string place = "the header";
  try {
    const nlohmann::json header = nlohmann::json::parse(text);
    if (!header.is_object()) fail("the header is not a JSON object");
    for (const auto& [name, value] : header.items()) {
      place = "the header's entry '" + name + "'";
      if (name == "__metadata__") {
        if (!value.is_null()) value.get_to(metadata_);
        continue;
      }
      const auto [begin, end] = value.at("data_offsets").get<std::pair<std::size_t, std::size_t>>();
      if (begin > end) fail(place + " ends before it begins");
      if (end > file_size - data_start) {
        fail("ends at byte " + std::to_string(file_size) + ", before the end of tensor '" + name + "' at byte " +
             std::to_string(data_start + end) + "; the file is truncated");
      }
      entry& added = entries_[name];
      value.at("dtype").get_to(added.type);
      value.at("shape").get_to(added.shape);
      added.begin = data_start + begin;
      added.end = data_start + end;
    }
  } catch (const nlohmann::json::exception& problem) {
    fail(place + " is malformed: " + problem.what());
  }
}

void safetensors::check_apart() const {
  std::vector<std::tuple<std::size_t, std::size_t, std::string>> spans;
  for (const auto& [name, each] : entries_) {
    if (each.begin < each.end) spans.emplace_back(each.begin, each.end, name);
  }
  std::sort(spans.begin(), spans.end());
  const auto first = std::adjacent_find(spans.begin(), spans.end(),
                                        [](const auto& a, const auto& b) { return std::get<0>(b) < std::get<1>(a); });
  if (first == spans.end()) return;
  const auto& [begin, end, name] = first[1];
  fail("tensors '" + std::get<2>(*first) + "' and '" + name + "' overlap at byte " + std::to_string(begin));
}

void safetensors::fail(const std::string& what) const { throw error(path_ + ": " + what); }

const std::string& safetensors::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) fail("the metadata has no '" + key + "'");
  return found->second;
}

element_type safetensors::type_of(const std::string& name) const {
  constexpr std::pair<const char*, element_type> known[] = {
      {"F32", element_type::float32},  {"F16", element_type::float16}, {"BF16", element_type::bfloat16},
      {"F64", element_type::float64},  {"I32", element_type::int32},   {"I64", element_type::int64},
      {"BOOL", element_type::boolean}, {"U8", element_type::uint8}};
  const std::string& written = entries_.at(name).type;
  for (const auto& [text, type] : known) {
    if (written == text) return type;
  }
  fail("tensor '" + name + "' holds " + written + "; expected F32, F16, BF16, F64, I32, I64, BOOL or U8");
}

const safetensors::entry& safetensors::load(const std::string& name, int rank) const {
  if (!has(name)) fail("there is no tensor '" + name + "'");
  const entry& found = entries_.at(name);
  if (static_cast<int>(found.shape.size()) != rank) {
    fail("tensor '" + name + "' has " + std::to_string(found.shape.size()) + " axes; expected " + std::to_string(rank));
  }
  const std::size_t stored = found.end - found.begin;
  double needed = tileweld::size_of(type_of(name));  // in double, which cannot overflow
  for (const tileweld::index_t extent : found.shape) {
    if (extent < 0) fail("tensor '" + name + "' has a negative extent");
    needed *= static_cast<double>(extent);
  }
  if (needed != static_cast<double>(stored)) {
    fail("tensor '" + name + "' has " + std::to_string(stored) + " bytes, which its shape and type do not fill");
  }
  if (found.bytes.size() != stored) {
    std::vector<char> bytes(stored);
    std::ifstream file(path_, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(found.begin));
    if (!file.read(bytes.data(), static_cast<std::streamsize>(stored))) fail("tensor '" + name + "' cannot be read");
    found.bytes = std::move(bytes);
  }
  return found;
}

}  // namespace example
