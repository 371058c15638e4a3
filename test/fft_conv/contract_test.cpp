#include "support/contract.hpp"

#include "fft_conv/fixture.hpp"

namespace {

using contract::stretched;

/// About the shortest rows and filter that need a workspace.
struct convolution : contract::subject<tw::fft_conv<float>> {
  static constexpr tw::index_t length = 16641;

  static tw::fft_conv_weights weights(support::device_pool& gpu) {
    return {gpu.normal<float>({1, 1100}), gpu.normal<float>({1})};
  }

  static tw::fft_conv_options options() {
    tw::fft_conv_options made;
    made.max_length = length;
    return made;
  }

  static tw::fft_conv_args<float> args(support::device_pool& gpu) {
    const auto input = [&] { return gpu.normal<float>({1, 1, length}); };
    return {input(), input(), input(), gpu.poisoned<float>({1, 1, length}), gpu.upload(std::vector<int>{9000})};
  }

  template <class Visit>
  static void each_tensor(tw::fft_conv_args<float>& call, const Visit& visit) {
    visit("u", call.u, 0), visit("pre_gate", call.pre_gate, 0), visit("post_gate", call.post_gate, 0);
    visit("y", call.y, 0), visit("lengths", call.lengths, 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::fft_conv_weights& given, const Change& change) {
    given.skip = change(given.skip);
    return "skip";
  }

  static std::vector<tw::status> past_limits(const op& conv, tw::fft_conv_args<float> call,
                                             const tw::fft_conv_weights& given) {
    tw::fft_conv_options longer;
    longer.max_length = (1 << 22) + 1;
    tw::fft_conv_options wider = options();
    wider.channels = (1 << 30) + 1;
    call.u = stretched(call.u.slice(2, 0, 1), 0, (1 << 30) + 1);
    return {conv.run(call), op::create(given, longer).error(), op::create(given, wider).error()};
  }
};

using subjects = std::tuple<convolution>;

}  // namespace

CONTRACT_CASES(subjects)
