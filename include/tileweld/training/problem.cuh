// The checks of a backward call, shared with the references. A training class's problem lists two more structs:
//
//     void fields(field_list&, backward args) const   the gradients of the call's tensors
//     void fields(field_list&, gradients) const       those of the weights
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

inline void linear_fields(field_list& list, const field_name& name, const linear_gradients& layer, index_t outputs,
                          index_t inputs) {
  list.optional_output(name / "weight", layer.weight, {outputs, inputs});
  list.optional_output(name / "bias", layer.bias, {outputs});
}

inline void norm_fields(field_list& list, const field_name& name, const norm_gradients& norm, index_t channels) {
  list.optional_output(name / "weight", norm.weight, {channels});
  list.optional_output(name / "bias", norm.bias, {channels});
}

/// The gradient of an optional input.
template <class View, class Input, int Rank>
void gradient_field(field_list& list, const char* name, const View& gradient, const Input& input,
                    const index_t (&shape)[Rank], const in_place_names& in_place = {}) {
  list.require(input.present() || !gradient.present(), "%s is given, but forward has no such input", name);
  list.optional_output(name, gradient, shape, in_place);
}

/// A vector of gradients may be left empty as a whole.
template <class Vector>
void entries_or_none(field_list& list, const char* name, const Vector& given, std::size_t expected) {
  if (!given.empty()) list.entries(name, given.size(), expected);
}

template <class Vector>
typename Vector::value_type entry_or_empty(const Vector& given, std::size_t index) {
  return given.empty() ? typename Vector::value_type() : given[index];
}

template <class Problem, class Back>
void backward_fields(field_list& list, const Problem& problem, const Back& back) {
  list.inputs_of(problem, back.forward);
  if (list.failed()) return;
  problem.fields(list, back);
  problem.fields(list, back.d_weights);
}

/// An operator's problem as that of its training class, which derives from it.
template <class Problem, class Forward>
result<Problem> extended(const result<Forward>& forward) {
  TILEWELD_TRY(forward);
  return Problem{*forward};
}

}  // namespace detail::training
TILEWELD_END_NAMESPACE
