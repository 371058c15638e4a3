// The members of fft_conv: argument checks around the engine.
#pragma once

#include <tileweld/fft_conv.cuh>
#include <tileweld/fft_conv/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
struct fft_conv<T, Tiles>::state {
  detail::fft::engine<T, Tiles> engine;

  detail::checker checked(const fft_conv_args<T>& args) const {
    detail::checker check;
    detail::fft::check_args(check, args, engine.size());
    return check;
  }
};

template <class T, class Tiles>
fft_conv<T, Tiles>::fft_conv(std::unique_ptr<state> made) : state_(std::move(made)) {}
template <class T, class Tiles>
fft_conv<T, Tiles>::fft_conv(fft_conv&&) noexcept = default;
template <class T, class Tiles>
fft_conv<T, Tiles>& fft_conv<T, Tiles>::operator=(fft_conv&&) noexcept = default;
template <class T, class Tiles>
fft_conv<T, Tiles>::~fft_conv() = default;

template <class T, class Tiles>
result<fft_conv<T, Tiles>> fft_conv<T, Tiles>::create(const fft_conv_weights& weights, const fft_conv_options& options,
                                                      cudaStream_t stream) {
  auto engine = detail::fft::engine<T, Tiles>::create(weights, options, stream);
  TILEWELD_TRY(engine);
  return fft_conv(std::make_unique<state>(state{*std::move(engine)}));
}

template <class T, class Tiles>
status fft_conv<T, Tiles>::set_weights(const fft_conv_weights& weights, cudaStream_t stream) {
  return state_->engine.set_weights(weights, stream);
}

template <class T, class Tiles>
std::size_t fft_conv<T, Tiles>::workspace_bytes(const fft_conv_args<T>& args) const {
  detail::checker check;
  detail::fft::check_extents(check, args.u, state_->engine.size());
  return check.verdict() ? state_->engine.workspace_bytes(args.u.extent(0), args.u.extent(2)) : 0;
}

template <class T, class Tiles>
status fft_conv<T, Tiles>::run(const fft_conv_args<T>& args, device_span workspace, cudaStream_t stream) const {
  detail::checker check = state_->checked(args);
  TILEWELD_TRY(check.verdict());
  const auto call = detail::fft::call_of(args);
  check.workspace(workspace, state_->engine.workspace_bytes(call));
  TILEWELD_TRY(check.verdict_on(state_->engine.device()));
  return state_->engine.run(call, workspace.data, stream);
}

template <class T, class Tiles>
description fft_conv<T, Tiles>::describe(const fft_conv_args<T>& args) const {
  const status valid = state_->checked(args).verdict();
  if (!valid) return {path::portable, "", valid.message(), state_->engine.held_bytes()};
  return state_->engine.describe(detail::fft::call_of(args));
}

TILEWELD_END_NAMESPACE
