// A second GPU for machines that have one: the linker routes two of the runtime's queries through this file.
#include "support/testing.hpp"

namespace {

struct pretence {
  bool other_is_current = false;
  bool tensors_are_on_other = false;
};

thread_local pretence pretending;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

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

void support::require_device_checks(const std::function<tw::status()>& valid_call) {
  const auto require_refusal = [&](pretence how, const char* cause) {
    pretending = how;
    const tw::status outcome = valid_call();
    pretending = {};
    REQUIRE_ERROR(outcome, cause);
    REQUIRE(outcome.code() == tw::errc::wrong_device);
  };
  require_refusal({true, false}, "the current device is 1; the operator was created on device 0");
  require_refusal({false, true}, " is on device 1; the operator is on device 0");
}
