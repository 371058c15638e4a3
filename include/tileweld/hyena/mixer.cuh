// The part between the projections, behind its argument checks: FFT convolutions with the gates fused into them.
#pragma once

#include <tileweld/fft_conv/engine.cuh>
#include <tileweld/hyena/generate.cuh>
#include <tileweld/hyena/pack.cuh>

#include <functional>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

/// The gates that a convolution applies as it stores.
inline constexpr std::size_t fused_post_gates = 2;

/// Multiplies y by a gate that the convolution had no room for.
template <class T>
__global__ void apply_gate_portable(const view<T, 3> y, const fft::operand<T> gate) {
  using real = sum_t<T>;
  const fft::short_filter<real>& filter = gate.filter;
  const index_t length = y.extent(2);
  for_each_index(y.size(), [&](index_t i) {
    const auto row = static_cast<unsigned>(i / length);
    const unsigned sample = row / static_cast<unsigned>(y.extent(1));
    const unsigned channel = row % static_cast<unsigned>(y.extent(1));
    const index_t t = i - row * length;
    const auto read = [&](index_t at) { return convert<real>(gate.data(sample, channel, at)); };
    real factor = filter.taps == nullptr ? read(t) : filter.bias[channel];
    for (int k = 0; k < filter.size; ++k) {
      const index_t at = t + k - filter.left;
      if (at >= 0 && at < length) factor += filter.taps[index_t{filter.size} * channel + k] * read(at);
    }
    T& out = y(sample, channel, t);
    out = convert<T>(convert<real>(out) * factor);
  });
}

/// A mixer's streams, each with the short filter that is still to be applied to it. One gate is missing where
/// the in-projection has already multiplied by it: the second in the base form, the last in the causal form.
template <class T>
struct mixer_call {
  fft::operand<T> value;
  std::vector<fft::operand<T>> gates;
  view<T, 3> y;
};

/// Is shown each long filter's taps, which last for the work that it enqueues.
using taps_reader = std::function<status(const fft_conv_weights&)>;

template <class T, class Tiles>
class mixer_core {
  using real = sum_t<T>;
  using long_convolution = fft::engine<T, Tiles>;

  static_assert(std::is_same_v<Tiles, automatic_tiles> || std::is_base_of_v<hyena_tiles, Tiles>,
                "Tiles must be automatic_tiles or derive from hyena_tiles");

 public:
  mixer_core(sizes size, const device_facts& device) : size_(std::move(size)), device_(device) {}

  const sizes& size() const { return size_; }
  const device_facts& device() const { return device_; }

  status initialize(const hyena_mixer_weights& weights, const hyena_options& options, cudaStream_t stream,
                    const taps_reader& reader = {}) {
    TILEWELD_TRY(prepare_kernel(generate_taps_portable<real>, device_));
    TILEWELD_TRY(prepare_kernel(repeat_rows_kernel<real>, device_));
    TILEWELD_TRY(prepare_kernel(apply_gate_, device_));
    result<buffer> memory = buffer::allocate(carve(nullptr), options.allocator, stream);
    TILEWELD_TRY(memory);
    memory_ = *std::move(memory);
    carve(memory_.data());
    TILEWELD_TRY(pack_short_filters(weights, stream));

    fft_conv_options convolution;
    static_cast<common_options&>(convolution) = options;
    convolution.max_length = options.max_length;
    convolution.channels = size_.channels;
    convolution.lengths = options.lengths;
    convolution.use_cufft = options.use_cufft;
    // The errors of transforms in fp16 add up along a chain of them. Three exceed every bound but bfloat16's.
    if (weights.long_filters.size() > 1 && !std::is_same_v<T, __nv_bfloat16>) convolution.precision = precision::fp32;
    for (const hyena_filter& filter : weights.long_filters) {
      const result<fft_conv_weights> taps = make_taps(filter, stream);
      TILEWELD_TRY(taps);
      if (reader) TILEWELD_TRY(reader(*taps));
      result<long_convolution> engine = long_convolution::create(*taps, convolution, stream);
      TILEWELD_TRY(engine);
      engines_.push_back(*std::move(engine));
    }
    return {};
  }

  status set_weights(const hyena_mixer_weights& weights, cudaStream_t stream, const taps_reader& reader = {}) {
    TILEWELD_TRY(pack_short_filters(weights, stream));
    for (std::size_t i = 0; i < engines_.size(); ++i) {
      const result<fft_conv_weights> taps = make_taps(weights.long_filters[i], stream);
      TILEWELD_TRY(taps);
      if (reader) TILEWELD_TRY(reader(*taps));
      TILEWELD_TRY(engines_[i].set_weights(*taps, stream));
    }
    return {};
  }

  std::size_t workspace_bytes(index_t batch, index_t length) const {
    arena workspace;
    carve_between(workspace, batch, length, 0);
    std::size_t most = 0;
    for (const auto& engine : engines_) most = greatest(most, engine.workspace_bytes(batch, length));
    return workspace.bytes() + most;
  }

  std::size_t workspace_bytes(const hyena_mixer_args<T>& args) const {
    return workspace_bytes(args.value.extent(0), args.value.extent(2));
  }

  /// Of one of an in-projection's streams.
  const packed_layer<real>& short_filter_of(index_t stream) const {
    if (stream == size_.value_stream()) return value_filter_;
    return gate_filters_[static_cast<std::size_t>(stream - size_.gate_stream(0))];
  }

  mixer_call<T> with_filters(const hyena_mixer_args<T>& args) const {
    mixer_call<T> call{filtered(args.value, value_filter_), {}, args.y};
    for (std::size_t i = 0; i < args.gates.size(); ++i) call.gates.push_back(filtered(args.gates[i], gate_filters_[i]));
    return call;
  }

  status run(const hyena_mixer_args<T>& args, void* memory, cudaStream_t stream) const {
    return run(with_filters(args), memory, stream);
  }
  description describe(const hyena_mixer_args<T>& args) const { return describe(with_filters(args)); }

  status run(const mixer_call<T>& args, void* memory, cudaStream_t stream) const {
    arena workspace(memory);
    const view<T, 3> between = carve_between(workspace, args.y.extent(0), args.y.extent(2), args.y.stride(0));
    void* scratch = workspace.take<char>(0);
    for (std::size_t i = 0; i < engines_.size(); ++i) {
      TILEWELD_TRY(engines_[i].run(call_for(i, args, between), scratch, stream));
    }
    for (std::size_t i = fused_post_gates; size_.form == hyena_form::base && i < args.gates.size(); ++i) {
      TILEWELD_TRY(
          launch(apply_gate_, elementwise_shape(args.y.size(), device_), device_, stream, args.y, args.gates[i]));
    }
    return {};
  }

  description describe(const mixer_call<T>& args) const {
    arena workspace;
    const view<T, 3> between = carve_between(workspace, args.y.extent(0), args.y.extent(2), args.y.stride(0));
    description account;
    for (std::size_t i = 0; i < engines_.size(); ++i) {
      const description part = engines_[i].describe(call_for(i, args, between));
      account.path = part.path;
      account.kernel += (i == 0 ? "" : ", ") + part.kernel;
      if (account.note.empty()) account.note = part.note;
    }
    if (size_.form == hyena_form::base && args.gates.size() > fused_post_gates) account.kernel += ", further gates";
    return account;
  }

  std::size_t held_bytes() const {
    std::size_t bytes = memory_.bytes();
    for (const auto& engine : engines_) bytes += engine.held_bytes();
    return bytes;
  }

 private:
  std::size_t carve(void* base) {
    arena memory(base);
    value_filter_.carve(memory, size_.channels, size_.value_filter.taps, size_.value_filter.taps);
    gate_filters_.resize(size_.gate_filters.size());
    for (std::size_t i = 0; i < gate_filters_.size(); ++i) {
      gate_filters_[i].carve(memory, size_.channels, size_.gate_filters[i].taps, size_.gate_filters[i].taps);
    }
    index_t groups = 0;
    for (const filter_size& filter : size_.long_filters)
      groups = greatest(groups, filter.generated ? filter.groups : 0);
    generated_ = memory.take<real>(groups * size_.max_length);
    return memory.bytes();
  }

  /// Where a chain of convolutions keeps every other result. Gapless samples are matched, to keep the rows' alignment.
  view<T, 3> carve_between(arena& workspace, index_t batch, index_t length, index_t sample_stride) const {
    if (engines_.size() == 1) return {};
    return carve_streams<T>(workspace, batch, size_.channels, length, sample_stride == length);
  }

  status pack_short_filters(const hyena_mixer_weights& weights, cudaStream_t stream) const {
    for (std::size_t i = 0; i < gate_filters_.size(); ++i) {
      TILEWELD_TRY(
          gate_filters_[i].pack(weights.gate_filters[i].weight, weights.gate_filters[i].bias, device_, stream));
    }
    return value_filter_.pack(weights.value_filter.weight, weights.value_filter.bias, device_, stream);
  }

  /// Generated taps last until the next call.
  result<fft_conv_weights> make_taps(const hyena_filter& filter, cudaStream_t stream) const {
    if (const auto* given = std::get_if<any_view<2>>(&filter.taps)) return fft_conv_weights{*given, filter.skip};
    const view<real, 2> taps(generated_, filter_size_of(filter, size_.max_length).groups, size_.max_length);
    TILEWELD_TRY(generate_taps(filter, taps, device_, stream));
    return fft_conv_weights{taps, filter.skip};
  }

  fft::operand<T> filtered(const view<const T, 3>& data, const packed_layer<real>& filter) const {
    const index_t taps = filter.weight.extent(1);
    if (taps == 0) return {data, {}};
    return {
        data,
        {filter.weight.data(), filter.bias.data(), static_cast<int>(taps), static_cast<int>(size_.left_taps(taps))}};
  }

  /// The results of a chain alternate between y and `between`, and the last is in y.
  fft::call<T> call_for(std::size_t step, const mixer_call<T>& args, const view<T, 3>& between) const {
    const std::size_t steps_left = engines_.size() - 1 - step;
    fft::call<T> call;
    call.y = steps_left % 2 == 0 ? args.y : between;
    call.value = args.value;
    if (step > 0) call.value = {steps_left % 2 == 0 ? between : args.y, {}};
    if (steps_left == 0) call.post_gate = args.gates[0];
    if (steps_left + 1 < args.gates.size()) {
      (size_.form == hyena_form::base ? call.second_post_gate : call.pre_gate) = args.gates[steps_left + 1];
    }
    return call;
  }

  sizes size_;
  device_facts device_;
  void (*apply_gate_)(view<T, 3>, fft::operand<T>) = apply_gate_portable<T>;
  buffer memory_;
  packed_layer<real> value_filter_;
  std::vector<packed_layer<real>> gate_filters_;
  real* generated_ = nullptr;  // the taps of one generated filter, on their way into its spectra
  std::vector<long_convolution> engines_;
};

}  // namespace detail::hyenas
TILEWELD_END_NAMESPACE
