// What an operator knows of its device. Tile choice takes these facts as a value, so it runs without a GPU.
#pragma once

#include <tileweld/core/driver.cuh>
#include <tileweld/core/options.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// The shared memory that a block can have on every supported card.
inline constexpr int portable_shared_bytes = 99 * 1024;
/// The shared memory that a block can have on Hopper. `device_facts::hopper` implies all of it.
inline constexpr int hopper_shared_bytes = 227 * 1024;

/// The first PTX target with clusters.
inline constexpr int cluster_version = 90;

struct device_facts {
  int ordinal = 0;
  int multiprocessors = 0;
  int shared_bytes = portable_shared_bytes;  // for one block, under the options' limit
  int l2_bytes = 0;
  bool hopper = false;            // the card, the build and the options all allow the Hopper path
  const char* why_portable = "";  // for `description::note`, where `hopper` is false
  driver_calls driver = {};
  bool clusters = hopper;  // with bulk copies and overlapped launches: also on any card from sm_90 on
};

/// Checks the fields that all operators' options share.
inline status check_options(const common_options& options) {
  if (options.precision < precision::fp32 || options.precision > precision::bf16) {
    return fail(errc::invalid_argument, "precision is %d; expected fp32, tf32 or bf16",
                static_cast<int>(options.precision));
  }
  if (options.keep != keep::activations && options.keep != keep::nothing) {
    return fail(errc::invalid_argument, "keep is %d; expected activations or nothing", static_cast<int>(options.keep));
  }
  if (options.shared_memory_limit != 0 && options.shared_memory_limit < portable_shared_bytes) {
    return fail(errc::invalid_argument, "shared_memory_limit is %zu; expected 0, or at least %d",
                options.shared_memory_limit, portable_shared_bytes);
  }
  return {};
}

/// The facts for a stream of a green context, which has only some of the multiprocessors; nothing for any other.
/// Cooperative grids and large clusters must be planned from these.
inline result<std::optional<device_facts>> partition_of(cudaStream_t stream, device_facts device) {
  const result<int> multiprocessors = green_multiprocessors(device.driver, stream);
  TILEWELD_TRY(multiprocessors);
  device.multiprocessors = *multiprocessors;
  return *multiprocessors == 0 ? std::nullopt : std::optional(device);
}

inline status check_current_device(const device_facts& device) {
  int current = 0;
  TILEWELD_TRY(from_cuda(cudaGetDevice(&current), "cudaGetDevice"));
  if (current == device.ordinal) return {};
  return fail(errc::wrong_device, "the current device is %d; the operator was created on device %d", current,
              device.ordinal);
}

}  // namespace detail
TILEWELD_END_NAMESPACE
