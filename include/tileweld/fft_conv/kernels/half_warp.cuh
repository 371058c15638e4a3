// The FFT convolution in fp16 of the shortest rows, which never leave a warp's registers.
#pragma once

#include <tileweld/fft_conv/kernels/half.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int max_warp_squares = 2;
inline constexpr int warp_kernel_threads = 128;
inline constexpr int warp_run_length = 4;

/// This depends on no address, stride or length, so that a row has the same bits in every call.
template <class T>
bool suits_warp_kernel(const call<T>& x) {
  const launched_call<T> rows = launched(x);
  return rows.plain_inputs && rows.plain_gates;
}

/// Whether the rows are aligned runs from end to end. Others move element by element.
template <class T>
bool has_whole_runs(const call<T>& x) {
  return moves_as_vectors(x) && is_aligned_like<T>(x.y, {}) && x.length() % warp_run_length == 0 &&
         !x.lengths.present();
}

/// One row's points as a warp holds them: `Squares` planes, with a lane's share of each in two runs of four neighbours.
template <class T, int Squares>
class warp_row {
  static constexpr int run_length = warp_run_length;
  static constexpr int runs = 2 * Squares;
  using raw_run = tile::vector<T, run_length>;

 public:
  using values = float[runs][run_length];
  struct fetched {
    raw_run raw[runs] = {};
  };

  TILEWELD_DEVICE warp_row(const row_place& row, int lane, bool whole_runs)
      : row_(row),
        whole_runs_(whole_runs),
        first_(index_at(plane::row(lane, 0)) * square_side + index_at(plane::column(lane, 0, 0))) {}

  TILEWELD_DEVICE fetched fetch(const view<const T, 3>& tensor) const {
    fetched loaded;
    const int end = tensor.data() == nullptr ? 0 : row_.length;
    const T* start = row_.start(tensor);
    if (whole_runs_) {
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        if (position(run) < end) loaded.raw[run] = *reinterpret_cast<const raw_run*>(start + position(run));
      }
    } else {
      for_each_element(end, [&](int run, int i, int t) { loaded.raw[run].items[i] = start[t * tensor.stride(2)]; });
    }
    return loaded;
  }

  TILEWELD_DEVICE void store(const view<T, 3>& tensor, const values& y) const {
    T* start = row_.start(tensor);
    if (whole_runs_) {
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        if (position(run) < row_.extent) tile::store_vector(start + position(run), y[run]);
      }
    } else {
      for_each_element(row_.extent, [&](int run, int i, int t) {
        start[t * tensor.stride(2)] = convert<T>(t < row_.length ? y[run][i] : 0.0F);
      });
    }
  }

  /// Calls f(value, the operand's element) for each of the lane's values.
  template <class F>
  TILEWELD_DEVICE static void combine(values& all, const fetched& operand, const F& f) {
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      float elements[run_length];
      tile::load_vector(elements, operand.raw[run].items);
#pragma unroll
      for (int i = 0; i < run_length; ++i) f(all[run][i], elements[i]);
    }
  }

  TILEWELD_DEVICE static float amax_of(const values& w) {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < runs * run_length; ++i) amax = fmaxf(amax, fabsf(w[i / run_length][i % run_length]));
    return arch::warp_amax(amax);
  }

  /// Plane `index` times `scale`, transposed as `square_convolver` takes it.
  TILEWELD_DEVICE static plane rounded(const values& w, int index, float scale) {
    plane x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = w[2 * index + i % 2] + i / 2 * 2;
      x.words[i] = arch::pack<__half>(pair[0] * scale, pair[1] * scale);
    }
    return x.transposed();
  }

  /// Undoes `rounded`.
  TILEWELD_DEVICE static void widen(values& y, int index, const plane& transposed, float unscale) {
    const plane x = transposed.transposed();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = arch::unpack<__half>(x.words[i]);
      y[2 * index + i % 2][i / 2 * 2] = pair.x * unscale;
      y[2 * index + i % 2][i / 2 * 2 + 1] = pair.y * unscale;
    }
  }

 private:
  TILEWELD_DEVICE int position(int run) const {
    return first_ + run / 2 * square_points + index_at(plane::row(0, run % 2)) * square_side;
  }

  template <class F>
  TILEWELD_DEVICE void for_each_element(int end, const F& f) const {
#pragma unroll
    for (int i = 0; i < runs * run_length; ++i) {
      const int t = position(i / run_length) + i % run_length;
      if (t < end) f(i / run_length, i % run_length, t);
    }
  }

  row_place row_;
  bool whole_runs_;
  int first_;
};

/// A warp owns one row at a time, and holds the transform's tables from one to the next. The coarse pass is of radix 1
/// or 2, so it needs no product: piece k is the first plane plus or minus cis(1/8) times the second.
template <class T, int Squares>
__global__ void __launch_bounds__(warp_kernel_threads, Squares == 1 ? 6 : 4)
    half_warp_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ half_filters filters,
                     const bool whole_runs) {
  if constexpr (arch::has_sm80) {
    static_assert(Squares == 1 || Squares == max_warp_squares);
    using row_t = warp_row<T, Squares>;
    // The root of the row's points, with room for the merge's sums, which reach twice the norm before they are scaled.
    constexpr float norm_over_amax = square_side * Squares * Squares;
    constexpr unsigned warps = warp_kernel_threads / warp_size;
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const int lane = arch::lane_index();
    const square_convolver convolver(filters.tables, lane);
    square twists[Squares];
#pragma unroll
    for (int k = 0; k < Squares; ++k) {
      twists[k] = square_convolver::twist(square_convolver::lane_power(lane), filters.tables.steps[k]);
    }
    const auto multiply = [](float& value, float factor) { value *= factor; };

#pragma unroll 1
    for (unsigned number = blockIdx.x * warps + arch::warp_index(); number < x.row_count; number += gridDim.x * warps) {
      const row_place place(x, number);
      const row_t row(place, lane, whole_runs);
      const auto value = row.fetch(x.value.data);
      const auto pre_gate = row.fetch(x.pre_gate.data);
      const auto post_gate = row.fetch(x.post_gate.data);
      const half_spectrum spectrum = filters.spectrum_of(place);

      typename row_t::values w;
      row_t::combine(w, value, [](float& to, float element) { to = element; });
      if (x.pre_gate.present()) row_t::combine(w, pre_gate, multiply);
      const float scale = tile::scale_to_exponent(row_t::amax_of(w) * norm_over_amax, norm_exponent);
      const float unscale = inverse_of_scale(scale) * spectrum.unscale();
      const auto convolve = [&](int k, const square& piece) {
        return convolver.convolve(piece, twists[k], spectrum.load(k, lane));
      };
      if constexpr (Squares == 1) {
        row_t::widen(w, 0, convolve(0, {row_t::rounded(w, 0, scale), {}}).re, unscale);
      } else {
        constexpr float root_of_half = 0.70710678F;  // both parts of cis(1/8), and what keeps the pass unitary
        const plane first = row_t::rounded(w, 0, scale * root_of_half);
        const plane second = row_t::rounded(w, 1, scale / 2);
        const square plus = convolve(0, {first + second, second});
        const square minus = convolve(1, {first - second, -second});
        row_t::widen(w, 0, plus.re + minus.re, unscale * root_of_half);
        row_t::widen(w, 1, (plus.re - minus.re) + (plus.im - minus.im), unscale / 2);
      }
      if (x.post_gate.present()) row_t::combine(w, post_gate, multiply);
      row.store(x.y, w);
    }
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
