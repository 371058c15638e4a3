// The members of `ode`. ode.cuh includes this file after the class.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/ode.cuh>
#include <tileweld/ode/choice.cuh>
#include <tileweld/ode/fused.cuh>
#include <tileweld/ode/wide.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
struct ode<T, Tiles>::state {
  using real = ode_state_t<T>;
  using goal = detail::flow::goal;
  using candidate = detail::flow::candidate;
  static constexpr bool has_wide = std::is_same_v<Tiles, automatic_tiles>;
  static constexpr bool has_fused = !std::is_same_v<T, double>;
  static_assert(has_wide || has_fused, "ode<double> takes no tiles");

  /// The kernel of one call, and its workspace, carved.
  struct plan {
    std::size_t kernel;
    index_t chunk;
    detail::flow::bias_scratch<real> biases;
    std::optional<detail::flow::fused_scratch> fused;
    std::optional<detail::flow::wide_scratch<T>> wide;
    std::size_t bytes;
  };

  detail::flow::network_shape shape;
  detail::device_facts device;
  int planes = 1;  // 2 where floats are split
  buffer memory;
  detail::flow::stored_weights<T> weights;
  std::vector<candidate> candidates;
  std::vector<detail::flow::fused_kernel> functions;  // one for each candidate
  detail::flow::bias_projector<T> projector;
  detail::flow::wide_solver<T, detail::product_math::native> wide;
  detail::flow::wide_solver<T, std::is_same_v<T, float> ? detail::product_math::split : detail::product_math::native>
      split_wide;

  std::vector<detail::flow::compiled_kernel> compiled() const {
    namespace flow = detail::flow;
    std::vector<flow::compiled_kernel> kernels;
    if constexpr (std::is_same_v<T, float>) {
      kernels = planes == 2 ? flow::compiled_kernels<flow::arithmetic<T, precision::fp32>, Tiles>()
                            : flow::compiled_kernels<flow::arithmetic<T, precision::tf32>, Tiles>();
    } else if constexpr (has_fused) {
      kernels = flow::compiled_kernels<flow::arithmetic<T, precision::fp32>, Tiles>();
    }
    const bool wide_is_hopper = device.hopper && has_fused;
    if (has_wide) kernels.push_back({{ode_kernel::wide, wide_is_hopper ? path::hopper : path::portable}});
    return kernels;
  }

  detail::launch_shape launch_shape(const candidate& kernel, index_t batch) const {
    return {dim3(static_cast<unsigned>(kernel.grid(batch))), kernel.threads(),
            detail::flow::shared_bytes_of(kernel, shape, planes), kernel.cluster};
  }

  /// Loads every kernel that `run` may launch.
  status prepare(ode_kernel family) {
    for (auto [kernel, function] : compiled()) {
      if (family != ode_kernel::automatic && family != kernel.family) continue;
      kernel.scaled = std::is_same_v<T, float>;
      if (!detail::flow::can_run(kernel, shape, planes, device)) continue;
      if (kernel.family != ode_kernel::wide) {
        TILEWELD_TRY(detail::flow::prepare_fused(function, device));
        const result<int> resident = detail::flow::resident_fused(function, launch_shape(kernel, 0), device, nullptr);
        TILEWELD_TRY(resident);
        if (*resident == 0) continue;
        kernel.resident = *resident;
      } else if constexpr (has_wide) {
        TILEWELD_TRY(planes == 2 ? split_wide.prepare(shape, weights, device) : wide.prepare(shape, weights, device));
      }
      candidates.push_back(kernel);
      functions.push_back(function);
    }
    if (candidates.empty()) {
      return detail::fail(errc::unsupported,
                          "no kernel that options.kernel and Tiles allow can run this network, with a state of %d and "
                          "hidden layers up to %d wide%s%s; leave both automatic",
                          shape.state(), shape.widest_hidden(), device.hopper ? "" : ", when ", device.why_portable);
    }
    TILEWELD_TRY(detail::prepare_kernel(detail::flow::combine_kernel<T>, device));
    TILEWELD_TRY(detail::prepare_kernel(detail::flow::store_steps<detail::flow::step_batch>, device));
    return projector.prepare(weights, device);
  }

  /// The fastest candidate on the whole card.
  std::size_t choose(const ode_args<T>& args) const {
    return detail::flow::choose(candidates, shape, planes, args.x.extent(0), device);
  }

  /// The fastest in what `stream` may use, within `scratch_bytes`. It keeps the whole card's grid, and so its scratch.
  result<std::size_t> choose(const ode_args<T>& args, cudaStream_t stream) const {
    const result<std::optional<detail::device_facts>> partition = detail::partition_of(stream, device);
    TILEWELD_TRY(partition);
    const std::optional<detail::device_facts>& share = *partition;
    if (!share) return choose(args);
    const std::size_t available = scratch_bytes(args);
    std::vector<candidate> possible;
    std::vector<std::size_t> indices;
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      candidate kernel = candidates[i];
      if (make_plan(args, i, nullptr).bytes > available) continue;
      if (kernel.family != ode_kernel::wide) {
        const result<int> resident =
            detail::flow::resident_fused(functions[i], launch_shape(kernel, 0), *share, stream);
        TILEWELD_TRY(resident);
        if (*resident == 0) continue;
        kernel.resident = *resident;
      }
      possible.push_back(kernel);
      indices.push_back(i);
    }
    if (possible.empty()) {
      return detail::fail(errc::unsupported,
                          "the stream's green context, of %d multiprocessors, holds no cluster of the kernels that "
                          "options.kernel allows; leave it automatic",
                          share->multiprocessors);
    }
    return indices[detail::flow::choose(possible, shape, planes, args.x.extent(0), *share)];
  }

  /// It also covers some kernel without clusters, which runs in any share of the card.
  std::size_t scratch_bytes(const ode_args<T>& args) const {
    const std::size_t fastest = make_plan(args, choose(args), nullptr).bytes;
    std::optional<std::size_t> fewest;
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      if (candidates[i].cluster > 1) continue;
      const std::size_t bytes = make_plan(args, i, nullptr).bytes;
      if (bytes <= fastest) return fastest;
      fewest = detail::least(bytes, fewest.value_or(bytes));
    }
    return fewest.value_or(fastest);
  }

  plan make_plan(const ode_args<T>& args, std::size_t chosen, void* workspace) const {
    const index_t batch = args.x.extent(0);
    const candidate& kernel = candidates[chosen];
    const bool conditioned = args.conditioning.size() > 0 && args.conditioning.extent(0) > 1;
    const index_t chunk = detail::flow::chunk_samples(kernel, shape, batch, conditioned, device);
    detail::arena arena(workspace);
    plan made{chosen, chunk, {arena, args, chunk, weights.pitch()}, {}, {}, 0};
    if (kernel.family == ode_kernel::wide) {
      made.wide.emplace(arena, shape, args.method.stages(), chunk);
    } else {
      made.fused.emplace(arena, kernel, args, chunk);
    }
    made.bytes = batch == 0 || detail::flow::step_count(args) == 0 ? 0 : arena.bytes();
    return made;
  }

  status check(const ode_args<T>& args, goal wanted) const {
    detail::checker checker;
    return detail::flow::check_call(checker, shape, args, wanted);
  }

  std::size_t workspace_bytes(const ode_args<T>& args, goal wanted) const {
    return check(args, wanted) ? scratch_bytes(args) : 0;
  }

  description describe(const ode_args<T>& args, goal wanted) const {
    if (const status valid = check(args, wanted); !valid) return {path::portable, "", valid.message(), memory.bytes()};
    const candidate& kernel = candidates[choose(args)];
    return {kernel.path, detail::flow::name_of(kernel), device.why_portable, memory.bytes()};
  }

  status solve_chunk(const detail::flow::chunk_call<T>& call, const plan& chosen, cudaStream_t stream) const {
    if constexpr (has_wide) {
      if (chosen.wide)
        return planes == 2 ? split_wide.solve(call, *chosen.wide, stream) : wide.solve(call, *chosen.wide, stream);
    }
    if constexpr (has_fused) {
      if (chosen.fused) {
        const candidate& kernel = candidates[chosen.kernel];
        const auto params = detail::flow::fused_params(call, weights.packed, kernel.cluster, *chosen.fused);
        TILEWELD_TRY(params);
        TILEWELD_TRY(detail::flow::launch_fused<T>(functions[chosen.kernel], kernel, launch_shape(kernel, call.count),
                                                   *params, planes, device, stream));
      }
    }
    return {};
  }

  status run(const ode_args<T>& args, goal wanted, device_span workspace, cudaStream_t stream) const {
    namespace flow = detail::flow;
    detail::checker checker;
    TILEWELD_TRY(flow::check_call(checker, shape, args, wanted));
    checker.workspace(workspace, scratch_bytes(args));
    TILEWELD_TRY(checker.verdict_on(device));
    const result<std::size_t> kernel = choose(args, stream);
    TILEWELD_TRY(kernel);
    const plan chosen = make_plan(args, *kernel, workspace.data);

    const index_t batch = args.x.extent(0);
    if (batch == 0) return {};
    if (flow::trajectory_slot(args, 0) == 0) {
      TILEWELD_TRY(flow::combine<T>({args.x, args.trajectory.select(0, 0)}, device, stream));
    }
    if (flow::step_count(args) == 0) return flow::combine(flow::clamped_copy(args, args.x, args.y), device, stream);

    if (chosen.fused && chosen.fused->listed != nullptr) {
      TILEWELD_TRY(flow::list_steps(args, chosen.fused->listed, device, stream));
    }
    const auto terms = projector.project_shared(args, chosen.biases, stream);
    TILEWELD_TRY(terms);
    for (index_t first = 0; first < batch; first += chosen.chunk) {
      const index_t count = detail::least(chosen.chunk, batch - first);
      TILEWELD_TRY(projector.project_samples(args, first, count, chosen.biases, stream));
      TILEWELD_TRY(solve_chunk({args, wanted, first, count, *terms}, chosen, stream));
    }
    return {};
  }
};

template <class T, class Tiles>
result<ode<T, Tiles>> ode<T, Tiles>::create(const ode_weights& weights, const ode_options& options,
                                            cudaStream_t stream) {
  detail::checker check;
  const result<detail::flow::network_shape> shape = detail::flow::check_network(check, weights, options);
  TILEWELD_TRY(shape);
  const result<detail::device_facts> device = detail::inspect_device<ode>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));

  auto made = std::make_unique<state>();
  made->shape = *shape;
  made->device = *device;
  made->planes = std::is_same_v<T, float> && options.precision == precision::fp32 ? 2 : 1;
  TILEWELD_TRY(made->prepare(options.kernel));

  detail::arena counter;
  made->weights = {counter, *shape};
  result<buffer> memory = buffer::allocate(counter.bytes(), options.allocator, stream);
  TILEWELD_TRY(memory);
  made->memory = *std::move(memory);
  detail::arena carver(made->memory.data());
  made->weights = {carver, *shape};
  made->weights.packed.function = detail::flow::activation_form(options.activation.kind);
  TILEWELD_TRY(made->weights.pack(weights, *shape, *device, stream));
  return ode(std::move(made));
}

template <class T, class Tiles>
status ode<T, Tiles>::set_weights(const ode_weights& weights, cudaStream_t stream) {
  detail::checker check;
  detail::flow::check_weights(check, weights, state_->shape);
  TILEWELD_TRY(check.verdict_on(state_->device));
  return state_->weights.pack(weights, state_->shape, state_->device, stream);
}

template <class T, class Tiles>
std::size_t ode<T, Tiles>::workspace_bytes(const ode_args<T>& args) const {
  return state_->workspace_bytes(args, detail::flow::goal::solution);
}

template <class T, class Tiles>
std::size_t ode<T, Tiles>::workspace_bytes(const ode_field_args<T>& args) const {
  return state_->workspace_bytes(detail::flow::as_one_step(args), detail::flow::goal::field);
}

template <class T, class Tiles>
status ode<T, Tiles>::run(const ode_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return state_->run(args, detail::flow::goal::solution, workspace, stream);
}

template <class T, class Tiles>
status ode<T, Tiles>::evaluate(const ode_field_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return state_->run(detail::flow::as_one_step(args), detail::flow::goal::field, workspace, stream);
}

template <class T, class Tiles>
description ode<T, Tiles>::describe(const ode_args<T>& args) const {
  return state_->describe(args, detail::flow::goal::solution);
}

template <class T, class Tiles>
description ode<T, Tiles>::describe(const ode_field_args<T>& args) const {
  return state_->describe(detail::flow::as_one_step(args), detail::flow::goal::field);
}

template <class T, class Tiles>
result<ode_network<T>> ode<T, Tiles>::network() const {
  const ode_columns& columns = state_->shape.columns;
  if (columns.time.count > 1 || columns.conditioning.count > 0) {
    return detail::fail(errc::unsupported,
                        "the network has %lld time and %lld conditioning columns; block_mlp takes at most 1 and 0",
                        columns.time.count, columns.conditioning.count);
  }
  if (state_->weights.units == nullptr) {
    return status(errc::unsupported,
                  "block_mlp takes no double, a state and an output up to 256 wide, and hidden layers up to 2048");
  }
  ode_network<T> made;
  made.packed_ = state_->weights.packed;
  return made;
}

template <class T, class Tiles>
ode<T, Tiles>::ode(std::unique_ptr<state> made) : state_(std::move(made)) {}

template <class T, class Tiles>
ode<T, Tiles>::ode(ode&&) noexcept = default;

template <class T, class Tiles>
ode<T, Tiles>& ode<T, Tiles>::operator=(ode&&) noexcept = default;

template <class T, class Tiles>
ode<T, Tiles>::~ode() = default;

TILEWELD_END_NAMESPACE
