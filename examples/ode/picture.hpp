// Samples a million points from a two-dimensional flow, and draws the noise on its way to them.
#pragma once

#include <tileweld/ode.cuh>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <optional>
#include <random>

#include "common/example.hpp"

namespace picture {

inline constexpr tw::index_t points = 1'000'000;
inline constexpr int side = 200;     // of a frame, in pixels
inline constexpr float reach = 2.5;  // of a frame, from its centre

using colour = std::array<float, 3>;
using frame = std::vector<colour>;  // the light in each pixel

/// A hue for the direction in which a point started, so that the frames show which noise goes where.
inline colour colour_of(float x, float y) {
  constexpr float third_turn = 2.0943951F;
  const float angle = std::atan2(y, x);
  const auto channel = [&](float phase) { return 0.62F + 0.38F * std::cos(angle - phase); };
  return {channel(0), channel(third_turn), channel(-third_turn)};
}

/// Of a point in the square from -1 to 1, row by row from the top.
inline std::optional<std::size_t> pixel_of(float x, float y) {
  const float column = (1 + x) * side / 2;
  const float row = (1 - y) * side / 2;
  if (column >= 0 && column < side && row >= 0 && row < side)
    return static_cast<std::size_t>(row) * side + static_cast<std::size_t>(column);
  return std::nullopt;
}

/// The frames side by side, as a PPM file.
inline void write_image(const std::string& path, const std::vector<frame>& frames) {
  constexpr float background = 0.07F;
  std::ofstream image(path, std::ios::binary);
  image << "P6 " << frames.size() * side << ' ' << side << " 255\n";
  for (std::size_t i = 0; i < frames.size() * side * side; ++i) {
    const std::size_t line = i / side;
    for (const float light : frames[line % frames.size()][line / frames.size() * side + i % side])
      image.put(static_cast<char>(std::lround(255 * (1 - (1 - background) * std::exp(-light)))));
  }
  if (!image.flush()) throw example::error("cannot write " + path);
}

/// Brighter where the points are denser.
inline std::vector<frame> frames_of(const tw::view<const float, 3>& trajectory) {
  constexpr float exposure = 0.55F * side * side / points;
  std::vector<frame> frames(static_cast<std::size_t>(trajectory.extent(0)), frame(std::size_t{side} * side));
  for (tw::index_t point = 0; point < points; ++point) {
    const colour own = colour_of(trajectory(0, point, 0), trajectory(0, point, 1));
    for (std::size_t i = 0; i < frames.size(); ++i) {
      const auto pixel = pixel_of(trajectory(i, point, 0) / reach, trajectory(i, point, 1) / reach);
      for (std::size_t channel = 0; pixel && channel < own.size(); ++channel)
        frames[i][*pixel][channel] += exposure * own[channel];
    }
  }
  return frames;
}

/// [count, 2].
inline std::vector<float> noise(tw::index_t count) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same picture every time.
  std::normal_distribution<float> normal;
  std::vector<float> values(static_cast<std::size_t>(2 * count));
  for (float& value : values) value = normal(random);
  return values;
}

/// Writes a PPM file, and returns the samples as [points, 2].
inline std::vector<float> draw(const tw::ode_weights& weights, const std::string& image_path) {
  example::device_memory device;
  const auto sampler = example::unwrap(tw::ode<__half>::create(weights));

  tw::ode_args<__half> args;
  args.x = args.y = device.upload(tw::view(noise(points).data(), points, 2));
  args.method = tw::ode_method::midpoint;
  args.steps = 20;
  args.trajectory_steps = {0, 12, 15, 18, 20};
  const auto frames = static_cast<tw::index_t>(args.trajectory_steps.size());
  args.trajectory = device.allocate<float>({frames, points, 2});
  example::check(sampler.run(args, device.workspace(sampler.workspace_bytes(args))));

  const std::vector<float> trajectory = example::device_memory::download(args.trajectory);
  write_image(image_path, frames_of(tw::view(trajectory.data(), frames, points, 2)));
  std::printf("wrote %s: %lld points, by the kernel \"%s\"\n", image_path.c_str(), points,
              sampler.describe(args).kernel.c_str());
  return example::device_memory::download(args.y);
}

}  // namespace picture
