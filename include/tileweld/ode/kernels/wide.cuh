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

/// Rounds rows of floats, a block to each, under a power of two for each. Both pitches are whole units.
template <class T>
__global__ void scale_rows(view<const float, 3> from, view<T, 3> to, float* unscales) {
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
      tile::store_vector(&to(0, row, 0) + i * length,
                         {scale * values[0], scale * values[1], scale * values[2], scale * values[3]});
    }
    if (threadIdx.x == 0) unscales[row] = tile::exact_inverse(scale);
  }
}

/// Takes the scale of its row of inputs out of a sum.
template <class T>
struct unscaling_epilogue : gemm::identity {
  using real = sum_t<T>;

  TILEWELD_DEVICE real row_term(int /*batch*/, int row) const { return scales_rows<T> ? unscales[row] : 0; }
  TILEWELD_DEVICE static real biased(real sum, const gemm::element<real>& at) {
    return scales_rows<T> ? sum * at.row_term + at.column_term : sum + at.column_term;
  }

  const float* unscales = nullptr;
};

template <class T, tile::accuracy Level, class Real = sum_t<T>>
struct hidden_epilogue : unscaling_epilogue<T> {
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const {
    return terms.row[column] + (terms.time_weights == nullptr ? 0 : t * terms.time_weights[column]);
  }
  TILEWELD_DEVICE Real element_term(int /*batch*/, int row, int column) const {
    return terms.sample_rows == nullptr ? 0 : terms.sample_rows[static_cast<index_t>(row) * terms.pitch + column];
  }

  TILEWELD_DEVICE Real operator()(Real sum, const gemm::element<Real>& at) const {
    return this->biased(sum, at) + at.element_term;
  }

  template <int Count>
  TILEWELD_DEVICE void finish(Real (&results)[Count]) const {
    if constexpr (std::is_same_v<Real, double>) {
#pragma unroll
      for (Real& each : results) each = activate_double(function.kind, each);
    } else {
      const any_activation<Level> chosen{function, {}};
#pragma unroll
      for (Real& each : results) each *= chosen.input_scale();
      activate<Count>(chosen, results);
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
    return unscaling_epilogue<T>::row_term(0, least(sample_of(band, row), samples - 1));
  }
  TILEWELD_DEVICE Real element_term(int band, int row, int column) const {
    return (base + least(sample_of(band, row), samples - 1) * pitch)[column];
  }
  TILEWELD_DEVICE static int sample_of(int band, int row) { return band * band_samples + row; }

  TILEWELD_DEVICE Real operator()(Real sum, const gemm::element<Real>& at) const {
    const Real slope = this->biased(sum, at);
    const Real next = at.element_term + weight * slope;
    const int sample = sample_of(at.batch, at.row);
    if (at.inside && sample < samples) (kept + sample * pitch)[at.column] = ends_step ? next : slope;
    return next;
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
