// The sampler's packed weights and candidate kernels, and the launches of a call.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/ode/general/engine.cuh>
#include <tileweld/ode/launchers/fused.cuh>
#include <tileweld/ode/launchers/wide.cuh>

#include <string>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline std::string name_of(const candidate& kernel) {
  using std::to_string;
  if (kernel.family == ode_kernel::wide) return "wide: one GEMM for each layer";
  if (kernel.family == ode_kernel::spread) {
    return "spread over " +
           to_string(*std::max_element(std::begin(kernel.division.first), std::end(kernel.division.first))) + " blocks";
  }
  const std::string widths = "state " + to_string(kernel.state) + ", hidden " + to_string(kernel.hidden);
  if (kernel.family == ode_kernel::throughput) {
    return "throughput: " + widths + ", " + to_string(kernel.warpgroups) + " warpgroups";
  }
  if (kernel.family == ode_kernel::streaming)
    return "streaming: " + (kernel.hidden == 0 ? "any widths" : widths) + ", cluster of " + to_string(kernel.cluster);
  return (kernel.cluster == 1 ? "block: " : "cluster of " + to_string(kernel.cluster) + ": ") +
         (kernel.in_registers() ? widths + " in registers" : to_string(kernel.samples) + " samples");
}

template <class T, class Tiles>
class engine : public engine_base<problem> {
  static constexpr bool has_wide = std::is_same_v<Tiles, automatic_tiles>;
  static constexpr bool has_fused = !std::is_same_v<T, double>;
  static_assert(has_wide || has_fused, "ode<double> takes no tiles");

 public:
  using engine_base::engine_base;

  template <class Args>
  call<T> arguments_of(const Args& args) const {
    return problem.call_of(args);
  }

  status load(const ode_options& options, cudaStream_t /*stream*/) {
    planes_ = std::is_same_v<T, float> && options.precision == precision::fp32 ? 2 : 1;
    function_ = options.activation.kind;
    if constexpr (has_wide) {
      if (options.kernel == ode_kernel::automatic || options.kernel == ode_kernel::general)
        TILEWELD_TRY(general_.load(options));
    }
    is_general_ = !problem.is_plain() || options.kernel == ode_kernel::general;
    if (is_general_) return check_general();
    for (auto [shape, function] : compiled()) {
      shape.scaled = std::is_same_v<T, float>;
      const bool allowed = options.kernel == ode_kernel::automatic || options.kernel == shape.family;
      if (!allowed || !can_run(shape, problem, planes_, device)) continue;
      if (shape.family != ode_kernel::wide) {
        TILEWELD_TRY(function.load(
            {shape.threads(), shared_bytes_of(shape, problem, planes_, device), {}, shape.cluster}, device));
      } else if constexpr (has_wide) {
        TILEWELD_TRY(planes_ == 2 ? split_wide_.load(problem, weights_, device)
                                  : wide_.load(problem, weights_, device));
        // It comes last. Where the streaming kernel takes large batches, another form of the weights would not pay.
        shape.has_split_weights = planes_ == 2 && device.hopper && !is_streamed();
        if (shape.has_split_weights) TILEWELD_TRY(split_wide_.split_weights());
      }
      const result<int> resident = function.resident_blocks(device, nullptr);
      TILEWELD_TRY(resident);
      if (*resident == 0) continue;
      shape.resident = *resident;
      if (shape.family == ode_kernel::spread) shape.division = divide_layers(shape, problem, planes_, device);
      candidates_.push_back(shape);
      functions_.push_back(function);
    }
    if (planes_ == 2 && general_.holds_network() && general_.is_narrow()) {
      candidates_.push_back(general_.as_candidate());
      functions_.emplace_back();
    }
    if (functions_.empty()) {
      return fail(errc::unsupported,
                  "no kernel that options.kernel and Tiles allow can run this network, with a state of %d and "
                  "hidden layers up to %d wide%s%s; leave both automatic",
                  problem.state(), problem.widest_hidden(), device.hopper ? "" : ", when ", device.why_portable);
    }
    TILEWELD_TRY(projector_.load(weights_, device));
    return load_kernels(device, weights_, combine_, lister_);
  }

  /// Before `carve`, where no call will be adaptive, or have a divergence or `times`. It may spare a form of the
  /// weights.
  void keep_to_plain_calls() {
    if (!is_general_ && candidates_[candidates_.size() - 1].family != ode_kernel::general) general_.give_up();
  }

  void carve(arena& places) {
    general_.carve(places);
    if (!is_general_) weights_.carve(places, problem, function_, is_streamed());
    split_wide_.carve(places);
  }

  status pack(const ode_weights& given, cudaStream_t stream) {
    TILEWELD_TRY(general_.pack(given, stream));
    if (!is_general_) TILEWELD_TRY(weights_.pack(given, problem, stream));
    return split_wide_.pack(stream);
  }

  /// It also covers some kernel that runs in any share of the card.
  result<std::size_t> workspace_bytes(const call<T>& args) const {
    if (needs_general(args)) {
      TILEWELD_TRY(check_general());
      return general_.workspace_bytes(args);
    }
    const std::size_t fastest = bytes_for(args, candidates_[fastest_on_card(args)]);
    std::optional<std::size_t> fewest;
    for (const candidate& each : candidates_) {
      if (!each.is_loose()) continue;
      const std::size_t bytes = bytes_for(args, each);
      if (bytes <= fastest) return fastest;
      fewest = least(bytes, fewest.value_or(bytes));
    }
    return fewest.value_or(fastest);
  }

  status run(const call<T>& args, void* workspace, cudaStream_t stream) const {
    if (needs_general(args)) return general_.run(args, workspace, stream);
    const result<std::size_t> index = fastest_in(stream, args);
    return index ? run(args, *index, workspace, stream) : index.error();
  }

  /// On one of `candidates`.
  status run(const call<T>& args, std::size_t index, void* workspace, cudaStream_t stream) const {
    if (candidates_[index].family == ode_kernel::general) return general_.run(args, workspace, stream);
    const plan<T> chosen = plan_for(args, candidates_[index], workspace);
    if (trajectory_slot(args, 0) == 0) TILEWELD_TRY(combine_.run({args.x, args.trajectory.select(0, 0)}, stream));
    if (step_count(args) == 0) return combine_.run(clamped_copy(args, args.x, args.y), stream);

    if (chosen.fused && chosen.fused->listed != nullptr)
      TILEWELD_TRY(lister_.run(
          chosen.fused->listed, step_count(args), [&](index_t step) { return step_at(args, step); }, stream));
    const auto terms = projector_.project_shared(args, chosen.biases, stream);
    TILEWELD_TRY(terms);
    for (index_t first = 0; first < args.x.extent(0); first += chosen.chunk) {
      const index_t count = least(chosen.chunk, args.x.extent(0) - first);
      TILEWELD_TRY(projector_.project_samples(args, first, count, chosen.biases, stream));
      TILEWELD_TRY(solve({args, first, count, *terms}, index, chosen, stream));
    }
    return {};
  }

  const stored_weights<T>& weights() const { return weights_; }
  const candidate_list& candidates() const { return candidates_; }

  result<description> describe(const call<T>& args) const {
    if (needs_general(args) || candidates_[fastest_on_card(args)].family == ode_kernel::general) {
      TILEWELD_TRY(check_general());
      return general_.describe(args);
    }
    const candidate& fastest = candidates_[fastest_on_card(args)];
    return description{fastest.path, name_of(fastest), device.why_portable};
  }

  result<packed_network> network() const {
    const ode_columns& columns = problem.columns;
    if (is_general_) return status(errc::unsupported, "block_mlp takes no network of the general kernel");
    if (columns.time.count > 1 || columns.conditioning.count > 0) {
      return fail(errc::unsupported,
                  "the network has %lld time and %lld conditioning columns; block_mlp takes at most 1 and 0",
                  columns.time.count, columns.conditioning.count);
    }
    if (weights_.units != nullptr && fits_block(problem)) return weights_.packed;
    return status(errc::unsupported,
                  "block_mlp takes no double, a state and an output up to 256 wide, and hidden layers up to 2048");
  }

 private:
  bool is_streamed() const {
    return std::any_of(candidates_.begin(), candidates_.end(),
                       [](const candidate& each) { return each.family == ode_kernel::streaming; });
  }

  bool needs_general(const call<T>& args) const {
    return is_general_ || args.adaptive || args.divergence.present() || args.sample_times.present();
  }

  status check_general() const {
    if (general_.holds_network()) return {};
    return {
        errc::unsupported,
        "norms, skips, time biases, sinusoids, a standardised input, times, divergences and adaptive steps need the "
        "general kernel: leave kernel and Tiles automatic, and keep layers within 512 inputs and outputs, time "
        "biases within 256, and half those for double"};
  }

  std::vector<compiled_kernel> compiled() const {
    std::vector<compiled_kernel> kernels;
    if constexpr (std::is_same_v<T, float>) {
      kernels = planes_ == 2 ? compiled_kernels<arithmetic<T, precision::fp32>, Tiles>()
                             : compiled_kernels<arithmetic<T, precision::tf32>, Tiles>();
    } else if constexpr (has_fused) {
      kernels = compiled_kernels<arithmetic<T, precision::fp32>, Tiles>();
    }
    if (has_wide) {
      kernels.push_back({{ode_kernel::wide, device.hopper && has_fused ? path::hopper : path::portable}});
      kernels.back().shape.operand_bytes = sizeof(wide_element_t<T>);
    }
    return kernels;
  }

  plan<T> plan_for(const call<T>& args, const candidate& shape, void* workspace = nullptr) const {
    return {arena(workspace), problem, shape, args, device};
  }

  std::size_t bytes_for(const call<T>& args, const candidate& shape) const {
    return shape.family == ode_kernel::general ? general_.workspace_bytes(args) : plan_for(args, shape).bytes;
  }

  std::size_t fastest_on_card(const call<T>& args) const {
    return choose(candidates_, problem, planes_, args.x.extent(0), device);
  }

  /// In what `stream` may use, within `workspace_bytes`. A kernel keeps the whole card's grid, and so its scratch.
  result<std::size_t> fastest_in(cudaStream_t stream, const call<T>& args) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device);
    TILEWELD_TRY(partition);
    const std::optional<device_facts>& share = *partition;
    if (!share) return fastest_on_card(args);
    const std::size_t available = *workspace_bytes(args);
    candidate_list possible;
    for (candidate each : candidates_) {
      const result<int> resident = functions_[possible.size()].resident_blocks(*share, stream);
      TILEWELD_TRY(resident);
      const bool fits = each.division.first[problem.layers] <= share->multiprocessors;
      each.resident = fits && bytes_for(args, each) <= available ? *resident : 0;
      possible.push_back(each);
    }
    const std::size_t index = choose(possible, problem, planes_, args.x.extent(0), *share);
    if (index < possible.size()) return index;
    return fail(errc::unsupported,
                "the stream's green context, of %d multiprocessors, is too small for the kernels that "
                "options.kernel allows; leave it automatic",
                share->multiprocessors);
  }

  status solve(const chunk_call<T>& job, std::size_t index, const plan<T>& chosen, cudaStream_t stream) const {
    if constexpr (has_wide) {
      if (chosen.wide)
        return planes_ == 2 ? split_wide_.solve(job, *chosen.wide, stream) : wide_.solve(job, *chosen.wide, stream);
    }
    if constexpr (has_fused) {
      if (chosen.fused) {
        const result<solve_params> params =
            fused_params(job, weights_.packed, candidates_[index].cluster, *chosen.fused);
        TILEWELD_TRY(params);
        TILEWELD_TRY(functions_[index].template launch<T>(candidates_[index], problem, planes_, *params, weights_,
                                                          *chosen.fused, device, stream));
      }
    }
    return {};
  }

  int planes_ = 1;  // 2 where floats are split
  activation_kind function_ = activation_kind::none;
  stored_weights<T> weights_;
  candidate_list candidates_;
  std::vector<fused_kernel> functions_;  // one for each candidate
  bias_projector<T> projector_;
  combiner<T> combine_;
  step_lister<listed_step> lister_;
  general::engine<T> general_{problem, device};
  bool is_general_ = false;  // for every call
  wide_launcher<T, gemm::math::native> wide_;
  wide_launcher<T, gemm::exact_math<T>> split_wide_;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
