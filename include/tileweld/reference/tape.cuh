// Reverse-mode differentiation of vectors in float64. The training references only state their operator's formula in
// these terms.
#pragma once

#include <tileweld/core/footprint.cuh>
#include <tileweld/reference/fft_conv.cuh>
#include <tileweld/training/problem.cuh>

#include <deque>
#include <functional>

TILEWELD_BEGIN_NAMESPACE
namespace reference::detail {

class tape {
  struct node {
    std::vector<double> values;
    std::vector<double> gradients;
  };

 public:
  using variable = node*;

  variable constant(std::vector<double> values) {
    const std::size_t count = values.size();
    return &nodes_.emplace_back(node{std::move(values), std::vector<double>(count)});
  }
  variable constant(index_t count, double value) {
    return constant(std::vector<double>(static_cast<std::size_t>(count), value));
  }

  /// A tensor's elements in their logical order, or `count` times `absent`. `finish` writes their gradient, if it is
  /// wanted.
  template <class T, int Rank>
  variable input(const view<T, Rank>& tensor, const any_mutable_view<Rank>& gradient = {}, bool accumulate = false,
                 index_t count = 0, double absent = 0) {
    auto* const made = tensor.data() == nullptr ? constant(count, absent) : constant(tensor.size(), 0);
    for_each_offset(tensor, [&](std::size_t i, index_t at) {
      made->values[i] = load_element<double>(tensor.data(), tensor.type(), at);
    });
    undo_.emplace_back([=] {
      for_each_offset(gradient, [&](std::size_t i, index_t at) {
        const double before = accumulate ? load_element<double>(gradient.data(), gradient.type(), at) : 0;
        store_element(gradient.data(), gradient.type(), at, before + made->gradients[i]);
      });
    });
    return made;
  }

  /// Writes a result, if it is wanted, and takes its gradient, if it has one.
  template <class T, class U, int Rank>
  static void output(variable result, const view<T, Rank>& tensor, const view<U, Rank>& gradient) {
    for_each_offset(
        tensor, [&](std::size_t i, index_t at) { store_element(tensor.data(), tensor.type(), at, result->values[i]); });
    for_each_offset(gradient, [&](std::size_t i, index_t at) {
      result->gradients[i] += load_element<double>(gradient.data(), gradient.type(), at);
    });
  }

  /// The backward pass.
  void finish() const {
    for (auto step = undo_.rbegin(); step != undo_.rend(); ++step) (*step)();
  }

  /// Element i is `x[i]`'s element `place(i)`. With one variable, they are all its own.
  template <class Place>
  variable gather(const std::vector<variable>& x, index_t count, const Place& place) {
    std::vector<std::pair<variable, std::size_t>> sources;
    auto* const y = constant(count, 0);
    for (std::size_t i = 0; i < y->values.size(); ++i) {
      const auto& [from, at] = sources.emplace_back(x[x.size() == 1 ? 0 : i], place(static_cast<index_t>(i)));
      y->values[i] = from->values[at];
    }
    undo_.emplace_back([=] {
      for (std::size_t i = 0; i < sources.size(); ++i)
        sources[i].first->gradients[sources[i].second] += y->gradients[i];
    });
    return y;
  }

  variable slice(variable x, index_t first, index_t count) {
    return gather({x}, count, [&](index_t i) { return first + i; });
  }

  /// a + weight b.
  variable add(variable a, variable b, double weight = 1) {
    return combine(a, b, [=](double x, double y) { return derivatives{x + weight * y, 1, weight}; });
  }

  variable multiply(variable a, variable b) {
    return combine(a, b, [](double x, double y) { return derivatives{x * y, y, x}; });
  }

  variable apply(const activation& function, variable x) {
    return combine(x, x,
                   [=](double at, double) { return derivatives{activate(function, at), slope_of(function, at), 0}; });
  }

  /// 1 / sqrt(x + epsilon).
  variable inverse_root(variable x, double epsilon) {
    return combine(x, x, [=](double at, double) {
      return derivatives{1 / std::sqrt(at + epsilon), -0.5 * std::pow(at + epsilon, -1.5), 0};
    });
  }

  variable clamp(variable x, double low, double high) {
    return combine(x, x, [=](double at, double) {
      return derivatives{clamped(at, low, high), at < low || at > high ? 0.0 : 1.0, 0};
    });
  }

  /// `start` + `matrix` x, where the matrix has as many rows as `start`.
  variable affine(variable matrix, variable x, variable start) {
    const std::size_t columns = x->values.size();
    auto* const y = constant(start->values);
    for (std::size_t row = 0; row < y->values.size(); ++row)
      y->values[row] += dot(&matrix->values[row * columns], x->values.data(), static_cast<index_t>(columns));
    undo_.emplace_back([=] {
      for (std::size_t row = 0; row < y->values.size(); ++row) {
        const double gradient = y->gradients[row];
        start->gradients[row] += gradient;
        for (std::size_t k = 0; k < columns; ++k) {
          matrix->gradients[row * columns + k] += gradient * x->values[k];
          x->gradients[k] += gradient * matrix->values[row * columns + k];
        }
      }
    });
    return y;
  }

  /// y[t] = the sum over k of taps[k] x[t + lead - k], for an x that is not empty.
  variable convolve(variable x, variable taps, index_t lead) {
    const auto length = static_cast<index_t>(x->values.size());
    const auto add_from = [](std::vector<double>& to, const std::vector<double>& sums, index_t at) {
      for (double& each : to) {
        if (at >= 0 && at < static_cast<index_t>(sums.size())) each += sums[static_cast<std::size_t>(at)];
        ++at;
      }
    };
    auto* const y = constant(length, 0);
    add_from(y->values, full_convolution(x->values, taps->values), lead);
    undo_.emplace_back([=] {
      const auto correlated = [&](variable with) {
        return full_convolution(y->gradients, std::vector<double>(with->values.rbegin(), with->values.rend()));
      };
      add_from(x->gradients, correlated(taps), static_cast<index_t>(taps->values.size()) - 1 - lead);
      add_from(taps->gradients, correlated(x), length - 1 - lead);
    });
    return y;
  }

  /// A linear layer, whose bias may be absent.
  struct layer {
    variable weight;
    variable bias;
  };

  layer input(const linear_weights& given, const linear_gradients& gradients, bool accumulate) {
    return {input(given.weight, gradients.weight, accumulate),
            input(given.bias, gradients.bias, accumulate, given.weight.extent(0))};
  }

  variable apply(const layer& linear, variable x) { return affine(linear.weight, x, linear.bias); }

 private:
  struct derivatives {
    double value;
    double by_first;
    double by_second;
  };

  template <class Function>
  variable combine(variable a, variable b, const Function& function) {
    auto* const y = constant(a->values);
    for (std::size_t i = 0; i < y->values.size(); ++i) y->values[i] = function(a->values[i], b->values[i]).value;
    undo_.emplace_back([=] {
      for (std::size_t i = 0; i < y->values.size(); ++i) {
        const derivatives at = function(a->values[i], b->values[i]);
        a->gradients[i] += y->gradients[i] * at.by_first;
        b->gradients[i] += y->gradients[i] * at.by_second;
      }
    });
    return y;
  }

  /// Calls `body(logical position, offset)`, unless the tensor is absent.
  template <class T, int Rank, class Body>
  static void for_each_offset(const view<T, Rank>& tensor, const Body& body) {
    for (index_t i = 0; tensor.data() != nullptr && i < tensor.size(); ++i) {
      index_t offset = 0;
      index_t rest = i;
      for (int axis = Rank - 1; axis >= 0; rest /= tensor.extent(axis--))
        offset += rest % tensor.extent(axis) * tensor.stride(axis);
      body(static_cast<std::size_t>(i), offset);
    }
  }

  std::deque<node> nodes_;
  std::vector<std::function<void()>> undo_;
};

using variable = tape::variable;

class taped_layer_norm {
 public:
  taped_layer_norm(tape& on, const layer_norm_weights& given, const norm_gradients& gradients, bool accumulate,
                   index_t width, double epsilon)
      : on_(on),
        weight_(on.input(given.weight, gradients.weight, accumulate, width, 1)),
        bias_(on.input(given.bias, gradients.bias, accumulate, width)),
        averaging_{on.constant(width, 1 / static_cast<double>(width)), on.constant(1, 0)},
        width_(width),
        epsilon_(epsilon) {}

  variable operator()(variable x) const {
    const variable centred = on_.add(x, mean_of(x), -1);
    const variable normed = on_.multiply(centred, on_.inverse_root(mean_of(on_.multiply(centred, centred)), epsilon_));
    return on_.add(on_.multiply(normed, weight_), bias_);
  }

 private:
  variable mean_of(variable x) const {
    return on_.gather({on_.apply(averaging_, x)}, width_, [](index_t) { return 0; });
  }

  tape& on_;
  variable weight_;
  variable bias_;
  tape::layer averaging_;
  index_t width_;
  double epsilon_;
};

/// The line of a tensor of three axes, at positions of the first two. An absent tensor's has no data.
template <class T>
view<T, 1> line_of(const view<T, 3>& tensor, index_t first, index_t second) {
  return tensor.select(0, first).select(0, second);
}

/// The problem of a training reference's call, if both its passes are valid.
template <class Problem, class Weights, class Options, class Back>
result<Problem> checked_step(const Weights& weights, const Options& options, const Back& back) {
  result<Problem> problem = checked_problem<Problem>(weights, options, back.forward);
  TILEWELD_TRY(problem);
  TILEWELD_TRY(
      check_tensors([&](field_list& list) { tileweld::detail::training::backward_fields(list, *problem, back); }));
  return problem;
}

}  // namespace reference::detail
TILEWELD_END_NAMESPACE
