// The cards, their errors, and the libraries that come with them.
#include <sstream>
#include <stdexcept>
#include <utility>

#include "emulator/runtime/runtime.hpp"

namespace emulator {

run_settings settings;
std::mutex runtime_mutex;

namespace {

constexpr card models[] = {{"h100", 9, 0, 132, 2048, 227 << 10, 50 << 20, std::size_t{80} << 30, 16},
                           {"b200", 10, 0, 148, 2048, 227 << 10, 126 << 20, std::size_t{180} << 30, 16},
                           {"rtx5090", 12, 0, 170, 1536, 99 << 10, 96 << 20, std::size_t{32} << 30, 8},
                           {"rtx4090", 8, 9, 128, 1536, 99 << 10, 72 << 20, std::size_t{24} << 30}};

thread_local cudaError_t last_error = cudaSuccess;
thread_local int chosen_ordinal = -1;

bool exists(int ordinal) { return ordinal >= 0 && ordinal < static_cast<int>(settings.cards.size()); }

card parse_card(const std::string& text) {
  const std::size_t colon = text.find(':');
  for (card model : models) {
    if (text.substr(0, colon) != model.name) continue;
    if (colon == std::string::npos) return model;
    std::istringstream count(text.substr(colon + 1));
    if (count >> model.multiprocessors && count.eof() && model.multiprocessors > 0) return model;
  }
  throw std::invalid_argument("there is no card \"" + text + "\"; expected h100, b200, rtx5090 or rtx4090");
}

}  // namespace

std::vector<card> parse_cards(const std::string& list) {
  std::vector<card> cards;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) cards.push_back(parse_card(item));
  return cards;
}

int current_ordinal() { return exists(chosen_ordinal) ? chosen_ordinal : static_cast<int>(settings.cards.size()) - 1; }
cudaError_t failed(cudaError_t error) { return last_error = error; }

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = error == cudaErrorMemoryAllocation ? "out of memory" : "cudaError_t " + std::to_string(error);
  return text.c_str();
}

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, settings.cards.size()); }
cudaError_t cudaGetDevice(int* ordinal) { return answer(ordinal, current_ordinal()); }

cudaError_t cudaSetDevice(int ordinal) {
  return exists(ordinal) ? answer(&chosen_ordinal, ordinal) : failed(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  if (!exists(ordinal)) return failed(cudaErrorInvalidDevice);
  const card& device = settings.cards[ordinal];
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, device.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, device.minor);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, device.multiprocessors);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return answer(value, device.threads_per_multiprocessor);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, device.shared_bytes);
    case cudaDevAttrL2CacheSize:
      return answer(value, device.l2_bytes);
    case cudaDevAttrClusterLaunch:
      return answer(value, device.has_sm90());
    default:
      fault("device attribute %d is not emulated", attribute);
  }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

/// The linker sends the library's search for cuFFT here: the real one cannot reach this card's memory.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __wrap_dlopen(const char* /*file*/, int /*mode*/) { return nullptr; }
