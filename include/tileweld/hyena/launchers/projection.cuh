// One of the two projections: its packed weights, and the GEMM that suits a call.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/gemm/split_weights.cuh>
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
    if constexpr (may_split) {
      if (mode == precision::fp32 && outputs >= split_columns) TILEWELD_TRY(split_.load(outputs, inputs, device));
      if (split_) TILEWELD_TRY(packed_.load(device));
    }
    return plain_.load(mode, device);
  }

  void carve(arena& places) {
    layer_.carve(places, outputs_, inputs_, aligned_pitch<T>(inputs_));
    split_.carve(places);
  }

  status pack(const layer_packer<T>& packer, const linear_weights& given, cudaStream_t stream) const {
    TILEWELD_TRY(packer.pack(layer_, given.weight, given.bias, stream));
    if constexpr (may_split) return split_.pack(layer_.weight, stream);
    return {};
  }

  const packed_layer<T>& layer() const { return layer_; }

  /// With `owns_padding`, it may write past the ends of the result's rows.
  status run(view<const T, 3> from, view<T, 3> to, bool owns_padding, const device_facts& device,
             cudaStream_t stream) const {
    join(from, to);
    const gemm::arguments<T, T> args = arguments_of(from, to, owns_padding);
    if constexpr (may_split) {
      if (takes_split_weights(to, device) && plain_.plan_for(args).hopper)
        return packed_.run({from, split_.parts(), to}, gemm::add_column_bias<float>(layer_.bias.data()), stream);
    }
    return plain_.run(args, bias(layer_.bias.data()), stream);
  }

  description describe(view<const T, 3> from, view<T, 3> to, bool owns_padding, const device_facts& device) const {
    join(from, to);
    const gemm::plan chosen = plain_.plan_for(arguments_of(from, to, owns_padding));
    if (!chosen.hopper) return {path::portable, chosen.text(), chosen.reason};
    return {path::hopper, takes_split_weights(to, device) ? "wgmma GEMM of split weights" : chosen.text(), ""};
  }

 private:
  static constexpr bool may_split = std::is_same_v<T, float> && std::is_same_v<Tiles, automatic_tiles>;
  static constexpr int split_columns = 128;
  static constexpr bool is_in = Reads == gemm::major::k;
  using bias = std::conditional_t<is_in, gemm::add_row_bias<sum_t<T>>, gemm::add_column_bias<sum_t<T>>>;

  static void join(view<const T, 3>& from, view<T, 3>& to) {
    if (!can_join_samples(from) || !can_join_samples(to)) return;
    from = join_samples(from);
    to = join_samples(to);
  }

  /// Few rows would wait for weights of twice the size.
  bool takes_split_weights(const view<T, 3>& to, const device_facts& device) const {
    return split_ && to.extent(1) >= gemm::tile_m &&
           2 * to.size() >= index_t{gemm::tile_m} * split_columns * device.multiprocessors;
  }

  gemm::arguments<T, T> arguments_of(const view<const T, 3>& from, const view<T, 3>& to, bool owns_padding) const {
    const view<const T, 3> weight = layer_.weight.broadcast(0, from.extent(0));
    if (is_in) return {weight, from, to.transposed(), !owns_padding};
    return {from, weight, to, !owns_padding};
  }

  gemm::by_precision<T, bias, gemm::layout<Reads, gemm::major::k>, typename projection_widths<Tiles>::type,
                     tiles_or_default<Tiles>::reduced_precision>
      plain_;
  gemm::engine<float, float, gemm::add_column_bias<float>, gemm::layout<Reads, gemm::major::k, is_in>,
               gemm::math::packed, gemm::widths<split_columns>>
      packed_;
  gemm::split_weights<> split_;
  packed_layer<T> layer_;
  index_t outputs_ = 0;
  index_t inputs_ = 0;
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
