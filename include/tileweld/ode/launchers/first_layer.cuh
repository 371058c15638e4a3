// Time features and conditioning do not depend on the state, so they become biases of the first layer before the solve.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/ode/pack.cuh>
#include <tileweld/ode/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T>
class bias_projector {
  using real = sum_t<T>;

 public:
  status load(const stored_weights<T>& weights, const device_facts& device) {
    weights_ = &weights;
    return gemm_.load(device);
  }

  /// Computes what all samples share.
  result<first_layer_terms<real>> project_shared(const call<T>& args, const bias_scratch<real>& scratch,
                                                 cudaStream_t stream) const {
    first_layer_terms<real> terms{weights_->biases, weights_->time.data(), scratch.sample_rows, weights_->pitch()};
    if (scratch.shared_row != nullptr) {
      TILEWELD_TRY(project(args.conditioning, weights_->conditioning, terms.row, scratch.shared_row, stream));
      terms.row = scratch.shared_row;
    }
    if (scratch.stage_rows != nullptr) {
      TILEWELD_TRY(project(args.time_features, weights_->time, terms.row, scratch.stage_rows, stream));
      terms.row = scratch.stage_rows;
      terms.row_pitch = terms.pitch;
      terms.time_weights = weights_->zeros.data();
    }
    return terms;
  }

  status project_samples(const call<T>& args, index_t first, index_t count, const bias_scratch<real>& scratch,
                         cudaStream_t stream) const {
    if (scratch.sample_rows == nullptr) return {};
    return project(args.conditioning.slice(0, first, count), weights_->conditioning, nullptr, scratch.sample_rows,
                   stream);
  }

 private:
  status project(const view<const real, 2>& inputs, const view<const real, 2>& columns, const real* bias, real* rows,
                 cudaStream_t stream) const {
    return gemm_.run({inputs.broadcast(0), columns.broadcast(0), view(rows, 1, inputs.extent(0), columns.extent(0))},
                     gemm::add_column_bias<real>(bias), stream);
  }

  gemm::engine<real, real, gemm::add_column_bias<real>, gemm::k_major, gemm::exact_math<real>, gemm::widths<64>> gemm_;
  const stored_weights<T>* weights_ = nullptr;
};

/// A run of samples that is solved together, with all that its solve needs.
template <class T>
struct chunk_call {
  const call<T>& args;
  index_t first;
  index_t count;
  first_layer_terms<sum_t<T>> terms;

  template <class Element, int Rank>
  view<Element, Rank> samples_of(const view<Element, Rank>& tensor) const {
    return tensor.present() ? tensor.slice(Rank - 2, first, count) : tensor;
  }
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
