// Piper's decoder, a HiFi-GAN, as the stages of one stack.
#pragma once

#include <tileweld/dilated_conv.cuh>

#include <string>
#include <vector>

namespace example {

inline constexpr tileweld::index_t piper_latent_channels = 192;
inline constexpr tileweld::index_t piper_frame_samples = 256;

/// A convolution of the medium voices, by its name in their checkpoints.
struct piper_layer {
  std::string name;
  tileweld::index_t shape[3];  // of its weight
  tileweld::index_t outputs;
};

/// `weights_of(piper_layer)` gives a layer's `dilated_conv_weights`.
template <class Weights>
std::vector<tileweld::dilated_conv_stage> piper_decoder(const Weights& weights_of) {
  using stage = tileweld::dilated_conv_stage;
  using kind = tileweld::activation_kind;
  using tileweld::index_t;
  struct branch {
    index_t taps;
    index_t dilations[2];
  };
  constexpr branch branches[] = {{3, {1, 2}}, {5, {2, 6}}, {7, {3, 12}}};

  std::vector<stage> stages;
  const auto latest = [&] { return static_cast<int>(stages.size()) - 1; };
  const auto add = [&](const piper_layer& layer) -> stage& {
    stage& added = stages.emplace_back();
    added.weights = weights_of(layer);
    added.before = {kind::leaky_relu, 0.1F};
    return added;
  };
  index_t channels = 256;
  add({"conv_pre", {channels, piper_latent_channels, 7}, channels}).before = kind::none;
  int level = 0;
  int block = 0;
  for (const index_t factor : {8, 8, 4}) {
    add({"ups." + std::to_string(level++), {channels, channels / 2, 2 * factor}, channels / 2}).upsample = factor;
    channels /= 2;
    const int upsampled = latest();
    int mean = stage::none;  // of the branches so far
    for (const branch& each : branches) {
      const std::string name = "resblocks." + std::to_string(block++) + ".convs.";
      for (int i = 0; i < 2; ++i) {
        stage& unit = add({name + std::to_string(i), {channels, channels, each.taps}, channels});
        unit.dilation = each.dilations[i];
        unit.input = unit.residual = i == 0 ? upsampled : stage::previous;
      }
      stages.back().scale = 1.0 / std::size(branches);
      stages.back().addend = mean;
      mean = latest();
    }
  }
  stage& last = add({"conv_post", {1, channels, 7}, 1});
  last.before = {kind::leaky_relu, 0.01F};
  last.after = kind::tanh;
  last.output = 0;
  return stages;
}

}  // namespace example
