// pair_update FILE.safetensors [OUTGOING_PREFIX INCOMING_PREFIX]
//
// The two triangle updates of an Evoformer block, in place: z += outgoing(z), then z += incoming(z). The file holds
// `z`, `mask`, and weights under OpenFold's or Boltz's names. The result is checked against the float64 reference.
#include <tileweld/reference/triangle.cuh>
#include <tileweld/triangle.cuh>

#include <cmath>

#include "checkpoint.hpp"
#include "common/example.hpp"

namespace {

template <class T>
tw::triangle_args<T> in_place(const tw::view<T, 4>& z, const tw::any_view<3>& mask) {
  tw::triangle_args<T> args;
  args.z = z;
  args.mask = mask;
  args.residual = z;
  args.out = z;
  return args;
}

int run(const std::string& path, const std::string (&prefixes)[2]) {
  const example::safetensors file(path);
  example::device_memory memory;
  const auto upload = [&](const auto& host) { return memory.upload(host); };
  const tw::view<float, 4> z = upload(file.tensor<4>("z"));
  const tw::triangle_args<float> args = in_place(z, upload(file.tensor<3>("mask")));

  const std::vector<float> before = example::device_memory::download(z);
  std::vector<double> want(before.begin(), before.end());
  const tw::view host_z(want.data(), z.extent(0), z.extent(1), z.extent(2), z.extent(3));

  for (const auto direction : {tw::triangle_direction::outgoing, tw::triangle_direction::incoming}) {
    const std::string& prefix = prefixes[static_cast<int>(direction)];
    tw::triangle_options options;
    options.direction = direction;
    const auto update =
        example::unwrap(tw::triangle<float>::create(example::triangle_weights_in(file, prefix, upload), options));
    example::check(update.run(args, memory.workspace(update.workspace_bytes(args))));
    std::printf("%s\n", update.describe(args).kernel.c_str());

    const auto host_weights = example::triangle_weights_in(file, prefix, [](const auto& host) { return host; });
    example::check(tw::reference::triangle(host_weights, options, in_place(host_z, file.tensor<3>("mask"))));
    example::check(cudaDeviceSynchronize());
  }

  const std::vector<float> got = example::device_memory::download(z);
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    difference = std::hypot(difference, got[i] - want[i]);
    size = std::hypot(size, want[i]);
  }
  std::printf("N = %lld, C = %lld: relative error %.1e\n", z.extent(1), z.extent(3), difference / size);
  return difference <= 1e-5 * size ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 2 && argc != 4) {
      throw example::error("usage: pair_update FILE.safetensors [OUTGOING_PREFIX INCOMING_PREFIX]");
    }
    if (!example::gpu_present()) return example::skip();
    return run(argv[1], {argc == 4 ? argv[2] : "", argc == 4 ? argv[3] : ""});
  });
}
