// The members of `gru`.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/gru.cuh>
#include <tileweld/gru/engine.cuh>

#include <memory>
#include <string>
#include <utility>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
struct gru<T, Tiles>::state : detail::gru::engine<T> {
  using detail::gru::engine<T>::engine;
};

template <class T, class Tiles>
gru<T, Tiles>::gru(std::unique_ptr<state> made) : state_(std::move(made)) {}

template <class T, class Tiles>
gru<T, Tiles>::gru(gru&&) noexcept = default;

template <class T, class Tiles>
gru<T, Tiles>& gru<T, Tiles>::operator=(gru&&) noexcept = default;

template <class T, class Tiles>
gru<T, Tiles>::~gru() = default;

template <class T, class Tiles>
result<gru<T, Tiles>> gru<T, Tiles>::create(const std::vector<gru_layer>& layers, const gru_options& options,
                                            cudaStream_t stream) {
  detail::checker check;
  const result<detail::gru::stack_shape> stack = detail::gru::check_layers(check, layers, options);
  TILEWELD_TRY(stack);
  const result<detail::device_facts> device = detail::inspect_device<gru>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));

  auto made = std::make_unique<state>(*stack, options, *device);
  TILEWELD_TRY(made->template prepare<Tiles>(stream));
  TILEWELD_TRY(made->pack(layers, stream));
  return gru(std::move(made));
}

template <class T, class Tiles>
status gru<T, Tiles>::set_weights(const std::vector<gru_layer>& layers, cudaStream_t stream) {
  detail::checker check;
  const result<detail::gru::stack_shape> stack = detail::gru::check_layers(check, layers, state_->options());
  TILEWELD_TRY(stack);
  TILEWELD_TRY(detail::gru::check_same_stack(*stack, state_->stack()));
  TILEWELD_TRY(check.verdict_on(state_->device()));
  return state_->pack(layers, stream);
}

template <class T, class Tiles>
std::size_t gru<T, Tiles>::workspace_bytes(const gru_args<T>& args) const {
  if (!detail::gru::has_valid_sizes(state_->stack(), args)) return 0;
  return state_->workspace_bytes(args);
}

template <class T, class Tiles>
status gru<T, Tiles>::run(const gru_args<T>& args, device_span workspace, cudaStream_t stream) const {
  detail::checker check;
  TILEWELD_TRY(detail::gru::check_call(check, state_->stack(), args));
  check.workspace(workspace, state_->workspace_bytes(args));
  TILEWELD_TRY(check.verdict_on(state_->device()));
  const result<std::vector<detail::gru::segment>> segments = state_->plan(args, stream);
  TILEWELD_TRY(segments);
  return state_->run(args, *segments, workspace.data, stream);
}

template <class T, class Tiles>
description gru<T, Tiles>::describe(const gru_args<T>& args) const {
  using detail::gru::kernel_kind;
  description account;
  account.held_bytes = state_->held_bytes();
  detail::checker check;
  if (const status valid = detail::gru::check_call(check, state_->stack(), args); !valid) {
    account.note = valid.message();
    return account;
  }

  account.note = state_->device().why_portable;
  if (state_->takes_step_kernel(args)) {
    account.kernel = "step kernel";
    if (account.note.empty()) account.note = "one step of a few samples is fastest on the portable step kernel";
    return account;
  }
  for (const detail::gru::segment& part : state_->plan(args)) {
    const std::string text = detail::gru::text_of(part);
    if (account.kernel.find(text) == std::string::npos) account.kernel += (account.kernel.empty() ? "" : "; ") + text;
    if (part.choice.kind != kernel_kind::grid) {
      if (state_->device().hopper) account.path = path::hopper;
    } else if (std::is_same_v<T, double> || state_->options().reset_before) {
      account.note = "double and reset_before have only the grid kernel";
    } else if (account.note.empty()) {
      account.note = "no other kernel of these tiles holds this H, or none is faster for this batch";
    }
  }
  if (account.kernel.empty()) account.kernel = "none: there are no samples";
  return account;
}

TILEWELD_END_NAMESPACE
