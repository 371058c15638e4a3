// The FFT convolution's methods, one for each prepared length. Hyena builds on it, with short filters on every operand.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/fft_conv/launchers/direct.cuh>
#include <tileweld/fft_conv/launchers/float.cuh>
#include <tileweld/fft_conv/launchers/half.cuh>
#include <tileweld/fft_conv/launchers/staging.cuh>

#include <algorithm>
#include <memory>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Picks a method for each prepared length, and for each call the first that is long enough. The transform is in float
/// unless `options.precision` asks for less, and then in fp16.
template <class T, class Tiles>
class engine : public engine_base<problem> {
  using limits = std::conditional_t<std::is_same_v<Tiles, automatic_tiles>, fft_conv_tiles, Tiles>;

  static_assert(is_real<T>, "fft_conv takes float, __half, __nv_bfloat16 or double");
  static_assert(std::is_base_of_v<fft_conv_tiles, limits>,
                "Tiles must be automatic_tiles or derive from fft_conv_tiles");
  static_assert(limits::block_points >= long_tile_points, "block_points must be at least 8192");
  static_assert(limits::direct_taps >= 0 && limits::direct_taps <= max_direct_taps, "direct_taps must be 0 to 128");

 public:
  using engine_base::engine_base;

  status load(const fft_conv_options& options, cudaStream_t stream) {
    mode_ = options.precision;
    state_.use_cufft = options.use_cufft && !is_capturing(stream);  // planning would end a capture
    TILEWELD_TRY(load_kernels(device, state_.reverse_filter, copier_));
    return make_plans(options.lengths.empty() ? halved_lengths() : options.lengths);
  }

  void carve(arena& places) {
    if (problem.has_skip) state_.skip = places.take<sum_t<T>>(problem.channels);
    for (const plan& each : plans_) each.how->carve(places);
    const arena start = places;
    for (const plan& each : plans_) {
      arena shared = start;
      each.how->carve_scratch(shared);
      places.cover(shared);
    }
  }

  status pack(const fft_conv_weights& weights, cudaStream_t stream) {
    if (problem.has_skip) TILEWELD_TRY(state_.reverse(state_.skip, weights.skip.broadcast(1), 0, 1, stream));
    for (const plan& each : plans_) TILEWELD_TRY(each.how->pack(weights.filter, stream));
    return {};
  }

  result<std::size_t> workspace_bytes(const fft_conv_args<T>& args) const {
    return workspace_bytes(args.u.extent(0), args.u.extent(2));
  }
  std::size_t optional_bytes(const fft_conv_args<T>& args) const { return optional_bytes(call_of(args)); }
  status run(const fft_conv_args<T>& args, void* workspace, void* copies, cudaStream_t stream) const {
    return run(call_of(args), workspace, copies, stream);
  }
  result<description> describe(const fft_conv_args<T>& args) const { return describe(call_of(args)); }

  /// Enough for the shorter plans too, some of which keep more rows in flight.
  std::size_t workspace_bytes(index_t batch, index_t length) const {
    std::size_t most = 0;
    for (const plan& each : plans_) {
      most = greatest(most, each.how->workspace_bytes(batch * problem.channels));
      if (each.length >= length) break;
    }
    return most;
  }

  std::size_t optional_bytes(const call<T>& x) const {
    return plan_for(x.length()).how->wants_vectors(x) ? staging_bytes(x) : 0;
  }

  status run(const call<T>& x, void* workspace, void* copies, cudaStream_t stream) const {
    const auto convolve = [&](const call<T>& rows) { return plan_for(x.length()).how->run(rows, workspace, stream); };
    if (copies == nullptr || optional_bytes(x) == 0) return convolve(x);
    return run_staged(x, copies, copier_, stream, convolve);
  }

  description describe(const call<T>& x) const {
    const plan& chosen = plan_for(x.length());
    description account{path::portable, chosen.how->name(x), ""};
    if (std::is_same_v<T, double>) {
      account.note = "double has no fused kernels";
    } else if (!chosen.how->suits_any_length() && points_for(x.length()) < chosen.how->points()) {
      account.note =
          "the next prepared length is " + std::to_string(chosen.length) + "; name this one in options.lengths";
    } else if (optional_bytes(x) > 0) {
      account.note = "rows go through copies: they are strided, or differ in their alignment to 16 bytes";
    }
    return account;
  }

 private:
  static constexpr bool has_half_kernels = limits::reduced_precision && !std::is_same_v<T, double>;

  struct plan {
    int length;  // the longest that it serves
    std::unique_ptr<method<T>> how;
  };

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    return from_cuda(cudaStreamIsCapturing(stream, &capture), "") && capture != cudaStreamCaptureStatusNone;
  }

  bool is_direct(int length) const { return used_taps(problem, length).count() <= limits::direct_taps; }

  bool is_in_half() const { return has_half_kernels && mode_ != precision::fp32; }

  transform_shape full_shape_for(int length) const {
    if (std::is_same_v<T, double>) return choose_shape(length);
    const int block_points = least(limits::block_points, fitting_block_points(device.shared_bytes));
    return problem.lead == 0 ? choose_causal_shape(length, block_points, limits::small_transforms)
                             : choose_shape(length, block_points, limits::small_transforms);
  }

  half_shape half_shape_for(int length) const {
    return choose_half_shape(length, limits::block_points, device.shared_bytes);
  }

  int points_for(int length) const {
    return is_in_half() ? half_shape_for(length).points() : full_shape_for(length).points();
  }

  /// Only `load` may call this: it names every kernel.
  std::unique_ptr<method<T>> method_for(int length) const {
    if constexpr (limits::direct_taps > 0) {
      if (is_direct(length)) return std::make_unique<direct_method<T>>(state_, used_taps(problem, length));
    }
    if constexpr (has_half_kernels) {
      if (is_in_half()) return block_or_long<half_block_method<T>, half_long_method<T>>(length, half_shape_for(length));
    }
    const transform_shape shape = full_shape_for(length);
    if constexpr (std::is_same_v<T, double>) {
      return std::make_unique<plain_method<T>>(state_, length, shape);
    } else {
      if constexpr (limits::small_transforms) {
        const used_taps used(problem, length);
        const window_reach reach = window_reach::of(used.past, used.future);
        if (prefers_windows(reach, length, shape))
          return std::make_unique<float_window_method<T>>(state_, length, reach);
      }
      return block_or_long<float_block_method<T, limits::small_transforms>, float_long_method<T>>(length, shape);
    }
  }

  /// Null for a long row, where the tiles leave its kernels out.
  template <class Block, class Long, class Shape>
  std::unique_ptr<method<T>> block_or_long(int length, const Shape& shape) const {
    if (!shape.is_long()) return std::make_unique<Block>(state_, length, shape);
    if constexpr (limits::long_rows) return std::make_unique<Long>(state_, length, shape);
    return nullptr;
  }

  /// Each has a transform of at most half the next one's points, so that together they hold less than the longest.
  std::vector<index_t> halved_lengths() const {
    std::vector<index_t> lengths;
    for (int room = points_for(static_cast<int>(problem.max_length)) / 2, length = room;
         length > limits::direct_taps && !is_direct(length);) {
      const int points = points_for(length);
      if (points > room) {
        length -= ceil_div(length, 16);
      } else {
        lengths.push_back(least<index_t>(points, problem.max_length));
        length = room = points / 2;
      }
    }
    return lengths;
  }

  status make_plans(std::vector<index_t> lengths) {
    lengths.push_back(problem.max_length);
    // The shortest rows meet so few taps of any filter that they are always convolved directly.
    int direct_length = static_cast<int>(least<index_t>(limits::direct_taps, problem.max_length));
    while (direct_length > 0 && !is_direct(direct_length)) --direct_length;
    if (direct_length > 0) lengths.push_back(direct_length);
    std::sort(lengths.begin(), lengths.end());
    for (const index_t length : lengths) {
      plan next{static_cast<int>(length), method_for(static_cast<int>(length))};
      if (!next.how) {
        return fail(errc::unsupported, "a length of %lld does not fit a block, and the tiles turn long_rows off",
                    length);
      }
      const auto cost_of = [](const plan& each) { return std::pair{each.how->points(), each.how->suits_any_length()}; };
      if (!plans_.empty() && cost_of(plans_.back()) == cost_of(next)) plans_.pop_back();
      plans_.push_back(std::move(next));
    }
    for (const plan& each : plans_) TILEWELD_TRY(each.how->load());
    return {};
  }

  const plan& plan_for(index_t length) const {
    return *std::find_if(plans_.begin(), plans_.end() - 1, [&](const plan& each) { return each.length >= length; });
  }

  shared_state<T> state_{problem, device};  // the methods refer to it, so an engine stays where it is made
  copier<T> copier_;
  precision mode_ = precision::fp32;
  std::vector<plan> plans_;  // by length
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
