// The launches of a solve by the chain of GEMMs in kernels/wide.cuh.
#pragma once

#include <tileweld/ode/kernels/combine.cuh>
#include <tileweld/ode/kernels/wide.cuh>
#include <tileweld/ode/launchers/first_layer.cuh>
#include <tileweld/ode/launchers/small_layer.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T, gemm::math Math>
class wide_launcher {
  using real = sum_t<T>;
  using element = wide_element_t<T>;
  using activating = hidden_epilogue<T, Math == gemm::math::split ? tile::accuracy::full : tile::accuracy::fast>;
  static constexpr int output_tile = 64;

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
    return load_kernels(device, combine_, scale_rows_, small_hidden_, small_output_);
  }

  status solve(const chunk_call<T>& job, const wide_scratch<T>& scratch, cudaStream_t stream) const {
    const call<T>& args = job.args;
    const auto matrix = [&](auto* data, int width) { return view(data, {job.count, width}, {scratch.pitch, 1}); };
    const view<real, 2> state = matrix(scratch.state, shape_.outputs());
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    device_facts share = partition->value_or(device_);
    if (*partition) share.hopper = false;  // it may have no room for a cluster
    // This launch overlaps no other, so those after it may read the weights before they wait.
    TILEWELD_TRY(combine_.run(
        {job.samples_of(args.x), matrix(scratch.state, shape_.state()), matrix(scratch.operand, shape_.state())},
        stream));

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
            prepare_update(job, scratch, stage, job.args.wanted == goal::field ? 1 : end - begin, stream);
        TILEWELD_TRY(update);
        const double offset = args.method.c[stage];
        const double t = offset == 1 ? end : begin + offset * (end - begin);
        TILEWELD_TRY(evaluate(job.count, scratch, terms, static_cast<real>(t), *update, share, stream));
      }
      if (const int slot = trajectory_slot(args, step + 1); slot >= 0) {
        TILEWELD_TRY(combine_.run({state, job.samples_of(args.trajectory).select(0, slot)}, stream));
      }
    }
    return combine_.run(clamped_copy(args, state, job.samples_of(args.y)), stream);
  }

 private:
  /// What follows from a stage's slope. Where earlier slopes count too, a launch adds them up beforehand.
  result<update_epilogue<T>> prepare_update(const chunk_call<T>& job, const wide_scratch<T>& scratch, int stage,
                                            double length, cudaStream_t stream) const {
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
    if (update.base == scratch.base && stage > 0) TILEWELD_TRY(combine_.run(earlier, stream));
    return update;
  }

  status evaluate(index_t count, const wide_scratch<T>& scratch, const first_layer_terms<real>& terms, real t,
                  const update_epilogue<T>& update, const device_facts& share, cudaStream_t stream) const {
    const auto matrix = [](auto* data, index_t rows, int columns, index_t pitch) {
      return view(data, {1, rows, columns}, {0, pitch, 1});
    };
    view<element, 3> stored = matrix(scratch.operand, count, shape_.state(), scratch.pitch);
    for (int layer = 0;; ++layer) {
      view<T, 3> inputs;
      element* next = scratch.hidden;
      if constexpr (scales_rows<T>) {
        inputs = matrix(scratch.spare, count, shape_.widths[layer], stored.stride(1));
        constexpr int most_warps = 16;
        const int warps = least(ceil_div(shape_.widths[layer], warp_size * tile::vector_length<float>), most_warps);
        TILEWELD_TRY(scale_rows_.reshaped({warps * warp_size, 0, launch_mode::overlapped})
                         .launch(count, stream, stored, inputs, scratch.unscales));
      } else {
        inputs = stored;
        if (layer % 2 == 1) next = scratch.spare;
      }
      const int width = shape_.widths[layer + 1];
      const view<T, 2>& dense = weights_->dense[layer];
      const view<T, 3> weights = matrix(dense.data(), width, shape_.widths[layer], dense.stride(0));
      if (layer == shape_.layers - 1) {
        const view<element, 3> outputs = matrix(scratch.operand, count, width, scratch.pitch);
        if (small_output_.suits({inputs, weights, outputs}, share))
          return small_output_.run({inputs, weights, outputs}, update, share, stream);
        const index_t bands = ceil_div(count, band_samples);
        const auto in_bands = [&](const auto& rows) {
          if (bands == 1 || bands > most_bands_) return rows;
          return view(rows.data(), {bands, index_t{band_samples}, rows.extent(2)},
                      {band_samples * rows.stride(1), rows.stride(1), index_t{1}});
        };
        return output_.run({in_bands(inputs), weights, in_bands(outputs)}, update, stream);
      }
      activating epilogue;
      epilogue.terms =
          layer == 0 ? terms : first_layer_terms<real>{weights_->biases + weights_->packed.first_bias[layer]};
      epilogue.unscales = scratch.unscales;
      epilogue.t = t;
      epilogue.function = weights_->packed.function;
      stored = matrix(next, count, width, scratch.hidden_pitch);
      const gemm::arguments<T, element> product{inputs, weights, stored};
      TILEWELD_TRY(small_hidden_.suits(product, share) ? small_hidden_.run(product, epilogue, share, stream)
                                                       : hidden_.run(product, epilogue, stream));
    }
  }

  // Float has two arithmetics to compile, so it has fewer widths.
  gemm::engine<T, element, activating, gemm::k_major, Math,
               std::conditional_t<is_16_bit<T>, gemm::all_widths, gemm::widths<128>>>
      hidden_;
  gemm::engine<T, element, update_epilogue<T>, gemm::k_major, Math, gemm::widths<output_tile>> output_;
  small_layer<T, element, activating> small_hidden_;
  small_layer<T, element, update_epilogue<T>> small_output_;
  kernel<void (*)(view<const float, 3>, view<T, 3>, float*)> scale_rows_;
  combiner<T> combine_;
  network_shape shape_;
  device_facts device_;
  int most_bands_ = 0;  // whose tiles are one wave
  const stored_weights<T>* weights_ = nullptr;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
