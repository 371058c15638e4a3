// The gradients of one stream: of its inputs, of its short filter, and of the bias of a projection before it.
#pragma once

#include <tileweld/hyena/backward/kernels/gate_pair.cuh>
#include <tileweld/hyena/backward/kernels/stream.cuh>
#include <tileweld/tile/run_column.cuh>
#include <tileweld/training/plan.cuh>
#include <tileweld/training/transfers.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

/// Any of them may be absent.
template <class G>
struct stream_gradients {
  view<G, 3> input;
  view<G, 3> factor;
  linear_gradients filter;
  any_mutable_view<1> input_bias;
  bool accumulate;
};

template <class G>
class stream_launcher {
  using real = sum_t<G>;

 public:
  status load(const device_facts& device) {
    constexpr int warps_per_multiprocessor = 48;  // two waves
    warps_ = warps_per_multiprocessor * device.multiprocessors;
    return load_kernels(device, even_, any_, pair_, pair_back_);
  }

  /// For the partial sums of a filter of `taps`, which are 0 without one.
  view<real, 3> take_sums(arena& memory, index_t batch, index_t channels, index_t length, index_t taps) const {
    const index_t most = ceil_div(batch * ceil_div(length, stream_pass<G>::run), warp_size);
    const index_t slices = greatest<index_t>(least(warps_ / (channels * (taps / band_offsets + 1)), most), 1);
    const index_t columns = greatest<index_t>(taps, 1) + 2;
    return {memory.take<real>(slices * channels * columns), channels, slices, columns};
  }

  /// The gradient of the filter's output is `d`, times `factor` if that is present. The last sums join `totals`.
  status run(const fft_conv::operand<G>& source, const view<const G, 3>& d, const view<const G, 3>& factor,
             const stream_gradients<G>& to, const view<real, 3>& sums, training::transfers& totals,
             cudaStream_t stream) const {
    if (!to.input.present() && !to.factor.present() && !to.filter.weight.present() && !to.filter.bias.present() &&
        !to.input_bias.present())
      return {};
    const bool reads_input = to.filter.weight.present() || to.factor.present();
    stream_pass<G> pass{d,   factor, reads_input ? source.data : view<const G, 3>(), to.input, to.factor, source.filter,
                        sums};
    pass.filter.size = greatest(pass.filter.size, 1);
    const auto in_vectors = tile::has_whole_runs<tile::vector_length<G>, const G>;
    const bool is_even = in_vectors(pass.d) && in_vectors(pass.factor) && in_vectors(pass.input) &&
                         in_vectors(pass.d_input) && in_vectors(pass.d_factor);
    TILEWELD_TRY((is_even ? even_ : any_).launch({blocks_for(sums), pass.bands()}, stream, pass));
    add_up(sums, to, totals);
    return {};
  }

  /// y = v times both gates. `sums` are those of either, and only share out the work.
  status run_pair(const view<const G, 3>& v, const fft_conv::operand<G> (&gates)[2], const view<G, 3>& y,
                  const view<real, 3>& sums, cudaStream_t stream) const {
    return pair_.launch(blocks_for(sums), stream, pair_of(v, gates, y, sums));
  }

  status run_pair_back(const view<const G, 3>& v, const fft_conv::operand<G> (&gates)[2], const view<const G, 3>& d_y,
                       const view<G, 3>& d_v, const stream_gradients<G> (&to)[2], const view<real, 3> (&sums)[2],
                       training::transfers& totals, cudaStream_t stream) const {
    gate_pair<G> pass = pair_of(v, gates, d_v, sums[0]);
    pass.d_y = d_y;
    for (const int k : {0, 1}) pass.d_gates[k] = to[k].input, pass.sums[k] = sums[k];
    TILEWELD_TRY(pair_back_.launch(blocks_for(sums[0]), stream, pass));
    for (const int k : {0, 1}) add_up(sums[k], to[k], totals);
    return {};
  }

 private:
  static index_t blocks_for(const view<real, 3>& sums) {
    return ceil_div(sums.extent(0) * sums.extent(1), tile::run_threads / warp_size);
  }

  static gate_pair<G> pair_of(const view<const G, 3>& v, const fft_conv::operand<G> (&gates)[2], const view<G, 3>& out,
                              const view<real, 3>& sums) {
    return {
        v, {gates[0].data, gates[1].data}, {gates[0].filter, gates[1].filter}, out, static_cast<int>(sums.extent(1))};
  }

  static void add_up(const view<real, 3>& sums, const stream_gradients<G>& to, training::transfers& totals) {
    const index_t taps = sums.extent(2) - 2;
    const view<real, 2> terms(sums.data(), sums.extent(0) * sums.extent(1), sums.extent(2));
    const auto by_group = [&](index_t groups) { return training::split_axis(terms, 0, groups).transposed(0, 1); };
    totals.sum(to.filter.weight, by_group(to.filter.weight.extent(0)).slice(2, 0, taps), to.accumulate);
    totals.sum(to.filter.bias, by_group(to.filter.bias.extent(0)).select(2, taps), to.accumulate);
    totals.sum(to.input_bias, by_group(sums.extent(0)).select(2, taps + 1), to.accumulate);
  }

  kernel<void (*)(gate_pair<G>)> pair_{gate_pair_kernel<G, false>, tile::run_launch};
  kernel<void (*)(gate_pair<G>)> pair_back_{gate_pair_kernel<G, true>, tile::run_launch};
  kernel<void (*)(stream_pass<G>)> even_{stream_kernel<G, true>, tile::run_launch};
  kernel<void (*)(stream_pass<G>)> any_{stream_kernel<G, false>, tile::run_launch};
  index_t warps_ = 1;
};

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
