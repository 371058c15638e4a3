// The ways to convolve with spectra held in float or double.
#pragma once

#include <tileweld/fft_conv/kernels/window.cuh>
#include <tileweld/fft_conv/launchers/fused.cuh>
#include <tileweld/fft_conv/launchers/method.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// What the transforms in float and in double share: spectra in their own type.
template <class T>
class full_width_method : public spectral_method<T> {
  using point = basic_complex<sum_t<T>>;

 public:
  full_width_method(const shared_state<T>& state, int length, const transform_shape& shape)
      : spectral_method<T>(state, length, shape.list()), shape_(shape) {}

  status load() override {
    TILEWELD_TRY(spectral_method<T>::load());
    return arrange_spectra_.load(this->device());
  }

  void carve(arena& memory) override { spectra_ = memory.take<point>(this->size().groups * this->points()); }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    return this->for_each_batch_of_spectra(filter, stream, [&](index_t first, index_t count, const point* made) {
      return arrange_spectra_.for_each(count * this->points(), stream, spectra_ + first * this->points(), made, count,
                                       this->form(), shape_.lines);
    });
  }

 protected:
  const transform_shape& shape() const { return shape_; }
  auto spectra() const { return this->bank_of(spectra_, this->points()); }

 private:
  kernel<decltype(&arrange_spectra_kernel<sum_t<T>>)> arrange_spectra_{arrange_spectra_kernel<sum_t<T>>};
  transform_shape shape_;
  point* spectra_ = nullptr;
};

/// A fused transform in float.
template <class T>
class float_method : public full_width_method<T> {
 public:
  using full_width_method<T>::full_width_method;

  status load() override {
    TILEWELD_TRY(full_width_method<T>::load());
    return place_skips_.load(this->device());
  }

  void carve(arena& memory) override {
    full_width_method<T>::carve(memory);
    if (!this->size().has_skip) return;
    spectrum_skips_ = memory.take<float>(this->size().channels);
    late_skips_ = memory.take<float>(this->size().channels);
  }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    TILEWELD_TRY(full_width_method<T>::pack(filter, stream));
    if (!this->size().has_skip) return {};
    return place_skips_.launch(this->size().groups, stream, spectrum_skips_, late_skips_, this->state().skip,
                               this->taps().of(filter), this->group_channels(),
                               1.0F / static_cast<float>(this->points()));
  }

 protected:
  float_filters filters() const {
    float_filters made{this->spectra(), late_skips_};
    made.spectra.skip = spectrum_skips_;
    return made;
  }

 private:
  kernel<decltype(&place_skips_kernel<sum_t<T>>)> place_skips_{place_skips_kernel<sum_t<T>>, {place_skips_threads}};
  float* spectrum_skips_ = nullptr;
  float* late_skips_ = nullptr;
};

/// One that takes whole rows, by one of fused.cuh's launchers.
template <class T, class Launcher>
class float_row_method : public float_method<T> {
 public:
  using float_method<T>::float_method;

  status load() override {
    TILEWELD_TRY(float_method<T>::load());
    return launcher_.load(this->shape(), this->device());
  }

  std::size_t workspace_bytes(index_t rows) const override { return launcher_.workspace_bytes(rows); }

  status run(const call<T>& x, void* workspace, cudaStream_t stream) const override {
    return launcher_.run(x, filters_for(x), workspace, stream);
  }

  std::string name(const call<T>& x) const override {
    const int past = x.length() - this->points();
    return (this->shape().is_long() ? "long FFT in float, " : "block FFT in float, ") + name_of(this->shape().list()) +
           (past > 0 ? "+" + std::to_string(past) : "");
  }

 protected:
  virtual float_filters filters_for(const call<T>& /*x*/) const { return this->filters(); }

 private:
  Launcher launcher_;
};

template <class T>
using float_long_method = float_row_method<T, long_launcher<T, float_filters>>;

/// Its rows may overhang the transform.
template <class T, bool SmallTransforms>
class float_block_method final : public float_row_method<T, block_launcher<T, float_filters, SmallTransforms>> {
 public:
  using float_row_method<T, block_launcher<T, float_filters, SmallTransforms>>::float_row_method;

  void carve(arena& memory) override {
    float_method<T>::carve(memory);
    for (float*& table : overhang_taps_) table = memory.take<float>(this->size().groups * overhang());
  }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    for (const int i : {0, 1})
      TILEWELD_TRY(
          this->state().reverse(overhang_taps_[i], filter, i * this->points() + overhang() - 1, overhang(), stream));
    return float_method<T>::pack(filter, stream);
  }

 private:
  float_filters filters_for(const call<T>& x) const override {
    float_filters filters = this->filters();
    if (x.length() > this->points())
      filters.overhang = {overhang(), overhang_taps_[0], overhang_taps_[1], this->state().skip};
    return filters;
  }

  int overhang() const { return greatest(this->length() - this->points(), 0); }

  float* overhang_taps_[2] = {};
};

template <class T>
class float_window_method final : public float_method<T> {
 public:
  float_window_method(const shared_state<T>& state, int length, const window_reach& reach)
      : float_method<T>(state, length, {}), reach_(reach) {}

  status load() override {
    TILEWELD_TRY(float_method<T>::load());
    return kernel_.load(this->device());
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const window_work work{reach_, divisor(ceil_div(x.length(), reach_.outputs))};
    return kernel_.launch(ceil_div(x.rows() * work.windows.value(), window_warps), stream, launched(x), this->filters(),
                          work);
  }

  bool suits_any_length() const override { return true; }
  std::string name(const call<T>& /*x*/) const override {
    return "windowed FFT in float, " + name_of(this->shape().list());
  }

 private:
  kernel<decltype(&window_kernel<T>)> kernel_{
      window_kernel<T>,
      {window_warps * warp_size, shared_bytes_for(window_warps * warp_points), launch_mode::overlapped}};
  window_reach reach_;
};

/// Takes a batch of rows at a time into the workspace, through the transform and back.
template <class T>
class plain_method final : public full_width_method<T> {
 public:
  using full_width_method<T>::full_width_method;

  status load() override {
    TILEWELD_TRY(full_width_method<T>::load());
    const bool by_cufft = this->form().is_cyclic;  // rows and spectra must be in the same order
    TILEWELD_TRY(transform_.load(this->shape().list(), max_rows, by_cufft, this->device()));
    if (transform_.form().is_cyclic != by_cufft) {
      return fail(errc::cufft, "cuFFT cannot plan a batch of rows of %d points; turn use_cufft off", this->points());
    }
    return kernel_.load(this->device());
  }

  std::size_t workspace_bytes(index_t rows) const override {
    arena workspace;
    transform_.carve(workspace, rows);
    return workspace.bytes();
  }

  status run(const call<T>& x, void* memory, cudaStream_t stream) const override {
    arena workspace(memory);
    const auto scratch = transform_.carve(workspace, x.rows());
    for (index_t first = 0, rows = 0; first < x.rows(); first += rows) {
      rows = transform_.batch(x.rows() - first);
      const auto apply = [&](plain_step step) {
        return kernel_.for_each(rows * this->points(), stream, step, launched(x), this->spectra(), scratch.rows, first,
                                rows, this->form());
      };
      TILEWELD_TRY(apply(plain_step::load));
      TILEWELD_TRY(transform_.run(scratch, rows, forward, stream));
      TILEWELD_TRY(apply(plain_step::multiply));
      TILEWELD_TRY(transform_.run(scratch, rows, inverse, stream));
      TILEWELD_TRY(apply(plain_step::store));
    }
    return {};
  }

  std::string name(const call<T>& /*x*/) const override {
    return this->form().is_cyclic ? "cuFFT, " + std::to_string(this->points()) + " points"
                                  : "plain FFT, " + name_of(this->shape().list());
  }

 private:
  kernel<decltype(&plain_step_kernel<T>)> kernel_{plain_step_kernel<T>};
  plain_transform<T> transform_;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
