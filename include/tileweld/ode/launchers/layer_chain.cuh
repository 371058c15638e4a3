// The launches of kernels/layer_chain.cuh.
#pragma once

#include <tileweld/ode/kernels/layer_chain.cuh>
#include <tileweld/ode/launchers/small_layer.cuh>
#include <tileweld/ode/pack.cuh>

#include <utility>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T>
using chain_kernel = kernel<void (*)(layer_chain::params<T>)>;

/// Gathers a solve's evaluations, until another kernel needs their results or a launch holds no more.
template <class T>
class chained_evaluations {
 public:
  chained_evaluations(const chain_kernel<T>& loaded, index_t pairs, cudaStream_t stream)
      : kernel_(loaded), pairs_(pairs), stream_(stream) {}

  /// `product_of(layer)` gives a layer's matrices. The counters are cleared before the first launch.
  template <class ProductOf>
  status begin(const stored_weights<T>& weights, const first_layer_terms<float>& terms, const ProductOf& product_of,
               unsigned* counters, const device_facts& device) {
    params_.first.terms = terms;
    params_.first.function = weights.packed.function;
    params_.counters = counters;
    params_.layer_count = weights.packed.layers;
    for (int i = 0; i < params_.layer_count; ++i) {
      const gemm::arguments<T, T> product = product_of(i);
      TILEWELD_TRY(map_sliced(params_.inputs[i], product.a, device));
      TILEWELD_TRY(map_sliced(params_.weights[i], product.b, device));
      const auto width = static_cast<int>(product.c.extent(2));
      params_.samples = static_cast<int>(product.c.extent(1));
      params_.layers[i] = {product.c.data(),
                           weights.biases + weights.packed.first_bias[i],
                           static_cast<int>(product.c.stride(1)),
                           width,
                           static_cast<int>(ceil_div(product.a.extent(2), chained_depth)),
                           params_.announced_by_evaluation};
      params_.announced_by_evaluation += ceil_div(width, sliced_side) * layer_chain::tile_announcements;
    }
    return {};
  }

  status add(const layer_chain::evaluation<T>& next) {
    params_.evaluations[params_.evaluation_count++] = next;
    return params_.evaluation_count == params_.capacity ? launch() : status();
  }

  status launch() {
    if (params_.evaluation_count == 0) return {};
    TILEWELD_TRY(kernel_.launch(2 * pairs_, stream_, params_));
    params_.announced += std::exchange(params_.evaluation_count, 0) * params_.announced_by_evaluation;
    return {};
  }

 private:
  const chain_kernel<T>& kernel_;
  index_t pairs_;
  cudaStream_t stream_;
  layer_chain::params<T> params_ = layer_chain::params<T>();
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
