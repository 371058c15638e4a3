// Turns a Piper voice's latent frames into speech, with its whole decoder as one stack.
//
//     vocoder DECODER.safetensors SPEECH.wav
//
// The file holds the decoder's weights, and the frames as `z`, [1, 192, frames].
#include <cmath>
#include <cstdint>
#include <fstream>

#include "common/example.hpp"
#include "common/safetensors.hpp"
#include "dilated_conv/piper.hpp"

namespace {

constexpr std::uint32_t sample_rate = 22'050;

/// One channel of 16 bits. Like the card, the host is little-endian.
void write_wav(const std::string& path, const std::vector<__half>& audio) {
  std::ofstream file(path, std::ios::binary);
  const auto put = [&](const auto&... fields) {
    (file.write(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  };
  constexpr std::uint16_t sample_bytes = 2;
  const auto bytes = static_cast<std::uint32_t>(audio.size() * sample_bytes);
  file << "RIFF", put(36 + bytes);
  file << "WAVEfmt ", put(std::uint32_t{16}, std::uint16_t{1}, std::uint16_t{1});  // its size, PCM, and the channels
  put(sample_rate, sample_rate * sample_bytes, sample_bytes, std::uint16_t{8 * sample_bytes});
  file << "data", put(bytes);
  for (const __half sample : audio) put(static_cast<std::int16_t>(std::lround(32767 * __half2float(sample))));
  if (!file.flush()) throw example::error("cannot write " + path);
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 3) throw example::error("usage: vocoder DECODER.safetensors SPEECH.wav");
    const example::safetensors file(argv[1]);
    if (!example::gpu_present()) return example::skip();
    example::device_memory device;
    const auto decoder = example::unwrap(
        tw::dilated_conv_stack<__half>::create(example::piper_decoder([&](const example::piper_layer& layer) {
          tw::dilated_conv_weights weights;
          weights.weight = device.upload(file.tensor<3>(layer.name + ".weight"));
          if (layer.outputs > 1) weights.bias = device.upload(file.tensor<1>(layer.name + ".bias"));
          return weights;
        })));

    tw::dilated_conv_stack_args<__half> args;
    args.x = device.upload<__half>(file.tensor<3>("z"));
    args.outputs = {device.allocate<__half>({1, 1, args.x.extent(2) * example::piper_frame_samples})};
    example::check(decoder.run(args, device.workspace(decoder.workspace_bytes(args))));

    const std::vector<__half> audio = example::device_memory::download(args.outputs[0]);
    if (std::any_of(audio.begin(), audio.end(), [](__half sample) { return std::isnan(__half2float(sample)); }))
      file.fail("z or the weights give NaN in fp16");
    write_wav(argv[2], audio);
    std::printf("wrote %s: %.2f s of speech\n", argv[2], static_cast<double>(audio.size()) / sample_rate);
    return 0;
  });
}
