// The FFT convolution and its gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/fft_conv/backward/problem.cuh>
#include <tileweld/reference/tape.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The filters of a long convolution, and their skips.
class long_filters {
 public:
  long_filters(tape& on, const fft_conv_weights& weights, const fft_conv_gradients& gradients, bool accumulate,
               index_t channels, index_t lead)
      : on_(on),
        skips_(on.input(weights.skip, gradients.skip, accumulate, channels)),
        channels_(channels),
        lead_(lead) {
    for (index_t group = 0; group < weights.filter.extent(0); ++group)
      taps_.push_back(on.input(weights.filter.select(0, group), gradients.filter.select(0, group), accumulate));
  }

  variable operator()(index_t channel, variable w) const {
    const variable taps = taps_[static_cast<std::size_t>(channel) * taps_.size() / static_cast<std::size_t>(channels_)];
    const variable skip =
        on_.gather({skips_}, static_cast<index_t>(w->values.size()), [&](index_t) { return channel; });
    return on_.add(on_.convolve(w, taps, lead_), on_.multiply(skip, w));
  }

 private:
  tape& on_;
  std::vector<variable> taps_;
  variable skips_;
  index_t channels_;
  index_t lead_;
};

}  // namespace detail

inline status fft_conv_training(const fft_conv_weights& weights, const fft_conv_options& options,
                                const fft_conv_backward_args<double>& back) {
  using detail::line_of;
  const auto problem = detail::checked_step<detail::fft_conv::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const fft_conv_args<double>& args = back.forward;
  const index_t extent = args.u.extent(2);
  detail::tape on;
  const detail::long_filters convolve(on, weights, back.d_weights, back.accumulate, problem->channels, problem->lead);
  for (index_t row = 0; row < args.u.extent(0) * problem->channels; ++row) {
    const index_t sample = row / problem->channels;
    const index_t channel = row % problem->channels;
    const index_t length = args.lengths.present() ? std::clamp<index_t>(args.lengths(sample), 0, extent) : extent;
    const auto live = [&](const view<const double, 3>& tensor, const view<double, 3>& gradient) {
      return on.slice(on.input<const double, 1>(line_of(tensor, sample, channel), line_of(gradient, sample, channel),
                                                false, extent, 1),
                      0, length);
    };
    const detail::variable u = live(args.u, back.d_u);
    const detail::variable w = on.multiply(u, live(args.pre_gate, back.d_pre_gate));
    const detail::variable post_gate = live(args.post_gate, back.d_post_gate);
    for (index_t t = length; t < extent; ++t) args.y(sample, channel, t) = 0;
    if (length == 0) continue;
    on.output(on.multiply(convolve(channel, w), post_gate), line_of(args.y, sample, channel).slice(0, 0, length),
              line_of(back.d_y, sample, channel).slice(0, 0, length));
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
