// The two ways to convolve with fp16 on the tensor cores.
#pragma once

#include <tileweld/fft_conv/kernels/half.cuh>
#include <tileweld/fft_conv/kernels/half_pack.cuh>
#include <tileweld/fft_conv/launchers/method.cuh>
#include <tileweld/fft_conv/launchers/tickets.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// What both share: the tables, and spectra that are made in float and then rounded.
template <class T>
class half_method : public spectral_method<T> {
 public:
  half_method(const shared_state<T>& state, int length, const half_shape& shape)
      : spectral_method<T>(state, length, shape.list()), shape_(shape) {}

  status load() override {
    TILEWELD_TRY(spectral_method<T>::load());
    return load_kernels(this->device(), pass_matrices_, square_tables_, spectrum_amaxes_, round_spectra_);
  }

  void carve(arena& memory) override {
    for (int pass = 0; pass < half_passes; ++pass) {
      if (shape_.has_pass(pass)) tables_.passes[pass] = memory.take<pass_matrices>(shape_.list().product(pass));
    }
    tables_.roots = memory.take<stored_square>(2);
    tables_.twiddles = memory.take<stored_square>(1);
    tables_.steps = memory.take<float>(squares());
    amaxes_ = memory.take<float>(this->size().groups);
    spectra_ = memory.take<stored_square>(this->size().groups * squares());
  }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    const radix_list radices = shape_.list();
    for (int pass = 0; pass < half_passes; ++pass) {
      const int count = shape_.has_pass(pass) ? radices.product(pass) : 0;
      TILEWELD_TRY(pass_matrices_.for_each(count * warp_size, stream, tables_.passes[pass], radices, pass,
                                           shape_.radices[pass], count));
    }
    TILEWELD_TRY(square_tables_.for_each(squares(), stream, tables_, radices, squares()));

    const index_t groups = this->size().groups;
    TILEWELD_TRY(
        from_cuda(cudaMemsetAsync(amaxes_, 0, sizeof(float) * groups, stream), "clearing the spectra's amaxes"));
    return this->for_each_batch_of_spectra(filter, stream, [&](index_t first, index_t count, const complex* made) {
      const index_t threads = count * squares() * warp_size;
      TILEWELD_TRY(spectrum_amaxes_.for_each(threads, stream, amaxes_ + first, made, count, squares()));
      return round_spectra_.for_each(threads, stream, spectra_ + first * squares(), amaxes_ + first, made, count,
                                     this->form());
    });
  }

 protected:
  const half_shape& shape() const { return shape_; }
  half_filters filters() const { return {this->bank_of(spectra_, squares()), amaxes_, tables_}; }

 private:
  int squares() const { return this->points() / square_points; }

  kernel<decltype(&pass_matrices_kernel<T>)> pass_matrices_{pass_matrices_kernel<T>};
  kernel<decltype(&square_tables_kernel<T>)> square_tables_{square_tables_kernel<T>};
  kernel<decltype(&spectrum_amaxes_kernel<T>)> spectrum_amaxes_{spectrum_amaxes_kernel<T>};
  kernel<decltype(&round_spectra_kernel<T>)> round_spectra_{round_spectra_kernel<T>};
  half_shape shape_;
  half_tables tables_;
  float* amaxes_ = nullptr;
  stored_square* spectra_ = nullptr;
};

template <class T>
class half_block_method final : public half_method<T> {
 public:
  using half_method<T>::half_method;

  status load() override {
    TILEWELD_TRY(half_method<T>::load());
    const half_tile_shape row = this->shape().block_tile();
    kernel_ = {
        half_block_kernel<T>,
        {warps_for(row, this->device().shared_bytes) * warp_size, shared_bytes_for(row), launch_mode::overlapped}};
    work_ = {row, std::sqrt(static_cast<float>(row.points)), false};
    return kernel_.load(this->device());
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const launched_call<T> rows = launched(x);
    half_block_work work = work_;
    const int batch_points = kernel_.shape().threads * half_in_flight::plain * tile::vector_length<T>;
    work.prefetches = work.tile.points > batch_points || !rows.vectors || !rows.plain_inputs || !rows.plain_gates;
    return kernel_.launch(x.rows(), stream, rows, this->filters(), work);
  }

  std::string name(const call<T>& /*x*/) const override {
    return "block FFT in fp16, " + name_of(this->shape().list());
  }

 private:
  kernel<decltype(&half_block_kernel<T>)> kernel_;
  half_block_work work_{};
};

template <class T>
class half_long_method final : public half_method<T> {
 public:
  using half_method<T>::half_method;

  status load() override {
    TILEWELD_TRY(half_method<T>::load());
    const half_shape& shape = this->shape();
    half_long_work work;
    work.outer = shape.outer_tile();
    work.inner = shape.inner_tile();
    work.inner_is_one_piece = shape.has_pass(2);
    work.row_points = shape.points();
    work.piece_points = shape.points() / shape.pieces();
    work.root_of_outer_points = std::sqrt(static_cast<float>(work.outer.points));
    const int shared_bytes = greatest(work.outer.bytes, work.inner.bytes) + static_cast<int>(sizeof(half_long_scalars));
    return launcher_.load(
        {half_long_kernel<T>, {half_long_threads, shared_bytes}}, work,
        {shape.points(), half_point_bytes, shape.points() / work.outer.points, shape.points() / work.inner.points},
        this->device());
  }

  std::size_t workspace_bytes(index_t rows) const override { return launcher_.workspace_bytes(rows); }

  status run(const call<T>& x, void* workspace, cudaStream_t stream) const override {
    return launcher_.run(x, this->filters(), workspace, stream);
  }

  std::string name(const call<T>& /*x*/) const override { return "long FFT in fp16, " + name_of(this->shape().list()); }

 private:
  ticket_launcher<T, half_filters, half_long_work> launcher_;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
