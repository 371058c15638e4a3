// The tensors of one training step, in the order that a model asked for them. A model that asks a second book the same
// questions gets the same step again: in double, on the host, from a file, or with one tensor spoilt.
#pragma once

#include <tileweld/training/types.cuh>

#include <functional>
#include <string>
#include <vector>

#include "support/pools.hpp"

namespace support {

enum class role {
  weight,
  input,
  incoming,  // a gradient that `backward` is given
  state,     // read and written by `forward`
  output,
  gradient,
  weight_gradient,
};

struct entry {
  role part;
  std::string name;
  footprint tensor;  // a request has its type and extents
  double scale = 1;
  double mean = 0;
  placement where = {};
  /// Rewrites a normal value, given its logical position.
  std::function<double(double, index_t)> edit = {};

  bool is_result() const { return part >= role::state; }
};

class book {
 public:
  /// Answers the request with this number. It may give no tensor for a gradient.
  using source = std::function<footprint(const entry&, std::size_t)>;

  explicit book(source answer) : answer_(std::move(answer)) {}

  const std::vector<entry>& entries() const { return entries_; }

  template <class T, int Rank>
  tw::view<T, Rank> take(entry request, const index_t (&extents)[Rank]) {
    request.tensor = footprint::of(tw::view<T, Rank>(static_cast<T*>(nullptr), extents, extents));
    return view_of<T, Rank>(add(std::move(request)));
  }

  /// A weight of T, and its gradient in T's `sum_t`.
  template <class T, int Rank>
  void weight(tw::any_view<Rank>& value, tw::any_mutable_view<Rank>& gradient, const std::string& name,
              const index_t (&extents)[Rank], double scale, double mean = 0) {
    value = take<T>({role::weight, name, {}, scale, mean}, extents);
    gradient = take<tw::detail::sum_t<T>>({role::weight_gradient, "d_" + name, {}}, extents);
  }

  /// Scaled by fan-in.
  template <class T, class Layer>
  void linear(Layer& layer, tw::linear_gradients& gradients, const std::string& name, index_t outputs, index_t inputs,
              bool biased = true) {
    weight<T>(layer.weight, gradients.weight, name + ".weight", {outputs, inputs},
              1 / std::sqrt(static_cast<double>(inputs)));
    if (biased) weight<T>(layer.bias, gradients.bias, name + ".bias", {outputs}, 0.2);
  }

  template <class T, class Norm>
  void norm(Norm& layer, tw::norm_gradients& gradients, const std::string& name, index_t channels) {
    weight<T>(layer.weight, gradients.weight, name + ".weight", {channels}, 0.2, 1);
    weight<T>(layer.bias, gradients.bias, name + ".bias", {channels}, 0.2);
  }

  /// An input and its gradient.
  template <class T, class Value, class Gradient, int Rank>
  void input(Value& value, Gradient& gradient, const entry& request, const index_t (&extents)[Rank]) {
    value = take<T>(request, extents);
    gradient = take<T>({role::gradient, "d_" + request.name, {}, 1, 0, request.where}, extents);
  }

  /// An output and its gradient, which `request` describes.
  template <class T, class Value, class Gradient, int Rank>
  void output(Value& value, Gradient& gradient, entry request, const index_t (&extents)[Rank],
              role part = role::output) {
    value = take<T>({part, request.name, {}, 1, 0, request.where}, extents);
    request.part = role::incoming;
    request.name = "d_" + request.name;
    gradient = take<T>(request, extents);
  }

  /// Absent for none.
  tw::view<const int, 1> lengths(const std::vector<int>& values);

 private:
  footprint add(entry request);

  source answer_;
  std::vector<entry> entries_;
};

/// How a book draws a new step.
struct drawing {
  std::uint64_t seed = 1;
  double incoming_scale = 1;
  bool accumulates = false;  // the weights' gradients start with values
  bool is_awkward = false;   // in random strides, and with only some of the gradients
};

book draw_on_device(device_pool& gpu, const drawing& how = {});
book draw_on_host(host_pool& cpu, const drawing& how = {});

// The same values, in the types that are asked for, and new results. Make them before the step runs.
book mirror_on_device(device_pool& gpu, const book& device);
book mirror_on_host(host_pool& cpu, const book& device);

/// A dense host tensor of this type and these extents, with these values in it.
footprint place_on_host(host_pool& cpu, footprint shape, const std::vector<double>& values);

/// For an entry's `edit`: NaN past each sample's length, in a tensor whose samples and steps are so many elements
/// apart.
std::function<double(double, index_t)> spoil_padding(const std::vector<int>& lengths, index_t sample_stride,
                                                     index_t step_stride, index_t steps, index_t growth = 0);

/// For an entry's `edit`: a quarter are 0, and the others 4 / 3.
double as_dropout(double value, index_t position);

}  // namespace support
