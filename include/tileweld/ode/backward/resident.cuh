// The weights and the launch of kernels/resident.cuh.
#pragma once

#include <tileweld/ode/backward/kernels/resident.cuh>
#include <tileweld/ode/pack.cuh>
#include <tileweld/training/transfers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

template <class G>
class resident_retracer {
 public:
  /// It stays unused if the network is too wide. The weights and their scales come from `forward`.
  status load(const network_shape& shape, const stored_weights<G>& forward, bool is_split, const device_facts& device) {
    layout_ = resident::layout_of(is_split ? 2 : 1, std::is_same_v<G, float>);
    if (!resident::holds(shape, layout_, device)) return {};
    forward_ = &forward;
    most_samples_ = resident::most_samples(shape, layout_, device);
    using exact = arithmetic<G, precision::fp32>;
    using fast = std::conditional_t<is_16_bit<G>, exact, arithmetic<G, precision::tf32>>;
    retrace_ = {is_split ? retrace_resident<exact> : retrace_resident<fast>,
                {block_threads, layout_.shared_bytes(), {}, layout_.cluster}};
    pack_ = {pack_weights<G>};
    return load_kernels(device, retrace_, pack_);
  }

  /// After `forward`, which the general kernel leaves without layers.
  void carve(arena& places, network_shape shape) {
    if (forward_ == nullptr || forward_->packed.layers == 0) return;
    std::reverse(shape.widths, shape.widths + shape.layers + 1);
    reversed_ = lay_out(shape);
    reversed_.units = units_ = places.take<uint4>((reversed_.zero_unit() + index_t{1}) * unit_vectors<G>);
    static_assert(unit_vectors<G> * sizeof(uint4) >= least_bias_width * sizeof(float));
    reversed_.biases = units_ == nullptr ? nullptr : zeros();
    std::fill_n(reversed_.first_bias, shape.layers, 0);
    reversed_.function = activation_form(activation_kind::none);
    reversed_.traits = forward_->traits;
    if constexpr (std::is_same_v<G, float>) {
      reversed_.unscales = unscales_ = places.take<float>(shape.layers);
      reversed_.factors = factors_ = places.take<float>(index_t{2} * shape.layers * widest_packed);
    }
  }

  /// After `forward`.
  status pack(training::transfers& copies, cudaStream_t stream) const {
    if (units_ == nullptr) return {};
    const int layers = reversed_.layers;
    copies.copy(view(zeros(), unit_vectors<G> * sizeof(uint4) / sizeof(float)), any_view<1>());
    if (factors_ != nullptr) {
      copies.copy(view(unscales_, layers), view(forward_->packed.unscales, layers).flipped(0));
      copies.copy(view(factors_, 2 * layers, widest_packed),
                  view(forward_->packed.factors, 2 * layers, widest_packed).flipped(0));
    }
    dense_layers<G> all{};
    for (int i = 0; i < layers; ++i) {
      const auto [unscale, rows, columns] = forward_->scales_of(layers - 1 - i);
      all.layer[i] = {forward_->dense[layers - 1 - i].transposed(),
                      0,
                      {unscale, columns, rows},
                      &units_[reversed_.first_unit[i] * unit_vectors<G>].x,
                      nullptr};
    }
    return pack_.launch(side_by_side(layers, resident::hidden * resident::hidden / 2), stream, all);
  }

  bool suits(index_t batch) const { return units_ != nullptr && batch <= most_samples_; }

  status run(const walk<G>& all, const adjoint<float>& back, cudaStream_t stream) const {
    return retrace_.launch(ceil_div(all.batch, layout_.groups * mma_samples) * layout_.cluster, stream, all, back,
                           reversed_);
  }

 private:
  float* zeros() const { return reinterpret_cast<float*>(units_ + reversed_.zero_unit() * unit_vectors<G>); }

  const stored_weights<G>* forward_ = nullptr;
  resident_layout layout_{};
  index_t most_samples_ = 0;
  packed_network reversed_;
  uint4* units_ = nullptr;
  float* unscales_ = nullptr;
  float* factors_ = nullptr;
  kernel<void (*)(walk<G>, adjoint<float>, packed_network)> retrace_;
  kernel<void (*)(dense_layers<G>)> pack_;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
