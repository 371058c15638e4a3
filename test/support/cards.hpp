// What the planners know of real cards, for tests that need none.
#pragma once

#include <tileweld/core/device.cuh>

#include <catch2/generators/catch_generators.hpp>

namespace support {

/// The facts of a build for the card's own architecture.
constexpr tileweld::detail::device_facts card(int architecture, int multiprocessors, int shared_kilobytes) {
  tileweld::detail::device_facts device;
  device.multiprocessors = multiprocessors;
  device.shared_bytes = shared_kilobytes << 10;
  device.hopper = architecture == 90;
  device.clusters = architecture >= tileweld::detail::cluster_version;
  return device;
}

inline constexpr auto a100 = card(80, 108, 163);
inline constexpr auto orin_nano = card(87, 8, 163);
inline constexpr auto rtx4090 = card(89, 128, 99);
inline constexpr auto h100 = card(90, 132, 227);
inline constexpr auto h100_slice = card(90, 16, 227);  // the smallest that MIG makes
inline constexpr auto b200 = card(100, 148, 227);
inline constexpr auto rtx5090 = card(120, 170, 99);

/// Runs the rest of the case once for each.
inline tileweld::detail::device_facts any_card() {
  return GENERATE(a100, orin_nano, rtx4090, h100, h100_slice, b200, rtx5090);
}

}  // namespace support
