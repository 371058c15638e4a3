// The triangle update and its gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/reference/tape.cuh>
#include <tileweld/triangle/backward/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {

inline status triangle_training(const triangle_weights& weights, const triangle_options& options,
                                const triangle_backward_args<double>& back) {
  using detail::variable;
  const auto problem = detail::checked_step<detail::triangle::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const triangle_training_args<double>& args = back.forward;
  const triangle_gradients& wanted = back.d_weights;
  const index_t channels = problem->width.channels;
  const index_t hidden = problem->width.hidden;
  const index_t length = args.z.extent(1);
  detail::tape on;
  const detail::taped_layer_norm norm_in(on, weights.norm_in, wanted.norm_in, back.accumulate, channels,
                                         options.epsilon);
  const detail::taped_layer_norm norm_out(on, weights.norm_out, wanted.norm_out, back.accumulate, hidden,
                                          options.epsilon);
  const auto gated_layer = [&](auto proj, auto d_proj, auto gate, auto d_gate) {
    return [&on, values = on.input(weights.*proj, wanted.*d_proj, back.accumulate),
            logits = on.input(weights.*gate, wanted.*d_gate, back.accumulate)](variable x, variable y) {
      return on.multiply(on.apply(values, x), on.apply(activation_kind::sigmoid, on.apply(logits, y)));
    };
  };
  using w = triangle_weights;
  using d = triangle_gradients;
  const auto side_a = gated_layer(&w::proj_a, &d::proj_a, &w::gate_a, &d::gate_a);
  const auto side_b = gated_layer(&w::proj_b, &d::proj_b, &w::gate_b, &d::gate_b);
  const auto last = gated_layer(&w::proj_out, &d::proj_out, &w::gate_out, &d::gate_out);

  for (index_t entry = 0; entry < args.z.extent(0); ++entry) {
    const auto at = [&](const auto& tensor, index_t position) {
      return detail::line_of(tensor.select(0, entry), position / length, position % length);
    };
    struct pair {
      variable z, x, a, b;
    };
    std::vector<pair> pairs;
    for (index_t position = 0; position < length * length; ++position) {
      const variable z = on.input<const double, 1>(at(args.z, position), at(back.d_z, position));
      const variable x = norm_in(z);
      const variable mask = on.constant(
          hidden, args.mask.present() ? args.mask.load<double>(entry, position / length, position % length) : 1);
      pairs.push_back({z, x, on.multiply(mask, side_a(x, x)), on.multiply(mask, side_b(x, x))});
    }
    const auto factor = [&](index_t i, index_t k) -> const pair& {
      return pairs[static_cast<std::size_t>(options.direction == triangle_direction::incoming ? k * length + i
                                                                                              : i * length + k)];
    };
    for (index_t position = 0; position < length * length; ++position) {
      variable t = on.constant(hidden, 0);
      for (index_t k = 0; k < length; ++k)
        t = on.add(t, on.multiply(factor(position / length, k).a, factor(position % length, k).b));
      const pair& own = pairs[static_cast<std::size_t>(position)];
      const variable update = on.multiply(last(norm_out(t), options.gate_reads_raw ? own.z : own.x),
                                          on.input(at(args.dropout, position), {}, false, channels, 1));
      const variable residual = detail::triangle::backward::residual_is_z<double>(args)
                                    ? own.z
                                    : on.input(at(args.residual, position), {}, false, channels);
      on.output(on.add(update, residual), at(args.out, position), at(back.d_out, position));
    }
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
