// The mixer in training, as a chain of links from the value to y. A link is a long convolution with the gates around
// it, or further gates:
//
//     base     conv, g[n - 1]  |  g[n - 2]  | ... |  g[0]
//              conv  |  g[n - 1], g[n - 2]  | ... |  g[0]        where those two have short enough filters
//     causal   g[n - 1], conv  |  g[n - 2], conv  | ... |  g[1], conv, g[0]
//
// `forward` leaves each link's result for `backward`, which walks the chain the other way. Short filters are applied
// wherever their stream is read, so their outputs are never stored.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/fft_conv/backward/engine.cuh>
#include <tileweld/hyena/backward/problem.cuh>
#include <tileweld/hyena/backward/stream.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

/// A [batch, channels, length] tensor for each stream: the gates in order, and then the value.
template <class T>
using stream_list = bounded_vector<view<T, 3>, max_order + 1>;

/// Dense streams, a channel's tokens side by side.
template <class G>
view<G, 3> take_streams(arena& memory, index_t batch, index_t channels, index_t length) {
  return training::split_axis(training::take_matrix<G>(memory, channels, batch * length), 1, batch).transposed(0, 1);
}

template <class G>
class chain {
  using real = sum_t<G>;
  using convolution = fft_conv::backward::engine<G>;

 public:
  explicit chain(const sizes& size) : size_(size) {}

  status load(const hyena_options& options, const device_facts& device, cudaStream_t stream) {
    const fft_conv_options settings{options, size_.max_length, size_.channels, 0, options.lengths};
    for (const filter_size& filter : size_.long_filters) {
      auto made = load_engine<convolution>(
          {{{size_.channels, filter.groups, filter.taps, 0, size_.max_length, filter.has_skip}}}, device, settings,
          stream);
      TILEWELD_TRY(made);
      convolutions_.push_back(*std::move(made));
    }
    return load_kernels(device, multiplier_, streams_);
  }

  void carve(arena& places) {
    filters_.clear();
    for (std::size_t stream = 0; stream <= value(); ++stream) {
      const index_t count = size_.channels * size_of(stream).taps;
      filters_.push_back({places.take<real>(count), places.take<real>(size_.channels)});
    }
    for (const owner<convolution>& each : convolutions_) each->carve(places);
  }

  /// The short filters join the caller's `copies`.
  status pack(const hyena_mixer_weights& weights, training::transfers& copies, cudaStream_t stream) const {
    for (std::size_t i = 0; i <= value(); ++i) {
      const hyena_short_filter& given = i == value() ? weights.value_filter : weights.gate_filters[i];
      const index_t groups = size_of(i).groups;
      const index_t taps = size_of(i).taps;
      if (taps == 0) continue;
      const index_t sharing = size_.channels / groups;
      copies.copy(view(filters_[i].taps, groups, sharing, taps), given.weight.broadcast(1, sharing));
      copies.copy(view(filters_[i].bias, groups, sharing), given.bias.broadcast(1, sharing));
    }
    for (std::size_t i = 0; i < convolutions_.size(); ++i) {
      const hyena_filter& given = weights.long_filters[i];
      TILEWELD_TRY(convolutions_[i]->pack({std::get<any_view<2>>(given.taps), given.skip}, stream));
    }
    return {};
  }

  /// What `forward` leaves.
  struct kept {
    view<G, 3> links;  // the results of all but the last
    bounded_vector<fft_conv::backward::saved_rows<G>, max_order> convolutions;
  };

  kept take_results(arena& memory, index_t batch, index_t length) const {
    kept results{take_streams<G>(memory, batch, static_cast<index_t>(links() - 1) * size_.channels, length), {}};
    const auto is_plain = [&](std::size_t which) { return which == none || size_of(which).taps == 0; };
    for (std::size_t i = 0; i < convolutions_.size(); ++i) {
      const bool has_plain_inputs = is_plain(i == 0 ? value() : none) && is_plain(pre_gate(i));
      // Without gates, memory has the time to take a spectrum, which is then cheaper than to make it again.
      const bool may_remake = has_plain_inputs && !pairs_gates();
      results.convolutions.push_back(
          convolutions_[i]->take_saved(memory, batch, length, post_gate(i) != none, may_remake));
    }
    return results;
  }

  struct scratch {
    void* convolution;
    view<G, 3> d_results[2];                            // in turn
    view<G, 3> d_filtered[3];                           // of a link's operands, on their way through the short filters
    bounded_vector<view<real, 3>, max_order + 1> sums;  // by stream
  };

  scratch take_scratch(arena& memory, index_t batch, index_t length) const {
    std::size_t bytes = 0;
    for (const owner<convolution>& each : convolutions_) bytes = greatest(bytes, each->workspace_bytes(batch, length));
    const auto stream = [&](bool needed) {
      return take_streams<G>(memory, batch, needed ? size_.channels : 0, length);
    };
    const bool has_filters = std::any_of(size_.gate_filters.begin(), size_.gate_filters.end(),
                                         [](const filter_size& each) { return each.taps > 0; });
    scratch room{
        memory.take<char>(static_cast<index_t>(bytes)),
        {stream(links() > 1), stream(links() > 2)},
        {stream(size_.value_filter.taps > 0), stream(has_filters && !is_base()), stream(has_filters && !pairs_gates())},
        {}};
    for (std::size_t i = 0; i <= value(); ++i)
      room.sums.push_back(streams_.take_sums(memory, batch, size_.channels, length, size_of(i).taps));
    return room;
  }

  /// Without y, it stops before the last link.
  status forward(const stream_list<const G>& streams, const kept& results, const view<G, 3>& y, const scratch& room,
                 cudaStream_t stream) const {
    for (std::size_t i = 0; i < links() - (y.present() ? 0 : 1); ++i) {
      fft_conv::call<G> x = call_of(i, streams, results);
      x.y = i + 1 == links() ? y : result_of(i, results);
      if (i < convolutions_.size()) {
        TILEWELD_TRY(convolutions_[i]->forward(x, results.convolutions[i], room.convolution, stream));
      } else if (is_pair(i)) {
        TILEWELD_TRY(streams_.run_pair(x.value.data, {operand_of(value() - 1, streams), x.pre_gate}, x.y,
                                       room.sums[pre_gate(i)], stream));
      } else {
        TILEWELD_TRY(multiplier_.run(x, stream));
      }
    }
    return {};
  }

  /// Any of these may be absent.
  struct gradients {
    stream_list<G> streams;
    bounded_vector<any_mutable_view<1>, max_order + 1> biases;  // of a projection before the mixer, by stream
    const hyena_mixer_gradients& weights;
    bool accumulate;
  };

  /// The last sums of the short filters and the biases join the caller's `totals`.
  status backward(const stream_list<const G>& streams, const kept& results, view<const G, 3> d_y, const gradients& to,
                  const scratch& room, training::transfers& totals, cudaStream_t stream) const {
    // From the gradient of a stream's filtered values, which is `d` times any `factor`.
    const auto finish = [&](std::size_t which, const view<const G, 3>& d, const view<const G, 3>& factor,
                            const view<G, 3>& d_factor = {}) -> status {
      if (which == none || !d.present()) return {};
      stream_gradients<G> wanted = gradients_of(which, to);
      if (d.data() == wanted.input.data()) wanted.input = {};
      wanted.factor = d_factor;
      return streams_.run(operand_of(which, streams), d, factor, wanted, room.sums[which], totals, stream);
    };
    const auto place_of = [&](std::size_t which, int k) -> view<G, 3> {
      if (which == none) return {};
      return size_of(which).taps > 0 ? room.d_filtered[k] : to.streams[which];
    };
    for (std::size_t i = links(); i-- > 0;) {
      const fft_conv::call<G> link = call_of(i, streams, results);
      const view<G, 3> d_value = i == 0 ? place_of(value(), 0) : room.d_results[(links() - 1 - i) % 2];
      if (i < convolutions_.size()) {
        const view<G, 3>& ungated = results.convolutions[i].ungated;
        const view<G, 3> d_pre_gate = place_of(pre_gate(i), 1);
        const view<G, 3> d_post_gate = ungated.present() ? view<G, 3>() : place_of(post_gate(i), 2);
        const hyena_filter_gradients wanted = training::entry_or_empty(to.weights.long_filters, i);
        TILEWELD_TRY(convolutions_[i]->backward(
            {link, d_y, d_value, d_pre_gate, d_post_gate, {wanted.taps, wanted.skip}, to.accumulate},
            results.convolutions[i], room.convolution, stream));
        TILEWELD_TRY(finish(i == 0 ? value() : none, d_value, {}));
        TILEWELD_TRY(finish(pre_gate(i), d_pre_gate, {}));
        TILEWELD_TRY(ungated.present() ? finish(post_gate(i), d_y, ungated) : finish(post_gate(i), d_post_gate, {}));
      } else if (is_pair(i)) {
        const std::size_t first = value() - 1;
        TILEWELD_TRY(streams_.run_pair_back(link.value.data, {operand_of(first, streams), link.pre_gate}, d_y, d_value,
                                            {gradients_of(first, to), gradients_of(pre_gate(i), to)},
                                            {room.sums[first], room.sums[pre_gate(i)]}, totals, stream));
      } else {
        TILEWELD_TRY(finish(pre_gate(i), d_y, link.value.data, d_value));
      }
      d_y = d_value;
    }
    return {};
  }

 private:
  static constexpr std::size_t none = max_order + 1;

  struct packed_filter {
    real* taps;  // [channels, taps]
    real* bias;
  };

  std::size_t value() const { return size_.gate_filters.size(); }
  const filter_size& size_of(std::size_t stream) const {
    return stream == value() ? size_.value_filter : size_.gate_filters[stream];
  }

  bool is_base() const { return size_.form == hyena_form::base; }
  bool pairs_gates() const {
    return is_base() && size_of(value() - 1).taps <= paired_taps && size_of(value() - 2).taps <= paired_taps;
  }
  bool is_pair(std::size_t link) const { return link == 1 && pairs_gates(); }
  std::size_t links() const { return is_base() ? value() : value() - 1; }
  std::size_t pre_gate(std::size_t link) const { return is_base() && link == 0 ? none : value() - 1 - link; }
  std::size_t post_gate(std::size_t link) const {
    if (is_base()) return link == 0 && !pairs_gates() ? value() - 1 : none;
    return link + 1 == links() ? 0 : none;
  }

  stream_gradients<G> gradients_of(std::size_t which, const gradients& to) const {
    return {to.streams[which],
            {},
            which == value() ? to.weights.value_filter : training::entry_or_empty(to.weights.gate_filters, which),
            to.biases.size() == 0 ? any_mutable_view<1>() : to.biases[which],
            to.accumulate};
  }

  view<G, 3> result_of(std::size_t link, const kept& results) const {
    return results.links.slice(1, static_cast<index_t>(link) * size_.channels, size_.channels);
  }

  fft_conv::operand<G> operand_of(std::size_t which, const stream_list<const G>& streams) const {
    if (which == none) return {};
    const auto taps = static_cast<int>(size_of(which).taps);
    if (taps == 0) return {streams[which], {}};
    return {streams[which],
            {filters_[which].taps, filters_[which].bias, taps, static_cast<int>(size_.left_taps(taps))}};
  }

  fft_conv::call<G> call_of(std::size_t link, const stream_list<const G>& streams, const kept& results) const {
    const fft_conv::operand<G> first =
        link == 0 ? operand_of(value(), streams) : fft_conv::operand<G>{result_of(link - 1, results), {}};
    return {first, operand_of(pre_gate(link), streams), operand_of(post_gate(link), streams), {}, {}, {}};
  }

  const sizes& size_;
  std::vector<owner<convolution>> convolutions_;
  std::vector<packed_filter> filters_;  // by stream
  fft_conv::backward::multiplier<G> multiplier_;
  stream_launcher<G> streams_;
};

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
