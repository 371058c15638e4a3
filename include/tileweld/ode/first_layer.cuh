// Time features and conditioning do not depend on the state, so they become biases of the first layer before the solve.
#pragma once

#include <tileweld/ode/pack.cuh>
#include <tileweld/product/product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

/// One call's scratch for those biases; null where it needs none.
template <class Real>
struct bias_scratch {
  template <class T>
  bias_scratch(arena& memory, const ode_args<T>& args, index_t chunk, int pitch) {
    const index_t conditions = args.conditioning.size() == 0 ? 0 : args.conditioning.extent(0);
    if (conditions == 1) shared_row = memory.take<Real>(pitch);
    if (conditions > 1) sample_rows = memory.take<Real>(chunk * pitch);
    if (args.time_features.size() > 0) stage_rows = memory.take<Real>(args.time_features.extent(0) * pitch);
  }

  Real* shared_row = nullptr;
  Real* sample_rows = nullptr;
  Real* stage_rows = nullptr;
};

template <class T>
class bias_projector {
  using real = sum_t<T>;
  using projection =
      product<real, real, add_column_bias<real>, product_layout<major::k, major::k>,
              std::is_same_v<real, float> ? product_math::split : product_math::native, product_widths<64>>;

 public:
  status prepare(const stored_weights<T>& weights, const device_facts& device) {
    const result<projection> made = projection::create(device);
    if (made) product_ = *made;
    weights_ = &weights;
    return made.error();
  }

  /// Computes what all samples share.
  result<first_layer_terms<real>> project_shared(const ode_args<T>& args, const bias_scratch<real>& scratch,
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

  status project_samples(const ode_args<T>& args, index_t first, index_t count, const bias_scratch<real>& scratch,
                         cudaStream_t stream) const {
    if (scratch.sample_rows == nullptr) return {};
    return project(args.conditioning.slice(0, first, count), weights_->conditioning, nullptr, scratch.sample_rows,
                   stream);
  }

 private:
  status project(const view<const real, 2>& inputs, const view<const real, 2>& columns, const real* bias, real* rows,
                 cudaStream_t stream) const {
    return product_.run({inputs.broadcast(0), columns.broadcast(0), view(rows, 1, inputs.extent(0), columns.extent(0))},
                        add_column_bias<real>(bias), stream);
  }

  projection product_;
  const stored_weights<T>* weights_ = nullptr;
};

/// A run of samples that is solved together, with all that its solve needs.
template <class T>
struct chunk_call {
  const ode_args<T>& args;
  goal wanted;
  index_t first;
  index_t count;
  first_layer_terms<sum_t<T>> terms;

  template <class Element, int Rank>
  view<Element, Rank> samples_of(const view<Element, Rank>& tensor) const {
    return tensor.present() ? tensor.slice(Rank - 2, first, count) : tensor;
  }
};

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
