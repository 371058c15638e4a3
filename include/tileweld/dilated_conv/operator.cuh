// The members of dilated_conv.
#pragma once

#include <tileweld/dilated_conv.cuh>
#include <tileweld/dilated_conv/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
struct dilated_conv<T, Tiles>::state : detail::conv::engine<T, Tiles> {
  status check(detail::checker& checks, const dilated_conv_args<T>& args) const {
    return detail::conv::check_call(checks, this->layer(0).shape, this->layer(0).options, args);
  }

  detail::conv::layer_call<T> call_for(const dilated_conv_args<T>& args) const {
    detail::conv::layer_call<T> call = this->layer(0).call_on(args.x, args.lengths, 0);
    call.steps[0].addend = detail::conv::cropped(args.residual, call.output_length);
    call.steps[0].to = args.y;
    return call;
  }
};

template <class T, class Tiles>
dilated_conv<T, Tiles>::dilated_conv(std::unique_ptr<state> made) : state_(std::move(made)) {}

template <class T, class Tiles>
dilated_conv<T, Tiles>::dilated_conv(dilated_conv&& other) noexcept = default;

template <class T, class Tiles>
dilated_conv<T, Tiles>& dilated_conv<T, Tiles>::operator=(dilated_conv&& other) noexcept = default;

template <class T, class Tiles>
dilated_conv<T, Tiles>::~dilated_conv() = default;

template <class T, class Tiles>
result<dilated_conv<T, Tiles>> dilated_conv<T, Tiles>::create(const dilated_conv_weights& weights,
                                                              const dilated_conv_options& options,
                                                              cudaStream_t stream) {
  detail::checker check;
  const result<detail::conv::layer_shape> shape = detail::conv::check_layer(check, weights, options);
  TILEWELD_TRY(shape);
  const result<detail::device_facts> device = detail::inspect_device<dilated_conv>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));

  auto made = std::make_unique<state>();
  const dilated_conv_layer& layer = options;
  TILEWELD_TRY(made->prepare(*device, options, {{layer, *shape, {}, {}}}, stream));
  TILEWELD_TRY(made->pack(0, weights, stream));
  return dilated_conv(std::move(made));
}

template <class T, class Tiles>
status dilated_conv<T, Tiles>::set_weights(const dilated_conv_weights& weights, cudaStream_t stream) {
  const detail::conv::packed_layer<T>& layer = state_->layer(0);
  detail::checker check;
  detail::conv::check_weights(check, weights, layer.options, layer.shape);
  TILEWELD_TRY(check.verdict_on(state_->device()));
  return state_->pack(0, weights, stream);
}

template <class T, class Tiles>
std::size_t dilated_conv<T, Tiles>::workspace_bytes(const dilated_conv_args<T>& /*args*/) const {
  return state_->statistics_bytes(0);
}

template <class T, class Tiles>
status dilated_conv<T, Tiles>::run(const dilated_conv_args<T>& args, device_span workspace, cudaStream_t stream) const {
  detail::checker check;
  TILEWELD_TRY(state_->check(check, args));
  check.workspace(workspace, workspace_bytes(args));
  TILEWELD_TRY(check.verdict_on(state_->device()));

  const detail::conv::layer_call<T> call = state_->call_for(args);
  const result<detail::conv::plan> chosen = state_->plan_for(call);
  TILEWELD_TRY(chosen);
  detail::conv::launch_context context{stream, workspace.data};
  context.mean = args.mean;
  context.variance = args.variance;
  return state_->enqueue(0, call, *chosen, context);
}

template <class T, class Tiles>
description dilated_conv<T, Tiles>::describe(const dilated_conv_args<T>& args) const {
  description about = state_->blank_description();
  detail::checker check;
  const status valid = state_->check(check, args);
  const result<detail::conv::plan> chosen = valid ? state_->plan_for(state_->call_for(args)) : valid;
  if (chosen) {
    state::describe(about, *chosen);
  } else {
    about.note = chosen.error().message();
  }
  return about;
}

template <class T, class Tiles>
dilated_conv_filter<T> dilated_conv<T, Tiles>::filter() const {
  dilated_conv_filter<T> handle;
  handle.packed_ = state_->layer(0).filter;
  return handle;
}

TILEWELD_END_NAMESPACE
