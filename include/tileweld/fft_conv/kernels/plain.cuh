// Kernels at plain speed, with exact factors, for spectra and for double: a pass of the transform, and what surrounds
// it.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/fft_conv/kernels/dft.cuh>
#include <tileweld/fft_conv/kernels/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

struct plain_pass {
  radix_list radices;
  int pass;
  int points;
  int stride;  // between the pieces that this pass combines
  direction way;
};

template <class Real>
TILEWELD_DEVICE basic_complex<Real> exact_cis(double turns) {
  basic_complex<Real> z;
  if constexpr (std::is_same_v<Real, double>) {
    sincospi(2 * turns, &z.im, &z.re);
  } else {
    sincospif(static_cast<float>(2 * turns), &z.im, &z.re);
  }
  return z;
}

/// Each of the first `passes` passes gives the index of a polynomial one digit. This is the index with those reversed.
TILEWELD_DEVICE int reversed_digits(const radix_list& radices, int passes, int index) {
  int reversed = 0;
#pragma unroll
  for (int pass = radix_list::size - 1; pass >= 0; --pass) {
    if (pass >= passes) continue;
    reversed = reversed * radices.items[pass] + index % radices.items[pass];
    index /= radices.items[pass];
  }
  return reversed;
}

/// The angle of a row's `index`-th polynomial before a pass.
TILEWELD_DEVICE double polynomial_angle(const radix_list& radices, int pass, int index) {
  int count = 1;
#pragma unroll
  for (int earlier = 0; earlier < radix_list::size; ++earlier) count *= earlier < pass ? radices.items[earlier] : 1;
  return (reversed_digits(radices, pass, index) + static_cast<double>(row_angle)) / count;
}

/// How a transform takes a row and leaves its spectrum. The library's passes work modulo x^N - i. cuFFT's are cyclic,
/// which is the same for a row weighted by powers of an N-th root of i, and leave the frequencies in their own order.
struct transform_form {
  radix_list radices;
  int points;
  bool is_cyclic;

  /// Of position `t`; backward, its inverse.
  template <class Real>
  TILEWELD_DEVICE basic_complex<Real> weight(int t, direction way) const {
    return is_cyclic ? exact_cis<Real>(static_cast<double>(row_angle) * way * t / points) : basic_complex<Real>{1, 0};
  }

  /// Where to find the point that the library's passes leave at `index`.
  TILEWELD_DEVICE int place_of(int index) const {
    return is_cyclic ? reversed_digits(radices, radix_list::size, index) : index;
  }
};

/// A block owns 32 columns, in place; warp k brings in piece k and sums piece k of the result.
template <class Real>
__global__ void __launch_bounds__(line_points* warp_size)
    plain_pass_kernel(basic_complex<Real>* rows, const plain_pass step) {
  __shared__ basic_complex<Real> pieces[line_points][warp_size];
  __shared__ basic_complex<Real> roots[line_points];
  const int radix = static_cast<int>(blockDim.x) / warp_size;
  const int lane = arch::lane_index();
  const int k = static_cast<int>(threadIdx.x) / warp_size;
  const int columns = step.points / radix;
  const unsigned blocks_per_row = ceil_div(columns, warp_size);
  const int column = static_cast<int>(blockIdx.x % blocks_per_row) * warp_size + lane;
  basic_complex<Real>* row = rows + index_t{step.points} * (blockIdx.x / blocks_per_row);
  const int polynomial = column / step.stride;
  const int at = (polynomial * radix + k) * step.stride + column % step.stride;
  const auto twist = exact_cis<Real>(step.way * k * polynomial_angle(step.radices, step.pass, polynomial) / radix);

  if (column < columns) pieces[k][lane] = step.way == forward ? row[at] * twist : row[at];
  if (k == 0 && lane < radix) roots[lane] = exact_cis<Real>(static_cast<double>(step.way * lane) / radix);
  __syncthreads();
  if (column >= columns) return;
  basic_complex<Real> sum{};
  for (int n = 0, power = 0; n < radix; ++n) {
    sum = sum + pieces[n][lane] * roots[power];
    power += power + k < radix ? k : k - radix;
  }
  row[at] = step.way == forward ? sum : sum * twist;
}

/// An operand at one position of a row; 1 if it is absent.
template <class T>
TILEWELD_DEVICE sum_t<T> operand_at(const operand<T>& source, const row_place& row, int t) {
  if (!source.present()) return 1;
  const auto element = [&](int at) { return convert<sum_t<T>>(source.data(row.sample, row.channel, at)); };
  const short_filter<sum_t<T>>& filter = source.filter;
  if (filter.taps == nullptr) return element(t);
  sum_t<T> sum = filter.bias == nullptr ? 0 : filter.bias[row.channel];
  for (int k = greatest(filter.left - t, 0); k < least(filter.size, row.length + filter.left - t); ++k) {
    sum += filter.taps[index_t{filter.size} * row.channel + k] * element(t + k - filter.left);
  }
  return sum;
}

/// The value times its gate; 0 outside the row.
template <class T>
TILEWELD_DEVICE sum_t<T> input_at(const call<T>& x, const row_place& row, int t) {
  return is_inside(t, row.length) ? operand_at(x.value, row, t) * operand_at(x.pre_gate, row, t) : 0;
}

/// Adds the skip connection to a convolution's sum, and writes that through the gates.
template <class Real>
TILEWELD_DEVICE void write_output(const call<Real>& x, const row_place& row, int t, Real sum, Real skip) {
  if (t >= row.extent) return;
  if (skip != 0) sum += skip * input_at(x, row, t);
  x.y(row.sample, row.channel, t) =
      t < row.length ? sum * operand_at(x.post_gate, row, t) * operand_at(x.second_post_gate, row, t) : 0;
}

inline constexpr int plain_direct_points = 256;

/// A short filter, tap by tap. A block takes 256 outputs of a row at a time, with their inputs in shared memory.
template <class Real>
__global__ void __launch_bounds__(plain_direct_points)
    plain_direct_kernel(const launched_call<Real> x, const filter_bank<Real, Real> tables, const direct_reach reach) {
  __shared__ Real inputs[plain_direct_points + max_direct_taps + direct_reach::step];
  const int thread = static_cast<int>(threadIdx.x);
  const int tiles = ceil_div(x.length(), plain_direct_points);
  for (index_t unit = blockIdx.x; unit < x.rows() * tiles; unit += gridDim.x) {
    const row_place row(x, static_cast<unsigned>(unit / tiles));
    const int first = static_cast<int>(unit % tiles) * plain_direct_points;
    for (int i = thread; i < plain_direct_points + reach.last - 1; i += plain_direct_points) {
      inputs[i] = input_at(x, row, first - reach.before + i);
    }
    __syncthreads();
    const Real* taps = tables.of(row) + direct_reach::margin;
    Real sum = 0;
    for (int c = reach.first; c < reach.last; ++c) sum += taps[c] * inputs[thread + c];
    write_output(x, row, first + thread, sum, tables.skip_of(row));
    __syncthreads();
  }
}

enum class plain_step { load, multiply, store };

/// What comes before, between and after the transforms of some rows, a point for each thread.
template <class Real>
__global__ void plain_step_kernel(plain_step step, const launched_call<Real> x,
                                  const filter_bank<basic_complex<Real>, Real> spectra, basic_complex<Real>* scratch,
                                  index_t first_row, index_t rows, const transform_form form) {
  const int points = form.points;
  for_each_index(rows * points, [&](index_t i) {
    const row_place row(x, static_cast<unsigned>(first_row + i / points));
    const int t = static_cast<int>(i % points);
    if (step == plain_step::load) {
      scratch[i] = form.weight<Real>(t, forward) * input_at(x, row, t);
    } else if (step == plain_step::multiply) {
      scratch[i] = scratch[i] * spectra.of(row)[t];
    } else {
      write_output(x, row, t, (scratch[i] * form.weight<Real>(t, inverse)).re, spectra.skip_of(row));
    }
  });
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
