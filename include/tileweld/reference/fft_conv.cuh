// The FFT convolution in float64 on the host.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/reference/common.cuh>

#include <complex>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The radix-2 transform of a power of two of points, with the frequencies in bit-reversed order.
template <class Real>
class fourier_transform {
 public:
  using point = std::complex<Real>;

  explicit fourier_transform(std::size_t size) {
    std::vector<std::complex<double>> roots(size / 2, 1);
    for (std::size_t known = 1; known < roots.size(); known *= 2) {
      const auto turn = std::polar(1.0, std::acos(0.0) / static_cast<double>(known));
      for (std::size_t i = 0; i < known; ++i) roots[known + i] = roots[i] * turn;
    }
    for (const auto& root : roots) roots_.emplace_back(root);
  }

  void forward(point* x, std::size_t size, std::size_t node = 0) const {
    const std::size_t half = size / 2;
    for (std::size_t k = 0; k < half; ++k) {
      const point turned = roots_[node] * x[half + k];
      x[half + k] = x[k] - turned;
      x[k] += turned;
    }
    if (half == 1) return;
    forward(x, half, 2 * node);
    forward(x + half, half, 2 * node + 1);
  }

  /// Undoes `forward`, but for a factor of `size`.
  void backward(point* x, std::size_t size, std::size_t node = 0) const {
    const std::size_t half = size / 2;
    if (half > 1) {
      backward(x, half, 2 * node);
      backward(x + half, half, 2 * node + 1);
    }
    for (std::size_t k = 0; k < half; ++k) {
      const point difference = x[k] - x[half + k];
      x[k] += x[half + k];
      x[half + k] = std::conj(roots_[node]) * difference;
    }
  }

 private:
  std::vector<point> roots_;
};

/// All a.size() + b.size() - 1 terms of the convolution of two sequences that are not empty. Where one is short,
/// they are summed directly, which keeps a NaN within its reach.
template <class Real>
std::vector<Real> full_convolution(const std::vector<Real>& a, const std::vector<Real>& b) {
  std::vector<Real> sums(a.size() + b.size() - 1);
  if ((std::min)(a.size(), b.size()) <= tileweld::detail::fft_conv::max_direct_taps) {
    for (std::size_t i = 0; i < a.size(); ++i) {
      for (std::size_t j = 0; j < b.size(); ++j) sums[i + j] += a[i] * b[j];
    }
    return sums;
  }
  std::size_t size = 1;
  while (size < sums.size()) size *= 2;
  const fourier_transform<Real> transform(size);
  const auto spectrum_of = [&](const std::vector<Real>& values) {
    std::vector<std::complex<Real>> spectrum(values.begin(), values.end());
    spectrum.resize(size);
    transform.forward(spectrum.data(), size);
    return spectrum;
  };
  std::vector<std::complex<Real>> product = spectrum_of(a);
  const std::vector<std::complex<Real>> other = spectrum_of(b);
  for (std::size_t i = 0; i < size; ++i) product[i] *= other[i];
  transform.backward(product.data(), size);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = product[i].real() / static_cast<Real>(size);
  return sums;
}

}  // namespace detail

/// What `tileweld::fft_conv` computes, on views of host memory.
inline status fft_conv(const fft_conv_weights& weights, const fft_conv_options& options,
                       const fft_conv_args<double>& args) {
  const auto problem = detail::checked_problem<detail::fft_conv::problem>(weights, options, args);
  TILEWELD_TRY(problem);
  const detail::fft_conv::sizes& size = *problem;

  const index_t extent = args.u.extent(2);
  detail::parallel_for(args.u.extent(0) * size.channels, [&](index_t row) {
    const index_t sample = row / size.channels;
    const index_t channel = row % size.channels;
    const index_t length = args.lengths.present() ? std::clamp<index_t>(args.lengths(sample), 0, extent) : extent;
    for (index_t t = length; t < extent; ++t) args.y(sample, channel, t) = 0;
    if (length == 0) return;

    const auto gate = [&](const view<const double, 3>& tensor, index_t t) {
      return tensor.present() ? tensor(sample, channel, t) : 1.0;
    };
    std::vector<double> w;
    w.reserve(static_cast<std::size_t>(length));
    for (index_t t = 0; t < length; ++t) w.push_back(args.u(sample, channel, t) * gate(args.pre_gate, t));
    const any_view<1> filter = weights.filter.select(0, channel / (size.channels / size.groups));
    const std::vector<double> sums =
        detail::full_convolution(w, detail::values_or(filter, (std::min)(size.taps, size.lead + length), 0));
    const double skip = size.has_skip ? weights.skip.load<double>(channel) : 0;
    for (index_t t = 0; t < length; ++t) {
      args.y(sample, channel, t) = gate(args.post_gate, t) * (sums[static_cast<std::size_t>(t + size.lead)] +
                                                              skip * w[static_cast<std::size_t>(t)]);
    }
  });
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
