#include "support/contract.hpp"

#include "gru/model.hpp"

namespace {

using contract::stretched;

/// Layers in both directions and in one, so that a call has several segments.
template <tw::index_t Steps>
struct stack : contract::subject<tw::gru<float>> {
  static gru_fixture::shape sizes() { return {Steps, 3, 8, 8, "bf"}; }
  static auto weights(support::device_pool& gpu) { return gru_fixture::random_layers<float>(gpu, sizes()); }
  static tw::gru_options options() { return {}; }

  static auto args(support::device_pool& gpu) {
    tw::gru_args<float> made = gru_fixture::random_args<float>(gpu, sizes());
    made.lengths = gpu.upload(std::vector<int>{5, 1, 4});
    made.resets = gru_fixture::random_resets(gpu, sizes(), 3);
    return made;
  }

  template <class Visit>
  static void each_tensor(tw::gru_args<float>& call, const Visit& visit) {
    tw::view<float, 4> y = call.y.by_direction();
    visit("x", call.x, 1), visit("y", y, 1), visit("lengths", call.lengths, 0), visit("resets", call.resets, 1);
    visit("initial_state", call.initial_state, 1), visit("final_state", call.final_state, 1);
    call.y = y;
  }

  template <class Change>
  static const char* spoil_weight(std::vector<tw::gru_layer>& layers, const Change& change) {
    layers[1].forward.w_hh = change(layers[1].forward.w_hh);
    return "layer 1: w_hh";
  }

  static std::vector<tw::status> past_limits(const op& gru, tw::gru_args<float> call,
                                             const std::vector<tw::gru_layer>& layers) {
    const tw::gru_weights& cell = layers[0].forward;
    call.x = stretched(call.x, 1, (1 << 24) + 1);
    return {gru.run(call), op::create(std::vector(1025, layers[1])).error(),
            op::create({{{cell.w_ih, stretched(cell.w_hh, 0, 3 * tw::index_t{8193}), {}, {}}, {}}}).error(),
            op::create({{{stretched(cell.w_ih, 1, (1 << 24) + 1), cell.w_hh, {}, {}}, {}}}).error()};
  }
};

using subjects = std::tuple<stack<5>, stack<1>>;

}  // namespace

CONTRACT_CASES(subjects)
