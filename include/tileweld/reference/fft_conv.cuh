// The FFT convolution in float64 on the host.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/reference/common.cuh>

#include <complex>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The textbook radix-2 transform, in place, for a power of two.
inline void fourier_transform(std::vector<std::complex<double>>& x) {
  const std::size_t size = x.size();
  for (std::size_t i = 1, reversed = 0; i < size; ++i) {
    std::size_t bit = size / 2;
    for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
    reversed ^= bit;
    if (i < reversed) std::swap(x[i], x[reversed]);
  }
  std::vector<std::complex<double>> roots;
  for (std::size_t half = 1; half < size; half *= 2) {
    roots.resize(half);
    for (std::size_t k = 0; k < half; ++k) roots[k] = std::polar(1.0, -std::acos(-1.0) * static_cast<double>(k) / static_cast<double>(half));
    for (std::size_t start = 0; start < size; start += 2 * half) {
      for (std::size_t k = 0; k < half; ++k) {
        const std::complex<double> turned = roots[k] * x[start + half + k];
        x[start + half + k] = x[start + k] - turned;
        x[start + k] += turned;
      }
    }
  }
}

/// All a.size() + b.size() - 1 terms of the convolution of two sequences that are not empty.
inline std::vector<double> full_convolution(const std::vector<double>& a, const std::vector<double>& b) {
  constexpr std::size_t short_enough = 64;
  std::vector<double> sums(a.size() + b.size() - 1);
  if (std::min(a.size(), b.size()) <= short_enough) {
    for (std::size_t i = 0; i < a.size(); ++i) {
      for (std::size_t j = 0; j < b.size(); ++j) sums[i + j] += a[i] * b[j];
    }
    return sums;
  }
  std::size_t size = 1;
  while (size < sums.size()) size *= 2;
  const auto spectrum_of = [&](const std::vector<double>& values) {
    std::vector<std::complex<double>> spectrum(values.begin(), values.end());
    spectrum.resize(size);
    fourier_transform(spectrum);
    return spectrum;
  };
  std::vector<std::complex<double>> product = spectrum_of(a);
  const std::vector<std::complex<double>> other = spectrum_of(b);
  // Transforming the conjugate gives the conjugate of the inverse transform, which has the same real part.
  for (std::size_t i = 0; i < size; ++i) product[i] = std::conj(product[i] * other[i]);
  fourier_transform(product);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = product[i].real() / static_cast<double>(size);
  return sums;
}

}  // namespace detail

/// What `tileweld::fft_conv` computes, on views of host memory.
inline status fft_conv(const fft_conv_weights& weights, const fft_conv_options& options, const fft_conv_args<double>& args) {
  namespace fft = tileweld::detail::fft;
  detail::checker check;
  fft::check_creation(check, weights, options);
  TILEWELD_TRY(check.verdict());
  const fft::sizes size = fft::sizes_of(weights, options);
  fft::check_args(check, args, size);
  TILEWELD_TRY(check.verdict());

  const index_t extent = args.u.extent(2);
  detail::parallel_for(args.u.extent(0) * size.channels, [&](index_t row) {
    const index_t sample = row / size.channels;
    const index_t channel = row % size.channels;
    const index_t length = args.lengths.present() ? std::clamp<index_t>(args.lengths(sample), 0, extent) : extent;
    for (index_t t = length; t < extent; ++t) args.y(sample, channel, t) = 0;
    if (length == 0) return;

    const auto gate = [&](const view<const double, 3>& tensor, index_t t) { return tensor.present() ? tensor(sample, channel, t) : 1.0; };
    std::vector<double> w;
    for (index_t t = 0; t < length; ++t) w.push_back(args.u(sample, channel, t) * gate(args.pre_gate, t));
    const any_view<1> filter = weights.filter.select(0, channel / (size.channels / size.groups));
    const std::vector<double> sums = detail::full_convolution(w, detail::values_or(filter, std::min(size.taps, size.lead + length), 0));
    const double skip = size.has_skip ? weights.skip.load<double>(channel) : 0;
    for (index_t t = 0; t < length; ++t) {
      args.y(sample, channel, t) = gate(args.post_gate, t) * (sums[static_cast<std::size_t>(t + size.lead)] + skip * w[static_cast<std::size_t>(t)]);
    }
  });
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
