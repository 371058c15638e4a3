// The checks of the sampler's training calls, shared with the reference.
#pragma once

#include <tileweld/ode/backward/types.cuh>
#include <tileweld/ode/problem.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

inline constexpr index_t max_batch = index_t{1} << 26;

struct problem : ode::problem {
  using ode::problem::fields;

  static result<problem> of(const ode_weights& weights, const ode_options& options) {
    return training::extended<problem>(ode::problem::of(weights, options));
  }

  template <class T>
  void fields(field_list& list, const ode_args<T>& args) const {
    if (args.adaptive) list.refuse(errc::unsupported, "adaptive is set; it has no backward pass");
    check_divergence(list, args);
    fields(list, call_of(args));
    list.size("the batch of x", args.x.extent(0), 0, max_batch);
  }

  template <class T>
  void fields(field_list& list, const ode_field_args<T>& args) const {
    const index_t batch = args.x.extent(0);
    check_divergence(list, args);
    fields(list, call_of<T>(args), args.time_features.present() && args.time_features.extent(0) == batch ? batch : 1);
    list.size("the batch of x", batch, 0, max_batch);
  }

  void fields(field_list& list, const ode_gradients& gradients) const {
    training::entries_or_none(list, "d_weights.layers", gradients.layers, static_cast<std::size_t>(layers));
    for (std::size_t i = 0; i < gradients.layers.size() && !list.failed(); ++i) {
      list.enter("layer", static_cast<index_t>(i));
      const auto& [linear, time_bias, norm] = gradients.layers[i];
      training::linear_fields(list, "d_weights.linear", linear, widths[i + 1], i == 0 ? all_columns() : widths[i]);
      list.require((parts[i].time_bias || !(time_bias.weight.present() || time_bias.bias.present())) &&
                       (parts[i].norm || !(norm.weight.present() || norm.bias.present())),
                   "d_weights has a gradient for a time_bias or a norm that the layer lacks");
      training::linear_fields(list, "d_weights.time_bias", time_bias, widths[i + 1], time_features);
      training::norm_fields(list, "d_weights.norm", norm, widths[i + 1]);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const ode_backward_args<T>& back) const {
    const index_t batch = back.forward.x.extent(0);
    list.optional_input("d_y", back.d_y, {batch, state()});
    list.optional_input("d_trajectory", back.d_trajectory,
                        {static_cast<index_t>(back.forward.trajectory_steps.size()), batch, state()});
    input_gradient_fields(list, back);
  }

  template <class T>
  void fields(field_list& list, const ode_field_backward_args<T>& back) const {
    list.input("d_y", back.d_y, {back.forward.x.extent(0), outputs()});
    input_gradient_fields(list, back);
  }

  template <class Args>
  static bool is_empty(const Args& args) {
    return args.x.extent(0) == 0;
  }

 private:
  template <class Args>
  static void check_divergence(field_list& list, const Args& args) {
    if (args.divergence.present()) list.refuse(errc::unsupported, "divergence is given; it has no backward pass");
  }

  template <class Back>
  void input_gradient_fields(field_list& list, const Back& back) const {
    const auto& conditioning = back.forward.conditioning;
    list.optional_output("d_x", back.d_x, {back.forward.x.extent(0), state()});
    training::gradient_field(list, "d_conditioning", back.d_conditioning, conditioning,
                             {conditioning.extent(0), conditioning.extent(1)});
  }
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
