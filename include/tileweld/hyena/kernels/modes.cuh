// A modal filter's constants, as its kernels read them.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/hyena/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// The steps that a lane of the scan takes at a time.
template <class Real>
inline constexpr int scan_run = std::is_same_v<Real, double> ? 8 : 32;

inline constexpr int scan_levels = 5;  // of a warp's shuffles

enum class mode_constant {
  residue,
  pole_less_one,  // which keeps a slow mode's rate, where the rounded pole would not
  pole,
  log_pole,
  jumps,  // the pole to the power of 1, 2, 4, ... runs
};

/// Each power of a pole is rounded once. The modes are padded to whole pairs with ones that add nothing.
template <class Real>
struct packed_modes {
  static constexpr int planes = static_cast<int>(mode_constant::jumps) + scan_levels;

  Real* constants = nullptr;    // [groups, planes, padded]
  double* log_poles = nullptr;  // [groups, padded]
  int count = 0;

  TILEWELD_HOST_DEVICE int padded() const { return round_up(count, 2); }

  TILEWELD_DEVICE Real* plane(index_t group, mode_constant which, int level = 0) const {
    return constants + (group * planes + static_cast<int>(which) + level) * padded();
  }
};

template <class Real>
__global__ void pack_modes(const packed_modes<Real> to, const hyena_modal_filter from) {
  for_each_index(from.residues.extent(0) * to.padded(), [&](index_t i) {
    const index_t group = i / to.padded();
    const index_t mode = i % to.padded();
    constexpr double shut = -1e4;  // as good as minus infinity, which times step 0 would be NaN
    const double log_pole = mode < to.count ? greatest(from.log_poles.load<double>(group, mode), shut) : shut;
    const auto store = [&](mode_constant which, double value, int level = 0) {
      to.plane(group, which, level)[mode] = static_cast<Real>(value);
    };
    to.log_poles[i] = log_pole;
    store(mode_constant::residue, mode < to.count ? from.residues.load<double>(group, mode) : 0);
    store(mode_constant::pole_less_one, ::expm1(log_pole));
    store(mode_constant::pole, ::exp(log_pole));
    store(mode_constant::log_pole, log_pole);
    for (int level = 0; level < scan_levels; ++level)
      store(mode_constant::jumps, ::exp(log_pole * (scan_run<Real> << level)), level);
  });
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
