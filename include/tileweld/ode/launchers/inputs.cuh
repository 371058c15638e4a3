// Owns an `input_form`.
#pragma once

#include <tileweld/ode/kernels/inputs.cuh>
#include <tileweld/ode/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Constant = double>
class stored_inputs {
 public:
  status load(const device_facts& device) { return copy_.load(device); }

  void carve(arena& memory, const network_shape& shape) {
    const auto take = [&](int count) { return count == 0 ? nullptr : memory.take<double>(count); };
    form_ = {take(shape.frequencies), take(shape.has_shift ? 2 * shape.state() : 0),
             take(shape.has_variance ? 3 * shape.state() : 0), shape.state()};
  }

  status pack(const ode_weights& weights, cudaStream_t stream) const {
    padded_copies<Constant> all;
    const auto add = [&](const any_view<2>& from, double* to) {
      all.add(from, view(to, from.extent(0), from.extent(1)));
    };
    add(weights.time_frequencies.broadcast(0), form_.frequencies);
    add(weights.input_shift, form_.shift);
    add(weights.input_variance, form_.variance);
    return copy_.launch(side_by_side(all.count, all.largest), stream, all);
  }

  const input_form& form() const { return form_; }

 private:
  input_form form_;
  kernel<void (*)(padded_copies<Constant>)> copy_{copy_padded<Constant>};
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
