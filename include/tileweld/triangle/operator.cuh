// The members of `triangle`, and the choice of its kernels.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/triangle.cuh>
#include <tileweld/triangle/engine.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

template <class T>
using engine_result = result<std::unique_ptr<engine<T>>>;

template <class T>
engine_result<T> make_plain_engine(widths width, const triangle_options& options, const device_facts& device,
                                   cudaStream_t stream) {
  constexpr int channel_bytes = plain_positions * sizeof(sum_t<T>);
  const stage_kernels<T> kernels{
      {first_portable<T>, {plain_positions, 1, width.channels * channel_bytes}},
      {last_portable<T>, {plain_positions, 1, (width.channels + width.hidden) * channel_bytes}},
      {}};
  return engine_for<T, arithmetic::plain>::create(width, kernels, options, device, stream);
}

/// Gives each stage whose tile has `Positions` its kernel.
template <bool Split, int Positions, bool Hopper, class T>
void offer_kernels(stage_kernels<T>& kernels) {
  const auto offer = [](auto& kernel, auto function) {
    if (kernel.tile.positions == Positions) kernel.function = function;
  };
  if constexpr (Hopper) {
    offer(kernels.first, first_sm90<T, Split, Positions>);
    offer(kernels.last, last_sm90<T, Split, Positions>);
  } else {
    offer(kernels.first, first_sm80<T, Split, Positions>);
    offer(kernels.last, last_sm80<T, Split, Positions>);
  }
}

template <class T, class Tiles, bool Split>
engine_result<T> make_tensor_core_engine(widths width, const triangle_options& options, const device_facts& device,
                                         cudaStream_t stream) {
  stage_kernels<T> kernels;
  if constexpr (std::is_same_v<Tiles, automatic_tiles>) {
    if (!fits(width, narrow_positions(device.hopper, Split), Split, device)) {
      return make_plain_engine<T>(width, options, device, stream);
    }
    kernels.first.tile = choose_tile(stage::first, width, Split, device);
    kernels.last.tile = choose_tile(stage::last, width, Split, device);
    if (device.hopper) {
      offer_kernels<Split, narrow_positions(true, Split), true>(kernels);
      if constexpr (!Split) {
        if (kernels.first.tile.positions == wide_positions)
          kernels.first.function = first_sm90<T, Split, wide_positions>;
        TILEWELD_TRY(kernels.resident.prepare(width, device));
      }
    } else {
      offer_kernels<Split, narrow_positions(false, Split), false>(kernels);
    }
  } else {
    constexpr int positions = Tiles::positions;
    static_assert(Tiles::warpgroups == 1 || Tiles::warpgroups == 2, "Tiles::warpgroups is 1 or 2");
    kernels.first.tile = {positions, Tiles::warpgroups, shared_bytes(stage::first, width, positions, Split)};
    kernels.last.tile = {positions, Tiles::warpgroups, shared_bytes(stage::last, width, positions, Split)};
    if (!fits(width, positions, Split, device)) {
      return fail(errc::unsupported, "Tiles::positions is %d, which needs %d bytes of shared memory; the limit is %d",
                  positions, kernels.last.tile.shared_bytes, device.shared_bytes);
    }
    if (device.hopper) {
      offer_kernels<Split, positions, true>(kernels);
    } else {
      offer_kernels<Split, positions, false>(kernels);
    }
  }
  constexpr arithmetic math = Split ? arithmetic::split : arithmetic::native;
  return engine_for<T, math>::create(width, kernels, options, device, stream);
}

template <class T, class Tiles>
engine_result<T> make_engine(widths width, const triangle_options& options, const device_facts& device,
                             cudaStream_t stream) {
  if constexpr (std::is_same_v<T, double>) {
    static_assert(std::is_same_v<Tiles, automatic_tiles>, "double has no tensor-core tiles to fix");
    return make_plain_engine<T>(width, options, device, stream);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (options.precision == precision::fp32) {
        return make_tensor_core_engine<T, Tiles, true>(width, options, device, stream);
      }
    }
    return make_tensor_core_engine<T, Tiles, false>(width, options, device, stream);
  }
}

}  // namespace detail::trimul

template <class T, class Tiles>
triangle<T, Tiles>::triangle(std::unique_ptr<detail::trimul::engine<T>> engine) : engine_(std::move(engine)) {}

template <class T, class Tiles>
triangle<T, Tiles>::triangle(triangle&& other) noexcept = default;

template <class T, class Tiles>
triangle<T, Tiles>& triangle<T, Tiles>::operator=(triangle&& other) noexcept = default;

template <class T, class Tiles>
triangle<T, Tiles>::~triangle() = default;

template <class T, class Tiles>
result<triangle<T, Tiles>> triangle<T, Tiles>::create(const triangle_weights& weights, const triangle_options& options,
                                                      cudaStream_t stream) {
  detail::checker check;
  const auto width = detail::trimul::check_model(check, weights, options);
  TILEWELD_TRY(width);
  const auto device = detail::inspect_device<triangle>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));
  auto engine = detail::trimul::make_engine<T, Tiles>(*width, options, *device, stream);
  TILEWELD_TRY(engine);
  TILEWELD_TRY((*engine)->pack_weights(weights, stream));
  return triangle(*std::move(engine));
}

template <class T, class Tiles>
status triangle<T, Tiles>::set_weights(const triangle_weights& weights, cudaStream_t stream) {
  detail::checker check;
  detail::trimul::check_weights(check, weights, engine_->packed.width);
  TILEWELD_TRY(check.verdict_on(engine_->device));
  return engine_->pack_weights(weights, stream);
}

template <class T, class Tiles>
std::size_t triangle<T, Tiles>::workspace_bytes(const triangle_args<T>& args) const {
  if (!detail::trimul::has_work(args.z, engine_->packed.width)) return 0;
  const auto plan = engine_->plan_for(args);
  return plan ? engine_->workspace_bytes(*plan) : 0;
}

template <class T, class Tiles>
status triangle<T, Tiles>::run(const triangle_args<T>& args, device_span workspace, cudaStream_t stream) const {
  detail::checker check;
  TILEWELD_TRY(detail::trimul::check_args(check, args, engine_->packed.width));
  if (args.z.size() == 0) return {};
  const auto plan = engine_->plan_for(args);
  TILEWELD_TRY(plan);
  check.workspace(workspace, engine_->workspace_bytes(*plan));
  TILEWELD_TRY(check.verdict_on(engine_->device));
  return engine_->run(args, *plan, workspace.data, stream);
}

template <class T, class Tiles>
description triangle<T, Tiles>::describe(const triangle_args<T>& args) const {
  description told;
  detail::checker check;
  if (const status valid = detail::trimul::check_args(check, args, engine_->packed.width); !valid) {
    told.note = valid.message();
  } else if (args.z.size() == 0) {
    told.kernel = "none: z is empty";
  } else if (const auto plan = engine_->plan_for(args)) {
    told = engine_->describe(args, *plan);
  } else {
    told.note = plan.error().message();
  }
  told.held_bytes = engine_->memory.bytes();
  return told;
}

TILEWELD_END_NAMESPACE
