// The ways to convolve with spectra held in float or double.
#pragma once

#include <tileweld/fft_conv/kernels/block.cuh>
#include <tileweld/fft_conv/kernels/long.cuh>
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

  void carve(arena& memory) override {
    spectral_method<T>::carve(memory);
    spectra_ = memory.take<point>(this->size().groups * this->points());
  }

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

/// What the fused transforms in float share: the place of each skip connection.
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
    float_filters bank{this->spectra(), late_skips_};
    bank.spectra.skip = spectrum_skips_;
    return bank;
  }

 private:
  kernel<decltype(&place_skips_kernel<sum_t<T>>)> place_skips_{place_skips_kernel<sum_t<T>>, {place_skips_threads}};
  float* spectrum_skips_ = nullptr;
  float* late_skips_ = nullptr;
};

template <class T, bool SmallTransforms>
class float_block_method final : public float_method<T> {
 public:
  using float_method<T>::float_method;

  status load() override {
    TILEWELD_TRY(float_method<T>::load());
    const int points = rows_per_block(this->shape()) * this->points();
    const launch_shape blocks{points / line_points, shared_bytes_for(points), launch_mode::overlapped};
    kernel_ = {block_kernel<T, line_points, first_radices>, blocks};
    if constexpr (SmallTransforms) {
      if (this->shape().first == 1) kernel_ = {block_kernel<T, line_points, radices<1>>, blocks};
      if (this->shape().lines != line_points)
        kernel_ = {block_kernel<T, short_segment_lines, short_first_radices>, blocks};
    }
    return this->load_resident(kernel_);
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const int points = this->points();
    const int rows = rows_per_block(this->shape());
    const block_work work{this->shape().first, divisor(points / line_points), rows, this->resident() * rows / 4,
                          this->resident() <= this->device().multiprocessors};
    return kernel_.launch(ceil_div(x.rows(), rows), stream, launched(x), this->filters(), work);
  }

  std::string name(const call<T>& /*x*/) const override {
    return "block FFT in float, " + name_of(this->shape().list());
  }

 private:
  kernel<void (*)(launched_call<T>, float_filters, block_work)> kernel_;
};

template <class T>
class float_long_method final : public float_method<T> {
 public:
  using float_method<T>::float_method;

  status load() override {
    TILEWELD_TRY(float_method<T>::load());
    return this->load_resident(kernel_);
  }

  std::size_t workspace_bytes(index_t rows) const override {
    arena workspace;
    work_for(rows, workspace);
    return workspace.bytes();
  }

  status run(const call<T>& x, void* memory, cudaStream_t stream) const override {
    arena workspace(memory);
    const long_work work = work_for(x.rows(), workspace);
    return this->launch_tickets(kernel_, x, this->filters(), work, stream);
  }

  std::string name(const call<T>& /*x*/) const override {
    return "long FFT in float, " + name_of(this->shape().list());
  }

 private:
  long_work work_for(index_t rows, arena& workspace) const {
    const transform_shape& shape = this->shape();
    const int column_bits = shape.outer_column_bits();
    const int inner_tiles = ceil_div(shape.points(), long_tile_points);
    const int slots_in_l2 = this->device().l2_bytes / (shape.points() * static_cast<int>(sizeof(complex)));
    const ticket_office office =
        open_office(shape.piece_points() >> column_bits, inner_tiles, rows, this->resident(), slots_in_l2, workspace);
    return {office, shape, column_bits, workspace.take<complex>(index_t{office.schedule.slots} * shape.points())};
  }

  kernel<decltype(&long_kernel<T>)> kernel_{long_kernel<T>, {long_threads, sizeof(long_storage)}};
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
      TILEWELD_TRY(transform_.run(scratch, rows, backward, stream));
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
