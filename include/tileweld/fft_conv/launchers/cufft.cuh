// A cuFFT plan. The library is looked up at run time, so a program neither links it nor needs it where it runs.
#pragma once

#include <tileweld/core/status.cuh>

#include <memory>
#include <mutex>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

#if __has_include(<dlfcn.h>)
// Weak, because before glibc 2.34 these are in libdl, which a program need not link.
static void* open_library(const char* file, int mode) __attribute__((weakref("dlopen")));
static void* find_symbol(void* library, const char* name) __attribute__((weakref("dlsym")));

/// Null where cuFFT is not installed. It is never unloaded, which would make the next `create` pay for it again.
inline void* find_in_cufft(const char* name) {
  if (open_library == nullptr || find_symbol == nullptr) return nullptr;
  void* library = open_library(CUDART_VERSION >= 13000 ? "libcufft.so.12" : "libcufft.so.11", RTLD_LAZY);
  return library == nullptr ? nullptr : find_symbol(library, name);
}
#else
inline void* find_in_cufft(const char* /*name*/) { return nullptr; }
#endif

/// Transforms a fixed number of dense complex rows in place. Threads may share it.
class cufft_plan {
 public:
  // From cufft.h, which a toolkit without cuFFT lacks. Its handles, results and enumerations are all ints.
  static constexpr int float_points = 0x29;
  static constexpr int double_points = 0x69;

  /// Null where cuFFT is not installed or cannot make the plan.
  static std::unique_ptr<cufft_plan> make(int type, int points, int rows) {
    int (*create)(int* plan) = nullptr;
    int (*set_auto_allocation)(int plan, int on) = nullptr;
    int (*make_plan)(int plan, int points, int type, int rows, std::size_t* work_bytes) = nullptr;
    auto plan = std::make_unique<cufft_plan>();
    const bool found = find(create, "cufftCreate") && find(set_auto_allocation, "cufftSetAutoAllocation") &&
                       find(make_plan, "cufftMakePlan1d") && find(plan->set_stream_, "cufftSetStream") &&
                       find(plan->set_work_area_, "cufftSetWorkArea") && find(plan->destroy_, "cufftDestroy") &&
                       find(plan->execute_, type == double_points ? "cufftExecZ2Z" : "cufftExecC2C");
    plan->exists_ = found && create(&plan->handle_) == 0;
    const bool made = plan->exists_ && set_auto_allocation(plan->handle_, 0) == 0 &&
                      make_plan(plan->handle_, points, type, rows, &plan->work_bytes_) == 0;
    return made ? std::move(plan) : nullptr;
  }

  cufft_plan() = default;
  cufft_plan(const cufft_plan&) = delete;
  cufft_plan& operator=(const cufft_plan&) = delete;
  ~cufft_plan() {
    if (exists_) destroy_(handle_);
  }

  std::size_t work_bytes() const { return work_bytes_; }

  /// `sign` is that of the exponent, 1 or -1. Neither way divides by the length.
  status run(void* rows, int sign, void* work, cudaStream_t stream) const {
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
    if (stream == nullptr) stream = cudaStreamPerThread;  // cuFFT was not compiled with that meaning
#endif
    const std::lock_guard lock(mutex_);  // the stream and the work area are the plan's state
    int code = set_stream_(handle_, stream);
    if (code == 0 && work_bytes_ > 0) code = set_work_area_(handle_, work);
    if (code == 0) code = execute_(handle_, rows, rows, sign);
    if (code == 0) return {};
    return {errc::cufft, fail(errc::cufft, "cuFFT failed with cufftResult %d", code).message(), code};
  }

 private:
  template <class Function>
  static bool find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find_in_cufft(name));
    return function != nullptr;
  }

  int (*set_stream_)(int plan, cudaStream_t stream) = nullptr;
  int (*set_work_area_)(int plan, void* work) = nullptr;
  int (*execute_)(int plan, void* from, void* to, int sign) = nullptr;
  int (*destroy_)(int plan) = nullptr;
  int handle_ = 0;
  bool exists_ = false;
  std::size_t work_bytes_ = 0;
  mutable std::mutex mutex_;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
