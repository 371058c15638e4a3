// Networks too wide for the chip, and double: a chain of GEMMs, each overlapping the launch of the next.
//
// The state lies in the workspace, unrounded, beside its copy as an operand. A hidden layer's epilogue activates. The
// output layer's epilogue does the Runge-Kutta update and returns the next stage's operand, so an Euler step is one
// launch for each layer and nothing else. For __half, one more before each scales its inputs into range.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/ode/kernels/activation.cuh>
#include <tileweld/ode/kernels/solve.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Rounds rows of floats, a block to each, under a power of two for each. They keep their pitch, which is whole units.
template <class T>
__global__ void scale_rows(view<const float, 3> from, T* to, float* unscales) {
  if constexpr (arch::has_sm80) {
    constexpr int length = tile::vector_length<float>;
    constexpr int exponent = 14;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    const auto width = static_cast<int>(from.extent(2));
    const int vectors = ceil_div(width, length);
    const index_t row = blockIdx.x;
    float values[length] = {};
    float amax = 0;
    for (auto i = static_cast<int>(threadIdx.x); i < vectors; i += static_cast<int>(blockDim.x)) {
      tile::load_vector(values, &from(0, row, 0) + i * length);
#pragma unroll
      for (int k = 0; k < length; ++k) amax = fmaxf(amax, i * length + k < width ? fabsf(values[k]) : 0);
    }
    // The block is as wide as the row needs, which CUB's collectives would have to know when they are compiled.
    __shared__ float warp_amaxes[warp_size];
    amax = tile::max_by_warp(amax);
    if (arch::lane_index() == 0) warp_amaxes[threadIdx.x / warp_size] = amax;
    __syncthreads();
    amax = tile::max_by_warp(warp_amaxes[threadIdx.x % warp_size % (blockDim.x / warp_size)]);
    const float scale = tile::scale_to_exponent(amax, exponent);
    for (auto i = static_cast<int>(threadIdx.x); i < vectors; i += static_cast<int>(blockDim.x)) {
      if (vectors > static_cast<int>(blockDim.x)) tile::load_vector(values, &from(0, row, 0) + i * length);
      tile::store_vector(to + row * from.stride(1) + i * length,
                         {scale * values[0], scale * values[1], scale * values[2], scale * values[3]});
    }
    if (threadIdx.x == 0) unscales[row] = tile::exact_inverse(scale);
  }
}

/// What both epilogues do first. Their arrays' pitches are whole units, so a pair may reach past an odd width.
template <class T>
struct unscaling_epilogue : gemm::identity {
  using real = sum_t<T>;
  template <int Count>
  using terms_of = gemm::fragment_terms<real, Count>;
  static constexpr bool takes_fragments = true;

  TILEWELD_DEVICE real row_term(int /*batch*/, int row) const { return scales_rows<T> ? unscales[row] : 0; }

  /// Takes the scale of its row of inputs out of each sum, and adds its bias.
  template <int Count>
  TILEWELD_DEVICE static void add_biases(const terms_of<Count>& at, real (&sums)[Count],
                                         const real (&biases)[Count / 2]) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      sums[i] = (scales_rows<T> ? sums[i] * at.of_row[i / 2 % 2] : sums[i]) + biases[i / 4 * 2 + i % 2];
  }

  /// Calls `body(i, address)` for the pairs of sums that lie inside the first `rows` rows of `matrix`.
  template <int Count, class Element, class Body>
  TILEWELD_DEVICE static void for_each_pair(const terms_of<Count>& at, Element* matrix, int rows, int pitch,
                                            const Body& body) {
#pragma unroll
    for (int half = 0; half < 4; half += 2) {
      Element* row = matrix + (at.row_of(half) * pitch + at.column);
      const int columns = at.row_of(half) < rows ? at.columns - at.column : 0;
#pragma unroll
      for (int i = half; i < Count; i += 4) {
        if (tile::sum_column(0, i) < columns) body(i, row + tile::sum_column(0, i));
      }
    }
  }

  /// A null matrix gives zeros.
  template <int Count>
  TILEWELD_DEVICE static void fetch_pairs(terms_of<Count>& at, const real* matrix, int rows, int pitch) {
#pragma unroll
    for (real& each : at.of_element) each = 0;
    if (matrix == nullptr) return;
    for_each_pair(at, matrix, rows, pitch, [&](int i, const real* pair) {
      tile::load_vector(reinterpret_cast<real(&)[2]>(at.of_element[i]), pair);
    });
  }

  const float* unscales = nullptr;
};

template <class T, tile::accuracy Level, class Real = sum_t<T>>
struct hidden_epilogue : unscaling_epilogue<T> {
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const {
    return terms.row[column] + (terms.time_weights == nullptr ? 0 : t * terms.time_weights[column]);
  }

  template <int Count>
  TILEWELD_DEVICE void fetch(gemm::fragment_terms<Real, Count>& at) const {
    this->fetch_pairs(at, terms.sample_rows, at.rows, terms.pitch);
  }

  template <int Count>
  TILEWELD_DEVICE void apply(const gemm::fragment_terms<Real, Count>& at, Real (&sums)[Count],
                             const Real (&biases)[Count / 2]) const {
    this->add_biases(at, sums, biases);
    if constexpr (std::is_same_v<Real, double>) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] = activate_double(function.kind, sums[i] + at.of_element[i]);
    } else {
      const any_activation<Level> chosen{function, {}};
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] = (sums[i] + at.of_element[i]) * chosen.input_scale();
      activate<Count>(chosen, sums);
    }
  }

  first_layer_terms<Real> terms;  // of later layers, only `row` is set
  Real t = 0;
  activation_form function;
};

/// The slope is the sum and its bias; the result is base + weight * slope. All arrays have the same pitch. The GEMM may
/// take the samples as a batch of bands, of which the last can reach past them.
template <class T, class Real = sum_t<T>>
struct update_epilogue : unscaling_epilogue<T> {
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const { return bias[column]; }
  TILEWELD_DEVICE Real row_term(int band, int row) const {
    return unscaling_epilogue<T>::row_term(0, least(band * band_samples + row, samples - 1));
  }

  template <int Count>
  TILEWELD_DEVICE void fetch(gemm::fragment_terms<Real, Count>& at) const {
    this->fetch_pairs(at, base + at.batch * band_samples * pitch, rows_of(at), pitch);
  }

  template <int Count>
  TILEWELD_DEVICE void apply(const gemm::fragment_terms<Real, Count>& at, Real (&sums)[Count],
                             const Real (&biases)[Count / 2]) const {
    this->add_biases(at, sums, biases);
    Real stored[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Real next = at.of_element[i] + weight * sums[i];
      stored[i] = ends_step ? next : sums[i];
      sums[i] = next;
    }
    this->for_each_pair(at, kept + at.batch * band_samples * pitch, rows_of(at), pitch,
                        [&](int i, Real* pair) { tile::store_vector(pair, {stored[i], stored[i + 1]}); });
  }

  template <int Count>
  TILEWELD_DEVICE int rows_of(const gemm::fragment_terms<Real, Count>& at) const {
    return least(at.rows, samples - at.batch * band_samples);
  }

  const Real* bias = nullptr;
  const Real* base = nullptr;
  Real* kept = nullptr;  // the state after a step's last stage; the slope after any other
  Real weight = 0;
  int samples = 0;
  int pitch = 0;
  bool ends_step = false;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
