// Activation functions on the device, at two accuracies.
#pragma once

#include <tileweld/arch/math.cuh>
#include <tileweld/core/layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// `full` keeps its type's relative accuracy everywhere, the negative tail included. `fast` allows one `tanh.approx`,
/// which leaves a sigmoid an absolute error of 2^-12, and so nothing of a shut gate's value. Double ignores it.
enum class accuracy { fast, full };

inline constexpr float log2_e = 1.4426950408889634F;

template <accuracy Level, class Real>
TILEWELD_DEVICE Real sigmoid(Real x) {
  if constexpr (std::is_same_v<Real, double>) {
    return 1 / (1 + ::exp(-x));
  } else if constexpr (Level == accuracy::fast) {
    return fmaf(arch::tanh_approx(0.5F * x), 0.5F, 0.5F);
  } else {
    return arch::reciprocal_approx(1 + arch::exp2_approx(-log2_e * x));
  }
}

template <accuracy Level, class Real>
TILEWELD_DEVICE Real tanh(Real x) {
  if constexpr (std::is_same_v<Real, float> && Level == accuracy::fast) {
    return arch::tanh_approx(x);
  } else {
    return ::tanh(x);
  }
}

/// The standard normal distribution's mass below x. (1 + erf) / 2 would cancel in the negative tail.
template <class Real>
TILEWELD_DEVICE Real normal_cdf(Real x) {
  if constexpr (std::is_same_v<Real, double>) {
    return ::erfc(-0.70710678118654752 * x) / 2;
  } else {
    // The mass beyond |x| is exp(-x^2 / 2) t p(t). This p has the least relative error, 6e-8, for |x| up to 14.
    constexpr float p[] = {0.112183676F,  0.112541206F,  0.100887361F,  0.0943035514F, 0.0469374519F,
                           0.0316282515F, 0.0570992753F, -0.077399223F, 0.021818477F};
    constexpr int degree = 8;
    const float t = arch::reciprocal_approx(fmaf(0.28125F, fabsf(x), 1));
    float sum = p[degree];
#pragma unroll
    for (int i = degree - 1; i >= 0; --i) sum = fmaf(sum, t, p[i]);
    const float beyond = sum * t * arch::exp2_approx(-log2_e / 2 * x * x);
    return x < 0 ? beyond : 1 - beyond;
  }
}

template <activation_kind Kind, accuracy Level, class Real>
TILEWELD_DEVICE Real activate(Real x, float negative_slope = 0) {
  constexpr bool is_float = std::is_same_v<Real, float>;
  if constexpr (Kind == activation_kind::relu && is_float) {
    return arch::max_keeping_nan(x, 0);
  } else if constexpr (Kind == activation_kind::relu) {
    return x < 0 ? 0 : x;
  } else if constexpr (Kind == activation_kind::leaky_relu) {
    return x < 0 ? negative_slope * x : x;
  } else if constexpr (Kind == activation_kind::gelu) {
    return x * normal_cdf(x);
  } else if constexpr (Kind == activation_kind::gelu_tanh) {
    constexpr auto linear = static_cast<Real>(2 * 0.79788456080286536);  // 2 sqrt(2 / pi)
    constexpr auto cubic = static_cast<Real>(0.044715) * linear;
    return x * sigmoid<Level>(x * (linear + cubic * x * x));
  } else if constexpr (Kind == activation_kind::gelu_sigmoid) {
    return x * sigmoid<Level>(static_cast<Real>(1.702) * x);
  } else if constexpr (Kind == activation_kind::silu && is_float && Level == accuracy::fast) {
    const float half = 0.5F * x;
    return fmaf(half, arch::tanh_approx(half), half);
  } else if constexpr (Kind == activation_kind::silu) {
    return x * sigmoid<Level>(x);
  } else if constexpr (Kind == activation_kind::tanh) {
    return tanh<Level>(x);
  } else if constexpr (Kind == activation_kind::sigmoid) {
    return sigmoid<Level>(x);
  } else if constexpr (Kind == activation_kind::softplus) {
    return (x < 0 ? 0 : x) + ::log1p(::exp(-::fabs(x)));
  } else if constexpr (Kind == activation_kind::elu) {
    return x < 0 ? ::expm1(x) : x;
  } else if constexpr (Kind == activation_kind::selu) {
    constexpr auto scale = static_cast<Real>(1.0507009873554805);
    constexpr auto alpha = static_cast<Real>(1.6732632423543772);
    return scale * (x < 0 ? alpha * ::expm1(x) : x);
  } else {
    return x;
  }
}

template <activation_kind Kind, accuracy Level, class Real, int Count>
TILEWELD_DEVICE void activate_each(Real (&values)[Count], float negative_slope = 0) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = activate<Kind, Level>(values[i], negative_slope);
}

/// Applies a function chosen at run time, with one branch for the whole array. The code grows with `Count`: keep it
/// small.
template <accuracy Level, class Real, int Count>
TILEWELD_DEVICE void activate_each(const activation& function, Real (&values)[Count]) {
  switch (function.kind) {
    case activation_kind::none:
      return;
    case activation_kind::relu:
      return activate_each<activation_kind::relu, Level>(values);
    case activation_kind::leaky_relu:
      return activate_each<activation_kind::leaky_relu, Level>(values, function.negative_slope);
    case activation_kind::gelu:
      return activate_each<activation_kind::gelu, Level>(values);
    case activation_kind::gelu_tanh:
      return activate_each<activation_kind::gelu_tanh, Level>(values);
    case activation_kind::gelu_sigmoid:
      return activate_each<activation_kind::gelu_sigmoid, Level>(values);
    case activation_kind::silu:
      return activate_each<activation_kind::silu, Level>(values);
    case activation_kind::tanh:
      return activate_each<activation_kind::tanh, Level>(values);
    case activation_kind::sigmoid:
      return activate_each<activation_kind::sigmoid, Level>(values);
    case activation_kind::softplus:
      return activate_each<activation_kind::softplus, Level>(values);
    case activation_kind::elu:
      return activate_each<activation_kind::elu, Level>(values);
    case activation_kind::selu:
      return activate_each<activation_kind::selu, Level>(values);
  }
}

/// The GELU of values that end in the 16-bit T, in about half the instructions. The normal distribution's mass beyond
/// |x| is 2^p(|x|): to within 1e-4 of itself while __half's results are normal, and 3e-3 as far as __nv_bfloat16
/// reaches.
template <class T, int Count>
TILEWELD_DEVICE void short_gelu(float (&x)[Count]) {
  constexpr bool is_half = std::is_same_v<T, __half>;
  constexpr float for_half[] = {
      -1.00012022F, -1.14917845F, -0.464117602F, -0.048238958F, 0.00582767094F, -0.000320542406F, 0, 0};
  constexpr float for_bfloat16[] = {-1.00027127F,   -1.14781023F,     -0.465544458F,  -0.0484873338F,
                                    0.00649355881F, -0.000549894739F, 2.5868588e-05F, -5.0948798e-07F};
  constexpr int degree = is_half ? 5 : 7;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    float exponent = (is_half ? for_half : for_bfloat16)[degree];
#pragma unroll
    for (int power = degree - 1; power >= 0; --power)
      exponent = fmaf(exponent, fabsf(x[i]), (is_half ? for_half : for_bfloat16)[power]);
    const float beyond = arch::exp2_approx(exponent);
    x[i] *= x[i] < 0 ? beyond : 1 - beyond;
  }
}

/// As accurately as a T can show.
template <class T, int Count>
TILEWELD_DEVICE void activate_for(const activation& function, sum_t<T> (&x)[Count]) {
  if constexpr (is_16_bit<T>) {
    if (function.kind == activation_kind::gelu) return short_gelu<T>(x);
  }
  activate_each<accuracy::full>(function, x);
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
