// Samples a million points from a two-dimensional flow, and draws the noise on its way to them.
#pragma once

#include <tileweld/ode.cuh>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <functional>
#include <random>

#include "common/example.hpp"

namespace picture {

inline constexpr tw::index_t points = 1'000'000;
inline constexpr int side = 200;     // of a frame, in pixels
inline constexpr float reach = 2.5;  // of a frame, from its centre

using colour = std::array<float, 3>;

/// A hue for the direction in which a point started, so that the frames show which noise goes where.
inline colour colour_of(float x, float y) {
  constexpr float third_turn = 2.0943951F;
  const float angle = std::atan2(y, x);
  const auto channel = [&](float phase) { return 0.62F + 0.38F * std::cos(angle - phase); };
  return {channel(0), channel(third_turn), channel(-third_turn)};
}

/// The frames side by side, brighter where the points are denser.
inline void write_image(const std::string& path, const tw::view<const float, 3>& frames) {
  const tw::index_t width = frames.extent(0) * side;
  std::vector<colour> light(width * side);
  for (tw::index_t point = 0; point < points; ++point) {
    const colour own = colour_of(frames(0, point, 0), frames(0, point, 1));
    for (tw::index_t frame = 0; frame < frames.extent(0); ++frame) {
      const float column = (1 + frames(frame, point, 0) / reach) * side / 2;
      const float row = (1 - frames(frame, point, 1) / reach) * side / 2;
      if (column >= 0 && column < side && row >= 0 && row < side) {
        colour& pixel = light[static_cast<int>(row) * width + frame * side + static_cast<int>(column)];
        std::transform(own.begin(), own.end(), pixel.begin(), pixel.begin(), std::plus<>());
      }
    }
  }
  constexpr float exposure = 0.55F * side * side / points;
  constexpr float background = 0.07F;
  std::ofstream image(path, std::ios::binary);
  image << "P6 " << width << ' ' << side << " 255\n";
  for (const colour& pixel : light) {
    for (const float channel : pixel) {
      image.put(static_cast<char>(std::lround(255 * (1 - (1 - background) * std::exp(-exposure * channel)))));
    }
  }
  if (!image.flush()) throw example::error("cannot write " + path);
}

/// Writes a PPM file, and returns the samples as [points, 2].
inline std::vector<float> draw(const tw::ode_weights& weights, const std::string& image_path) {
  example::device_memory device;
  const auto sampler = example::unwrap(tw::ode<__half>::create(weights));

  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same picture every time.
  std::normal_distribution<float> normal;
  std::vector<float> noise(2 * points);
  for (float& value : noise) value = normal(random);

  tw::ode_args<__half> args;
  args.x = args.y = device.upload(tw::view(noise.data(), points, 2));
  args.method = tw::ode_method::midpoint;
  args.steps = 20;
  args.trajectory_steps = {0, 12, 15, 18, 20};
  const auto frames = static_cast<tw::index_t>(args.trajectory_steps.size());
  args.trajectory = device.allocate<float>({frames, points, 2});
  example::check(sampler.run(args, device.workspace(sampler.workspace_bytes(args))));

  const std::vector<float> trajectory = example::device_memory::download(args.trajectory);
  write_image(image_path, tw::view(trajectory.data(), frames, points, 2));
  std::printf("wrote %s: %lld points, by the kernel \"%s\"\n", image_path.c_str(), points,
              sampler.describe(args).kernel.c_str());
  return example::device_memory::download(args.y);
}

}  // namespace picture
