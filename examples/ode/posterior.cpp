// Draws a posterior that sbi trained, over two parameters: on the left its samples, and on the right its density.
//
//     posterior MODEL.safetensors IMAGE.ppm
//
// The file also holds `observed`, [1, observed values].
#include "ode/picture.hpp"
#include "ode/sbi.hpp"

namespace {

using picture::side;

constexpr tw::index_t samples = 100'000;
constexpr float reach = 1;  // of a frame, from its centre
constexpr float pixel_width = 2 * reach / side;

/// Carries points between the noise and the posterior, each by steps of its own.
struct posterior {
  explicit posterior(const example::safetensors& file)
      : model(file),
        sampler(example::unwrap(tw::ode<float>::create(
            model.weights([&](const auto& tensor) { return device.upload(tensor); }), model.options()))),
        observed(device.upload(file.tensor<2>("observed"))) {}

  tw::ode_args<float> solve(const std::vector<float>& points, double from, double to, bool with_divergence) {
    const auto count = static_cast<tw::index_t>(points.size() / 2);
    tw::ode_args<float> args;
    args.x = args.y = device.upload(tw::view(points.data(), count, 2));
    args.conditioning = observed;
    args.t0 = from, args.t1 = to;
    args.adaptive = tw::ode_adaptive{};
    args.step_counts = device.allocate<int>({count});
    if (with_divergence) args.divergence = device.allocate<float>({count});
    example::check(sampler.run(args, device.workspace(sampler.workspace_bytes(args))));

    const std::vector<int> steps = example::device_memory::download(args.step_counts);
    const auto [fewest, most] = std::minmax_element(steps.begin(), steps.end());
    std::printf("%lld points from t = %g to %g, in %d to %d steps each\n", count, from, to, *fewest, *most);
    return args;
  }

  example::device_memory device;
  example::sbi_posterior model;
  tw::ode<float> sampler;
  tw::view<float, 2> observed;
};

/// The share of the samples in each pixel.
std::vector<float> sampled_mass(posterior& flow) {
  const std::vector<float> points =
      example::device_memory::download(flow.solve(picture::noise(samples), 1, 0, false).y);
  std::vector<float> mass(std::size_t{side} * side);
  for (std::size_t i = 0; i < points.size(); i += 2) {
    if (const auto pixel = picture::pixel_of(points[i] / reach, points[i + 1] / reach)) mass[*pixel] += 1.0F / samples;
  }
  return mass;
}

/// The density at each pixel's centre, times its area.
std::vector<float> exact_mass(posterior& flow) {
  const auto centre = [](int pixel) { return (static_cast<float>(pixel) + 0.5F) * pixel_width - reach; };
  std::vector<float> centres;
  for (int pixel = 0; pixel < side * side; ++pixel)
    centres.insert(centres.end(), {centre(pixel % side), -centre(pixel / side)});
  const tw::ode_args<float> solved = flow.solve(centres, 0, 1, true);
  const std::vector<float> noise = example::device_memory::download(solved.y);
  std::vector<float> mass = example::device_memory::download(solved.divergence);
  for (std::size_t i = 0; i < mass.size(); ++i) {
    const double log_density = example::normal_log_density(tw::view(&noise[2 * i], 2)) + mass[i];
    mass[i] = static_cast<float>(std::exp(log_density)) * pixel_width * pixel_width;
  }
  return mass;
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 3) throw example::error("usage: posterior MODEL.safetensors IMAGE.ppm");
    const example::safetensors file(argv[1]);
    if (!example::gpu_present()) return example::skip();
    posterior flow(file);
    const std::vector<float> frames[] = {sampled_mass(flow), exact_mass(flow)};

    const float gain = 4 / *std::max_element(frames[1].begin(), frames[1].end());
    std::vector<picture::frame> lit;
    for (const std::vector<float>& frame : frames) {
      lit.emplace_back();
      for (const float mass : frame) lit.back().push_back({gain * mass, 0.5F * gain * mass, 0.15F * gain * mass});
    }
    picture::write_image(argv[2], lit);

    double apart = 0;
    for (std::size_t i = 0; i < frames[0].size(); ++i) apart += std::abs(frames[0][i] - frames[1][i]) / 2;
    std::printf("wrote %s: the two frames differ in %.1f%% of their mass\n", argv[2], 100 * apart);
    return apart < 0.1 ? 0 : 1;
  });
}
