// The general kernel's packed weights and its launch.
#pragma once

#include <tileweld/ode/general/kernels/shared_terms.cuh>
#include <tileweld/ode/kernels/solve.cuh>
#include <tileweld/ode/launchers/inputs.cuh>

#include <tuple>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

template <class T>
class engine {
  using real = sum_t<T>;

 public:
  engine(const network_shape& shape, const device_facts& device) : shape_(shape), device_(device) {}

  /// It stays unused if the network is too wide.
  status load(const ode_options& options) {
    network_.function = options.activation;
    tiling_ = {shape_, sizeof(real), device_};
    if (!holds_network()) return {};
    if constexpr (!std::is_same_v<T, double>) {
      peaks_ = {find_column_peaks<real>, {pack_threads}};
      if (is_narrow()) tabulate_ = {tabulate_shared_terms<real>, {tiling_.narrow}};
      choose_narrow(std::make_index_sequence<std::size(narrow_widths)>());
    }
    if (!is_narrow()) solve_ = {general_kernel<real>};
    return load_kernels(device_, solve_, narrow_[0], narrow_[1], tabulate_, peaks_, pack_, marks_, inputs_);
  }

  bool holds_network() const { return tiling_.rows > 0; }
  /// Before `carve`.
  void give_up() { tiling_ = {}; }
  bool is_narrow() const { return tiling_.narrow > 0; }

  /// Of a narrow network.
  candidate as_candidate() const { return {ode_kernel::general, path::hopper, tiling_.rows, 0, tiling_.narrow}; }

  void carve(arena& places) {
    if (!holds_network()) return;
    const auto take = [&](int outputs, index_t inputs, int slab_outputs) {
      packed_matrix<real> made{nullptr,
                               nullptr,
                               outputs,
                               static_cast<int>(ceil_div(inputs, 4 * run_of<real>)),
                               round_up(outputs, greatest(slab_outputs, +tile_outputs)) / tile_outputs,
                               slab_outputs};
      made.operands = places.take<uint4>(index_t{made.tiles} * made.chunks * 2 * warp_size);
      made.constants = places.take<real>(static_cast<int>(output_constant::count) * made.pitch());
      return made;
    };
    network_.layers = shape_.layers;
    network_.epsilon = static_cast<real>(shape_.epsilon);
    for (int i = 0; i < shape_.layers; ++i) {
      const int group = i + 1 < shape_.layers ? tiling_.narrow : least(tiling_.narrow, +tile_outputs);
      network_.layer[i] = {take(shape_.widths[i + 1], i == 0 ? shape_.all_columns() : shape_.widths[i], group),
                           take(shape_.parts[i].time_bias ? shape_.widths[i + 1] : 0, shape_.time_features, group),
                           shape_.parts[i]};
    }
    if constexpr (!std::is_same_v<T, double>) carve_factors(places);
    inputs_.carve(places, shape_);
  }

  status pack(const ode_weights& weights, cudaStream_t stream) const {
    if (!holds_network()) return {};
    packings<real> all{{}, shape_.columns.state, network_.stateful_outputs};
    int count = 0;
    for (int i = 0; i < shape_.layers; ++i) {
      const ode_layer& given = weights.layers[i];
      all.items[count++] = {given.linear, given.norm.value_or(layer_norm_weights{}), network_.layer[i].linear};
      if (shape_.parts[i].time_bias) all.items[count++] = {given.time_bias, {}, network_.layer[i].time_bias};
    }
    TILEWELD_TRY(inputs_.pack(weights, stream));
    int tiles = 0;
    for (int i = 0; i < shape_.layers; ++i) tiles = greatest(tiles, network_.layer[i].linear.tiles);
    if (peak_bytes_ > 0) {
      TILEWELD_TRY(
          from_cuda(cudaMemsetAsync(network_.layer[0].linear.column_peaks, 0, peak_bytes_, stream), "cudaMemsetAsync"));
      TILEWELD_TRY(peaks_.launch({tiles, count}, stream, all));
    }
    return pack_.launch({tiles, count}, stream, all);
  }

  std::size_t workspace_bytes(const call<T>& args) const {
    arena counter;
    carve_call(counter, args);
    return counter.bytes();
  }

  status run(const call<T>& args, void* workspace, cudaStream_t stream) const {
    arena places(workspace);
    const auto [scratch, marks, terms] = carve_call(places, args);
    const auto mark_at = [&](index_t step) { return mark{time_after(args, step), trajectory_slot(args, step)}; };
    TILEWELD_TRY(marks_.run(marks, marks == nullptr ? 0 : step_count(args) + 1, mark_at, stream));
    const index_t batch = args.x.extent(0);
    const ode_adaptive limits = args.adaptive.value_or(ode_adaptive{});
    const solve_call<real> job{inputs_.form(),
                               shape_.columns,
                               static_cast<int>(shape_.all_columns()),
                               shape_.has_time_biases() && terms.table == nullptr ? shape_.time_features : 0,
                               shape_.outputs(),
                               layout(shape_, tiling_.narrow, rows(args), sizeof(real)),
                               packed_tableau<real>(method_of(args)),
                               args.wanted,
                               args.adaptive.has_value(),
                               static_cast<real>(limits.rtol),
                               static_cast<real>(limits.atol),
                               static_cast<int>(limits.max_steps),
                               static_cast<int>(step_count(args)),
                               args.t0,
                               args.t1,
                               (args.t1 - args.t0) / static_cast<double>(greatest<index_t>(step_count(args), 1)),
                               marks,
                               static_cast<real>(args.clamp_low),
                               static_cast<real>(args.clamp_high),
                               args.x,
                               args.sample_times,
                               args.time_features,
                               conditioning_of_each(args),
                               args.noise,
                               args.y,
                               args.trajectory,
                               args.divergence,
                               args.step_counts,
                               args.arrived,
                               scratch,
                               pitch()};
    const index_t grid = least<index_t>(ceil_div(batch, samples(args)), tiling_.blocks);
    const launch_shape block{is_narrow() ? narrow_threads : threads, job.memory.bytes};
    if constexpr (!std::is_same_v<T, double>) {
      if (terms.table != nullptr)
        TILEWELD_TRY(tabulate_.launch({evaluations(args), shape_.layers}, stream, job, network_, terms));
      if (is_narrow()) {
        return narrow_[sample_rows(args) - 1].reshaped(block).launch(grid, stream, job,
                                                                     narrow_program(network_, terms));
      }
    }
    return solve_.reshaped(block).launch(grid, stream, job, network_);
  }

  description describe(const call<T>& args) const {
    const std::string name = "general: " + std::to_string(samples(args)) + " samples";
    if (is_narrow()) return {path::hopper, name + ", hidden " + std::to_string(tiling_.narrow) + " in registers", ""};
    return {path::portable, name,
            device_.hopper ? "the general kernel takes wgmma only for layers up to 128 wide, and no double"
                           : device_.why_portable};
  }

 private:
  template <std::size_t... Index>
  void choose_narrow(std::index_sequence<Index...> /*widths*/) {
    const auto offer = [&](int width, auto plain, auto with_tangents) {
      if (width == tiling_.narrow) narrow_[0] = {plain}, narrow_[1] = {with_tangents};
    };
    (offer(narrow_widths[Index], narrow_kernel<narrow_widths[Index], false>, narrow_kernel<narrow_widths[Index], true>),
     ...);
  }

  void carve_factors(arena& places) {
    const std::size_t before = places.bytes();
    const auto take = [&](int layer) {
      packed_matrix<real>& matrix = network_.layer[layer].linear;
      matrix.factor_count = layer == 0 ? matrix.chunks * slab_depth : network_.layer[layer - 1].linear.pitch();
      return places.take<float>(matrix.factor_count);
    };
    for (int i = 0; i < shape_.layers; ++i) network_.layer[i].linear.column_peaks = take(i);
    network_.stateful_outputs = places.take<int>(1);
    peak_bytes_ = places.bytes() - before;
    for (int i = 0; i < shape_.layers; ++i) network_.layer[i].linear.factors = take(i);
  }

  static int sample_rows(const call<T>& args) { return args.divergence.present() ? 2 : 1; }
  int samples(const call<T>& args) const { return tiling_.samples_for(args.x.extent(0), sample_rows(args)); }
  int rows(const call<T>& args) const { return samples(args) * sample_rows(args); }
  int pitch() const { return greatest(shape_.state(), shape_.outputs()) + 1; }
  const ode_tableau& method_of(const call<T>& args) const { return args.adaptive ? adaptive_ : args.method; }

  static index_t evaluations(const call<T>& args) { return step_count(args) * args.method.stages(); }

  shared_terms carve_terms(arena& places, const call<T>& args) const {
    constexpr index_t most_evaluations = 2048;  // which bounds the workspace
    const bool shares_time = !args.adaptive && !args.sample_times.present();
    const bool folds_parts = shape_.widths[1] > tiling_.narrow && args.conditioning.extent(0) <= 1;
    const bool pays = (shape_.has_time_biases() || folds_parts) && evaluations(args) > 1;
    if (!is_narrow() || !shares_time || !pays || evaluations(args) > most_evaluations) return {};
    return {places.take<float>(evaluations(args) * shape_.layers * tiling_.narrow),
            folds_parts ? network_.stateful_outputs : nullptr, shape_.layers, shape_.time_features};
  }

  std::tuple<real*, mark*, shared_terms> carve_call(arena& places, const call<T>& args) const {
    const index_t in_flight = least(args.x.extent(0) + tiling_.rows, index_t{tiling_.blocks} * tiling_.rows);
    const bool is_listed = !args.times.empty() || args.keeps_every_step || !args.trajectory_steps.empty();
    return {places.take<real>(in_flight * (1 + method_of(args).stages()) * pitch()),
            is_listed ? places.take<mark>(step_count(args) + 1) : nullptr, carve_terms(places, args)};
  }

  const network_shape& shape_;
  const device_facts& device_;
  ode_tableau adaptive_ = dopri5::tableau();
  tiling tiling_;
  std::size_t peak_bytes_ = 0;
  packed_network<real> network_;
  stored_inputs<> inputs_;
  step_lister<mark> marks_;
  kernel<void (*)(solve_call<real>, packed_network<real>)> solve_;
  kernel<void (*)(solve_call<float>, narrow_program)> narrow_[2];  // without tangents, and with them
  kernel<void (*)(solve_call<real>, packed_network<real>, shared_terms)> tabulate_;
  kernel<void (*)(packings<real>)> peaks_;
  kernel<decltype(&pack_matrices<real>)> pack_{pack_matrices<real>, {pack_threads}};
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
