// A float layer's weights as `math::packed` takes them, which multiplies in the time of two tf32 products:
//
//     x w = high(x) high(w)  +  (low(x), high(x)) . (w, low(w))
//                 tf32                        bf16
//
// A pair of bf16 lies where a tf32 value would, so both products have one layout, and float's range.
#pragma once

#include <tileweld/core/memory.cuh>
#include <tileweld/gemm/engine.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

template <class Real>
__global__ void split_into_parts(const view<Real, 3> parts, const view<const Real, 2> weight) {
  for_each_index(parts.size() / 2, [&](index_t i) {
    const index_t row = i / parts.extent(2);
    const index_t k = i % parts.extent(2);
    const tile::halves both = tile::split_with_pair<false>(weight(row, k));
    parts(0, row, k) = __uint_as_float(both.high);
    parts(1, row, k) = __uint_as_float(both.low);
  });
}

/// It holds nothing until `load` finds a layer that suits it. Its kernel is compiled only where that is called.
template <class Real = float>
class split_weights {
 public:
  status load(index_t outputs, index_t inputs, const device_facts& device) {
    if (!can_be_packed(inputs, device)) return {};
    outputs_ = outputs;
    inputs_ = inputs;
    split_ = {split_into_parts<Real>};
    return split_.load(device);
  }

  explicit operator bool() const { return outputs_ > 0; }

  void carve(arena& memory) {
    const index_t pitch = round_up(inputs_, tile::vector_length<Real>);
    parts_ = view(memory.take<Real>(2 * outputs_ * pitch), 2, outputs_, pitch).slice(2, 0, inputs_);
  }

  /// `weight` may be padded.
  status pack(const view<const Real, 2>& weight, cudaStream_t stream) const {
    return *this ? split_.for_each(outputs_ * inputs_, stream, parts_, weight) : status();
  }

  const view<Real, 3>& parts() const { return parts_; }

 private:
  kernel<void (*)(view<Real, 3>, view<const Real, 2>)> split_;
  index_t outputs_ = 0;
  index_t inputs_ = 0;
  view<Real, 3> parts_;
};

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
