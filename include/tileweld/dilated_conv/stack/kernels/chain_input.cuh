// The norm and the activation of a chain's stage, on a thread's vectors.
#pragma once

#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// (x + offset) * scale + shift
template <int Channels>
struct alignas(tile::vector_bytes) affine_constants {
  float offset[Channels];
  float scale[Channels];
  float shift[Channels];
};

/// Of one word. Halves stay in pairs, and meet the slope in two parts, so that it is not rounded.
template <class T>
TILEWELD_DEVICE std::uint32_t leaky_operand(std::uint32_t word, float slope) {
  const auto leaky = [&](float x) { return fmaxf(x, slope * x); };
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 high = __float2half2_rn(slope);
    const __half2 low = __float2half2_rn(slope - __low2float(high));
    const __half2 x = reinterpret_cast<const __half2&>(word);
    const __half2 y = __hmax2(x, __hfma2(x, high, __hmul2(x, low)));
    return reinterpret_cast<const std::uint32_t&>(y);
  } else if constexpr (is_16_bit<T>) {
    const float2 x = arch::unpack<T>(word);
    return arch::pack<T>(leaky(x.x), leaky(x.y));
  } else {
    return arch::pack_tf32<false>(leaky(__uint_as_float(word)));
  }
}

template <int Count, int Length, int Channels>
TILEWELD_DEVICE void normalise_vectors(float (&x)[Count][Length], const affine_constants<Channels>& norm, int channel,
                                       bool offsets) {
  float scale[Length];
  float shift[Length];
  if (offsets) {
    tile::load_vector(shift, norm.offset + channel);
#pragma unroll
    for (int i = 0; i < Count * Length; ++i) x[i / Length][i % Length] += shift[i % Length];
  }
  tile::load_vector(scale, norm.scale + channel);
  tile::load_vector(shift, norm.shift + channel);
#pragma unroll
  for (int i = 0; i < Count * Length; ++i)
    x[i / Length][i % Length] = fmaf(x[i / Length][i % Length], scale[i % Length], shift[i % Length]);
}

/// The vectors take turns in the first, for which alone the long functions are compiled.
template <int Count, int Length>
TILEWELD_DEVICE void activate_vectors(const activation& function, float (&x)[Count][Length]) {
  if (function.kind == activation_kind::leaky_relu) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      tile::activate_each<activation_kind::leaky_relu, tile::accuracy::full>(x[i], function.negative_slope);
  } else if (function.kind == activation_kind::relu) {
#pragma unroll
    for (int i = 0; i < Count; ++i) tile::activate_each<activation_kind::relu, tile::accuracy::full>(x[i]);
  } else if (function.kind != activation_kind::none) {
#pragma unroll 1
    for (int turn = 0; turn < Count; ++turn) {
      float own[Length];
#pragma unroll
      for (int i = 0; i < Length; ++i) own[i] = x[0][i];
      tile::activate_each<tile::accuracy::full>(function, own);
#pragma unroll
      for (int i = 0; i < Count * Length; ++i)
        x[i / Length][i % Length] = i / Length + 1 < Count ? x[(i / Length + 1) % Count][i % Length] : own[i % Length];
    }
  }
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
