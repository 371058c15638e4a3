// Samples a million points from a trained two-dimensional flow, and draws noise turning into a checkerboard.
//
//     flow MODEL.safetensors IMAGE.ppm
#include "common/safetensors.hpp"
#include "ode/picture.hpp"

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 3) throw example::error("usage: flow MODEL.safetensors IMAGE.ppm");
    const example::safetensors model(argv[1]);
    if (!example::gpu_present()) return example::skip();
    example::device_memory device;
    tw::ode_weights weights;
    for (int i = 0; model.has("layer." + std::to_string(i) + ".weight"); ++i) {
      weights.layers.push_back({device.upload(model.linear("layer." + std::to_string(i)))});
    }
    picture::draw(weights, argv[2]);
    return 0;
  });
}
