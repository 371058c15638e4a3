// Maps the filters of one Hyena block of an Evo 2 checkpoint onto tileweld's mixer, in the causal form.
#pragma once

#include <tileweld/hyena.cuh>

#include <string>

#include "common/safetensors.hpp"

namespace example {

/// The gate after the long filter, the gate before it and the value take turns along the channels of Evo 2's
/// projection.
inline constexpr tileweld::index_t evo2_streams = 3;

template <class View>
View evo2_stream(const View& all, int axis, tileweld::index_t which) {
  return all.present() ? all.slice(axis, which, all.extent(axis) / evo2_streams, evo2_streams) : all;
}

/// `projected` is [batch, 3 channels, length].
template <class T>
tileweld::hyena_mixer_args<T> evo2_args(const tileweld::view<T, 3>& projected, const tileweld::view<T, 3>& y) {
  return {evo2_stream(projected, 1, 2), {evo2_stream(projected, 1, 0), evo2_stream(projected, 1, 1)}, y};
}

/// `short_filters` is [3 channels, taps].
inline tileweld::hyena_mixer_weights evo2_weights(const tileweld::hyena_short_filter& short_filters,
                                                  const tileweld::hyena_filter& long_filter) {
  const auto short_filter = [&](tileweld::index_t which) {
    return tileweld::hyena_short_filter{evo2_stream(short_filters.weight, 0, which),
                                        evo2_stream(short_filters.bias, 0, which)};
  };
  return {short_filter(2), {short_filter(0), short_filter(1)}, {long_filter}};
}

/// A block of any of the three kinds. `prefix` opens its tensors' names, as in "blocks.0.filter.". `place` takes each
/// host tensor and returns the view to use, such as a copy on the device.
template <class Place>
tileweld::hyena_mixer_weights load_evo2(const safetensors& file, const std::string& prefix, const Place& place) {
  namespace tw = tileweld;
  const auto vector = [&](const char* name) -> tw::any_view<1> {
    return file.has(prefix + name) ? place(file.tensor<1>(prefix + name)) : tw::any_view<1>();
  };
  const auto matrix = [&](const char* name, int spare_axis) -> tw::any_view<2> {
    return place(file.tensor<3>(prefix + name)).select(spare_axis, 0);
  };
  tw::hyena_filter filter{{}, vector("D")};
  if (file.has(prefix + "h")) {
    // Evo 2 gives fewer taps than this to conv1d, which correlates, and more to an FFT, which convolves.
    constexpr tw::index_t fewest_convolved = 128;
    const tw::any_view<2> taps = matrix("h", 1);
    filter.taps = taps.extent(1) < fewest_convolved ? taps.flipped(1) : taps;
  } else {
    filter.taps = tw::hyena_modal_filter{matrix("log_poles", 2), place(file.tensor<2>(prefix + "residues"))};
  }
  return evo2_weights({matrix("short_filter_weight", 1), vector("short_filter_bias")}, filter);
}

}  // namespace example
