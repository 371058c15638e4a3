// One of the two projections: its packed weights, and the GEMM that suits a call.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/gemm/packed.cuh>
#include <tileweld/hyena/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// From [batch, length, inputs] to [batch, length, outputs]. The in-projection reads along the inputs and writes along
/// the tokens, for which the plain GEMM has the weights as its rows. The out-projection does the opposite.
template <class T, class Tiles, gemm::major Reads>
class projection {
 public:
  status load(index_t outputs, index_t inputs, precision mode, const device_facts& device) {
    outputs_ = outputs;
    inputs_ = inputs;
    if (mode == precision::fp32) TILEWELD_TRY(split_.load(outputs, inputs, device));
    return plain_.load(mode, device);
  }

  void carve(arena& places) {
    layer_.carve(places, outputs_, inputs_, aligned_pitch<T>(inputs_));
    split_.carve(places);
  }

  status pack(const layer_packer<T>& packer, const linear_weights& given, cudaStream_t stream) const {
    TILEWELD_TRY(packer.pack(layer_, given.weight, given.bias, stream));
    if constexpr (is_float) return split_.pack(layer_.weight, layer_.bias.data(), stream);
    return {};
  }

  const packed_layer<T>& layer() const { return layer_; }

  /// With `owns_padding`, it may write past the ends of the result's rows.
  status run(view<const T, 3> from, view<T, 3> to, bool owns_padding, const device_facts& device,
             cudaStream_t stream) const {
    join(from, to);
    const gemm::arguments<T, T> args = arguments_of(from, to, owns_padding);
    if constexpr (is_float) {
      if (split_.takes(to, device) && plain_.plan_for(args).hopper) return split_.run(from, to, device, stream);
    }
    return plain_.run(args, bias(layer_.bias.data()), stream);
  }

  description describe(view<const T, 3> from, view<T, 3> to, bool owns_padding, const device_facts& device) const {
    join(from, to);
    const gemm::plan chosen = plain_.plan_for(arguments_of(from, to, owns_padding));
    if (!chosen.hopper) return {path::portable, chosen.text(), chosen.reason};
    if constexpr (is_float) {
      if (split_.takes(to, device)) return {path::hopper, split_.text(), ""};
    }
    return {path::hopper, chosen.text(), ""};
  }

 private:
  static constexpr bool is_float = std::is_same_v<T, float>;
  static constexpr bool is_in = Reads == gemm::major::k;
  using bias = std::conditional_t<is_in, gemm::add_row_bias<sum_t<T>>, gemm::add_column_bias<sum_t<T>>>;

  static void join(view<const T, 3>& from, view<T, 3>& to) {
    if (!can_join_samples(from) || !can_join_samples(to)) return;
    from = join_samples(from);
    to = join_samples(to);
  }

  gemm::arguments<T, T> arguments_of(const view<const T, 3>& from, const view<T, 3>& to, bool owns_padding) const {
    const view<const T, 3> weight = layer_.weight.broadcast(0, from.extent(0));
    if (is_in) return {weight, from, to.transposed(), !owns_padding};
    return {from, weight, to, !owns_padding};
  }

  gemm::by_precision<T, bias, gemm::layout<Reads, gemm::major::k>, typename projection_widths<Tiles>::type,
                     tiles_or_default<Tiles>::reduced_precision>
      plain_;
  gemm::packed_linear<Reads, is_float && std::is_same_v<Tiles, automatic_tiles>> split_;
  packed_layer<T> layer_;
  index_t outputs_ = 0;
  index_t inputs_ = 0;
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
