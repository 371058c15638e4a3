// The checks of the triangle update's training calls, shared with the reference.
#pragma once

#include <tileweld/training/problem.cuh>
#include <tileweld/triangle/backward/types.cuh>
#include <tileweld/triangle/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

inline constexpr index_t max_planes = index_t{1} << 30;  // the batch of one GEMM, and the rows of all entries

struct problem : triangle::problem {
  using triangle::problem::fields;

  static result<problem> of(const triangle_weights& weights, const triangle_options& options) {
    const result<triangle::problem> forward = triangle::problem::of(weights, options);
    TILEWELD_TRY(forward);
    return problem{*forward, options.epsilon, options.gate_reads_raw};
  }

  /// Of the first stage's four layers, as one matrix.
  int side_rows() const { return 4 * width.hidden; }

  /// The first stage sees the incoming direction as the outgoing one, transposed.
  template <class View>
  View oriented(const View& tensor) const {
    return direction == triangle_direction::incoming ? tensor.transposed(1, 2) : tensor;
  }

  template <class T>
  void fields(field_list& list, const triangle_training_args<T>& args) const {
    const view<const T, 4>& z = args.z;
    triangle::problem::fields<T>(list, args);
    list.optional_input("dropout", args.dropout, {z.extent(0), z.extent(1), z.extent(1), width.channels});
    list.size("B", z.extent(0), 0, max_planes / greatest<index_t>(width.hidden, z.extent(1)));
    list.require(args.workspace_limit == 0, "workspace_limit is %zu; expected 0 in training", args.workspace_limit);
  }

  void fields(field_list& list, const triangle_gradients& gradients) const {
    const auto [channels, hidden] = width;
    training::norm_fields(list, "d_weights.norm_in", gradients.norm_in, channels);
    training::linear_fields(list, "d_weights.proj_a", gradients.proj_a, hidden, channels);
    training::linear_fields(list, "d_weights.gate_a", gradients.gate_a, hidden, channels);
    training::linear_fields(list, "d_weights.proj_b", gradients.proj_b, hidden, channels);
    training::linear_fields(list, "d_weights.gate_b", gradients.gate_b, hidden, channels);
    training::norm_fields(list, "d_weights.norm_out", gradients.norm_out, hidden);
    training::linear_fields(list, "d_weights.proj_out", gradients.proj_out, channels, hidden);
    training::linear_fields(list, "d_weights.gate_out", gradients.gate_out, channels, channels);
  }

  template <class T>
  void fields(field_list& list, const triangle_backward_args<T>& back) const {
    const view<const T, 4>& z = back.forward.z;
    const index_t shape[] = {z.extent(0), z.extent(1), z.extent(1), width.channels};
    list.input("d_out", back.d_out, shape);
    list.optional_output("d_z", back.d_z, shape);
  }

  double epsilon;
  bool gate_reads_raw;
};

template <class T>
bool residual_is_z(const triangle_args<T>& args) {
  return args.residual.present() && coincide(footprint::of(args.residual), footprint::of(args.z));
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
