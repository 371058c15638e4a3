// Ways to make an ordinary call awkward.
#pragma once

#include <tileweld/triangle/types.cuh>

#include "support/stretches.hpp"

namespace triangle_support {

/// The device tensors of a call, with every bias and a floating mask.
struct subject {
  tw::triangle_weights weights;
  tw::any_view<4> z;
  tw::any_view<3> mask;
  tw::triangle_options& options;
  std::mt19937& random;
};

struct twist {
  const char* name;
  /// `size` is from 10 to 1e10: how far apart the magnitudes are. Gates shut by e^-10 at 316, and by e^-40 at 1e10.
  void (*apply)(const subject& call, double size);
};

const std::vector<twist>& twists();

/// Sets each element of a device tensor to `scale` times itself plus `shift`, or to its type's largest.
void rescale(const support::footprint& tensor, double scale, double shift);

template <class T, int Rank>
void rescale(const tw::view<T, Rank>& tensor, double scale, double shift = 0) {
  rescale(support::footprint::of(tensor), scale, shift);
}

}  // namespace triangle_support
