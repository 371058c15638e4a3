// A GRU cell as PyTorch's CUDA kernels compute it: two GEMMs without biases and the state in the element type, and the
// gates in float.
#pragma once

#include <tileweld/reference/gru.cuh>

#include "support/plain.hpp"

namespace gru_fixture {

template <class T>
class plain_cell {
 public:
  plain_cell(const tw::gru_weights& weights, const tw::gru_options& options)
      : format_{tw::element_type_of<T>, options.precision},
        input_({weights.w_ih, {}}, format_),
        recurrent_({weights.w_hh, {}}, format_),
        b_ih_(tw::reference::detail::values_or(weights.b_ih, weights.w_hh.extent(0), 0)),
        b_hh_(tw::reference::detail::values_or(weights.b_hh, weights.w_hh.extent(0), 0)),
        options_(options) {}

  void project(const double* x, double* from_x) const {
    const std::vector<double> sums = input_(x);
    for (std::size_t i = 0; i < sums.size(); ++i) from_x[i] = format_.summed(sums[i] + b_ih_[i]);
  }

  void step(const double* from_x, std::vector<double>& h) const {
    namespace names = tw::detail::gru;
    const auto row = [&](int gate, std::size_t unit) {
      return static_cast<std::size_t>(names::stored_gate(options_.gate_order, gate)) * h.size() + unit;
    };
    const std::vector<double> from_h = recurrent_(h.data());
    const auto open = [&](int gate, std::size_t unit) {
      const std::size_t at = row(gate, unit);
      return format_.summed(tw::reference::detail::sigmoid(format_.summed(from_x[at] + from_h[at] + b_hh_[at])));
    };
    std::vector<double> reset_h(h.size());
    for (std::size_t unit = 0; unit < h.size(); ++unit) reset_h[unit] = open(names::reset_gate, unit) * h[unit];
    const std::vector<double> for_new = options_.reset_before ? recurrent_(reset_h.data()) : from_h;
    for (std::size_t unit = 0; unit < h.size(); ++unit) {
      const std::size_t at = row(names::new_gate, unit);
      const double reset = options_.reset_before ? 1 : open(names::reset_gate, unit);
      const double fresh = format_.summed(std::tanh(from_x[at] + reset * (for_new[at] + b_hh_[at])));
      h[unit] = format_.stored(fresh + open(names::update_gate, unit) * format_.summed(h[unit] - fresh));
    }
  }

 private:
  support::plain_format format_;
  support::plain_linear input_;
  support::plain_linear recurrent_;
  std::vector<double> b_ih_;
  std::vector<double> b_hh_;
  tw::gru_options options_;
};

template <class T>
inline constexpr auto plain_gru = tw::reference::detail::run_gru<plain_cell<T>>;

}  // namespace gru_fixture
