// The activations as functors, and the choices among them. A kernel branches on the kind once for many values, and
// holds their code once for each functor, so related kinds share one.
#pragma once

#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/tile/split.cuh>

#include <cfloat>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic>
inline constexpr tile::accuracy accuracy_of = Arithmetic::split ? tile::accuracy::full : tile::accuracy::fast;

/// How many values a functor takes in straight code: see `apply_each`.
inline constexpr int all_unrolled = 32;
template <tile::accuracy Level>
inline constexpr int few_unrolled = Level == tile::accuracy::fast ? 16 : 4;

/// The polynomial with these coefficients, from the constant one up.
template <class... Higher>
TILEWELD_DEVICE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fmaf(polynomial(x, higher...), x, constant);
  }
}

/// max(x, 0) - |x| 2^p(|x|), with one special function. The relative error grows from 2e-7 near 0 to 5e-6 at -6, where
/// a float's 1 + erf has no digit left; or if `fast`, from 1e-4 to 4e-3.
template <tile::accuracy Level>
TILEWELD_DEVICE float gelu(float x) {
  const float size = fabsf(x);
  const float exponent =
      Level == tile::accuracy::fast
          ? polynomial(size, -1, -1.14960292F, -0.464314586F, -0.0474321408F, 0.005434991F, -0.000269831329F)
          : polynomial(size, -1, -1.15111125F, -0.459158331F, -0.0526295528F, 0.00721828826F, -0.000215807435F,
                       -0.00017847147F, 4.78456823e-5F, -6.18297099e-6F, 4.23811372e-7F, -1.22756827e-8F);
  return fmaf(-size, arch::exp2_approx(exponent), fmaxf(x, 0));
}

template <activation_kind Kind, tile::accuracy Level>
struct plain_activation {
  static constexpr bool is_short =
      Kind == activation_kind::relu || (Kind == activation_kind::tanh && Level == tile::accuracy::fast);
  static constexpr int unrolled = is_short ? all_unrolled : few_unrolled<Level>;

  TILEWELD_DEVICE float operator()(float x) const {
    return Kind == activation_kind::gelu ? gelu<Level>(x) : tile::activate<Kind, Level>(x);
  }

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

/// The fast SiLU's 1 + tanh cancels where a unit is shut. Down to this scaled input it is good to 2e-4, and to 1e-2
/// down to the second, where a 16-bit input's own rounding is as large.
inline constexpr float shut_silu = -3.75F;
template <class Arithmetic>
inline constexpr float shut_silu_of = Arithmetic::scaled_weights ? shut_silu : -6.5F;

/// The fast SiLU, but below `shut`. There the exponential is the sigmoid to 6e-4.
template <int Unrolled = all_unrolled>
struct guarded_silu {
  static constexpr int unrolled = Unrolled;
  float shut = shut_silu;

  TILEWELD_DEVICE float operator()(float half) const {
    const float tail = half * arch::exp2_approx(fmaf(half, 2 * tile::log2_e, 1));
    const float open = scaled_silu<tile::accuracy::fast>{}(half);
    return half < shut ? tail : open;
  }
};

/// The fast SiLU without a branch, for a kernel that may solve again: a shut unit makes NaN of its sample. The values
/// are of two samples in turn.
template <class Arithmetic>
struct marking_silu {};

/// x sigmoid(2 x p(x^2)) over the input's scale: SiLU and the approximate GELUs.
template <tile::accuracy Level>
struct gated_unit {
  static constexpr int unrolled = few_unrolled<Level>;
  float constant;
  float linear;
  float scale;

  TILEWELD_DEVICE float operator()(float x) const {
    return x *
           (tile::sigmoid<tile::accuracy::full>(2 * x * fmaf(linear * x, x, constant)) * tile::exact_inverse(scale));
  }

  TILEWELD_DEVICE float slope(float x) const {
    return tile::gated(x, 2 * x * fmaf(linear * x, x, constant), 2 * x * fmaf(3 * linear * x, x, constant)).slope;
  }
};

/// ELU and SELU.
template <tile::accuracy Level>
struct exponential_unit {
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

/// A choice of activations. `visit` calls `body` with the functor, which takes its input already multiplied by
/// `input_scale`: that costs its callers nothing beside their biases. This one is the default activation, on weights
/// without traits.
template <tile::accuracy Level, class Function = scaled_silu<Level>>
struct plain_silu {
  static constexpr float input_scale = scaled_silu<Level>::input_scale;
  static constexpr bool hides_infinity = false;
  weight_traits traits{};

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    body(Function{});
  }
};

template <tile::accuracy Level>
struct general_choice {
  static constexpr bool hides_infinity = true;
  const activation_form& form;
  weight_traits traits;
  float input_scale = Level == tile::accuracy::fast ? form.fast_scale : 1;

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    const activation_kind kind = form.kind;
    if (kind == activation_kind::relu) {
      body(plain_activation<activation_kind::relu, Level>{});
    } else if (kind == activation_kind::tanh) {
      body(plain_activation<activation_kind::tanh, Level>{});
    } else if (kind == activation_kind::elu || kind == activation_kind::selu) {
      body(exponential_unit<Level>{form.terms[0], form.terms[1]});
    } else if (kind == activation_kind::gelu) {
      body(plain_activation<activation_kind::gelu, Level>{});
    } else {
      body(gated_unit<Level>{Level == tile::accuracy::fast ? form.fast_term : form.terms[0], form.terms[1],
                             input_scale});
    }
  }
};

/// The choice of all activations. Their `input_scale` is known only at run time.
template <tile::accuracy Level>
struct any_activation {
  const activation_form& form;
  weight_traits traits;

  TILEWELD_DEVICE bool is_plain_silu() const { return form.kind == activation_kind::silu && !traits.uneven; }

  TILEWELD_DEVICE float input_scale() const {
    return is_plain_silu() ? plain_silu<Level>::input_scale : general_choice<Level>{form, traits}.input_scale;
  }

  /// Calls `body` with the narrower choice that holds. Around a whole solve, it spares the default one the branches,
  /// which cost a tenth of a small network's time. The general choice is exact for shut units.
  template <class Silu = scaled_silu<Level>, class Body>
  TILEWELD_DEVICE void narrow(const Body& body, bool is_exact = false) const {
    if (is_plain_silu() && !is_exact) {
      body(plain_silu<Level, Silu>{});
    } else {
      body(general_choice<Level>{form, traits});
    }
  }

  template <class Body>
  TILEWELD_DEVICE void visit(const Body& body) const {
    if (__builtin_expect(is_plain_silu(), true)) return plain_silu<Level>{}.visit(body);
    general_choice<Level>{form, traits}.visit(body);
  }
};

/// Traits that do not concern the arithmetic become constants, so their code is not compiled. The whole warp
/// calls it.
template <class Arithmetic>
TILEWELD_DEVICE any_activation<accuracy_of<Arithmetic>> activation_of(const packed_network& network) {
  // A vote tells the compiler that the warp does not diverge on a trait, which keeps its uniform registers in use.
  return {network.function, {Arithmetic::scaled_weights && __any_sync(all_lanes, network.traits->uneven) != 0}};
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

/// Shut units are rare, so one branch decides whether any value needs the guard. It changes no other value's bits.
template <int Count>
TILEWELD_DEVICE void apply_each(scaled_silu<tile::accuracy::fast> silu, float* values) {
  constexpr int chains = least(Count, 2);
  std::uint32_t lowest[chains] = {};  // the lowest float has the largest bits
#pragma unroll
  for (int i = 0; i < Count; ++i) lowest[i % chains] = greatest(lowest[i % chains], __float_as_uint(values[i]));
  if (__builtin_expect(greatest(lowest[0], lowest[chains - 1]) > __float_as_uint(shut_silu), false))
    return apply_each<Count>(guarded_silu<>{}, values);
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = silu(values[i]);
}

template <int Count, class Arithmetic>
TILEWELD_DEVICE void apply_each(marking_silu<Arithmetic> /*silu*/, float* values) {
  // The lowest float has the largest bits, and Hopper compares three integers at once.
  std::uint32_t lowest[] = {__float_as_uint(-0.F), __float_as_uint(-0.F)};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    lowest[i % 2] = greatest(lowest[i % 2], __float_as_uint(values[i]));
    values[i] = scaled_silu<tile::accuracy::fast>{}(values[i]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float infinite_if_shut = __uint_as_float(lowest[i]) * (FLT_MAX / shut_silu_of<Arithmetic>);
    values[i] = fmaf(infinite_if_shut, 0, values[i]);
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
