// A call's inputs in runs of 16 bytes, and the kernel that only writes them out.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/kernels/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// What `input_at` gives for the aligned run from position `t` on.
template <class T>
TILEWELD_DEVICE void load_inputs(sum_t<T> (&values)[tile::vector_length<T>], const launched_call<T>& x,
                                 const row_place& row, int t) {
  constexpr int width = tile::vector_length<T>;
  if constexpr (!std::is_same_v<T, double>) {
    if (x.vectors && t >= 0 && t + width <= row.length) {
      const run_pair<T, width, true, true> runs(x.value, x.pre_gate, row, row.length);
      typename decltype(runs)::fetched raw;
      runs.fetch(raw, t);
      return runs.evaluate_product(values, raw, t);
    }
  }
  sum_t<T> each[width] = {};  // apart from `values`, which a rolled loop would take out of their registers
#pragma unroll 1
  for (int i = greatest(-t, 0); i < least(width, row.length - t); ++i) each[i] = input_at(x, row, t + i);
#pragma unroll
  for (int i = 0; i < width; ++i) values[i] = each[i];
}

inline constexpr int multiply_threads = 256;

/// y = value pre_gate, each through its short filter. A row takes `runs` threads.
template <class T>
__global__ void __launch_bounds__(multiply_threads, std::is_same_v<T, double> ? 2 : 4)
    multiply_kernel(const __grid_constant__ launched_call<T> x, int runs) {
  if constexpr (arch::has_sm80) {
    constexpr int width = tile::vector_length<T>;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for_each_index(x.rows() * runs, [&](index_t run) {
      const index_t number = run / runs;
      const row_place row(x, static_cast<unsigned>(number));
      const int t = static_cast<int>(run - number * runs) * width - shift_at(x, row, 0);
      sum_t<T> products[width];
      load_inputs(products, x, row, t);
      if (x.vectors && t >= 0 && t + width <= row.extent) return tile::store_vector(row.start(x.y) + t, products);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        if (is_inside(t + i, row.extent)) x.y(row.sample, row.channel, t + i) = convert<T>(products[i]);
      }
    });
  }
}

template <class T>
class multiplier {
 public:
  status load(const device_facts& device) { return kernel_.load(device); }

  /// Nothing without y.
  status run(const call<T>& x, cudaStream_t stream) const {
    if (!x.y.present()) return {};
    constexpr int width = tile::vector_length<T>;
    const bool is_even = is_aligned(x.y.data(), tile::vector_bytes) && (x.y.stride(0) | x.y.stride(1)) % width == 0;
    const int runs = ceil_div(x.length() + (is_even ? 0 : width - 1), width);
    return kernel_.for_each(x.rows() * runs, stream, launched(x), runs);
  }

 private:
  kernel<decltype(&multiply_kernel<T>)> kernel_{multiply_kernel<T>, {multiply_threads, 0, launch_mode::overlapped}};
};

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
