// A second GPU, real or pretended: the linker routes two of the runtime's queries through this file.
#include "support/second_device.hpp"

#include "support/testing.hpp"

namespace {

struct pretence {
  bool other_is_current = false;
  bool tensors_are_on_other = false;
};

thread_local pretence pretending;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void require_refusal(pretence how, const std::function<tw::status()>& valid_call, const std::string& cause) {
  pretending = how;
  const tw::status outcome = valid_call();
  pretending = {};
  REQUIRE_ERROR(outcome, cause);
  REQUIRE(outcome.code() == tw::errc::wrong_device);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's --wrap fixes these names.
extern "C" {
cudaError_t __real_cudaGetDevice(int* device);
cudaError_t __real_cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer);

cudaError_t __wrap_cudaGetDevice(int* device) {
  const cudaError_t error = __real_cudaGetDevice(device);
  if (pretending.other_is_current) ++*device;
  return error;
}

cudaError_t __wrap_cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const cudaError_t error = __real_cudaPointerGetAttributes(attributes, pointer);
  if (pretending.tensors_are_on_other) ++attributes->device;
  return error;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

std::optional<int> support::other_device() {
  int count = 0;
  int current = 0;
  check_cuda(cudaGetDeviceCount(&count));
  check_cuda(cudaGetDevice(&current));
  return count > 1 ? std::optional((current + 1) % count) : std::nullopt;
}

void support::require_current_device_check(const std::function<tw::status()>& valid_call) {
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal));
  require_refusal({true, false}, valid_call,
                  "the current device is " + std::to_string(ordinal + 1) + "; the operator was created on device " +
                      std::to_string(ordinal));
  if (const std::optional<int> real = other_device()) {
    check_cuda(cudaSetDevice(*real));
    const tw::status outcome = valid_call();
    check_cuda(cudaSetDevice(ordinal));
    REQUIRE_ERROR(outcome, "the current device is " + std::to_string(*real));
  }
}

void support::require_device_checks(const std::function<tw::status()>& valid_call) {
  require_current_device_check(valid_call);
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal));
  require_refusal(
      {false, true}, valid_call,
      " is on device " + std::to_string(ordinal + 1) + "; the operator is on device " + std::to_string(ordinal));
}
