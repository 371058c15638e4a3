// The triangle multiplicative update on the host, in float64.
#pragma once

#include <tileweld/reference/common.cuh>
#include <tileweld/triangle/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

class layer_norm {
 public:
  layer_norm(const layer_norm_weights& norm, index_t width, double epsilon)
      : weight_(values_or(norm.weight, width, 1)), bias_(values_or(norm.bias, width, 0)), epsilon_(epsilon) {}

  std::vector<double> operator()(std::vector<double> x) const {
    const auto count = static_cast<double>(x.size());
    double mean = 0;
    double variance = 0;
    for (const double each : x) mean += each / count;
    for (const double each : x) variance += (each - mean) * (each - mean) / count;
    const double spread = std::sqrt(variance + epsilon_);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = (x[i] - mean) / spread * weight_[i] + bias_[i];
    return x;
  }

 private:
  std::vector<double> weight_;
  std::vector<double> bias_;
  double epsilon_;
};

/// sigmoid(gate(y)) proj(x)
class gated_layer {
 public:
  gated_layer(const linear_weights& proj, const linear_weights& gate) : proj_(proj), gate_(gate) {}

  std::vector<double> operator()(const std::vector<double>& x, const std::vector<double>& y) const {
    std::vector<double> values(static_cast<std::size_t>(proj_.outputs()));
    std::vector<double> logits(values.size());
    proj_.apply(x.data(), values.data());
    gate_.apply(y.data(), logits.data());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= sigmoid(logits[i]);
    return values;
  }

 private:
  dense_layer proj_;
  dense_layer gate_;
};

/// What the update does at one position, before and after the sum over k.
class triangle_stages {
 public:
  triangle_stages(const triangle_weights& weights, const triangle_options& options)
      : norm_in_(weights.norm_in, weights.proj_a.weight.extent(1), options.epsilon),
        norm_out_(weights.norm_out, weights.proj_a.weight.extent(0), options.epsilon),
        sides_{{weights.proj_a, weights.gate_a}, {weights.proj_b, weights.gate_b}},
        output_(weights.proj_out, weights.gate_out),
        gate_reads_raw_(options.gate_reads_raw) {}

  /// a for side 0, b for side 1.
  std::vector<double> first(int side, const std::vector<double>& z, double mask) const {
    const std::vector<double> x = norm_in_(z);
    std::vector<double> values = sides_[side](x, x);
    for (double& each : values) each *= mask;
    return values;
  }

  std::vector<double> last(const std::vector<double>& t, const std::vector<double>& z) const {
    return output_(norm_out_(t), gate_reads_raw_ ? z : norm_in_(z));
  }

 private:
  layer_norm norm_in_;
  layer_norm norm_out_;
  gated_layer sides_[2];
  gated_layer output_;
  bool gate_reads_raw_;
};

}  // namespace detail

/// `tileweld::triangle` over host memory, with the same checks. `workspace_limit` has no bearing on it.
inline status triangle(const triangle_weights& weights, const triangle_options& options,
                       const triangle_args<double>& args) {
  const auto problem = detail::checked_problem<detail::triangle::problem>(weights, options, args);
  TILEWELD_TRY(problem);

  const detail::triangle_stages stages(weights, options);
  const index_t length = args.z.extent(1);
  const bool incoming = options.direction == triangle_direction::incoming;
  std::vector<double> storage(static_cast<std::size_t>(2 * length * length * problem->width.hidden));
  const view<double, 4> sides(storage.data(), 2, length, problem->width.hidden, length);  // [a or b, i, h, k]

  for (index_t entry = 0; entry < args.z.extent(0); ++entry) {
    const auto z_at = [&](index_t i, index_t j) {
      return detail::values_or(args.z.select(0, entry).select(0, i).select(0, j), problem->width.channels, 0);
    };
    detail::parallel_for(length * length, [&](index_t position) {
      const index_t i = position / length;
      const index_t j = position % length;
      const double mask = args.mask.present() ? args.mask.load<double>(entry, i, j) : 1;
      for (int side = 0; side < 2; ++side) {
        int h = 0;
        for (const double value : stages.first(side, z_at(i, j), mask)) {
          sides(side, incoming ? j : i, h++, incoming ? i : j) = value;
        }
      }
    });
    detail::parallel_for(length * length, [&](index_t position) {
      const index_t i = position / length;
      const index_t j = position % length;
      std::vector<double> t;
      t.reserve(static_cast<std::size_t>(problem->width.hidden));
      for (int h = 0; h < problem->width.hidden; ++h)
        t.push_back(detail::dot(&sides(0, i, h, 0), &sides(1, j, h, 0), length));
      int c = 0;
      for (const double update : stages.last(t, z_at(i, j))) {
        args.out(entry, i, j, c) = update + (args.residual.present() ? args.residual(entry, i, j, c) : 0);
        ++c;
      }
    });
  }
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
