#include "support/contract.hpp"

#include "dilated_conv/model.hpp"

namespace {

using contract::stretched;

tw::dilated_conv_weights block_weights(support::device_pool& gpu) {
  tw::dilated_conv_weights made = conv_test::random_weights<float>(gpu, 8, 8, 3);
  made.norm.mean = made.norm.variance = {};
  return made;
}

/// With the batch's statistics, which need a workspace.
struct block : contract::subject<tw::dilated_conv<float>> {
  static auto weights(support::device_pool& gpu) { return block_weights(gpu); }

  static tw::dilated_conv_options options() {
    tw::dilated_conv_options made;
    made.batch_statistics = true;
    return made;
  }

  static tw::dilated_conv_args<float> args(support::device_pool& gpu) {
    return {gpu.normal<float>({2, 8, 20}),
            gpu.poisoned<float>({2, 8, 20}),
            gpu.normal<float>({2, 8, 20}),
            gpu.upload(std::vector<int>{20, 7}),
            {},
            {}};
  }

  template <class Visit>
  static void each_tensor(tw::dilated_conv_args<float>& call, const Visit& visit) {
    visit("x", call.x, 0), visit("y", call.y, 0), visit("residual", call.residual, 0),
        visit("lengths", call.lengths, 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::dilated_conv_weights& given, const Change& change) {
    given.weight = change(given.weight);
    return "weight";
  }

  static std::vector<tw::status> past_limits(const op& conv, tw::dilated_conv_args<float> call,
                                             const tw::dilated_conv_weights& given) {
    tw::dilated_conv_options sparse;
    sparse.dilation = (1 << 20) + 1;
    call.x = stretched(call.x, 2, 1 << 30);
    return {conv.run(call), op::create(given, sparse).error(),
            op::create({{}, stretched(given.weight, 0, (1 << 18) + 1), {}, {}}).error(),
            op::create({{}, stretched(given.weight, 2, (1 << 14) + 1), {}, {}}).error()};
  }
};

struct stack : contract::subject<tw::dilated_conv_stack<float>> {
  using stages = std::vector<tw::dilated_conv_stage>;

  static stages weights(support::device_pool& gpu) {
    stages made(2);
    for (tw::dilated_conv_stage& stage : made) stage.weights = block_weights(gpu);
    made[1].output = 0;
    return made;
  }

  static tw::dilated_conv_stack_options options() { return {}; }

  static tw::dilated_conv_stack_args<float> args(support::device_pool& gpu) {
    return {gpu.normal<float>({2, 8, 20}), {gpu.poisoned<float>({2, 8, 20})}, {}};
  }

  template <class Visit>
  static void each_tensor(tw::dilated_conv_stack_args<float>& call, const Visit& visit) {
    visit("x", call.x, 0), visit("outputs[0]", call.outputs[0], 0);
  }

  template <class Change>
  static const char* spoil_weight(stages& given, const Change& change) {
    given[1].weights.weight = change(given[1].weights.weight);
    return "stage 1: weight";
  }

  static std::vector<tw::status> past_limits(const op& made, tw::dilated_conv_stack_args<float> call, stages given) {
    call.x = stretched(call.x, 2, 1 << 30);
    given[1].dilation = (1 << 20) + 1;
    return {made.run(call), op::create(given).error()};
  }
};

using subjects = std::tuple<block, stack>;

}  // namespace

CONTRACT_CASES(subjects)
