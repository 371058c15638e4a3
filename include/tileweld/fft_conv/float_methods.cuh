// The ways to convolve with filters held in float or double: directly, or by a transform.
#pragma once

#include <tileweld/fft_conv/kernel_block.cuh>
#include <tileweld/fft_conv/kernel_direct.cuh>
#include <tileweld/fft_conv/kernel_long.cuh>
#include <tileweld/fft_conv/method.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

template <class T>
class direct_method final : public method<T> {
 public:
  explicit direct_method(const shared_state<T>& state)
      : method<T>(state),
        reach_(direct_reach::of(static_cast<int>(state.size.taps), static_cast<int>(state.size.lead))) {}

  status prepare() override { return this->prepare_kernels(kernel_); }
  void carve(arena& memory) override { tables_ = memory.take<float>(this->size().groups * direct_storage::table); }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    const index_t last = this->size().lead + reach_.before + direct_storage::margin;
    return this->state().reverse(tables_, filter, last, direct_storage::table, stream);
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const int slack = moves_as_vectors(x, 0) ? 0 : tile::vector_length<T> - 1;
    const direct_work work{reach_, divisor(ceil_div(x.length() + slack, warp_points))};
    launch_shape blocks{{}, direct_warps * warp_size, direct_warps * sizeof(direct_storage)};
    blocks.grid.x = static_cast<unsigned>(ceil_div(x.rows() * work.tiles.value(), direct_warps));
    blocks.overlap_previous = this->device().hopper;
    return launch(kernel_, blocks, this->device(), stream, launched(x, slack),
                  this->bank_of(tables_, direct_storage::table), work);
  }

  int points() const override { return 2 * max_length; }
  std::string name() const override { return "direct, " + std::to_string(this->size().taps) + " taps"; }

 private:
  decltype(&direct_kernel<T>) kernel_ = direct_kernel<T>;
  direct_reach reach_;
  float* tables_ = nullptr;
};

/// What the transforms in float and in double share: spectra that are made where they will stay, with no scratch.
template <class T>
class full_width_method : public method<T> {
 public:
  full_width_method(const shared_state<T>& state, int length, const transform_shape& shape)
      : method<T>(state), length_(length), shape_(shape) {}

  void carve(arena& memory) override {
    spectra_ = memory.take<basic_complex<real_t<T>>>(this->size().groups * points());
  }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    const int segment_lines = std::is_same_v<T, double> ? 0 : shape_.lines;
    return this->state().make_spectra(spectra_, filter, length_, shape_.list(), segment_lines, real_t<T>{1} / points(),
                                      stream);
  }

  int points() const override { return shape_.points(); }

 protected:
  const transform_shape& shape() const { return shape_; }
  auto spectra() const { return this->bank_of(spectra_, points()); }

 private:
  int length_;
  transform_shape shape_;
  basic_complex<real_t<T>>* spectra_ = nullptr;
};

template <class T>
class float_block_method final : public full_width_method<T> {
 public:
  using full_width_method<T>::full_width_method;

  status prepare() override {
    kernel_ = block_kernel<T, line_points, first_radices>;
    if (this->shape().first == 1) kernel_ = block_kernel<T, line_points, radices<1>>;
    if (this->shape().lines != line_points) kernel_ = block_kernel<T, short_segment_lines, short_first_radices>;
    const int points = rows_per_block(this->shape()) * this->points();
    blocks_ = {{}, points / line_points, shared_bytes_for(points)};
    blocks_.overlap_previous = this->device().hopper;
    return this->prepare_resident(kernel_, blocks_, resident_);
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const int points = this->points();
    const int rows = rows_per_block(this->shape());
    const block_work work{
        this->shape().first,  divisor(points / line_points),     rows,
        resident_ * rows / 4, 1.0F / static_cast<float>(points), resident_ <= this->device().multiprocessors};
    launch_shape blocks = blocks_;
    blocks.grid.x = static_cast<unsigned>(ceil_div(x.rows(), rows));
    return launch(kernel_, blocks, this->device(), stream, launched(x, points - x.length()), this->spectra(), work);
  }

  std::string name() const override { return "block FFT in float, " + name_of(this->shape().list()); }

 private:
  void (*kernel_)(launched_call<T>, filter_bank<complex>, block_work) = nullptr;
  launch_shape blocks_;
  int resident_ = 0;
};

template <class T>
class float_long_method final : public full_width_method<T> {
 public:
  using full_width_method<T>::full_width_method;

  status prepare() override { return this->prepare_resident(kernel_, blocks_, resident_); }

  std::size_t workspace_bytes(index_t rows) const override {
    arena workspace;
    work_for(rows, workspace);
    return workspace.bytes();
  }

  status run(const call<T>& x, void* memory, cudaStream_t stream) const override {
    arena workspace(memory);
    const long_work work = work_for(x.rows(), workspace);
    return this->launch_tickets(kernel_, blocks_, resident_, x, this->spectra(), work, stream);
  }

  std::string name() const override { return "long FFT in float, " + name_of(this->shape().list()); }

 private:
  long_work work_for(index_t rows, arena& workspace) const {
    const transform_shape& shape = this->shape();
    const int column_bits = shape.outer_column_bits();
    const int inner_tiles = ceil_div(shape.points(), long_tile_points);
    const ticket_office office =
        open_office(shape.piece_points() >> column_bits, inner_tiles, rows, resident_, workspace);
    return {office, shape, column_bits, workspace.take<complex>(index_t{office.schedule.slots} * shape.points()),
            1.0F / static_cast<float>(shape.points())};
  }

  decltype(&long_kernel<T>) kernel_ = long_kernel<T>;
  launch_shape blocks_{{}, long_threads, sizeof(long_storage)};
  int resident_ = 0;
};

/// A pass over memory for each radix, on as many rows at a time as the workspace may hold.
template <class T>
class plain_method final : public full_width_method<T> {
 public:
  using full_width_method<T>::full_width_method;

  status prepare() override { return this->prepare_kernels(kernel_); }

  std::size_t workspace_bytes(index_t rows) const override {
    return static_cast<std::size_t>(rows_at_once(rows) * this->points()) * sizeof(basic_complex<T>);
  }

  status run(const call<T>& x, void* workspace, cudaStream_t stream) const override {
    auto* scratch = static_cast<basic_complex<T>*>(workspace);
    for (index_t first = 0; first < x.rows(); first += rows_at_once(x.rows())) {
      const index_t rows = rows_at_once(x.rows() - first);
      const auto apply = [&](plain_step step) {
        return this->state().launch_each(rows * this->points(), kernel_, stream, step, launched(x, 0), this->spectra(),
                                         scratch, first, rows);
      };
      TILEWELD_TRY(apply(plain_step::load));
      TILEWELD_TRY(this->state().transform(scratch, rows, this->shape().list(), 0, forward, stream));
      TILEWELD_TRY(apply(plain_step::multiply));
      TILEWELD_TRY(this->state().transform(scratch, rows, this->shape().list(), 0, backward, stream));
      TILEWELD_TRY(apply(plain_step::store));
    }
    return {};
  }

  std::string name() const override { return "plain FFT, " + name_of(this->shape().list()); }

 private:
  index_t rows_at_once(index_t rows) const {
    return least<index_t>(rows, max_workspace_bytes / sizeof(basic_complex<T>) / this->points());
  }

  decltype(&plain_step_kernel<T>) kernel_ = plain_step_kernel<T>;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
