// Where points wait between the passes of a transform: lines of shared memory, and slots of the workspace.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/fft_conv/kernels/dft.cuh>
#include <tileweld/fft_conv/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Width neighbouring points, moved by one access.
template <int Width>
struct alignas(Width * sizeof(complex)) complex_run {
  complex points[Width];
};

/// Shared memory as lines of 32 points. A line holds reals, in its first half, or complex numbers. Its padding lets a
/// warp go through one line or through the same 16 bytes of 32 lines, both without bank conflicts.
struct lines {
  static constexpr int pitch = line_bytes / sizeof(float);
  static constexpr bool is_linear = true;  // every line is as far from the next
  float* base;

  TILEWELD_DEVICE lines operator+(int line) const { return {base + line * pitch}; }
  template <class Item>
  TILEWELD_DEVICE Item& at(int line, int index) const {
    return reinterpret_cast<Item*>(base + line * pitch)[index];
  }
  TILEWELD_DEVICE float* real(unsigned point) const { return &at<float>(point / line_points, point % line_points); }
  TILEWELD_DEVICE complex* point(unsigned point) const {
    return &at<complex>(point / line_points, point % line_points);
  }

  template <int Width>
  TILEWELD_DEVICE complex_run<Width> read(int line, int run) const {
    return at<complex_run<Width>>(line, run);
  }
  template <int Width>
  TILEWELD_DEVICE void write(int line, int run, complex_run<Width> value) const {
    at<complex_run<Width>>(line, run) = value;
  }
};

/// Lines that hold reals, seen as complex numbers. Writing drops the imaginary parts.
struct real_lines {
  lines tile;

  template <int Width>
  struct alignas(Width * sizeof(float)) real_run {
    float points[Width];
  };

  template <int Width>
  TILEWELD_DEVICE complex_run<Width> read(int line, int run) const {
    const auto reals = tile.at<real_run<Width>>(line, run);
    complex_run<Width> value;
#pragma unroll
    for (int i = 0; i < Width; ++i) value.points[i] = {reals.points[i], 0.0F};
    return value;
  }
  template <int Width>
  TILEWELD_DEVICE void write(int line, int run, complex_run<Width> value) const {
    real_run<Width> reals;
#pragma unroll
    for (int i = 0; i < Width; ++i) reals.points[i] = value.points[i].re;
    tile.at<real_run<Width>>(line, run) = reals;
  }
};

/// Lines in a slot of the workspace. Other multiprocessors rewrite it, so it is read past L1.
struct slot_lines {
  complex* base;
  unsigned pitch = line_points;

  template <int Width>
  TILEWELD_DEVICE complex_run<Width> read(int line, int run) const {
    if constexpr (Width == 1) {
      const float2 point = __ldcg(reinterpret_cast<const float2*>(base + line * pitch) + run);
      return {{{point.x, point.y}}};
    } else {
      const float4 pair = __ldcg(reinterpret_cast<const float4*>(base + line * pitch) + run);
      return {{{pair.x, pair.y}, {pair.z, pair.w}}};
    }
  }
  template <int Width>
  TILEWELD_DEVICE void write(int line, int run, complex_run<Width> value) const {
    auto* to = reinterpret_cast<complex_run<Width>*>(base + line * pitch) + run;
    if constexpr (Width == 1) {
      *to = value;
    } else {
      // An assignment would become a store for each point, which sends every sector to L2 twice.
      const auto [a, b] = value.points;
      arch::store_global<false>(
          to, {__float_as_uint(a.re), __float_as_uint(a.im), __float_as_uint(b.re), __float_as_uint(b.im)});
    }
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
