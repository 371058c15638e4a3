// The checks of the FFT convolution's backward pass, and the convolutions that make it up.
#pragma once

#include <tileweld/fft_conv/backward/types.cuh>
#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

struct problem : fft_conv::problem {
  using fft_conv::problem::fields;

  static result<problem> of(const fft_conv_weights& weights, const fft_conv_options& options) {
    return training::extended<problem>(fft_conv::problem::of(weights, options));
  }

  void fields(field_list& list, const fft_conv_gradients& gradients) const {
    list.optional_output("d_weights.filter", gradients.filter, {groups, taps});
    list.optional_output("d_weights.skip", gradients.skip, {channels});
  }

  template <class T>
  void fields(field_list& list, const fft_conv_backward_args<T>& back) const {
    const index_t shape[] = {back.forward.u.extent(0), channels, back.forward.u.extent(2)};
    list.input("d_y", back.d_y, shape);
    list.optional_output("d_u", back.d_u, shape);
    training::gradient_field(list, "d_pre_gate", back.d_pre_gate, back.forward.pre_gate, shape);
    training::gradient_field(list, "d_post_gate", back.d_post_gate, back.forward.post_gate, shape);
  }
};

/// With w = value pre_gate and v = conv(w), y is v post_gate. Then:
///
///     d_post_gate = v d_y         the forward call with another gate
///     d_v = d_y post_gate
///     d_w = conv^T(d_v)           and d_value = d_w pre_gate, d_pre_gate = d_w value
///     d_filter = the correlation of d_v with w
///
/// An operand's gradient is that of its short filter's output. There is no second post gate.
template <class T>
struct gradient_call {
  call<T> forward;  // without y
  view<const T, 3> d_y;
  view<T, 3> d_value;
  view<T, 3> d_pre_gate;
  view<T, 3> d_post_gate;
  fft_conv_gradients d_weights;
  bool accumulate = false;
  view<const T, 3> ungated = {};  // v, where it was saved

  call<T> of_w() const {
    return shaped({forward.value, forward.pre_gate, {d_y, {}}, {}, d_post_gate, forward.lengths});
  }
  call<T> of_d_v(const operand<T>& gate = {}, const view<T, 3>& to = {}) const {
    return shaped({{d_y, {}}, forward.post_gate, gate, {}, to, forward.lengths});
  }
  call<T> from_ungated() const { return {{d_y, {}}, {ungated, {}}, {}, {}, d_post_gate, forward.lengths}; }
  call<T> to_d_value() const { return of_d_v(forward.pre_gate, d_value); }
  call<T> to_d_pre_gate() const { return of_d_v(forward.value, d_pre_gate); }

  /// The same call for some channels.
  gradient_call on_channels(index_t first, index_t count) const {
    gradient_call part = *this;
    const auto cut = [&](auto& tensor) {
      if (tensor.present()) tensor = tensor.slice(1, first, count);
    };
    for (operand<T>* each : {&part.forward.value, &part.forward.pre_gate, &part.forward.post_gate}) {
      cut(each->data);
      if (each->filter.taps != nullptr) each->filter.taps += first * each->filter.size;
      if (each->filter.bias != nullptr) each->filter.bias += first;
    }
    cut(part.d_y), cut(part.d_value), cut(part.d_pre_gate), cut(part.d_post_gate), cut(part.ungated);
    if (d_weights.skip.present()) part.d_weights.skip = d_weights.skip.slice(0, first, count);
    return part;
  }

  /// Kernels take the rows' shape from y, so a call that writes nothing borrows its value's.
  static call<T> shaped(call<T> x) {
    const view<const T, 3>& from = x.value.data;
    if (!x.y.present()) {
      x.y = {const_cast<T*>(from.data()),
             {from.extent(0), from.extent(1), from.extent(2)},
             {from.stride(0), from.stride(1), from.stride(2)}};
    }
    return x;
  }
};

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
