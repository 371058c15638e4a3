// What is checked of every training step.
#pragma once

#include <tileweld/reference/dilated_conv_training.cuh>
#include <tileweld/reference/gru_training.cuh>
#include <tileweld/reference/hyena_training.cuh>
#include <tileweld/reference/ode_training.cuh>
#include <tileweld/reference/triangle_training.cuh>

#include <tuple>

#include "models.hpp"
#include "support/testing.hpp"

namespace training_test {

using support::footprint;
using kind = tw::activation_kind;

template <class Traits>
tw::status run_reference(const step<Traits>& call) {
  namespace ref = tw::reference;
  constexpr std::tuple references{&ref::fft_conv_training,  &ref::hyena_mixer_training,        &ref::hyena_training,
                                  &ref::triangle_training,  &ref::dilated_conv_training,       &ref::ode_training,
                                  &ref::ode_field_training, &ref::dilated_conv_stack_training, &ref::gru_training};
  using function = tw::status (*)(const typename Traits::weights&, const typename Traits::options&,
                                  const typename Traits::backward_args&);
  return std::get<function>(references)(call.weights, call.options, call.back);
}

/// How a step is run.
struct setting {
  tw::element_type type = tw::element_type::float32;
  tw::precision mode = tw::precision::fp32;
  bool is_portable = false;
  tw::keep keep = tw::keep::activations;
  support::drawing drawing = {};

  /// Whether a kink of an activation lies where float64 has it, for inputs that a product has rounded.
  bool is_exact() const {
    return type == tw::element_type::float64 || (type == tw::element_type::float32 && mode == tw::precision::fp32);
  }
  double bound() const;
  std::string text() const;
};

/// fp32, tf32, fp16, bf16 and double.
std::vector<setting> every_format();

/// Each format on one path or the other, keeping or not.
setting next_setting();

/// Any format and setting, with awkward strides and only some gradients.
setting random_setting(std::mt19937& random);

/// Holds a step's results on the device to the same step's in double. The outputs may have the bound, and the gradients
/// three times that. Those that are zero in double must be so exactly.
void check_results(const book& got, const book& want, bool want_is_on_host, const setting& how);

template <class Body>
void with_type(tw::element_type type, const Body& body) {
  if (type == tw::element_type::float32) body(float{});
  if (type == tw::element_type::float16) body(__half{});
  if (type == tw::element_type::bfloat16) body(__nv_bfloat16{});
  if (type == tw::element_type::float64) body(double{});
}

template <class T, class Model>
auto draw_step(const Model& model, book& from, const setting& how) {
  auto call = model.template draw<T>(from);
  call.options.precision = how.mode;
  call.options.keep = how.keep;
  call.options.force_portable = how.is_portable;
  call.options.shared_memory_limit = how.is_portable ? tw::detail::portable_shared_bytes : 0;
  call.back.accumulate = how.drawing.accumulates;
  return call;
}

/// Both passes, with the workspace poisoned between them.
template <class Traits>
void run_step(support::device_pool& gpu, step<Traits> call) {
  const runner<Traits> made(gpu, std::move(call));
  REQUIRE_OK(made.forward());
  if (made.workspace.bytes > 0)
    support::check_cuda(cudaMemset(made.workspace.data, support::poison, made.workspace.bytes));
  REQUIRE_OK(made.backward());
  CHECK(gpu.guards_intact());
}

enum class against { reference, double_on_device };

/// Steps too large for the reference are held to the same class in double, which small steps hold to the reference.
template <class Model>
void check_step(const Model& model, const setting& how, against what = against::reference) {
  INFO(how.text());
  support::device_pool gpu;
  support::host_pool cpu;
  book got = support::draw_on_device(gpu, how.drawing);
  book want = what == against::reference ? support::mirror_on_host(cpu, got) : support::mirror_on_device(gpu, got);
  with_type(how.type, [&](auto element) {
    auto call = draw_step<decltype(element)>(model, got, how);
    const auto exact = draw_step<double>(model, want, how);
    run_step(gpu, std::move(call));
    if (what == against::reference) {
      REQUIRE_OK(run_reference(exact));
    } else {
      run_step(gpu, exact);
    }
  });
  check_results(got, want, what == against::reference, how);
}

/// A small step of each class, with most of its options.
struct small_step {
  static fft_conv_model of(const fft_conv_model& /*tag*/) {
    return {3, 4, 150, 170, 2, 20, true, true, true, {150, 0, 37}};
  }
  static mixer_model of(const mixer_model& /*tag*/) { return {2, 6, 40, tw::hyena_form::base, 3, 9, 3, 3}; }
  static hyena_model of(const hyena_model& /*tag*/) { return {{2, 8, 136, tw::hyena_form::causal, 3}, 10, 16}; }
  static triangle_model of(const triangle_model& /*tag*/) {
    return {2, 5, 12, 10, tw::triangle_direction::incoming, true, false, triangle_model::residual_is::z, 1};
  }
  static conv_model of(const conv_model& /*tag*/) {
    return {{10, 10, 3, {3, tw::conv_padding::valid, 0, 0, kind::relu, kind::gelu, kind::tanh, 1e-5, true}, true, true},
            {3, 30}};
  }
  static stack_model of(const stack_model& /*tag*/) { return {12, {2, 30, true, {30, 17}}}; }
  static ode_model of(const ode_model& /*tag*/) {
    return {{6, 5, {12, 9}, kind::silu, 1, 3}, 3, tw::ode_method::rk4, {0, 2}};
  }
  static field_model of(const field_model& /*tag*/) { return {{6, 5, {12, 9}, kind::gelu, 1, 3, true}}; }
  static gru_model of(const gru_model& /*tag*/) { return {4, 3, 5, 6, "bb", true, {2, 4, 1}}; }
};

using every_model = std::tuple<fft_conv_model, mixer_model, hyena_model, triangle_model, conv_model, stack_model,
                               ode_model, field_model, gru_model>;

}  // namespace training_test
