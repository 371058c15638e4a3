// The launches of a solve by the chain of GEMMs in kernels/wide.cuh.
#pragma once

#include <tileweld/gemm/split_weights.cuh>
#include <tileweld/ode/kernels/combine.cuh>
#include <tileweld/ode/kernels/wide.cuh>
#include <tileweld/ode/launchers/first_layer.cuh>
#include <tileweld/ode/launchers/layer_chain.cuh>
#include <tileweld/ode/launchers/small_layer.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T, gemm::math Math>
class wide_launcher {
  using real = sum_t<T>;
  using element = wide_element_t<T>;
  using activating = hidden_epilogue<T, Math == gemm::math::split ? tile::accuracy::full : tile::accuracy::fast>;
  static constexpr int output_tile = 64;
  static constexpr bool may_split = Math == gemm::math::split;

 public:
  status load(const network_shape& shape, const stored_weights<T>& weights, const device_facts& device) {
    shape_ = shape;
    weights_ = &weights;
    device_ = device;
    most_bands_ = device.hopper && !std::is_same_v<T, double>
                      ? device.multiprocessors / ceil_div(shape.outputs(), output_tile)
                      : 0;
    if constexpr (scales_rows<T>) scale_rows_ = {scale_rows<T>};
    TILEWELD_TRY(hidden_.load(device));
    TILEWELD_TRY(output_.load(device));
    if constexpr (is_chained<T>) {
      if (device.hopper) {
        chain_ = {layer_chain::kernel<T>,
                  {layer_chain::threads, sizeof(layer_chain::storage), launch_mode::cooperative, 2}};
        TILEWELD_TRY(chain_.load(device));
        const result<int> blocks = chain_.resident_blocks(device);
        TILEWELD_TRY(blocks);
        most_pairs_ = *blocks / 2;
      }
    }
    return load_kernels(device, combine_, scale_rows_, small_hidden_, small_output_);
  }

  /// After `load`. Deep layers then have split weights, for which `carve` and `pack` must follow.
  status split_weights() {
    if constexpr (may_split) {
      for (int i = 0; i < shape_.layers; ++i)
        TILEWELD_TRY(split_[i].load(shape_.widths[i + 1], shape_.widths[i], device_));
      return load_kernels(device_, packed_hidden_, packed_output_);
    }
    return {};
  }

  void carve(arena& memory) {
    for (auto& layer : split_) layer.carve(memory);
  }

  /// From the stored weights.
  status pack(cudaStream_t stream) const {
    if constexpr (may_split) {
      for (int i = 0; i < shape_.layers; ++i) TILEWELD_TRY(split_[i].pack(weights_->dense[i], stream));
    }
    return {};
  }

  status solve(const chunk_call<T>& job, const wide_scratch<T>& scratch, cudaStream_t stream) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    device_facts share = partition->value_or(device_);
    if (*partition) share.hopper = false;  // it may have no room for a cluster
    if constexpr (is_chained<T>) {
      const index_t pairs = has_long_runs(job.args) ? chained_pairs(shape_, job.count, share) : 0;
      if (pairs > 0 && pairs <= most_pairs_) {
        chained_evaluations<T> chain(chain_, pairs, stream);
        TILEWELD_TRY(chain.begin(
            *weights_, job.terms, [&](int layer) { return product_of(layer, job.count, scratch); }, scratch.counters,
            share));
        return take_steps(
            job, scratch, stream,
            [&](const first_layer_terms<real>& terms, real t, const auto& update) {
              return chain.add({terms.row, t, update});
            },
            [&] { return chain.launch(); });
      }
    }
    return take_steps(
        job, scratch, stream,
        [&](const first_layer_terms<real>& terms, real t, const auto& update) {
          return launch_layers(job.count, scratch, terms, t, update, share, stream);
        },
        [] { return status(); });
  }

 private:
  /// Whether enough evaluations follow each other with no other kernel between, to pay for a cooperative launch.
  static bool has_long_runs(const call<T>& args) {
    constexpr index_t least_run = 4;
    const auto runs = static_cast<index_t>(args.trajectory_steps.size()) + 1;
    return args.method.stages() == 1 && !args.keeps_every_step && step_count(args) >= least_run * runs;
  }

  /// `evaluate(terms, t, update)` may leave its launches to a later `flush()`.
  template <class Evaluate, class Flush>
  status take_steps(const chunk_call<T>& job, const wide_scratch<T>& scratch, cudaStream_t stream,
                    const Evaluate& evaluate, const Flush& flush) const {
    const call<T>& args = job.args;
    const auto matrix = [&](auto* data, int width) { return view(data, {job.count, width}, {scratch.pitch, 1}); };
    const auto combine = [&](const combination<T>& terms) {
      TILEWELD_TRY(flush());
      return combine_.run(terms, stream);
    };
    const view<real, 2> state = matrix(scratch.state, shape_.outputs());
    // This launch overlaps no other, so those after it may read the weights before they wait.
    combination<T> start{job.samples_of(args.x), matrix(scratch.state, shape_.state()),
                         matrix(scratch.operand, shape_.state())};
    start.counters = is_chained<T> ? scratch.counters : nullptr;
    TILEWELD_TRY(combine(start));

    if (job.args.wanted == goal::field) {
      const std::size_t bytes = sizeof(real) * job.count * scratch.pitch;
      TILEWELD_TRY(from_cuda(cudaMemsetAsync(scratch.state, 0, bytes, stream), "cudaMemsetAsync"));
    }

    first_layer_terms<real> terms = job.terms;
    for (index_t step = 0; step < step_count(args); ++step) {
      const double begin = time_after(args, step);
      const double end = time_after(args, step + 1);
      for (int stage = 0; stage < args.method.stages(); ++stage, terms.row += terms.row_pitch) {
        const result<update_epilogue<T>> update =
            prepare_update(job, scratch, stage, job.args.wanted == goal::field ? 1 : end - begin, combine);
        TILEWELD_TRY(update);
        const double offset = args.method.c[stage];
        const double t = offset == 1 ? end : begin + offset * (end - begin);
        TILEWELD_TRY(evaluate(terms, static_cast<real>(t), *update));
      }
      if (const int slot = trajectory_slot(args, step + 1); slot >= 0)
        TILEWELD_TRY(combine({state, job.samples_of(args.trajectory).select(0, slot)}));
    }
    return combine(clamped_copy(args, state, job.samples_of(args.y)));
  }

  /// What follows from a stage's slope. Where earlier slopes count too, a launch adds them up beforehand.
  template <class Combine>
  result<update_epilogue<T>> prepare_update(const chunk_call<T>& job, const wide_scratch<T>& scratch, int stage,
                                            double length, const Combine& combine) const {
    const auto weight = [&](int j) { return static_cast<real>(length * slope_weight(job.args.method, stage + 1, j)); };
    const index_t slope_size = job.count * scratch.pitch;
    update_epilogue<T> update;
    update.bias = weights_->biases + weights_->packed.first_bias[shape_.layers - 1];
    update.unscales = scratch.unscales;
    update.base = scratch.state;
    update.weight = weight(stage);
    update.samples = static_cast<int>(job.count);
    update.pitch = scratch.pitch;
    update.ends_step = stage == job.args.method.stages() - 1;
    update.kept = update.ends_step ? scratch.state : scratch.slopes + stage * slope_size;

    const index_t extents[] = {job.count, shape_.state()};
    combination<T> earlier{view(scratch.state, extents, {scratch.pitch, 1}),
                           view(scratch.base, extents, {scratch.pitch, 1})};
    earlier.slopes = view(scratch.slopes, {stage, job.count, shape_.state()}, {slope_size, scratch.pitch, 1});
    for (int j = 0; j < stage; ++j) {
      earlier.weights[j] = weight(j);
      if (weight(j) != 0) update.base = scratch.base;
    }
    if (update.base == scratch.base && stage > 0) TILEWELD_TRY(combine(earlier));
    return update;
  }

  /// Of a layer, or for the count of layers, of the next evaluation.
  view<element, 3> stored_inputs(int layer, index_t count, const wide_scratch<T>& scratch) const {
    const bool is_hidden = layer > 0 && layer < shape_.layers;
    element* data = is_hidden ? scratch.hidden : scratch.operand;
    if constexpr (!scales_rows<T>) data = is_hidden && layer % 2 == 0 ? scratch.spare : data;
    return {data, {1, count, shape_.widths[layer]}, {0, is_hidden ? scratch.hidden_pitch : scratch.pitch, 1}};
  }

  gemm::arguments<T, element> product_of(int layer, index_t count, const wide_scratch<T>& scratch) const {
    const view<element, 3> stored = stored_inputs(layer, count, scratch);
    T* inputs = scratch.spare;
    if constexpr (!scales_rows<T>) inputs = stored.data();
    const view<T, 2>& dense = weights_->dense[layer];
    return {view(inputs, {1, count, stored.extent(2)}, {0, stored.stride(1), 1}),
            view(dense.data(), {1, shape_.widths[layer + 1], shape_.widths[layer]}, {0, dense.stride(0), 1}),
            stored_inputs(layer + 1, count, scratch)};
  }

  status launch_layers(index_t count, const wide_scratch<T>& scratch, const first_layer_terms<real>& terms, real t,
                       const update_epilogue<T>& update, const device_facts& share, cudaStream_t stream) const {
    for (int layer = 0;; ++layer) {
      const gemm::arguments<T, element> product = product_of(layer, count, scratch);
      if constexpr (scales_rows<T>) {
        constexpr int most_warps = 16;
        const int warps = least(ceil_div(shape_.widths[layer], warp_size * tile::vector_length<float>), most_warps);
        TILEWELD_TRY(scale_rows_.reshaped({warps * warp_size, 0, launch_mode::overlapped})
                         .launch(count, stream, stored_inputs(layer, count, scratch), scratch.spare, scratch.unscales));
      }
      if (layer == shape_.layers - 1) {
        if (small_output_.suits(product, share)) return small_output_.run(product, update, share, stream);
        const index_t bands = ceil_div(count, band_samples);
        const auto in_bands = [&](const auto& rows) {
          if (bands == 1 || bands > most_bands_) return rows;
          return view(rows.data(), {bands, index_t{band_samples}, rows.extent(2)},
                      {band_samples * rows.stride(1), rows.stride(1), index_t{1}});
        };
        return multiply(output_, packed_output_, layer, {in_bands(product.a), product.b, in_bands(product.c)}, update,
                        stream);
      }
      activating epilogue;
      epilogue.terms =
          layer == 0 ? terms : first_layer_terms<real>{weights_->biases + weights_->packed.first_bias[layer]};
      epilogue.unscales = scratch.unscales;
      epilogue.t = t;
      epilogue.function = weights_->packed.function;
      TILEWELD_TRY(small_hidden_.suits(product, share)
                       ? small_hidden_.run(product, epilogue, share, stream)
                       : multiply(hidden_, packed_hidden_, layer, product, epilogue, stream));
    }
  }

  template <class Plain, class Packed, class Epilogue>
  status multiply(const Plain& plain, [[maybe_unused]] const Packed& packed, [[maybe_unused]] int layer,
                  const gemm::arguments<T, element>& product, const Epilogue& epilogue, cudaStream_t stream) const {
    if constexpr (may_split) {
      if (split_[layer]) return packed.run({product.a, split_[layer].parts(), product.c}, epilogue, stream);
    }
    return plain.run(product, epilogue, stream);
  }

  // Float has three arithmetics to compile, so it has fewer widths.
  gemm::engine<T, element, activating, gemm::k_major, Math,
               std::conditional_t<is_16_bit<T>, gemm::all_widths, gemm::widths<128>>>
      hidden_;
  gemm::engine<T, element, update_epilogue<T>, gemm::k_major, Math,
               std::conditional_t<may_split, gemm::widths<output_tile>, gemm::widths<output_tile, 128>>>
      output_;
  gemm::engine<float, float, activating, gemm::k_major, gemm::math::packed, gemm::widths<64, 128>> packed_hidden_;
  gemm::engine<float, float, update_epilogue<T>, gemm::k_major, gemm::math::packed, gemm::widths<output_tile, 128>>
      packed_output_;
  gemm::split_weights<> split_[max_layers];
  small_layer<T, element, activating, Math> small_hidden_;
  small_layer<T, element, update_epilogue<T>, Math> small_output_;
  kernel<void (*)(view<const float, 3>, T*, float*)> scale_rows_;
  chain_kernel<T> chain_;
  combiner<T> combine_;
  network_shape shape_;
  device_facts device_;
  int most_pairs_ = 0;  // of `chain_`
  int most_bands_ = 0;  // whose tiles are one wave
  const stored_weights<T>* weights_ = nullptr;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
