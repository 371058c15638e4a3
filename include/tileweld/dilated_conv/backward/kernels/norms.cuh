// The small kernels of a training step, with a block for each channel: around the two norms and the weights.
#pragma once

#include <tileweld/dilated_conv/backward/types.cuh>
#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/pack.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

inline constexpr int channel_threads = 256;

/// A norm's weights, as `set_weights` left them.
struct held_norm {
  double* weight;
  double* bias;
  double* mean;
  double* inverse_spread;
};

/// The input norm of one call: (x - origin) scale + shift. The origin is the mean, as near as a Real can hold it.
template <class Real>
struct saved_norm {
  Real* origin;
  Real* scale;
  Real* shift;
  double* mean;
  double* variance;
  double* inverse_spread;
  double* count;  // of the steps that the statistics are over
};

/// The weights that a backward pass needs besides the packed ones. Both matrices are [out, in, taps].
template <class Real>
struct held_weights {
  held_norm norm;
  held_norm norm_after;
  double* bias;
  view<Real, 3> weight;
  view<Real, 3> scaled;  // by `norm_after`
};

TILEWELD_DEVICE void hold_norm(const held_norm& to, const batch_norm_weights& given, double epsilon, index_t channel) {
  to.weight[channel] = value_or(given.weight, channel, 1);
  to.bias[channel] = value_or(given.bias, channel, 0);
  to.mean[channel] = value_or(given.mean, channel, 0);
  to.inverse_spread[channel] = norm_of({{}, {}, given.mean, given.variance}, epsilon, channel).scale;
}

template <class Real>
__global__ void __launch_bounds__(channel_threads)
    hold_weights(const dilated_conv_weights given, double epsilon, const held_weights<Real> to) {
  const index_t channel = blockIdx.x;
  if (threadIdx.x == 0 && channel < given.weight.extent(1)) hold_norm(to.norm, given.norm, epsilon, channel);
  if (channel >= given.weight.extent(0)) return;
  if (threadIdx.x == 0) {
    hold_norm(to.norm_after, given.norm_after, epsilon, channel);
    to.bias[channel] = value_or(given.bias, channel, 0);
  }
  const auto scale = static_cast<Real>(norm_of(given.norm_after, epsilon, channel).scale);
  const auto taps = static_cast<int>(given.weight.extent(2));
  for (int i = static_cast<int>(threadIdx.x); i < given.weight.extent(1) * taps; i += channel_threads) {
    const Real weight = given.weight.load<Real>(channel, i / taps, i % taps);
    to.weight(channel, i / taps, i % taps) = weight;
    to.scaled(channel, i / taps, i % taps) = weight * scale;
  }
}

/// Where a batch's statistics go.
struct batch_report {
  any_mutable_view<1> mean;
  any_mutable_view<1> variance;
  running_statistics running;
  bool is_measured = false;  // `saved_norm` holds the batch's mean and variance; otherwise the held ones stand
  double epsilon = 0;
  sample_lengths lengths = {};
  int batch = 0;
};

/// A warp for each channel.
template <class Real>
__global__ void __launch_bounds__(warp_size)
    save_norm(const held_norm held, const batch_report report, const saved_norm<Real> to) {
  const index_t channel = blockIdx.x;
  double count = 0;
  for (int sample = arch::lane_index(); report.is_measured && sample < report.batch; sample += warp_size)
    count += report.lengths.of(sample);
  count = tile::sum_to_first_lane(count);
  if (threadIdx.x != 0) return;

  if (!report.is_measured) to.mean[channel] = held.mean[channel];
  const double mean = to.mean[channel];
  const double variance = report.is_measured ? to.variance[channel] : 0;
  const double inverse_spread = report.is_measured ? 1 / sqrt(variance + report.epsilon) : held.inverse_spread[channel];
  const double scale = held.weight[channel] * inverse_spread;
  const auto origin = static_cast<Real>(mean);
  to.origin[channel] = origin;
  to.scale[channel] = static_cast<Real>(scale);
  to.shift[channel] = static_cast<Real>(held.bias[channel] + (origin - mean) * scale);
  to.inverse_spread[channel] = inverse_spread;
  if (channel == 0) *to.count = count;

  const auto move = [&](const any_mutable_view<1>& running, double target) {
    if (running.data() == nullptr || count == 0) return;
    running.store((1 - report.running.momentum) * running.load<double>(channel) + report.running.momentum * target,
                  channel);
  };
  move(report.running.mean, mean);
  move(report.running.variance, variance * count / fmax(count - 1, 1.0));
  if (report.mean.data() != nullptr) report.mean.store(mean, channel);
  if (report.variance.data() != nullptr) report.variance.store(variance, channel);
}

/// The sums over the batch, from which the weights' gradients follow. With g the gradient after a norm:
template <class Real>
struct batch_sums {
  view<double, 2> of_input;   // [2, in]: g, and g (x - origin)
  view<double, 1> of_output;  // g
  view<Real, 3> products;     // [taps, in, out]: g times the activated input. Absent if no gradient needs them
  // For the input's gradient, which loses `constant + (x - origin) slope` to the batch's statistics:
  Real* constant;
  Real* slope;
};

template <class Real>
struct gradient_report {
  held_weights<Real> held;
  saved_norm<Real> norm;
  batch_sums<Real> sums;
  dilated_conv_gradients to;
  bool accumulate;
  bool has_input_sums;
};

/// The sum of g times the convolution's result, which `norm_after`'s weight needs, is that of `products` times the
/// weights.
template <class Real>
__global__ void __launch_bounds__(channel_threads) report_gradients(const __grid_constant__ gradient_report<Real> job) {
  const index_t channel = blockIdx.x;
  const index_t outputs = job.held.weight.extent(0);
  const index_t inputs = job.held.weight.extent(1);
  const index_t taps = job.held.weight.extent(2);
  const auto report = [&](const auto& to, double gradient, auto... at) {
    if (to.data() != nullptr)
      to.store(gradient + (job.accumulate ? to.template load<double>(channel, at...) : 0), channel, at...);
  };
  if (threadIdx.x == 0 && channel < inputs && job.has_input_sums) {
    const double inverse_spread = job.norm.inverse_spread[channel];
    const double offset = job.norm.origin[channel] - job.norm.mean[channel];
    const double sum = job.sums.of_input(0, channel);
    const double moment = (job.sums.of_input(1, channel) + offset * sum) * inverse_spread;
    report(job.to.norm.bias, sum);
    report(job.to.norm.weight, moment);
    const bool is_frozen = *job.norm.count == 0;
    const double share = job.held.norm.weight[channel] * inverse_spread / *job.norm.count;
    job.sums.slope[channel] = static_cast<Real>(is_frozen ? 0 : share * moment * inverse_spread);
    job.sums.constant[channel] = static_cast<Real>(is_frozen ? 0 : share * (sum + moment * inverse_spread * offset));
  }
  if (channel >= outputs) return;

  const held_norm& after = job.held.norm_after;
  const double scale = after.weight[channel] * after.inverse_spread[channel];
  double moment = 0;
  for (index_t i = threadIdx.x; job.sums.products.data() != nullptr && i < inputs * taps; i += channel_threads) {
    const double product = job.sums.products(i % taps, i / taps, channel);
    moment += product * job.held.weight(channel, i / taps, i % taps);
    report(job.to.weight, product * scale, i / taps, i % taps);
  }
  moment = tile::sum_by_block<channel_threads>(moment);
  if (threadIdx.x != 0) return;
  const double sum = job.sums.of_output(channel);
  report(job.to.bias, sum * scale);
  report(job.to.norm_after.bias, sum);
  report(job.to.norm_after.weight,
         (moment + (job.held.bias[channel] - after.mean[channel]) * sum) * after.inverse_spread[channel]);
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
