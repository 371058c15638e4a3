// The accuracy rule, and inputs that try it.
//
// Where plain PyTorch in the same type is right, every stretch of an output is within the manual's bound, or within
// eight times PyTorch's error. A norm over the whole tensor would hide a quiet stretch beside a loud one.
#pragma once

#include <string>

#include "support/pools.hpp"

namespace support {

/// The stretch that comes closest to breaking the rule, or breaks it most.
struct worst_stretch {
  double excess = 0;  // its error over what the rule allows: at most 1 where the rule holds
  std::string text;   // where it is, its error and PyTorch's
};

/// Cuts the lines along `axis` of three host tensors into stretches of at least 32 elements; shorter lines are joined.
/// `plain` is rounded to `type` first. Elements at which it or `want` is not finite are left out.
worst_stretch find_worst_stretch(const footprint& got, const footprint& want, const footprint& plain,
                                 tw::element_type type, int axis, double bound);

/// `plain` is what PyTorch gives in T. Without it, only the rounding of the result is granted beside the bound.
template <class T, int Rank>
worst_stretch find_worst_stretch(const tw::view<double, Rank>& got, const tw::view<double, Rank>& want, int axis,
                                 double bound, const tw::view<double, Rank>& plain = {}) {
  return find_worst_stretch(footprint::of(got), footprint::of(want), footprint::of(plain.present() ? plain : want),
                            tw::element_type_of<T>, axis, bound);
}

/// `value` as a tensor of that type would hold it.
double rounded_to(tw::element_type type, double value);

enum class awkwardness {
  outliers,       // a few elements are `factor`
  offset,         // `factor` is added to every element
  quiet_stretch,  // a range of positions along the axis is `factor` times as small
  uneven_scales,  // each position along the axis is scaled by its own number from 1 / `factor` to 1
};

/// Rewrites a device tensor. Values stay finite in its type.
void make_awkward(const footprint& tensor, awkwardness kind, double factor, int axis, std::mt19937& random);

/// Draws the kind, and a factor from 10 to `largest_factor`. Returns both, for the test's message.
std::string make_awkward(const footprint& tensor, double largest_factor, int axis, std::mt19937& random);

}  // namespace support

/// Checks the result of `find_worst_stretch`.
#define CHECK_STRETCHES(...)                              \
  do {                                                    \
    const ::support::worst_stretch worst = (__VA_ARGS__); \
    INFO(worst.text);                                     \
    CHECK(worst.excess <= 1);                             \
  } while (false)
