// The transform of whole rows in memory, for spectra and for double: by cuFFT, or else in a pass for each radix.
#pragma once

#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/launchers/cufft.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Takes a few rows at a time: as many as stay in L2 from one kernel to the next.
template <class Real>
class plain_transform {
 public:
  struct scratch {
    basic_complex<Real>* rows = nullptr;
    void* work = nullptr;  // cuFFT's own
  };

  status load(const radix_list& radices, index_t most_rows, bool use_cufft, const device_facts& device) {
    constexpr int type = std::is_same_v<Real, double> ? cufft_plan::double_points : cufft_plan::float_points;
    radices_ = radices;
    batch_ = static_cast<int>(clamped<index_t>(batch_points / radices.points(), 1, most_rows));
    if (use_cufft) plan_ = cufft_plan::make(type, radices.points(), batch_);
    return plan_ ? status{} : pass_.load(device);
  }

  transform_form form() const { return {radices_, radices_.points(), plan_ != nullptr}; }

  /// The rows of the next batch, with `left` to go. A plan's batch is fixed, so it may run past the last row.
  index_t batch(index_t left) const { return plan_ ? batch_ : least<index_t>(batch_, left); }

  scratch carve(arena& memory, index_t rows) const {
    return {memory.take<basic_complex<Real>>(batch(rows) * radices_.points()),
            memory.take<char>(plan_ ? static_cast<index_t>(plan_->work_bytes()) : 0)};
  }

  /// In place. The way back lacks a factor of the rows' length.
  status run(const scratch& memory, index_t rows, direction way, cudaStream_t stream) const {
    if (plan_) return plan_->run(memory.rows, way, memory.work, stream);
    const int points = radices_.points();
    for (int i = 0; i < radix_list::size; ++i) {
      const int pass = way == forward ? i : radix_list::size - 1 - i;
      const int radix = radices_.items[pass];
      if (radix == 1) continue;
      const plain_pass step{radices_, pass, points, points / radices_.product(pass + 1), way};
      TILEWELD_TRY(pass_.reshaped({radix * warp_size})
                       .launch(rows * ceil_div(points / radix, warp_size), stream, memory.rows, step));
    }
    return {};
  }

 private:
  static constexpr int batch_points = 1 << 20;

  kernel<decltype(&plain_pass_kernel<Real>)> pass_{plain_pass_kernel<Real>};
  std::unique_ptr<cufft_plan> plan_;
  radix_list radices_{};
  int batch_ = 0;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
