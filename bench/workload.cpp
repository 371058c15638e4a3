#include "workload.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

namespace bench {
namespace {

constexpr std::size_t column_count = 4;

/// The first columns of a line, without the quotes and spaces around them.
std::vector<std::string> leading_columns(const std::string& line) {
  constexpr const char* wrapping = " \t\r\"";
  std::vector<std::string> columns(column_count);
  std::istringstream fields(line);
  for (std::string& column : columns) {
    std::getline(fields, column, ',');
    column.erase(column.find_last_not_of(wrapping) + 1);
    column.erase(0, column.find_first_not_of(wrapping));
  }
  return columns;
}

workload parse_row(const std::vector<std::string>& columns) {
  workload row{columns[0], columns[1], columns[2], {}};
  if (row.name.empty()) throw std::runtime_error("the name is empty");
  if (row.precision != "fp32" && row.precision != "tf32" && row.precision != "fp16" && row.precision != "bf16") {
    throw std::runtime_error("the precision is '" + row.precision + "'; expected fp32, tf32, fp16 or bf16");
  }
  std::istringstream sizes(columns[3]);
  for (std::string item; sizes >> item;) {
    const std::size_t equals = std::min(item.find('='), item.size() - 1);
    const char* end = item.data() + item.size();
    tileweld::index_t value = -1;
    if (std::from_chars(item.data() + equals + 1, end, value).ptr != end || value < 0) {
      throw std::runtime_error("the shape has '" + item + "'; expected a name and a size, such as B=16");
    }
    row.shape[item.substr(0, equals)] = value;
  }
  return row;
}

}  // namespace

tileweld::index_t workload::size(const std::string& key) const {
  if (shape.count(key) == 0) throw std::runtime_error("the shape of " + name + " has no " + key);
  return shape.at(key);
}

tileweld::index_t workload::size(const std::string& key, tileweld::index_t otherwise) const {
  return shape.count(key) == 0 ? otherwise : shape.at(key);
}

std::vector<workload> read_workloads(std::istream& csv, const std::string& source) {
  const std::vector<std::string> header{"name", "operator", "precision", "shape"};
  const std::string byte_order_mark = "\xef\xbb\xbf";
  std::vector<workload> rows;
  bool seen_header = false;
  int number = 0;
  for (std::string line; std::getline(csv, line);) {
    if (++number == 1 && line.rfind(byte_order_mark, 0) == 0) line.erase(0, byte_order_mark.size());
    const std::vector<std::string> columns = leading_columns(line);
    if (columns == std::vector<std::string>(column_count)) continue;
    try {
      if (columns == header) {
        seen_header = true;
      } else if (seen_header) {
        rows.push_back(parse_row(columns));
      } else {
        throw std::runtime_error("expected a header that starts with name,operator,precision,shape");
      }
    } catch (const std::runtime_error& fault) {
      throw std::runtime_error(source + ", line " + std::to_string(number) + ": " + fault.what());
    }
  }
  if (rows.empty()) throw std::runtime_error(source + " has no workloads");
  return rows;
}

}  // namespace bench
