// One long filter of a mixer's chain, with the gates on either side of it.
//
// Modes take the scan, with or without a state. Taps take the FFT convolution, which knows no state. So a call that has
// one lays the filter's past and its new inputs end to end, convolves that, and applies the gates afterwards.
#pragma once

#include <tileweld/fft_conv/engine.cuh>
#include <tileweld/hyena/kernels/scan.cuh>
#include <tileweld/hyena/kernels/step.cuh>
#include <tileweld/hyena/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

template <class T>
class stream_launcher {
 public:
  status load(const device_facts& device) { return load_kernels(device, multiply_, keep_); }

  status multiply(stream_product<T> job, cudaStream_t stream) const {
    const auto is_across = [](const auto& tensor) {
      return std::llabs(tensor.stride(1)) < std::llabs(tensor.stride(2));
    };
    job.is_across = is_across(job.to) || is_across(job.factors[0].data);
    return multiply_.for_each(job.runs(), stream, job, job.runs());
  }

  /// `to` may be absent.
  status keep(const hyena::stream<T>& source, const view<const int, 1>& lengths, int lead, const view<sum_t<T>, 3>& to,
              cudaStream_t stream) const {
    const auto span = static_cast<int>(source.past.present() ? to.extent(2) : 1);
    return to.size() == 0 ? status() : keep_.for_each(to.size() / span, stream, source, lengths, lead, to, span);
  }

 private:
  static constexpr launch_shape overlapped{256, 0, launch_mode::overlapped};

  kernel<decltype(&multiply_streams<T>)> multiply_{multiply_streams<T>, overlapped};
  kernel<decltype(&keep_past<T>)> keep_{keep_past<T>, overlapped};
};

template <class T>
struct link_call : fft_conv::call<T> {
  bool is_stateful = false;
  view<const sum_t<T>, 3> pasts[4] = {};       // of the operands, in their order
  view<const sum_t<T>, 3> initial_state = {};  // of the long filter
  view<sum_t<T>, 3> final_state = {};
};

template <class T, class Tiles>
class link {
  using real = sum_t<T>;

 public:
  link(const sizes& mixer, const filter_size& filter, const device_facts& device, const stream_launcher<T>& streams)
      : channels_(mixer.channels), size_(filter), is_stateful_(mixer.stateful), device_(device), streams_(streams) {}

  status load(fft_conv_options options, cudaStream_t stream) {
    TILEWELD_TRY(packer_.load(device_));
    if (is_modal()) return load_kernels(device_, pack_modes_, sum_, scan_);
    if (is_stateful_ && !options.lengths.empty()) options.lengths.push_back(options.max_length);
    options.max_length += is_stateful_ ? lead() : 0;
    const fft_conv::problem problem{{channels_, size_.groups, size_.taps, 0, options.max_length, size_.has_skip}};
    auto made = load_engine<fft_conv::engine<T, Tiles>>(problem, device_, options, stream);
    TILEWELD_TRY(made);
    convolution_ = *std::move(made);
    return {};
  }

  void carve(arena& places) {
    if (convolution_) convolution_->carve(places);
    if (is_modal() || is_stateful_) own_.bias = {places.take<real>(channels_), channels_};
    if (is_modal()) {
      modes_.count = static_cast<int>(size_.modes);
      modes_.constants = places.take<real>(size_.groups * modes_.planes * modes_.padded());
      modes_.log_poles = places.take<double>(size_.groups * modes_.padded());
    } else if (is_stateful_) {
      own_.weight = {places.take<real>(size_.groups * size_.taps), size_.groups, size_.taps};
    }
  }

  /// `taps` are those of a filter that is not modal.
  status pack(const hyena_filter& filter, const any_view<2>& taps, cudaStream_t stream) {
    TILEWELD_TRY(packer_.pack(own_, taps, filter.skip, stream));
    if (convolution_) return convolution_->pack({taps, filter.skip}, stream);
    return pack_modes_.for_each(size_.groups * modes_.padded(), stream, modes_,
                                std::get<hyena_modal_filter>(filter.taps));
  }

  std::size_t workspace_bytes(index_t batch, index_t length, bool is_stateful) const {
    arena counter;
    if (!convolution_) {
      take_sums(counter);
      return counter.bytes();
    }
    if (!is_stateful) return convolution_->workspace_bytes(batch, length);
    take_rows(counter, batch, lead() + length);
    return counter.bytes() + convolution_->workspace_bytes(batch, lead() + length);
  }

  std::size_t optional_bytes(const link_call<T>& call) const {
    if (!convolution_) return fft_conv::staging_bytes(call);
    return call.is_stateful ? 0 : convolution_->optional_bytes(call);
  }

  status run(const link_call<T>& call, void* workspace, void* copies, const copier<T>& copy,
             cudaStream_t stream) const {
    if (convolution_ && !call.is_stateful) return convolution_->run(call, workspace, copies, stream);
    if (convolution_) return convolve_after_past(*convolution_, call, arena(workspace), stream);
    const auto scan_rows = [&](const fft_conv::call<T>& rows) { return scan(rows, call, arena(workspace), stream); };
    return copies == nullptr ? scan_rows(call) : fft_conv::run_staged(call, copies, copy, stream, scan_rows);
  }

  description describe(const link_call<T>& call) const {
    if (!convolution_) {
      return {path::portable, "scan of " + std::to_string(size_.modes) + " modes",
              optional_bytes(call) > 0
                  ? "rows go through copies: they are strided, or differ in their alignment to 16 bytes"
                  : ""};
    }
    if (!call.is_stateful) return convolution_->describe(call);
    arena counter;
    const auto rows = take_rows(counter, call.y.extent(0), call.length() + (call.initial_state.present() ? lead() : 0));
    description account = convolution_->describe(rows.convolution());
    account.kernel += " after the past";
    return account;
  }

  step_filter<real> for_step(index_t first_entry) const {
    return {is_modal() ? modes_.constants : own_.weight.data(),
            own_.bias.data(),
            is_modal() ? modes_.planes * modes_.padded() : size_.taps,
            modes_.padded(),
            group_channels(),
            static_cast<int>(first_entry),
            static_cast<int>(size_.state_size())};
  }

 private:
  bool is_modal() const { return size_.modes > 0; }
  int lead() const { return static_cast<int>(round_up(size_.state_size(), past_step)); }
  basic_divisor<int> group_channels() const { return basic_divisor<int>(static_cast<int>(channels_ / size_.groups)); }

  real* take_sums(arena& memory) const {
    return memory.take<real>(scan_warps(device_.multiprocessors) * modes_.padded());
  }

  /// The past and the new steps: before the convolution, and after it.
  struct joined_rows {
    view<T, 3> w;
    view<T, 3> result;

    fft_conv::call<T> convolution() const { return {{w, {}}, {}, {}, {}, result, {}}; }
  };

  joined_rows take_rows(arena& memory, index_t batch, index_t length) const {
    const index_t pitch = round_up(length, past_step);
    const auto take = [&] {
      return view(memory.take<T>(batch * channels_ * pitch), batch, channels_, pitch).slice(2, 0, length);
    };
    return {take(), take()};
  }

  status convolve_after_past(const fft_conv::engine<T, Tiles>& convolution, const link_call<T>& call, arena memory,
                             cudaStream_t stream) const {
    const int past = call.initial_state.present() ? lead() : 0;
    const joined_rows rows = take_rows(memory, call.y.extent(0), past + call.length());
    TILEWELD_TRY(streams_.multiply(
        {{{call.value, call.pasts[0]}, {call.pre_gate, call.pasts[1]}}, rows.w, call.lengths, call.initial_state, past},
        stream));
    TILEWELD_TRY(convolution.run(rows.convolution(), memory.take<char>(0), nullptr, stream));
    TILEWELD_TRY(streams_.keep({{rows.w, {}}}, call.lengths, past, call.final_state, stream));
    const fft_conv::operand<T> result{rows.result.slice(2, past, call.length()), {}};
    return streams_.multiply(
        {{{call.post_gate, call.pasts[2]}, {call.second_post_gate, call.pasts[3]}, {result}}, call.y, call.lengths},
        stream);
  }

  /// `rows` are the call's, or their copies.
  status scan(const fft_conv::call<T>& rows, const link_call<T>& call, arena memory, cudaStream_t stream) const {
    const bool is_off_vectors = fft_conv::moves_as_vectors(rows) && !fits_tma(rows.y);
    const scan_shape shape(rows.rows(), rows.length(), scan_run<real>, is_off_vectors && !call.initial_state.present(),
                           device_.multiprocessors);
    const scan_call<T> job{{{rows.value, call.pasts[0]}, {rows.pre_gate, call.pasts[1]}},
                           {{rows.post_gate, call.pasts[2]}, {rows.second_post_gate, call.pasts[3]}},
                           rows.y,
                           rows.lengths,
                           modes_,
                           own_.bias.data(),
                           group_channels(),
                           call.initial_state,
                           call.final_state,
                           shape,
                           take_sums(memory)};
    const int teams = scan_threads / shape.team;
    const launch_shape launch{scan_threads, teams * modes_.padded() * scan_team<T>::mode_bytes,
                              launch_mode::overlapped};
    TILEWELD_TRY(sum_.reshaped(launch).launch(ceil_div(rows.rows() * (shape.segments - 1), teams), stream, job));
    return scan_.reshaped(launch).launch(ceil_div(rows.rows() * shape.segments, teams), stream, job);
  }

  index_t channels_;
  filter_size size_;
  bool is_stateful_;
  device_facts device_;
  const stream_launcher<T>& streams_;
  owner<fft_conv::engine<T, Tiles>> convolution_{nullptr, nullptr};  // none for a modal filter
  packed_modes<real> modes_;
  packed_layer<real> own_;  // the taps for a single step, and the skip for that and for the scan
  layer_packer<real> packer_;
  kernel<decltype(&pack_modes<real>)> pack_modes_{pack_modes<real>};
  kernel<void (*)(scan_call<T>)> sum_{scan_modes<T, true>};
  kernel<void (*)(scan_call<T>)> scan_{scan_modes<T, false>};
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
