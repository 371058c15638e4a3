// The activations as functors, and the choices among them. A kernel branches on the kind once for many values, and
// holds their code once for each functor, so related kinds share one.
#pragma once

#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/gradient.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic>
inline constexpr tile::accuracy accuracy_of = Arithmetic::split ? tile::accuracy::full : tile::accuracy::fast;

/// How many values a functor takes in straight code: see `apply_each`.
inline constexpr int all_unrolled = 32;
template <tile::accuracy Level>
inline constexpr int few_unrolled = Level == tile::accuracy::fast ? 16 : 4;

/// A functor takes its input already multiplied by `input_scale`, which costs its callers nothing beside their biases.
struct unscaled_input {
  static constexpr float input_scale = 1;
};

template <activation_kind Kind, tile::accuracy Level>
struct plain_activation : unscaled_input {
  static constexpr int unrolled =
      Kind == activation_kind::relu || Level == tile::accuracy::fast ? all_unrolled : few_unrolled<Level>;

  TILEWELD_DEVICE float operator()(float x) const { return tile::activate<Kind, Level>(x); }

  TILEWELD_DEVICE float slope(float x) const {
    if constexpr (Kind == activation_kind::relu) return x <= 0 ? 0 : 1;
    if constexpr (Kind == activation_kind::tanh) return 4 * tile::sigmoid_and_slope(2 * x).slope;
    if constexpr (Kind == activation_kind::silu) return tile::gated(x, x, x).slope;
    constexpr float peak_density = 0.39894228F;
    return fmaf(peak_density * x, arch::exp2_approx(-tile::log2_e / 2 * x * x), tile::normal_cdf(x));
  }
};

template <tile::accuracy Level>
struct scaled_silu {
  static constexpr int unrolled = all_unrolled;
  static constexpr float input_scale = Level == tile::accuracy::fast ? 0.5F : -tile::log2_e;

  TILEWELD_DEVICE float operator()(float scaled) const {
    if constexpr (Level == tile::accuracy::fast) {
      return fmaf(scaled, arch::tanh_approx(scaled), scaled);
    } else {
      return scaled * arch::reciprocal_approx(fmaf(arch::exp2_approx(scaled), input_scale, input_scale));
    }
  }
};

/// x sigmoid(2 x p(x^2)): SiLU and the approximate GELUs. With a quadratic p it is also the exact GELU, to 3e-5.
/// `Tail` is the accuracy of the sigmoid.
template <tile::accuracy Level, tile::accuracy Tail>
struct gated_unit : unscaled_input {
  static constexpr int unrolled = few_unrolled<Level>;
  float constant;
  float linear;
  float quadratic;

  TILEWELD_DEVICE float operator()(float x) const {
    if constexpr (Tail == tile::accuracy::fast) {
      constexpr float saturated = 36;  // past it tanh is 1, and the quadratic would turn back
      const float square = fminf(x * x, saturated);
      const float half = 0.5F * x;
      return fmaf(half, arch::tanh_approx(x * fmaf(fmaf(quadratic, square, linear), square, constant)), half);
    } else {
      return x * tile::sigmoid<Tail>(2 * x * fmaf(linear * x, x, constant));
    }
  }

  TILEWELD_DEVICE float slope(float x) const {
    return tile::gated(x, 2 * x * fmaf(linear * x, x, constant), 2 * x * fmaf(3 * linear * x, x, constant)).slope;
  }
};

/// ELU and SELU.
template <tile::accuracy Level>
struct exponential_unit : unscaled_input {
  static constexpr int unrolled = few_unrolled<Level>;
  float positive;
  float negative;

  TILEWELD_DEVICE float operator()(float x) const {
    constexpr bool fast = Level == tile::accuracy::fast;
    constexpr float near_zero = fast ? -0x1p-10F : -0x1p-3F;  // above it exp(x) - 1 cancels, and a series serves
    const float series = fast ? x : x * fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.F / 120, 1.F / 24), 1.F / 6), 0.5F), 1);
    const float tail = x > near_zero ? series : arch::exp2_approx(tile::log2_e * x) - 1;
    return x < 0 ? negative * tail : positive * x;
  }

  TILEWELD_DEVICE float slope(float x) const {
    return x > 0 ? positive : negative * arch::exp2_approx(tile::log2_e * x);
  }
};

/// A choice of activations that share one `input_scale`. `visit` calls `body` with the functor. This one is the default
/// activation, on weights without traits.
template <tile::accuracy Level>
struct plain_silu {
  static constexpr float input_scale = scaled_silu<Level>::input_scale;
  static constexpr bool hides_infinity = false;
  weight_traits traits{};

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    body(scaled_silu<Level>{});
  }
};

template <tile::accuracy Level>
struct general_choice : unscaled_input {
  static constexpr bool hides_infinity = true;
  const activation_form& form;
  weight_traits traits;

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    constexpr tile::accuracy full = tile::accuracy::full;
    const activation_kind kind = form.kind;
    if (kind == activation_kind::relu) {
      body(plain_activation<activation_kind::relu, Level>{});
    } else if (kind == activation_kind::tanh) {
      body(plain_activation<activation_kind::tanh, Level>{});
    } else if (kind == activation_kind::elu || kind == activation_kind::selu) {
      body(exponential_unit<Level>{{}, form.terms[0], form.terms[1]});
    } else if (Level != full && !traits.exposed_tails) {
      if constexpr (Level != full) body(gated_unit<Level, Level>{{}, form.terms[0], form.terms[1], form.terms[2]});
    } else if (kind == activation_kind::gelu) {
      body(plain_activation<activation_kind::gelu, full>{});
    } else {
      body(gated_unit<Level, full>{{}, form.terms[0], form.terms[1], 0});
    }
  }
};

/// The choice of all activations. Their `input_scale` is known only at run time.
template <tile::accuracy Level>
struct any_activation {
  const activation_form& form;
  weight_traits traits;

  TILEWELD_DEVICE bool is_plain_silu() const {
    return form.kind == activation_kind::silu && !traits.uneven && !traits.exposed_tails;
  }

  TILEWELD_DEVICE float input_scale() const { return is_plain_silu() ? plain_silu<Level>::input_scale : 1; }

  /// Calls `body` with the narrower choice that holds. Around a whole solve, it spares the default one the branches,
  /// which cost a tenth of a small network's time.
  template <class Body>
  TILEWELD_DEVICE void narrow(const Body& body) const {
    if (is_plain_silu()) {
      body(plain_silu<Level>{});
    } else {
      body(general_choice<Level>{{}, form, traits});
    }
  }

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    narrow([&](auto choice) { choice.visit(body); });
  }
};

/// Traits that do not concern the arithmetic become constants, so their code is not compiled. The whole warp
/// calls it.
template <class Arithmetic>
TILEWELD_DEVICE any_activation<accuracy_of<Arithmetic>> activation_of(const packed_network& network) {
  const weight_traits found = *network.traits;
  // A vote tells the compiler that the warp does not diverge on a trait, which keeps its uniform registers in use.
  const auto uniform = [](bool trait) { return __any_sync(all_lanes, trait) != 0; };
  return {network.function,
          {Arithmetic::scaled_weights && uniform(found.uneven), !Arithmetic::split && uniform(found.exposed_tails)}};
}

/// Replaces values that are already scaled. A long function takes a few at a time in a loop, to keep the code and its
/// compilation short; registers cannot be indexed, so the values move up instead.
template <int Count, class Function>
TILEWELD_DEVICE void apply_each(Function function, float* values) {
  constexpr int group = Count % Function::unrolled == 0 ? Function::unrolled : Count;
#pragma unroll 1
  for (int done = 0; done < Count; done += group) {
    float results[group];
#pragma unroll
    for (int i = 0; i < group; ++i) results[i] = function(values[i]);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = i + group < Count ? values[i + group] : results[i % group];
  }
}

template <int Count, class Choice>
TILEWELD_DEVICE void activate(Choice choice, float* values) {
  choice.visit([&](auto function) { apply_each<Count>(function, values); });
}

/// Not inlined: a product's epilogue would hold it once for every element.
__device__ __noinline__ inline double activate_double(activation_kind kind, double x) {
  double values[] = {x};
  tile::activate_each<tile::accuracy::full>(kind, values);
  return values[0];
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
