// The checks of the backward passes of Hyena and of its mixer, shared with the reference.
#pragma once

#include <tileweld/hyena/backward/types.cuh>
#include <tileweld/hyena/problem.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

inline constexpr index_t max_tokens = index_t{1} << 30;  // one axis of a GEMM

template <class Problem, class Forward>
result<Problem> with_given_taps(const result<Forward>& forward) {
  TILEWELD_TRY(forward);
  if (forward->stateful) return status(errc::unsupported, "stateful is set; a state has no backward pass");
  for (const filter_size& filter : forward->long_filters) {
    if (filter.modes > 0) {
      return status(errc::unsupported,
                    "a long filter is a modal filter; training takes its taps as a view, and gives their gradient");
    }
    if (!filter.generated) continue;
    return status(errc::unsupported,
                  "a long filter's taps are a network; training takes them as a view, and gives their gradient");
  }
  return training::extended<Problem>(forward);
}

inline void gradient_fields(field_list& list, const field_name& name, const sizes& size,
                            const hyena_mixer_gradients& gradients) {
  const auto short_filter = [&](const field_name& own, const linear_gradients& given, const filter_size& filter) {
    list.require(filter.taps > 0 || (!given.weight.present() && !given.bias.present()),
                 "d_weights has a gradient for %s, which was left out", own.word());
    training::linear_fields(list, own, given, filter.groups, filter.taps);
  };
  training::entries_or_none(list, "d_weights' gate_filters", gradients.gate_filters, size.gate_filters.size());
  training::entries_or_none(list, "d_weights' long_filters", gradients.long_filters, size.long_filters.size());
  if (list.failed()) return;
  short_filter(name / "value_filter", gradients.value_filter, size.value_filter);
  for (std::size_t i = 0; i < gradients.gate_filters.size(); ++i) {
    list.enter("gate", static_cast<index_t>(i));
    short_filter(name / "gate_filters", gradients.gate_filters[i], size.gate_filters[i]);
  }
  for (std::size_t i = 0; i < gradients.long_filters.size(); ++i) {
    list.enter("long filter", static_cast<index_t>(i));
    list.optional_output(name / "taps", gradients.long_filters[i].taps,
                         {size.long_filters[i].groups, size.long_filters[i].taps});
    list.optional_output(name / "skip", gradients.long_filters[i].skip, {size.channels});
  }
  list.leave();
}

struct mixer_problem : mixer::problem {
  using mixer::problem::fields;

  static result<mixer_problem> of(const hyena_mixer_weights& weights, const hyena_mixer_options& options) {
    return with_given_taps<mixer_problem>(mixer::problem::of(weights, options));
  }

  void fields(field_list& list, const hyena_mixer_gradients& gradients) const {
    gradient_fields(list, "d_weights", *this, gradients);
  }

  template <class T>
  void fields(field_list& list, const hyena_mixer_backward_args<T>& back) const {
    const index_t shape[] = {back.forward.value.extent(0), channels, back.forward.value.extent(2)};
    list.input("d_y", back.d_y, shape);
    list.optional_output("d_value", back.d_value, shape);
    training::entries_or_none(list, "d_gates", back.d_gates, gate_filters.size());
    for (std::size_t i = 0; i < back.d_gates.size(); ++i)
      list.optional_output({"d_gates", static_cast<index_t>(i)}, back.d_gates[i], shape);
  }
};

struct problem : hyena::problem {
  using hyena::problem::fields;

  static result<problem> of(const hyena_weights& weights, const hyena_options& options) {
    return with_given_taps<problem>(hyena::problem::of(weights, options));
  }

  void fields(field_list& list, const hyena_gradients& gradients) const {
    training::linear_fields(list, "d_weights.in_proj", gradients.in_proj, streams() * channels, inputs);
    training::linear_fields(list, "d_weights.out_proj", gradients.out_proj, outputs, channels);
    gradient_fields(list, "d_weights.mixer", *this, gradients.mixer);
  }

  template <class T>
  void fields(field_list& list, const hyena_backward_args<T>& back) const {
    const view<const T, 3>& x = back.forward.x;
    list.input("d_y", back.d_y, {x.extent(0), x.extent(1), outputs});
    list.optional_output("d_x", back.d_x, {x.extent(0), x.extent(1), inputs});
  }

  template <class T>
  void fields(field_list& list, const hyena_args<T>& args) const {
    hyena::problem::fields(list, args);
    if (!list.failed()) list.size("the number of tokens of x", args.x.extent(0) * args.x.extent(1), 0, max_tokens);
  }
};

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
