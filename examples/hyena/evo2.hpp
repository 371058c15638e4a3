// Maps the filters of one Hyena block of an Evo 2 checkpoint onto tileweld's mixer, in the causal form.
#pragma once

#include <tileweld/hyena.cuh>

#include <cmath>
#include <string>
#include <utility>
#include <vector>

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

/// A block of any of the three kinds. The file must outlive it.
class evo2_filters {
 public:
  /// `prefix` opens the block's tensor names, as in "blocks.0.filter.".
  evo2_filters(const safetensors& file, std::string prefix, tileweld::index_t max_length)
      : file_(file), prefix_(std::move(prefix)), max_length_(max_length) {
    if (!file.has(prefix_ + "h")) sum_modes();
  }

  /// `place` takes each host tensor and returns the view to use, such as a copy on the device.
  template <class Place>
  tileweld::hyena_mixer_weights weights(const Place& place) const {
    namespace tw = tileweld;
    const auto vector = [&](const char* name) -> tw::any_view<1> {
      return file_.has(prefix_ + name) ? place(file_.tensor<1>(prefix_ + name)) : tw::any_view<1>();
    };
    const auto filter = [&](const char* name) -> tw::any_view<2> {
      return place(file_.tensor<3>(prefix_ + name)).select(1, 0);
    };
    const tw::hyena_short_filter all{filter("short_filter_weight"), vector("short_filter_bias")};
    const auto short_filter = [&](tw::index_t which) {
      return tw::hyena_short_filter{evo2_stream(all.weight, 0, which), evo2_stream(all.bias, 0, which)};
    };

    // Evo 2 gives fewer taps than this to conv1d, which correlates, and more to an FFT, which convolves.
    constexpr tw::index_t fewest_convolved = 128;
    tw::any_view<2> taps;
    if (file_.has(prefix_ + "h")) {
      taps = filter("h");
      if (taps.extent(1) < fewest_convolved) taps = taps.flipped(1);
    } else {
      taps = place(tw::any_view<2>(tw::view(modal_taps_.data(), groups_, max_length_)));
    }
    return {short_filter(2), {short_filter(0), short_filter(1)}, {{taps, vector("D")}}};
  }

 private:
  /// Tap t is the sum over the modes of residue exp(log_pole t).
  void sum_modes() {
    const tileweld::any_view<2> log_poles = file_.tensor<3>(prefix_ + "log_poles").select(2, 0);
    const tileweld::any_view<2> residues = file_.tensor<2>(prefix_ + "residues");
    if (log_poles.extent(0) != residues.extent(0) || log_poles.extent(1) != residues.extent(1)) {
      file_.fail(prefix_ + "log_poles and residues differ in their groups or modes");
    }
    groups_ = residues.extent(0);
    for (tileweld::index_t group = 0; group < groups_; ++group) {
      for (tileweld::index_t t = 0; t < max_length_; ++t) {
        double tap = 0;
        for (tileweld::index_t mode = 0; mode < residues.extent(1); ++mode) {
          tap += residues.load<double>(group, mode) *
                 std::exp(log_poles.load<double>(group, mode) * static_cast<double>(t));
        }
        modal_taps_.push_back(static_cast<float>(tap));
      }
    }
  }

  const safetensors& file_;
  std::string prefix_;
  tileweld::index_t max_length_;
  tileweld::index_t groups_ = 0;
  std::vector<float> modal_taps_;
};

}  // namespace example
