// The names by which Python knows the library's structs and enumerations. They are the C++ names.
#pragma once

#include <tileweld/dilated_conv_training.cuh>
#include <tileweld/fft_conv_training.cuh>
#include <tileweld/gru_training.cuh>
#include <tileweld/hyena_training.cuh>
#include <tileweld/ode_training.cuh>
#include <tileweld/triangle_training.cuh>

#include <array>
#include <string_view>

namespace binding {

namespace tw = tileweld;

template <class... Names>
constexpr auto in_order(Names... names) {
  return std::array<std::string_view, sizeof...(Names)>{names...};
}

constexpr auto names_of(tw::precision /*any*/) { return in_order("fp32", "tf32", "bf16"); }
constexpr auto names_of(tw::keep /*any*/) { return in_order("activations", "nothing"); }
constexpr auto names_of(tw::hyena_form /*any*/) { return in_order("base", "causal"); }
constexpr auto names_of(tw::triangle_direction /*any*/) { return in_order("outgoing", "incoming"); }
constexpr auto names_of(tw::conv_padding /*any*/) { return in_order("same", "causal", "valid", "custom"); }
constexpr auto names_of(tw::gru_gate_order /*any*/) { return in_order("rzn", "zrn"); }
constexpr auto names_of(tw::ode_kernel /*any*/) {
  return in_order("automatic", "throughput", "block", "cluster", "wide", "streaming", "spread", "general");
}
constexpr auto names_of(tw::activation_kind /*any*/) {
  return in_order("none", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "softplus", "elu",
                  "selu", "gelu_sigmoid");
}

/// Calls `visit(name, member)` for each member that the struct has, of all that any has. No name means two things in
/// one struct, so one list serves them all.
template <class Struct, class Visit>
void for_each_field(Struct& fields, const Visit& visit) {
  const auto take = [&](std::string_view name, const auto& member_of) {
    if constexpr (std::is_invocable_v<decltype(member_of), Struct&>) visit(name, member_of(fields));
  };
#define FIELD(name)                                                                                                    \
  take(                                                                                                                \
      #name,                                                                                                           \
      [](auto& any) -> std::enable_if_t<std::is_member_object_pointer_v<decltype(&std::decay_t<decltype(any)>::name)>, \
                                        decltype((any.name))> { return any.name; })
  // All operators
  FIELD(x), FIELD(y), FIELD(lengths), FIELD(residual), FIELD(dropout), FIELD(weight), FIELD(bias), FIELD(epsilon);
  FIELD(precision), FIELD(force_portable), FIELD(shared_memory_limit), FIELD(keep), FIELD(kind), FIELD(negative_slope);
  FIELD(forward), FIELD(d_weights), FIELD(d_x), FIELD(d_y);
  // FFT convolution
  FIELD(filter), FIELD(skip), FIELD(max_length), FIELD(channels), FIELD(lead), FIELD(use_cufft);
  FIELD(u), FIELD(pre_gate), FIELD(post_gate), FIELD(d_u), FIELD(d_pre_gate), FIELD(d_post_gate);
  // Hyena
  FIELD(in_proj), FIELD(mixer), FIELD(out_proj), FIELD(value_filter), FIELD(gate_filters), FIELD(long_filters);
  FIELD(taps), FIELD(form), FIELD(value), FIELD(gates), FIELD(d_value), FIELD(d_gates), FIELD(log_poles),
      FIELD(residues);
  FIELD(stateful);
  // Triangle
  FIELD(norm_in), FIELD(proj_a), FIELD(gate_a), FIELD(proj_b), FIELD(gate_b), FIELD(norm_out), FIELD(proj_out);
  FIELD(gate_out), FIELD(direction), FIELD(gate_reads_raw), FIELD(z), FIELD(mask), FIELD(out), FIELD(workspace_limit);
  FIELD(d_out), FIELD(d_z);
  // Dilated convolution
  FIELD(norm), FIELD(norm_after), FIELD(mean), FIELD(variance), FIELD(dilation), FIELD(padding), FIELD(pad_left);
  FIELD(pad_right), FIELD(before), FIELD(after), FIELD(last), FIELD(batch_statistics), FIELD(d_residual);
  FIELD(weights), FIELD(input), FIELD(output), FIELD(output_scale), FIELD(accumulate), FIELD(outputs), FIELD(running);
  FIELD(momentum), FIELD(d_outputs), FIELD(stride), FIELD(upsample), FIELD(gate), FIELD(sample_bias);
  FIELD(sample_biases), FIELD(scale), FIELD(addend);
  // ODE
  FIELD(layers), FIELD(linear), FIELD(activation), FIELD(columns), FIELD(state), FIELD(time), FIELD(conditioning);
  FIELD(first), FIELD(count), FIELD(kernel), FIELD(method), FIELD(a), FIELD(b), FIELD(c), FIELD(steps), FIELD(t0);
  FIELD(t1), FIELD(t), FIELD(times), FIELD(time_features), FIELD(clamp_low), FIELD(clamp_high), FIELD(trajectory_steps);
  FIELD(trajectory), FIELD(d_trajectory), FIELD(d_conditioning), FIELD(time_bias), FIELD(time_frequencies);
  FIELD(input_shift), FIELD(input_variance), FIELD(adaptive), FIELD(rtol), FIELD(atol), FIELD(max_steps);
  FIELD(step_counts), FIELD(arrived), FIELD(divergence), FIELD(noise);
  // GRU
  FIELD(reverse), FIELD(w_ih), FIELD(w_hh), FIELD(b_ih), FIELD(b_hh), FIELD(gate_order), FIELD(reset_before);
  FIELD(initial_state), FIELD(final_state), FIELD(d_initial_state), FIELD(d_final_state), FIELD(resets);
#undef FIELD
  // Gradients are nested as their weights are, and a stage holds its weights one level down.
  if constexpr (std::is_same_v<Struct, tw::dilated_conv_gradients>) visit("weights", fields);
}

}  // namespace binding
