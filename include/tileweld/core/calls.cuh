// The calls of every operator, over its engine. They check; an engine sees only what is valid and not empty.
//
//     status load(options, stream)                 loads every kernel that the other members may launch
//     void carve(arena&)                           places the packed weights, as often as it is asked to
//     status pack(weights, stream)                 fills them
//     result<size_t> workspace_bytes(args) const   from shapes and strides; it may fail where `run` must
//     status run(args, workspace, stream) const    enqueues a call, and takes nothing from the heap
//     result<description> describe(args) const
//
// An engine that is faster with more workspace than it needs also has `size_t optional_bytes(args) const`. Its `run`
// takes a second workspace of that size, or null.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/core/inspect.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

template <class Problem>
struct engine_base {
  using problem_type = Problem;

  engine_base(Problem sizes, const device_facts& facts) : problem(std::move(sizes)), device(facts) {}

  /// An engine that serves several kinds of arguments hides this, and turns them into one.
  template <class Args>
  static const Args& arguments_of(const Args& args) {
    return args;  // NOLINT(bugprone-return-const-ref-from-parameter): they outlive the call.
  }

  Problem problem;
  device_facts device;
  buffer memory;  // what `carve` was given; empty in an engine that is part of another
};

/// An engine's kernels are compiled where this is, so a file that only uses an engine can declare it `extern`.
template <class Engine, class Options>
result<owner<Engine>> load_engine(const typename Engine::problem_type& problem, const device_facts& device,
                                  const Options& options, cudaStream_t stream) {
  owner<Engine> engine(new Engine(problem, device), [](Engine* made) { delete made; });
  TILEWELD_TRY(engine->load(options, stream));
  return engine;
}

template <class Operator, class Engine, class Weights, class Options>
result<Operator> create(const Weights& weights, const Options& options, cudaStream_t stream) {
  const auto problem = checked_problem<typename Engine::problem_type>(weights, options);
  TILEWELD_TRY(problem);
  const result<device_facts> device = inspect_device<Engine>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check_device(fields_of(*problem, weights), *device));

  result<owner<Engine>> loaded = load_engine<Engine>(*problem, *device, options, stream);
  TILEWELD_TRY(loaded);
  owner<Engine>& engine = *loaded;
  arena counter;
  engine->carve(counter);
  result<buffer> memory = buffer::allocate(counter.bytes(), options.allocator, stream);
  TILEWELD_TRY(memory);
  engine->memory = *std::move(memory);
  arena places(engine->memory.data());
  engine->carve(places);
  TILEWELD_TRY(engine->pack(weights, stream));
  return Operator(std::move(engine));
}

template <class Engine, class Weights>
status set_weights(Engine& engine, const Weights& weights, cudaStream_t stream) {
  TILEWELD_TRY(check_tensors(fields_of(engine.problem, weights)));
  TILEWELD_TRY(check_device(fields_of(engine.problem, weights), engine.device));
  return engine.pack(weights, stream);
}

template <class Engine>
status use_memory(Engine& engine, device_span packed) {
  const auto fields = [&](field_list& list) { list_buffer(list, "packed", packed, engine.memory.bytes()); };
  TILEWELD_TRY(check_tensors(fields));
  TILEWELD_TRY(check_device(fields, engine.device));
  arena places(packed.data);
  engine.carve(places);
  return {};
}

template <class Engine, class Args, class = void>
inline constexpr bool takes_more = false;

template <class Engine, class Args>
inline constexpr bool
    takes_more<Engine, Args, std::void_t<decltype(std::declval<Engine>().optional_bytes(std::declval<Args>()))>> = true;

template <class Engine, class Args>
std::size_t optional_bytes(const Engine& engine, const Args& args) {
  if constexpr (takes_more<Engine, Args>) {
    if (!engine.problem.is_empty(args)) return engine.optional_bytes(args);
  }
  return 0;
}

template <class Engine, class Args>
result<std::size_t> needed_bytes(const Engine& engine, const Args& args, field_list shapes) {
  engine.problem.fields(shapes, args);
  TILEWELD_TRY(shapes.verdict());
  return engine.problem.is_empty(args) ? std::size_t{0} : engine.workspace_bytes(args);
}

template <class Engine, class Args>
std::size_t workspace_bytes(const Engine& engine, const Args& args) {
  const result<std::size_t> bytes = needed_bytes(engine, args, field_list::for_sizing());
  return bytes ? *bytes + optional_bytes(engine, args) : 0;
}

template <class Engine, class Args>
status run(const Engine& engine, const Args& args, device_span workspace, cudaStream_t stream) {
  const result<std::size_t> bytes = needed_bytes(engine, args, field_list());
  TILEWELD_TRY(bytes);
  const std::size_t wanted = optional_bytes(engine, args);
  const std::size_t more = workspace.data != nullptr && workspace.bytes >= *bytes + wanted ? wanted : 0;
  const auto fields = [&](field_list& list) {
    engine.problem.fields(list, args);
    list_buffer(list, "workspace", workspace, *bytes + more);
  };
  TILEWELD_TRY(check_tensors(fields));
  TILEWELD_TRY(check_device(fields, engine.device));
  if (engine.problem.is_empty(args)) return {};
  if constexpr (takes_more<Engine, Args>) {
    return engine.run(args, workspace.data, more > 0 ? static_cast<char*>(workspace.data) + *bytes : nullptr, stream);
  } else {
    return engine.run(args, workspace.data, stream);
  }
}

template <class Engine, class Args>
description describe(const Engine& engine, const Args& args) {
  const result<description> told = [&]() -> result<description> {
    TILEWELD_TRY(check_tensors(fields_of(engine.problem, args)));
    if (engine.problem.is_empty(args)) return description{path::portable, "none: the call is empty", ""};
    return engine.describe(args);
  }();
  description account = told ? *told : description{path::portable, "", told.error().message()};
  account.held_bytes = engine.memory.bytes();
  return account;
}

/// Adds a launch to a description, unless one like it is there already.
inline void mention(description& account, const std::string& kernel) {
  if (account.kernel.find(kernel) == std::string::npos) account.kernel += (account.kernel.empty() ? "" : "; ") + kernel;
}

}  // namespace detail
TILEWELD_END_NAMESPACE

/// Defines the calls that a public class declares. They are its own members, not a base's, because
/// `template class gru<float>;` must compile them.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define TILEWELD_DEFINE_CALLS(name, weights_type)                                                            \
  template <class T, class Tiles>                                                                            \
  result<name<T, Tiles>> name<T, Tiles>::create(const weights_type& weights, const name##_options& options,  \
                                                cudaStream_t stream) {                                       \
    return detail::create<name, engine>(weights, options, stream);                                           \
  }                                                                                                          \
  template <class T, class Tiles>                                                                            \
  status name<T, Tiles>::set_weights(const weights_type& weights, cudaStream_t stream) {                     \
    return detail::set_weights(*engine_, weights, stream);                                                   \
  }                                                                                                          \
  template <class T, class Tiles>                                                                            \
  status name<T, Tiles>::use_memory(device_span packed) {                                                    \
    return detail::use_memory(*engine_, packed);                                                             \
  }                                                                                                          \
  template <class T, class Tiles>                                                                            \
  std::size_t name<T, Tiles>::workspace_bytes(const name##_args<T>& args) const {                            \
    return detail::workspace_bytes(*engine_, engine_->arguments_of(args));                                   \
  }                                                                                                          \
  template <class T, class Tiles>                                                                            \
  status name<T, Tiles>::run(const name##_args<T>& args, device_span workspace, cudaStream_t stream) const { \
    return detail::run(*engine_, engine_->arguments_of(args), workspace, stream);                            \
  }                                                                                                          \
  template <class T, class Tiles>                                                                            \
  description name<T, Tiles>::describe(const name##_args<T>& args) const {                                   \
    return detail::describe(*engine_, engine_->arguments_of(args));                                          \
  }
// NOLINTEND(bugprone-macro-parentheses)
