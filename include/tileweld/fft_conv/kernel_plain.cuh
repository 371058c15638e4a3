// The same transform at plain speed, a pass over memory for each radix, with exact factors: for spectra and for double.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/fft_conv/dft.cuh>
#include <tileweld/fft_conv/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

struct plain_pass {
  radix_list radices;
  int pass;
  int points;
  int stride;         // between the pieces that this pass combines
  int segment_lines;  // if not 0, the last pass leaves the order of `spectrum_index`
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

/// The angle of a row's `index`-th polynomial before a pass. Each earlier pass gave the index one digit.
TILEWELD_DEVICE double polynomial_angle(const radix_list& radices, int pass, int index) {
  int reversed = 0;
  int count = 1;
#pragma unroll
  for (int earlier = radix_list::size - 1; earlier >= 0; --earlier) {
    if (earlier >= pass) continue;
    reversed = reversed * radices.items[earlier] + index % radices.items[earlier];
    index /= radices.items[earlier];
    count *= radices.items[earlier];
  }
  return (reversed + static_cast<double>(row_angle)) / count;
}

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
  int at = (polynomial * radix + k) * step.stride + column % step.stride;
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
  if (step.stride == 1 && step.segment_lines != 0) {
    const int line = column % step.segment_lines;
    at = (column - line) * line_points + spectrum_index(line, k, step.segment_lines);
  }
  row[at] = step.way == forward ? sum : sum * twist;
}

/// Tap `lead + j` goes to x^j. Modulo x^N - i, the taps of the future, with j below 0, go to -i x^(N + j).
template <class Real>
__global__ void wrap_filter_kernel(basic_complex<Real>* spectra, const any_view<2> filter, index_t lead, int length,
                                   int points, Real gain) {
  for_each_index(filter.extent(0) * points, [&](index_t i) {
    const auto tap = [&](index_t j) {
      const bool used = j > -length && j < length && lead + j >= 0 && lead + j < filter.extent(1);
      return used ? filter.load<Real>(i / points, lead + j) * gain : 0;
    };
    spectra[i] = {tap(i % points), -tap(i % points - points)};
  });
}

/// Row g of `tables` is filter g backwards, from tap `last` on, with zeros outside it.
template <class Real>
__global__ void reverse_filter_kernel(Real* tables, const any_view<2> filter, index_t last, int pitch) {
  for_each_index(filter.extent(0) * pitch, [&](index_t i) {
    const index_t tap = last - i % pitch;
    tables[i] = tap >= 0 && tap < filter.extent(1) ? filter.load<Real>(i / pitch, tap) : 0;
  });
}

/// An operand at one position of a row; 1 if it is absent.
template <class Real>
TILEWELD_DEVICE Real operand_at(const operand<Real>& source, const row_place& row, int t) {
  if (!source.present()) return 1;
  const short_filter<Real>& filter = source.filter;
  if (filter.taps == nullptr) return source.data(row.sample, row.channel, t);
  Real sum = filter.bias == nullptr ? 0 : filter.bias[row.channel];
  for (int k = greatest(filter.left - t, 0); k < least(filter.size, row.length + filter.left - t); ++k) {
    sum +=
        filter.taps[index_t{filter.size} * row.channel + k] * source.data(row.sample, row.channel, t + k - filter.left);
  }
  return sum;
}

enum class plain_step { load, multiply, store };

/// What comes before, between and after the transforms of some rows, a point for each thread.
template <class Real>
__global__ void plain_step_kernel(plain_step step, const launched_call<Real> x,
                                  const filter_bank<basic_complex<Real>, Real> spectra, basic_complex<Real>* scratch,
                                  index_t first_row, index_t rows) {
  const int points = static_cast<int>(spectra.pitch);
  for_each_index(rows * points, [&](index_t i) {
    const row_place row(x, static_cast<unsigned>(first_row + i / points));
    const int t = static_cast<int>(i % points);
    if (step == plain_step::load) {
      scratch[i] = {t < row.length ? operand_at(x.value, row, t) * operand_at(x.pre_gate, row, t) : 0, 0};
    } else if (step == plain_step::multiply) {
      scratch[i] = scratch[i] * (spectra.of(row)[t] + basic_complex<Real>{spectra.skip_of(row) / points, 0});
    } else if (t < row.extent) {
      x.y(row.sample, row.channel, t) =
          t < row.length ? scratch[i].re * operand_at(x.post_gate, row, t) * operand_at(x.second_post_gate, row, t) : 0;
    }
  });
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
