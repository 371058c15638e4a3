// The part between the projections: a chain of long filters with the gates fused into them, or a single step of all.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/hyena/kernels/generate.cuh>
#include <tileweld/hyena/launchers/link.cuh>
#include <tileweld/hyena/launchers/step.cuh>

#include <deque>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::mixer {

/// The gates that a convolution applies as it stores.
inline constexpr std::size_t fused_post_gates = 2;

/// A mixer's streams, each with the short filter that is still to be applied to it. One gate is missing where
/// the in-projection has already multiplied by it: the second in the base form, the last in the causal form.
template <class T>
struct call {
  fft_conv::operand<T> value;
  bounded_vector<fft_conv::operand<T>, max_order> gates;
  view<T, 3> y;
  view<const sum_t<T>, 3> initial_state = {};
  view<sum_t<T>, 3> final_state = {};
  view<const int, 1> lengths = {};
};

template <class T, class Tiles>
class engine : public engine_base<problem> {
  using real = sum_t<T>;
  using long_convolution = fft_conv::engine<T, Tiles>;

  static_assert(std::is_same_v<Tiles, automatic_tiles> || std::is_base_of_v<hyena_tiles, Tiles>,
                "Tiles must be automatic_tiles or derive from hyena_tiles");

 public:
  using engine_base::engine_base;

  status load(const hyena_options& options, cudaStream_t stream) {
    fft_conv_options convolution{options, options.max_length, problem.channels, 0, options.lengths, options.use_cufft};
    // The errors of transforms in fp16 add up along a chain of them. Three exceed every bound but bfloat16's.
    if (problem.long_filters.size() > 1 && !std::is_same_v<T, __nv_bfloat16>) convolution.precision = precision::fp32;
    // The linker may take these kernels from the file that holds an `fft_conv`.
    const result<device_facts> facts = inspect_device<long_convolution>(options);
    TILEWELD_TRY(facts);
    for (const filter_size& filter : problem.long_filters)
      TILEWELD_TRY(links_.emplace_back(problem, filter, *facts, streams_).load(convolution, stream));
    return load_kernels(device, packer_, generate_, streams_, step_, copier_);
  }

  const copier<T>& copies() const { return copier_; }

  void carve(arena& places) {
    short_filters_.resize(static_cast<std::size_t>(problem.streams()));
    const auto carve_filter = [&](index_t stream, const filter_size& size) {
      short_filters_[static_cast<std::size_t>(stream)].carve(places, problem.channels, size.taps, size.taps);
    };
    carve_filter(problem.value_stream(), problem.value_filter);
    index_t gate = 0;
    for (const filter_size& size : problem.gate_filters) carve_filter(problem.gate_stream(gate++), size);
    index_t groups = 0;
    for (const filter_size& filter : problem.long_filters)
      groups = greatest(groups, filter.generated ? filter.groups : 0);
    generated_ = places.take<real>(groups * problem.max_length);
    for (auto& each : links_) each.carve(places);
  }

  status pack(const hyena_mixer_weights& weights, cudaStream_t stream) {
    const auto pack_filter = [&](index_t which, const hyena_short_filter& given) {
      return packer_.pack(short_filter_of(which), given.weight, given.bias, stream);
    };
    TILEWELD_TRY(pack_filter(problem.value_stream(), weights.value_filter));
    index_t gate = 0;
    for (const hyena_short_filter& given : weights.gate_filters)
      TILEWELD_TRY(pack_filter(problem.gate_stream(gate++), given));
    for (std::size_t i = 0; i < links_.size(); ++i) {
      const result<any_view<2>> taps = make_taps(weights.long_filters[i], stream);
      TILEWELD_TRY(taps);
      TILEWELD_TRY(links_[i].pack(weights.long_filters[i], *taps, stream));
    }
    return {};
  }

  result<std::size_t> workspace_bytes(const hyena_mixer_args<T>& args) const {
    return workspace_bytes(args.value.extent(0), args.value.extent(2), is_stateful(args));
  }
  status run(const hyena_mixer_args<T>& args, void* workspace, void* copies, cudaStream_t stream) const {
    return run(call_of(args), workspace, copies, stream);
  }
  result<description> describe(const hyena_mixer_args<T>& args) const { return describe(call_of(args)); }

  std::size_t optional_bytes(const hyena_mixer_args<T>& args) const {
    if (static_cast<index_t>(args.gates.size()) != problem.order() || !args.y.present()) return 0;
    const call<T> streams = call_of(args);
    if (takes_step_kernel(streams)) return 0;
    arena workspace;
    const view<T, 3> between = carve_between(workspace, args.y.extent(0), args.y.extent(2), args.y.stride(0));
    std::size_t most = 0;
    for (std::size_t i = 0; i < links_.size(); ++i)
      most = greatest(most, links_[i].optional_bytes(call_for(i, streams, between)));
    return most;
  }

  std::size_t workspace_bytes(index_t batch, index_t length, bool is_stateful) const {
    arena workspace;
    carve_between(workspace, batch, length, 0);
    std::size_t most = 0;
    for (const auto& each : links_) most = greatest(most, each.workspace_bytes(batch, length, is_stateful));
    return workspace.bytes() + most;
  }

  status run(const call<T>& args, void* base, void* copies, cudaStream_t stream) const {
    if (args.y.extent(2) == 0) return streams_.keep({{}, args.initial_state}, {}, 0, args.final_state, stream);
    if (takes_step_kernel(args)) return step(args, stream);
    arena workspace(base);
    const view<T, 3> between = carve_between(workspace, args.y.extent(0), args.y.extent(2), args.y.stride(0));
    void* scratch = workspace.take<char>(0);
    for (std::size_t i = 0; i < links_.size(); ++i)
      TILEWELD_TRY(links_[i].run(call_for(i, args, between), scratch, copies, copier_, stream));
    for (std::size_t i = fused_post_gates; problem.form == hyena_form::base && i < args.gates.size(); ++i)
      TILEWELD_TRY(streams_.multiply({{stream_of(args, 1 + i), {{args.y, {}}}}, args.y, args.lengths}, stream));
    for (std::size_t i = 0; args.final_state.present() && i <= args.gates.size(); ++i)
      TILEWELD_TRY(streams_.keep(stream_of(args, i), args.lengths, 0, part_of(args.final_state, i), stream));
    return {};
  }

  description describe(const call<T>& args) const {
    if (args.y.extent(2) == 0) return {path::portable, "a copy of the state", ""};
    if (takes_step_kernel(args)) return {path::portable, "step kernel", ""};
    arena workspace;
    const view<T, 3> between = carve_between(workspace, args.y.extent(0), args.y.extent(2), args.y.stride(0));
    description account;
    for (std::size_t i = 0; i < links_.size(); ++i) {
      const description part = links_[i].describe(call_for(i, args, between));
      account.kernel += (i == 0 ? "" : ", ") + part.kernel;
      if (account.note.empty()) account.note = part.note;
    }
    if (problem.form == hyena_form::base && args.gates.size() > fused_post_gates) account.kernel += ", further gates";
    return account;
  }

  /// By the in-projection's order of streams.
  const packed_layer<real>& short_filter_of(index_t stream) const {
    return short_filters_[static_cast<std::size_t>(stream)];
  }

  fft_conv::operand<T> filtered(const view<const T, 3>& data, index_t stream) const {
    const packed_layer<real>& filter = short_filter_of(stream);
    const index_t taps = filter.weight.extent(1);
    if (taps == 0) return {data, {}};
    return {
        data,
        {filter.weight.data(), filter.bias.data(), static_cast<int>(taps), static_cast<int>(problem.left_taps(taps))}};
  }

 private:
  call<T> call_of(const hyena_mixer_args<T>& args) const {
    call<T> made{
        filtered(args.value, problem.value_stream()), {}, args.y, args.initial_state, args.final_state, args.lengths};
    index_t gate = 0;
    for (const view<const T, 3>& data : args.gates) made.gates.push_back(filtered(data, problem.gate_stream(gate++)));
    return made;
  }

  /// Where a chain of convolutions keeps every other result. Gapless samples are matched, to keep the rows' alignment.
  view<T, 3> carve_between(arena& workspace, index_t batch, index_t length, index_t sample_stride) const {
    if (links_.size() == 1) return {};
    return carve_streams<T>(workspace, batch, problem.channels, length, sample_stride == length);
  }

  /// Generated taps last until the next call. A modal filter has none.
  result<any_view<2>> make_taps(const hyena_filter& filter, cudaStream_t stream) const {
    if (const auto* given = std::get_if<any_view<2>>(&filter.taps)) return *given;
    if (std::holds_alternative<hyena_modal_filter>(filter.taps)) return any_view<2>();
    const view<real, 2> taps(generated_, filter_size_of(filter, problem.max_length).groups, problem.max_length);
    const filter_network network(filter);
    TILEWELD_TRY(generate_.reshaped({network_threads, 2 * network.widest * static_cast<int>(sizeof(position_values))})
                     .launch(ceil_div(problem.max_length, network_positions), stream, network, taps));
    return any_view<2>(taps);
  }

  /// Of a state that may be absent, by `sizes::filter_at`'s numbers.
  template <class State>
  State part_of(const State& state, std::size_t filter) const {
    if (!state.present()) return state;
    const auto number = static_cast<index_t>(filter);
    return state.slice(2, problem.state_before(number), problem.filter_at(number).state_size());
  }

  hyena::stream<T> stream_of(const call<T>& args, std::size_t filter) const {
    return {filter == 0 ? args.value : args.gates[filter - 1], part_of(args.initial_state, filter)};
  }

  /// The results of a chain alternate between y and `between`, and the last is in y.
  link_call<T> call_for(std::size_t step, const call<T>& args, const view<T, 3>& between) const {
    const std::size_t steps_left = links_.size() - 1 - step;
    link_call<T> made;
    const auto take = [&](fft_conv::operand<T>& operand, int place, std::size_t filter) {
      const hyena::stream<T> source = stream_of(args, filter);
      operand = source;
      made.pasts[place] = source.past;
    };
    made.y = steps_left % 2 == 0 ? args.y : between;
    made.value = {steps_left % 2 == 0 ? between : args.y, {}};
    if (step == 0) take(made.value, 0, 0);
    if (steps_left == 0) take(made.post_gate, 2, 1);
    if (steps_left + 1 < args.gates.size()) {
      problem.form == hyena_form::base ? take(made.second_post_gate, 3, steps_left + 2)
                                       : take(made.pre_gate, 1, steps_left + 2);
    }
    made.lengths = args.lengths;
    made.is_stateful = is_stateful(args);
    made.initial_state = part_of(args.initial_state, 1 + args.gates.size() + step);
    made.final_state = part_of(args.final_state, 1 + args.gates.size() + step);
    return made;
  }

  bool takes_step_kernel(const call<T>& args) const {
    return args.y.extent(2) == 1 && is_stateful(args) && !args.lengths.present() && problem.order() <= max_step_order;
  }

  status step(const call<T>& args, cudaStream_t stream) const {
    step_call<T> job{};
    job.order = static_cast<int>(problem.order());
    for (int i = 0; i <= job.order; ++i) {
      job.streams[i] = i == 0 ? args.value : args.gates[static_cast<std::size_t>(i - 1)];
      job.first_entries[i] = static_cast<int>(problem.state_before(i));
    }
    for (const auto& each : links_) {
      job.filters[job.filter_count] = each.for_step(problem.state_before(problem.streams() + job.filter_count));
      ++job.filter_count;
    }
    job.channels = basic_divisor<int>(static_cast<int>(args.y.extent(1)));
    job.rows = static_cast<int>(args.y.size());
    job.is_causal_form = problem.form == hyena_form::causal;
    job.initial_state = args.initial_state;
    job.final_state = args.final_state;
    job.y = args.y;
    return step_.run(job, stream);
  }

  layer_packer<real> packer_;
  kernel<decltype(&generate_taps<real>)> generate_{generate_taps<real>};
  step_launcher<T> step_;
  stream_launcher<T> streams_;
  copier<T> copier_;
  std::vector<packed_layer<real>> short_filters_;
  real* generated_ = nullptr;  // the taps of one generated filter, on their way into its spectra
  std::deque<link<T, Tiles>> links_;
};

}  // namespace detail::hyena::mixer
TILEWELD_END_NAMESPACE
