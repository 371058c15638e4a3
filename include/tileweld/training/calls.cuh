// A training class's calls, over its engine. That has `load`, `carve` and `pack` as in core/calls.cuh, and:
//
//     room carve_call(call_memory&, args) const           places a call's arrays, from its inputs' shapes and strides
//     status forward(args, room, stream) const
//     status backward(backward args, room, stream) const
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/training/problem.cuh>
#include <tileweld/training/transfers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

template <class Problem>
struct engine_base : detail::engine_base<Problem> {
  using detail::engine_base<Problem>::engine_base;

  transfer_kernel transfer{run_transfers<transfer_batch>, {transfer_threads, 0, launch_mode::overlapped}};
};

/// The bytes that `carve(arena)` takes.
template <class Carve>
std::size_t bytes_of(const Carve& carve) {
  arena counter;
  carve(counter);
  return counter.bytes();
}

/// The two buffers of a call, as they are carved. Without bases they only count.
struct call_memory {
  arena saved;
  arena workspace;
};

/// Nothing for arguments of the wrong shapes.
template <class Engine, class Args>
call_memory counted_memory(const Engine& engine, const Args& args) {
  field_list shapes;
  shapes.inputs_of(engine.problem, args);
  call_memory counter{arena(), arena()};
  if (!shapes.failed() && !engine.problem.is_empty(args)) engine.carve_call(counter, args);
  return counter;
}

template <class Engine, class Args>
auto carved_memory(const Engine& engine, const Args& args, device_span saved, device_span workspace) {
  call_memory places{arena(saved.data), arena(workspace.data)};
  return engine.carve_call(places, args);
}

template <class Engine, class Args, class Fields>
status check_call(const Engine& engine, const Args& args, const Fields& tensors, device_span saved,
                  device_span workspace) {
  const call_memory needed = counted_memory(engine, args);
  const auto fields = [&](field_list& list) {
    tensors(list);
    list_buffer(list, "saved", saved, needed.saved.bytes());
    list_buffer(list, "workspace", workspace, needed.workspace.bytes());
  };
  TILEWELD_TRY(check_tensors(fields));
  return check_device(fields, engine.device);
}

template <class Engine, class Args>
status forward(const Engine& engine, const Args& args, device_span saved, device_span workspace, cudaStream_t stream) {
  const auto tensors = [&](field_list& list) {
    list.forbid_in_place();
    engine.problem.fields(list, args);
  };
  TILEWELD_TRY(check_call(engine, args, tensors, saved, workspace));
  if (engine.problem.is_empty(args)) return {};
  return engine.forward(args, carved_memory(engine, args, saved, workspace), stream);
}

template <class Engine, class Back>
status backward(const Engine& engine, const Back& back, device_span saved, device_span workspace, cudaStream_t stream) {
  const auto tensors = [&](field_list& list) { backward_fields(list, engine.problem, back); };
  TILEWELD_TRY(check_call(engine, back.forward, tensors, saved, workspace));
  if (!engine.problem.is_empty(back.forward))
    return engine.backward(back, carved_memory(engine, back.forward, saved, workspace), stream);

  // Nothing depends on anything, so every gradient is zero.
  transfers zeros(engine.transfer, stream);
  const auto clear = [&](const field& each) {
    if (each.is_output) zeros.clear(each.tensor);
    return status();
  };
  TILEWELD_TRY(for_each_field(fields_of(engine.problem, back), clear));
  if (!back.accumulate) TILEWELD_TRY(for_each_field(fields_of(engine.problem, back.d_weights), clear));
  return zeros.launch();
}

}  // namespace detail::training
TILEWELD_END_NAMESPACE
