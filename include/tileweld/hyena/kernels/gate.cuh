// The base form's gates past the second.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/fft_conv/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// Multiplies y by a gate that the convolution had no room for.
template <class T>
__global__ void apply_gate(const view<T, 3> y, const fft_conv::operand<T> gate) {
  using real = sum_t<T>;
  const fft_conv::short_filter<real>& filter = gate.filter;
  const index_t length = y.extent(2);
  for_each_index(y.size(), [&](index_t i) {
    const auto row = static_cast<unsigned>(i / length);
    const unsigned sample = row / static_cast<unsigned>(y.extent(1));
    const unsigned channel = row % static_cast<unsigned>(y.extent(1));
    const index_t t = i - row * length;
    const auto read = [&](index_t at) { return convert<real>(gate.data(sample, channel, at)); };
    real factor = filter.taps == nullptr ? read(t) : filter.bias[channel];
    for (int k = 0; k < filter.size; ++k) {
      const index_t at = t + k - filter.left;
      if (at >= 0 && at < length) factor += filter.taps[index_t{filter.size} * channel + k] * read(at);
    }
    T& out = y(sample, channel, t);
    out = convert<T>(convert<real>(out) * factor);
  });
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
