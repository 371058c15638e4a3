// What the transform in fp16 prepares: its tables, and spectra as squares. A thread makes one lane's share of a square.
#pragma once

#include <tileweld/fft_conv/kernels/half_tile.cuh>
#include <tileweld/fft_conv/kernels/plain.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Both matrices of one pass, for each of its `count` polynomials. Rows and columns are the lines of a unit.
template <class Operator>
__global__ void pass_matrices_kernel(pass_matrices* matrices, const radix_list radices, int pass, int radix,
                                     int count) {
  if constexpr (arch::has_sm80) {
    const int group_bits = group_bits_for(radix);
    for_each_index(count * warp_size, [&](index_t i) {
      const auto polynomial = static_cast<int>(i / warp_size);
      const double angle = polynomial_angle(radices, pass, polynomial);
      for (const direction way : {forward, inverse}) {
        const square matrix = square::of(arch::lane_index(), [&](int row, int column) {
          const int line = way == inverse && pass == 0 ? merged_line(row) : row;
          const int to = least(line >> group_bits, radix - 1);
          const int from = column >> group_bits;
          if (from >= radix || (line - column) % (1 << group_bits) != 0) return complex{};
          const double turns = way == forward ? from * (to + angle) : -to * (from + angle);
          return exact_cis<float>(turns / radix) * rsqrtf(static_cast<float>(radix));
        });
        (way == forward ? matrices[polynomial].split : matrices[polynomial].merge).store(arch::lane_index(), matrix);
      }
    });
  }
}

template <class Operator>
__global__ void square_tables_kernel(const half_tables tables, const radix_list radices, int squares) {
  if constexpr (arch::has_sm80) {
    for_each_index(squares, [&](index_t i) {
      tables.steps[i] =
          static_cast<float>(full_turn / square_points * polynomial_angle(radices, half_passes, static_cast<int>(i)));
    });
    for_each_index(2 * warp_size, [&](index_t i) {
      const bool is_roots = i < warp_size;
      const square matrix = square::of(arch::lane_index(), [&](int row, int column) {
        const double product = index_at(row) * index_at(column);
        return exact_cis<float>(product / (is_roots ? square_side : square_points)) * (is_roots ? 0.25F : 1.0F);
      });
      (is_roots ? tables.roots : tables.twiddles)->store(arch::lane_index(), matrix);
      if (is_roots) tables.roots[1].store(arch::lane_index(), matrix.with_quarters_transposed());
    });
  }
}

/// Raises each filter's amax, which starts at 0, to a bound on the magnitudes of its spectrum.
template <class Operator>
__global__ void spectrum_amaxes_kernel(float* amaxes, const complex* spectra, index_t filters, int squares) {
  if constexpr (arch::has_sm80) {
    for_each_index(filters * squares * warp_size, [&](index_t i) {
      float amax = 0;
      for (int k = arch::lane_index(); k < square_points; k += warp_size) {
        const complex point = spectra[i / warp_size * square_points + k];
        amax = fmaxf(amax, fabsf(point.re) + fabsf(point.im));
      }
      amax = arch::warp_amax(amax);
      if (arch::lane_index() == 0)
        atomicMax(reinterpret_cast<unsigned*>(amaxes + i / warp_size / squares), __float_as_uint(amax));
    });
  }
}

template <class Operator>
__global__ void round_spectra_kernel(stored_square* rounded, const float* amaxes, const complex* spectra,
                                     index_t filters, const transform_form form) {
  if constexpr (arch::has_sm80) {
    const int squares = form.points / square_points;
    for_each_index(filters * squares * warp_size, [&](index_t i) {
      const index_t filter = i / warp_size / squares;
      const int first = static_cast<int>(i / warp_size % squares) * square_points;
      const complex* points = spectra + filter * form.points;
      const float scale = scale_below_one(amaxes[filter]);
      const auto entry = [&](int row, int column) {
        return points[form.place_of(first + index_at(row) * square_side + index_at(column))] * scale;
      };
      rounded[i / warp_size].store(arch::lane_index(), square::of(arch::lane_index(), entry));
    });
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
