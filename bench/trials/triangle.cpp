// Sizes B, N, C and H. Optional: incoming=1; in_place=1, which is z += update; limit_mb, the workspace limit in MiB.
#include <tileweld/triangle.cuh>

#include "trial.hpp"
#include "triangle/model.hpp"

namespace {

template <class T>
bench::trial make(const bench::workload& row) {
  const tw::index_t batch = row.size("B");
  const tw::index_t length = row.size("N");
  const tw::index_t channels = row.size("C");
  const bool in_place = row.size("in_place", 0) != 0;
  const auto gpu = std::make_shared<support::device_pool>();
  const tw::triangle_weights weights = triangle_support::random_weights<T>(*gpu, channels, row.size("H"), false);
  tw::triangle_options options;
  row.configure(options);
  if (row.size("incoming", 0) != 0) options.direction = tw::triangle_direction::incoming;
  const auto update = std::make_shared<tw::triangle<T>>(example::unwrap(tw::triangle<T>::create(weights, options)));

  tw::triangle_args<T> apart;
  apart.z = gpu->normal<T>({batch, length, length, channels});
  apart.mask = triangle_support::random_mask(*gpu, batch, length);
  apart.out = gpu->poisoned<T>({batch, length, length, channels});
  apart.workspace_limit = static_cast<std::size_t>(row.size("limit_mb", 0)) << 20;
  if (in_place) apart.residual = apart.z;
  tw::triangle_args<T> args = apart;
  if (in_place) args.z = args.residual = args.out;
  const auto restore_z = [apart] {
    const std::size_t bytes = static_cast<std::size_t>(apart.z.size()) * sizeof(T);
    example::check(cudaMemcpy(apart.out.data(), apart.z.data(), bytes, cudaMemcpyDeviceToDevice));
  };
  if (in_place) restore_z();

  bench::trial made;
  made.workspace_bytes = update->workspace_bytes(args);
  made.kernel = update->describe(args).kernel;
  const tw::device_span workspace = gpu->workspace(made.workspace_bytes);
  made.run = [gpu, update, args, workspace](cudaStream_t stream) { return update->run(args, workspace, stream); };
  made.error = [=, run = made.run] {
    if (in_place) {
      // Each replay has added to z, so the same call is made once more on its first value.
      restore_z();
      example::check(run(nullptr));
    }
    return triangle_support::sampled_reference(weights, options, apart).error(apart.out);
  };
  return made;
}

}  // namespace

bench::trial bench::make_triangle(const workload& row) {
  return with_element_type(row, [&](auto element) { return make<decltype(element)>(row); });
}
