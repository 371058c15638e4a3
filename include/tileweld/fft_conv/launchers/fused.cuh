// The launches of the two fused kernels in float. `Filters` is what they do with each row: see `float_filters`.
#pragma once

#include <tileweld/fft_conv/kernels/block.cuh>
#include <tileweld/fft_conv/kernels/long.cuh>
#include <tileweld/fft_conv/launchers/tickets.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

template <class T, class Filters, bool SmallTransforms>
class block_launcher {
 public:
  status load(const transform_shape& shape, const device_facts& device, int spare_point_bytes = 0) {
    const int rows = rows_per_block(shape);
    const int points = rows * shape.points();
    const launch_shape blocks{points / line_points, shared_bytes_for(points) + spare_point_bytes * points,
                              launch_mode::overlapped};
    kernel_ = {block_kernel<T, line_points, first_radices, Filters>, blocks};
    if constexpr (SmallTransforms) {
      if (shape.first == 1) kernel_ = {block_kernel<T, line_points, radices<1>, Filters>, blocks};
      if (shape.lines == short_segment_lines)
        kernel_ = {block_kernel<T, short_segment_lines, short_first_radices, Filters>, blocks};
      if (shape.lines == shortest_segment_lines)
        kernel_ = {block_kernel<T, shortest_segment_lines, shortest_first_radices, Filters>, blocks};
    }
    TILEWELD_TRY(kernel_.load(device));
    const result<int> resident = kernel_.resident_blocks(device);
    TILEWELD_TRY(resident);
    resident_rows_ = *resident * rows;
    work_ = {shape.first, divisor(shape.points() / line_points), rows, resident_rows_ / 4,
             *resident <= device.multiprocessors};
    return {};
  }

  int resident_rows() const { return resident_rows_; }
  static std::size_t workspace_bytes(index_t /*rows*/) { return 0; }

  status run(const call<T>& x, const Filters& filters, void* /*workspace*/, cudaStream_t stream) const {
    return kernel_.launch(ceil_div(x.rows() / filters.turns(), work_.rows), stream, launched(x), filters, work_);
  }

 private:
  kernel<void (*)(launched_call<T>, Filters, block_work)> kernel_;
  block_work work_{};
  int resident_rows_ = 1;
};

template <class T, class Filters>
class long_launcher : public ticket_launcher<T, Filters, long_work> {
 public:
  status load(const transform_shape& shape, const device_facts& device) {
    const int column_bits = shape.outer_column_bits();
    return ticket_launcher<T, Filters, long_work>::load(
        {long_kernel<T, Filters>, {long_threads, sizeof(long_storage)}}, {{}, shape, column_bits, nullptr},
        {shape.points(), sizeof(complex), shape.piece_points() >> column_bits,
         ceil_div(shape.points(), long_tile_points)},
        device);
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
