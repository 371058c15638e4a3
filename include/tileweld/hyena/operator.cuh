// The members of hyena and hyena_mixer: the same argument checks around two cores.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/hyena.cuh>
#include <tileweld/hyena/projected.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

template <class Operator, class State, class Weights, class Options>
result<std::unique_ptr<State>> create_checked(const Weights& weights, const Options& options, cudaStream_t stream) {
  const sizes size = sizes_of(weights, options);
  checker check;
  check_creation(check, weights, options, size);
  TILEWELD_TRY(check.verdict());
  const result<device_facts> device = inspect_device<Operator>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));
  auto made = std::make_unique<State>(size, *device);
  TILEWELD_TRY(made->initialize(weights, options, stream));
  return made;
}

template <class Core, class Weights>
status set_weights_checked(Core& core, const Weights& weights, cudaStream_t stream) {
  checker check;
  check_weights(check, weights, core.size());
  TILEWELD_TRY(check.verdict_on(core.device()));
  return core.set_weights(weights, stream);
}

template <class Core, class Args>
std::size_t workspace_bytes_checked(const Core& core, const Args& args) {
  checker check;
  check_extents(check, args, core.size());
  return check.verdict() ? core.workspace_bytes(args) : 0;
}

template <class Core, class Args>
status run_checked(const Core& core, const Args& args, device_span workspace, cudaStream_t stream) {
  checker check;
  check_args(check, args, core.size());
  TILEWELD_TRY(check.verdict());
  if (args.y.size() == 0) return {};
  check.workspace(workspace, core.workspace_bytes(args));
  TILEWELD_TRY(check.verdict_on(core.device()));
  return core.run(args, workspace.data, stream);
}

template <class Core, class Args>
description describe_checked(const Core& core, const Args& args) {
  checker check;
  check_args(check, args, core.size());
  const status valid = check.verdict();
  description account = valid ? core.describe(args) : description{path::portable, "", valid.message()};
  account.held_bytes = core.held_bytes();
  return account;
}

}  // namespace detail::hyenas

template <class T, class Tiles>
struct hyena<T, Tiles>::state : detail::hyenas::hyena_core<T, Tiles> {
  using detail::hyenas::hyena_core<T, Tiles>::hyena_core;
};

template <class T, class Tiles>
hyena<T, Tiles>::hyena(std::unique_ptr<state> made) : state_(std::move(made)) {}
template <class T, class Tiles>
hyena<T, Tiles>::hyena(hyena&&) noexcept = default;
template <class T, class Tiles>
hyena<T, Tiles>& hyena<T, Tiles>::operator=(hyena&&) noexcept = default;
template <class T, class Tiles>
hyena<T, Tiles>::~hyena() = default;

template <class T, class Tiles>
result<hyena<T, Tiles>> hyena<T, Tiles>::create(const hyena_weights& weights, const hyena_options& options,
                                                cudaStream_t stream) {
  auto made = detail::hyenas::create_checked<hyena, state>(weights, options, stream);
  TILEWELD_TRY(made);
  return hyena(*std::move(made));
}

template <class T, class Tiles>
status hyena<T, Tiles>::set_weights(const hyena_weights& weights, cudaStream_t stream) {
  return detail::hyenas::set_weights_checked(*state_, weights, stream);
}

template <class T, class Tiles>
std::size_t hyena<T, Tiles>::workspace_bytes(const hyena_args<T>& args) const {
  return detail::hyenas::workspace_bytes_checked(*state_, args);
}

template <class T, class Tiles>
status hyena<T, Tiles>::run(const hyena_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return detail::hyenas::run_checked(*state_, args, workspace, stream);
}

template <class T, class Tiles>
description hyena<T, Tiles>::describe(const hyena_args<T>& args) const {
  return detail::hyenas::describe_checked(*state_, args);
}

template <class T, class Tiles>
struct hyena_mixer<T, Tiles>::state : detail::hyenas::mixer_core<T, Tiles> {
  using detail::hyenas::mixer_core<T, Tiles>::mixer_core;
};

template <class T, class Tiles>
hyena_mixer<T, Tiles>::hyena_mixer(std::unique_ptr<state> made) : state_(std::move(made)) {}
template <class T, class Tiles>
hyena_mixer<T, Tiles>::hyena_mixer(hyena_mixer&&) noexcept = default;
template <class T, class Tiles>
hyena_mixer<T, Tiles>& hyena_mixer<T, Tiles>::operator=(hyena_mixer&&) noexcept = default;
template <class T, class Tiles>
hyena_mixer<T, Tiles>::~hyena_mixer() = default;

template <class T, class Tiles>
result<hyena_mixer<T, Tiles>> hyena_mixer<T, Tiles>::create(const hyena_mixer_weights& weights,
                                                            const hyena_mixer_options& options, cudaStream_t stream) {
  auto made = detail::hyenas::create_checked<hyena_mixer, state>(weights, options, stream);
  TILEWELD_TRY(made);
  return hyena_mixer(*std::move(made));
}

template <class T, class Tiles>
status hyena_mixer<T, Tiles>::set_weights(const hyena_mixer_weights& weights, cudaStream_t stream) {
  return detail::hyenas::set_weights_checked(*state_, weights, stream);
}

template <class T, class Tiles>
std::size_t hyena_mixer<T, Tiles>::workspace_bytes(const hyena_mixer_args<T>& args) const {
  return detail::hyenas::workspace_bytes_checked(*state_, args);
}

template <class T, class Tiles>
status hyena_mixer<T, Tiles>::run(const hyena_mixer_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return detail::hyenas::run_checked(*state_, args, workspace, stream);
}

template <class T, class Tiles>
description hyena_mixer<T, Tiles>::describe(const hyena_mixer_args<T>& args) const {
  return detail::hyenas::describe_checked(*state_, args);
}

TILEWELD_END_NAMESPACE
