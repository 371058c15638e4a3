// How planes of __half keep their 11 bits without a promise about the data. Gates and masks put a and b anywhere in
// float's range, so every scale is measured.
//
//     first stage   scales each cell, 8 channels by 16 positions of a row, and records its amax
//     level_rows    gives all the cells of a row the scale of the largest, and bounds the row's 2-norm
//     product       divides t[i, j] by the bounds of its two rows, so that it cannot overflow
//     last stage    multiplies them back, inside the second norm's factor
//
// The weights put ordinary cells in a window where they stay as they are, so `level_rows` seldom reads more than the
// amaxes. Channels share a scale, because the second norm measures each against the largest.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>
#include <tileweld/triangle/kernels/planes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Where the amax of the cell that holds this element lies. `number` counts positions through the plane.
TILEWELD_DEVICE index_t cell_index(const plane_shape& shape, int hidden, int entry, int number, int channel) {
  const unsigned cell = static_cast<unsigned>(entry * static_cast<int>(shape.stride()) + number) / cell_positions;
  return index_t{cell} * cell_layers(hidden) + static_cast<unsigned>(channel) / cell_channels;
}

template <int Count>
TILEWELD_DEVICE float amax_of(const float (&values)[Count]) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) amax = fmaxf(amax, fabsf(values[i]));
  return amax;
}

/// The largest magnitude of a cell, of which only the exponent counts.
class cell_amax {
 public:
  TILEWELD_DEVICE explicit cell_amax(float magnitude) : magnitude_(magnitude) {}
  TILEWELD_DEVICE static cell_amax of_exponent(std::uint8_t exponent) {
    return cell_amax(__uint_as_float(std::uint32_t{exponent} << mantissa_bits));
  }

  TILEWELD_DEVICE std::uint8_t exponent() const {
    return static_cast<std::uint8_t>(__float_as_uint(magnitude_) >> mantissa_bits);
  }
  TILEWELD_DEVICE float magnitude() const { return magnitude_; }

  /// The power of two by which the cell is stored. A larger amax never has a larger one.
  TILEWELD_DEVICE float factor() const { return in_window() ? 1 : tile::scale_to_exponent(magnitude_, top_exponent); }

  template <int Count>
  TILEWELD_DEVICE void scale(float (&values)[Count]) const {
    if (in_window()) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] *= factor();
  }

 private:
  static constexpr int mantissa_bits = 23;

  TILEWELD_DEVICE bool in_window() const {
    constexpr float lowest = 1 << 5;  // which leaves 19 binades of normal numbers below the amax
    return magnitude_ >= lowest && magnitude_ < 2 << top_exponent;
  }

  float magnitude_;
};

inline constexpr int level_threads = 128;

struct level_params {
  side_planes sides[2];
  plane_shape shape;
  int hidden;
  const float* side_unit;
};

/// What the amaxes of one row say. Each warp that constructs it reads them all.
struct row_summary {
  TILEWELD_DEVICE row_summary(const std::uint8_t* amaxes, int cells, int layers) {
    static_assert(band_hidden / cell_channels == sizeof(std::uint32_t), "a band's amaxes are one word");
    constexpr float none = 0x1p127F;
    float largest = 0;
    float smallest = none;  // of those that are not zero
    double squares = 0;
    for (int cell = arch::lane_index(); cell < cells; cell += warp_size) {
      const auto* words = reinterpret_cast<const std::uint32_t*>(amaxes + cell * layers);
      float tallest = 0;
#pragma unroll 4
      for (int band = 0; band < layers / 4; ++band) {
        const std::uint32_t word = words[band];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float amax = cell_amax::of_exponent(static_cast<std::uint8_t>(word >> 8 * i)).magnitude();
          tallest = fmaxf(tallest, amax);
          smallest = fminf(smallest, amax > 0 ? amax : none);
        }
      }
      largest = fmaxf(largest, tallest);
      squares += static_cast<double>(tallest) * tallest;
    }
    factor = cell_amax(arch::warp_amax(largest)).factor();
    is_level = cell_amax(-tile::max_by_warp(-smallest)).factor() <= factor;
    // An element is less than twice its cell's recorded amax.
    norm = 2 * sqrtf(cell_positions * static_cast<float>(tile::sum_by_warp(squares) * factor * factor));
  }

  float factor;   // by which the whole row is to be stored
  float norm;     // at least the 2-norm of any of its channels, as they are then stored
  bool is_level;  // every cell has that factor already, or holds zeros
};

/// Block (row, entry, side) brings one row of a or b to one scale, and writes its factor and its unit.
template <class Plane>
__global__ void __launch_bounds__(level_threads) level_rows(const __grid_constant__ level_params params) {
  if constexpr (arch::has_sm80) {
    const side_planes& side = params.sides[blockIdx.z];
    const plane_shape& shape = params.shape;
    const int row = static_cast<int>(blockIdx.x);
    const int entry = static_cast<int>(blockIdx.y);
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    if (side.data == nullptr) return;

    const int layers = cell_layers(params.hidden);
    const std::uint8_t* amaxes = side.amaxes + cell_index(shape, params.hidden, entry, row * shape.pitch, 0);
    const float side_unit = *params.side_unit;
    const row_summary whole(amaxes, shape.pitch / cell_positions, layers);
    if (threadIdx.x == 0) {
      constexpr float stored_norm = 255;  // whose square fits fp16
      side.row_factors[entry * shape.rows + row] = whole.norm > 0 ? stored_norm / whole.norm : 0;
      side.row_units[entry * shape.rows + row] = whole.norm / stored_norm / whole.factor * side_unit;
    }
    if (whole.is_level) return;

    constexpr int length = tile::vector_length<Plane>;
    for (int channel = arch::warp_index(); channel < params.hidden; channel += level_threads / warp_size) {
      Plane* line = static_cast<Plane*>(side.data) + (entry * index_t{params.hidden} + channel) * shape.stride() +
                    row * shape.pitch;
      for (int column = arch::lane_index() * length; column < shape.pitch; column += warp_size * length) {
        const auto amax = cell_amax::of_exponent(amaxes[column / cell_positions * layers + channel / cell_channels]);
        if (amax.magnitude() == 0 || amax.factor() == whole.factor) continue;
        const float change = whole.factor * arch::reciprocal_approx(amax.factor());
        float values[length];
        tile::load_vector(values, line + column);
#pragma unroll
        for (int i = 0; i < length; ++i) values[i] *= change;
        tile::store_vector(line + column, values);
      }
    }
  }
}

/// The GEMM's epilogue, for the planes from `first_plane` on.
struct scale_by_rows : gemm::identity {
  TILEWELD_DEVICE float row_term(int plane, int row) const { return factors.of_row(entry_of(plane), row); }
  TILEWELD_DEVICE float column_term(int plane, int column) const { return factors.of_column(entry_of(plane), column); }
  TILEWELD_DEVICE float operator()(float sum, const gemm::element<float>& at) const {
    return sum * at.row_term * at.column_term;
  }

  TILEWELD_DEVICE int entry_of(int plane) const { return (first_plane + plane) / hidden; }

  outer_factors factors;
  int first_plane = 0;
  int hidden = 1;
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
