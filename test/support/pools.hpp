// Owners of random, poisoned and copied tensors, and the measures that compare them. Failures throw.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/options.cuh>

#include <cmath>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "support/device_access.hpp"

namespace tw = tileweld;

namespace support {

/// How a tensor lies in memory. The default is dense and aligned.
struct placement {
  std::vector<int> order = {};  // NOLINT(readability-redundant-member-init): lets callers leave it out.
  index_t padding = 0;          // elements added to each innermost row
  index_t offset = 0;           // elements by which the start is off alignment
  index_t spacing = 1;          // the innermost stride
  int reversed = -1;            // the axis with a negative stride, if any
};

/// Dense half of the time; otherwise any order of the axes, padded, misaligned, spaced out or reversed.
placement random_placement(std::mt19937& random, int rank);

template <class T, int Rank>
tw::view<T, Rank> view_of(const footprint& tensor) {
  index_t extents[Rank];
  index_t strides[Rank];
  for (int axis = 0; axis < Rank; ++axis) {
    extents[axis] = tensor.extents[axis];
    strides[axis] = tensor.strides[axis];
  }
  return {static_cast<T*>(const_cast<void*>(tensor.data)), extents, strides};
}

/// Sets the strides, none reversed, and returns the elements that the tensor spans with its padding.
index_t lay_out(footprint& tensor, const placement& where);

/// Throws unless they are the same.
void require_same_shape(const footprint& a, const footprint& b);

std::vector<double> host_values(const footprint& tensor);
std::vector<double> device_values(const footprint& tensor);

/// Copies a host tensor into a device tensor of the same shape, rounding it.
template <class T, class U, int Rank>
void write(const tw::view<T, Rank>& device, const tw::view<U, Rank>& host) {
  if (device.size() != host.size()) throw std::runtime_error("write: the shapes differ");
  write_device(footprint::of(device), host_values(footprint::of(host)).data());
}

/// Device tensors, each between guard bands of poison. Padding is poison too, so a stray read shows as NaN.
class device_pool {
 public:
  explicit device_pool(std::uint64_t seed = 1) : seed_(seed << 20) {}

  /// A poisoned tensor of this type and these extents.
  footprint allocate(footprint shape, const placement& where = {});

  template <class T, int Rank>
  tw::view<T, Rank> poisoned(const index_t (&extents)[Rank], const placement& where = {}) {
    return view_of<T, Rank>(
        allocate(footprint::of(tw::view<T, Rank>(static_cast<T*>(nullptr), extents, extents)), where));
  }

  template <class T, int Rank>
  tw::view<T, Rank> normal(const index_t (&extents)[Rank], double scale = 1, double mean = 0,
                           const placement& where = {}) {
    const tw::view<T, Rank> made = poisoned<T>(extents, where);
    fill_random(footprint::of(made), distribution::normal, ++seed_, scale, mean);
    return made;
  }

  template <class T, int Rank>
  tw::view<T, Rank> uniform(const index_t (&extents)[Rank], double low, double high, const placement& where = {}) {
    const tw::view<T, Rank> made = poisoned<T>(extents, where);
    fill_random(footprint::of(made), distribution::uniform, ++seed_, high - low, low);
    return made;
  }

  /// Normal weights scaled by fan-in, and a small bias.
  template <class T>
  tw::linear_weights linear(index_t outputs, index_t inputs, bool biased = true) {
    tw::linear_weights layer;
    layer.weight = normal<T>({outputs, inputs}, 1 / std::sqrt(static_cast<double>(inputs)));
    if (biased) layer.bias = normal<T>({outputs}, 0.1);
    return layer;
  }

  /// A host tensor rounded to T. An absent one stays absent.
  template <class T, class U, int Rank>
  tw::view<T, Rank> upload(const tw::view<U, Rank>& host, const placement& where = {}) {
    if (!host.present()) return {};
    footprint shape = footprint::of(host);
    shape.type = tw::element_type_of<T>;
    const auto made = view_of<T, Rank>(allocate(shape, where));
    write(made, host);
    return made;
  }

  template <class T>
  tw::view<T, 1> upload(const std::vector<T>& values) {
    return upload<T>(tw::view(values.data(), values.size()));
  }

  template <class T>
  tw::linear_weights upload(const tw::linear_weights& host) {
    return {upload<T>(host.weight), upload<T>(host.bias)};
  }

  tw::device_span workspace(std::size_t bytes) {
    return {bytes == 0 ? nullptr : poisoned<std::uint8_t>({static_cast<index_t>(bytes)}).data(), bytes};
  }

  /// Whether every byte outside the tensors, padding included, is still poison.
  bool guards_intact() const;

 private:
  struct allocation {
    tw::buffer memory;
    footprint tensor;
    index_t spanned;
  };

  std::uint64_t seed_;
  std::vector<allocation> allocations_;
};

/// Dense host tensors.
class host_pool {
 public:
  explicit host_pool(std::uint64_t seed = 1) : random_(seed) {}

  template <int Rank>
  tw::view<double, Rank> poisoned(const index_t (&extents)[Rank]) {
    const footprint shape = footprint::of(tw::view<double, Rank>(static_cast<double*>(nullptr), extents, extents));
    return keep<double, Rank>(shape, std::vector<double>(static_cast<std::size_t>(element_count(shape)), std::nan("")));
  }

  template <int Rank>
  tw::view<double, Rank> normal(const index_t (&extents)[Rank], double scale = 1, double mean = 0) {
    const tw::view<double, Rank> made = poisoned(extents);
    std::normal_distribution<double> draw;
    for (index_t i = 0; i < made.size(); ++i) made.data()[i] = mean + scale * draw(random_);
    return made;
  }

  /// A device tensor, or any slice of one. An absent one stays absent.
  template <class T = double, class U, int Rank>
  tw::view<T, Rank> copy(const tw::view<U, Rank>& device) {
    if (!device.present()) return {};
    const std::vector<double> values = device_values(footprint::of(device));
    using stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;  // std::vector packs bools
    return keep<T, Rank>(footprint::of(device), std::vector<stored>(values.begin(), values.end()));
  }

  tw::linear_weights copy(const tw::linear_weights& device) { return {copy(device.weight), copy(device.bias)}; }

 private:
  template <class T, int Rank, class Stored>
  tw::view<T, Rank> keep(footprint shape, std::vector<Stored> values) {
    values.reserve(1);  // an empty tensor is present
    const auto kept = std::make_shared<std::vector<Stored>>(std::move(values));
    owned_.push_back(kept);
    shape.data = kept->data();
    lay_out(shape, {});
    return view_of<T, Rank>(shape);
  }

  std::mt19937_64 random_;
  std::vector<std::shared_ptr<void>> owned_;
};

/// |got - want| / |want| in the 2-norm, over any number of host tensors or single values.
class error_sum {
 public:
  void add(double got, double want) {
    difference_ += (got - want) * (got - want);
    reference_ += want * want;
  }

  template <class T, class U, int Rank>
  void add(const tw::view<T, Rank>& got, const tw::view<U, Rank>& want) {
    add(footprint::of(got), footprint::of(want));
  }

  double absolute() const { return std::sqrt(difference_); }
  double reference() const { return std::sqrt(reference_); }
  double relative() const { return difference_ == 0 ? 0 : std::sqrt(difference_ / reference_); }

 private:
  void add(const footprint& got, const footprint& want);

  double difference_ = 0;
  double reference_ = 0;
};

template <class T, class U, int Rank>
double relative_error(const tw::view<T, Rank>& got, const tw::view<U, Rank>& want) {
  error_sum sum;
  sum.add(got, want);
  return sum.relative();
}

/// The largest relative error that the library promises.
template <class T>
constexpr double tolerance(tw::precision mode = tw::precision::fp32) {
  if (std::is_same_v<T, double>) return 1e-12;
  if (std::is_same_v<T, __half>) return 3e-3;
  if (std::is_same_v<T, __nv_bfloat16> || mode == tw::precision::bf16) return 1e-2;
  return mode == tw::precision::tf32 ? 3e-3 : 1e-5;
}

bool same_bits(const footprint& a, const footprint& b);

template <class T, class U, int Rank>
bool same_bits(const tw::view<T, Rank>& device_a, const tw::view<U, Rank>& device_b) {
  return same_bits(footprint::of(device_a), footprint::of(device_b));
}

template <class T, int Rank>
bool is_poisoned(const tw::view<T, Rank>& device) {
  return written_bytes(footprint::of(device)) == 0;
}

}  // namespace support
