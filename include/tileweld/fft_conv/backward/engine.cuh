// The FFT convolution in training. A long filter goes through spectral.cuh. A short one takes the direct kernel, once
// as it is and once reversed, so that its gradients stay within its reach too.
#pragma once

#include <tileweld/fft_conv/backward/correlator.cuh>
#include <tileweld/fft_conv/backward/spectral.cuh>
#include <tileweld/fft_conv/launchers/direct.cuh>

#include <algorithm>
#include <optional>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using real = sum_t<T>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const fft_conv_options& options, cudaStream_t /*stream*/) {
    TILEWELD_TRY(load_kernels(device, transfer, state_.reverse_filter, correlator_, multiplier_));
    keeps_ = options.keep == keep::activations;
    const auto longest = static_cast<int>(problem.max_length);
    if (const used_taps used(problem, longest); used.count() <= max_direct_taps) {
      sizes reversed = problem;
      reversed.lead = problem.taps - 1 - problem.lead;
      TILEWELD_TRY(direct_.emplace(state_, used).load());
      return reversed_.emplace(state_, used_taps(reversed, longest)).load();
    }
    std::vector<index_t> lengths = options.lengths;
    lengths.push_back(longest);
    std::sort(lengths.begin(), lengths.end());
    for (const index_t length : lengths) {
      spectral_filter<T> next(problem, static_cast<int>(length), device);
      if (!spectral_.empty() && spectral_.back().points() == next.points()) spectral_.pop_back();
      TILEWELD_TRY(spectral_.emplace_back(std::move(next)).load(device));
    }
    return {};
  }

  void carve(arena& places) {
    if (problem.has_skip) state_.skip = places.take<real>(problem.channels);
    if (direct_ && reversed_) direct_->carve(places), reversed_->carve(places);
    for (spectral_filter<T>& each : spectral_) each.carve(places);
  }

  status pack(const fft_conv_weights& weights, cudaStream_t stream) {
    if (problem.has_skip) TILEWELD_TRY(state_.reverse(state_.skip, weights.skip.broadcast(1), 0, 1, stream));
    for (const spectral_filter<T>& each : spectral_) TILEWELD_TRY(each.pack(weights.filter, transfer, stream));
    if (!direct_ || !reversed_) return {};
    TILEWELD_TRY(direct_->pack(weights.filter, stream));
    return reversed_->pack(weights.filter.flipped(1), stream);
  }

  struct room {
    saved_rows<T> saved;
    void* workspace;
  };

  room carve_call(training::call_memory& places, const fft_conv_args<T>& args) const {
    const index_t batch = args.u.extent(0);
    const index_t length = args.u.extent(2);
    return {take_saved(places.saved, batch, length, args.post_gate.present(), !args.lengths.present()),
            places.workspace.take<char>(static_cast<index_t>(workspace_bytes(batch, length)))};
  }

  status forward(const fft_conv_args<T>& args, const room& at, cudaStream_t stream) const {
    return forward(call_of(args), at.saved, at.workspace, stream);
  }

  status backward(const fft_conv_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    return backward(
        {call_of(back.forward), back.d_y, back.d_u, back.d_pre_gate, back.d_post_gate, back.d_weights, back.accumulate},
        at.saved, at.workspace, stream);
  }

  /// `may_remake` a spectrum takes inputs without short filters or `lengths`. Addresses and strides have no say.
  saved_rows<T> take_saved(arena& places, index_t batch, index_t length, bool has_post_gate, bool may_remake) const {
    if (!keeps_ || direct_) return {};
    const index_t rows = batch * problem.channels;
    const spectral_filter<T>& spectral = spectral_for(length);
    saved_rows<T> saved;
    if (!may_remake || !spectral.can_hold(length))
      saved.spectra = places.take<basic_complex<real>>(rows * spectral.points());
    if (has_post_gate) saved.ungated = {places.take<T>(rows * length), batch, problem.channels, length};
    return saved;
  }

  std::size_t workspace_bytes(index_t batch, index_t length) const {
    const std::size_t sums = training::bytes_of([&](arena& places) { take_sums(places); });
    return direct_ ? sums : greatest(sums, spectral_for(length).workspace_bytes(batch));
  }

  status forward(const call<T>& x, const saved_rows<T>& saved, void* workspace, cudaStream_t stream) const {
    return direct_ ? direct_->run(x, nullptr, stream)
                   : spectral_for(x.length()).forward(x, state_.skip, saved, workspace, stream);
  }

  status backward(gradient_call<T> back, const saved_rows<T>& saved, void* workspace, cudaStream_t stream) const {
    const index_t length = back.d_y.extent(2);
    const used_taps used(problem, static_cast<int>(length));
    const any_mutable_view<2>& d_filter = back.d_weights.filter;
    if (d_filter.present() && !back.accumulate) {  // the taps that join no two positions
      const index_t end = used.first + used.count();
      training::transfers zeros(transfer, stream);
      zeros.copy(d_filter.slice(1, 0, used.first), any_view<2>());
      zeros.copy(d_filter.slice(1, end, problem.taps - end), any_view<2>());
      TILEWELD_TRY(zeros.launch());
    }
    arena places(workspace);
    real* sums = take_sums(places);
    const auto correlate = [&](const any_mutable_view<2>& taps, index_t lead) {
      return correlator_.run(back.of_d_v(), back.of_w(), {taps, lead, back.accumulate}, sums, transfer, stream);
    };
    // A channel with a long filter of its own gets its skip's gradient as that of the present tap.
    if (back.d_weights.skip.present() && (direct_ || !d_filter.present() || problem.groups < problem.channels))
      TILEWELD_TRY(correlate(std::exchange(back.d_weights.skip, {}).broadcast(1), 0));
    back.ungated = saved.ungated;
    if (saved.ungated.present() && !spectral_filter<T>::multiplies_on_the_way(back)) {
      TILEWELD_TRY(multiplier_.run(back.from_ungated(), stream));
      back.d_post_gate = {};
    }
    if (!direct_ || !reversed_)
      return spectral_for(length).backward(back, state_.skip, saved.spectra, workspace, transfer, stream);

    if (back.d_post_gate.present()) TILEWELD_TRY(direct_->run(back.of_w(), nullptr, stream));
    if (back.d_value.present()) TILEWELD_TRY(reversed_->run(back.to_d_value(), nullptr, stream));
    if (back.d_pre_gate.present()) TILEWELD_TRY(reversed_->run(back.to_d_pre_gate(), nullptr, stream));
    return d_filter.present() ? correlate(d_filter.slice(1, used.first, used.count()), used.future) : status();
  }

 private:
  real* take_sums(arena& places) const {
    const used_taps used(problem, static_cast<int>(problem.max_length));
    return correlator_.take_room(places, problem.channels, direct_ ? used.count() : 1);
  }

  const spectral_filter<T>& spectral_for(index_t length) const {
    return *std::find_if(spectral_.begin(), spectral_.end() - 1,
                         [&](const auto& each) { return each.length() >= length; });
  }

  shared_state<T> state_{problem, device};  // the direct methods refer to it, so an engine stays where it is made
  std::optional<direct_method<T>> direct_;
  std::optional<direct_method<T>> reversed_;
  std::vector<spectral_filter<T>> spectral_;  // by length
  correlator<T> correlator_;
  multiplier<T> multiplier_;
  bool keeps_ = true;
};

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
