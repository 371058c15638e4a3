// The checks of the training calls of one block and of a stack, shared with the reference.
#pragma once

#include <tileweld/dilated_conv/backward/plan.cuh>
#include <tileweld/dilated_conv/backward/types.cuh>
#include <tileweld/dilated_conv/stack/problem.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

inline constexpr index_t max_rows = index_t{1} << 29;
inline constexpr index_t max_window = index_t{1} << 26;  // taps x channels: one side of a GEMM

inline void training_fields(field_list& list, const dilated_conv::problem& block, const running_statistics& running,
                            index_t batch, index_t length) {
  if (list.failed()) return;
  list.size("the number of steps in the batch, with their padding,",
            batch * phase_order(block.shape, length + block.shape.growth()).sample_rows(), 0, max_rows);
  list.size("taps times input channels", index_t{block.shape.taps} * block.shape.inputs, 1, max_window);
  list.require(block.layer.batch_statistics || (!running.mean.present() && !running.variance.present()),
               "running has a mean or a variance; expected neither without batch_statistics");
  list.require(running.momentum >= 0 && running.momentum <= 1, "running.momentum is %g; expected 0 to 1",
               running.momentum);
  list.optional_output("running.mean", running.mean, {block.shape.inputs});
  list.optional_output("running.variance", running.variance, {block.shape.inputs});
}

inline void gradient_fields(field_list& list, const layer_shape& shape, const dilated_conv_gradients& gradients) {
  training::norm_fields(list, "d_weights.norm", gradients.norm, shape.inputs);
  list.optional_output("d_weights.weight", gradients.weight, {shape.outputs, shape.inputs, shape.taps});
  list.optional_output("d_weights.bias", gradients.bias, {shape.outputs});
  training::norm_fields(list, "d_weights.norm_after", gradients.norm_after, shape.outputs);
}

inline void refuse_if(field_list& check, bool is_set, const char* name) {
  if (is_set) check.refuse(errc::unsupported, "%s is set; it has no backward pass", name);
}

inline void check_features(field_list& check, const dilated_conv_layer& layer) {
  refuse_if(check, layer.stride > 1, "stride");
  refuse_if(check, layer.upsample > 1, "upsample");
  refuse_if(check, layer.gate, "gate");
}

struct problem : dilated_conv::problem {
  using dilated_conv::problem::fields;

  static result<problem> of(const dilated_conv_weights& weights, const dilated_conv_options& options) {
    field_list check;
    check_features(check, options);
    TILEWELD_TRY(check.verdict());
    return training::extended<problem>(dilated_conv::problem::of(weights, options));
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_training_args<T>& args) const {
    refuse_if(list, args.sample_bias.present(), "sample_bias");
    dilated_conv::problem::fields<T>(list, args);
    training_fields(list, *this, args.running, args.x.extent(0), args.x.extent(2));
  }

  void fields(field_list& list, const dilated_conv_gradients& gradients) const {
    gradient_fields(list, shape, gradients);
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_backward_args<T>& back) const {
    const index_t batch = back.forward.x.extent(0);
    const index_t length = back.forward.x.extent(2);
    list.input("d_y", back.d_y, {batch, shape.outputs, length + shape.growth()});
    list.optional_output("d_x", back.d_x, {batch, shape.inputs, length}, {"d_residual"});
    training::gradient_field(list, "d_residual", back.d_residual, back.forward.residual,
                             {batch, shape.outputs, back.forward.residual.extent(2)}, {"d_x"});
  }

  /// A batch without outputs still has statistics.
  template <class T>
  bool is_empty(const dilated_conv_training_args<T>& args) const {
    return dilated_conv::problem::is_empty<T>(args) && (args.x.size() == 0 || !layer.batch_statistics);
  }
};

struct stack_problem : stack::problem {
  using stack::problem::fields;

  static result<stack_problem> of(const std::vector<dilated_conv_stage>& given,
                                  const dilated_conv_stack_options& options) {
    field_list check;
    for (std::size_t i = 0; i < given.size(); ++i) {
      check.enter("stage", static_cast<index_t>(i));
      check_features(check, given[i]);
      refuse_if(check, given[i].sample_bias != stack::none, "sample_bias");
      refuse_if(check, given[i].addend != stack::none, "addend");
      refuse_if(check, given[i].scale != 1, "scale");
    }
    TILEWELD_TRY(check.verdict());
    return training::extended<stack_problem>(stack::problem::of(given, options));
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_stack_training_args<T>& args) const {
    stack::problem::fields<T>(list, args);
    training::entries_or_none(list, "running", args.running, stages.size());
    for (std::size_t i = 0; i < stages.size() && !list.failed(); ++i) {
      list.enter("stage", static_cast<index_t>(i));
      training_fields(list, stages[i], training::entry_or_empty(args.running, i), args.x.extent(0),
                      args.x.extent(2) + growth(stages[i].input));
    }
    list.leave();
  }

  void fields(field_list& list, const std::vector<dilated_conv_gradients>& gradients) const {
    training::entries_or_none(list, "d_weights", gradients, stages.size());
    for (std::size_t i = 0; i < gradients.size() && !list.failed(); ++i) {
      list.enter("stage", static_cast<index_t>(i));
      gradient_fields(list, stages[i].shape, gradients[i]);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_stack_backward_args<T>& back) const {
    const view<const T, 3>& x = back.forward.x;
    std::size_t outputs = 0;
    for (const stack::wired_stage& stage : stages) {
      if (stage.given.output == stack::none) continue;
      const auto output = static_cast<std::size_t>(stage.given.output);
      outputs = greatest(outputs, output + 1);
      if (output >= back.d_outputs.size()) continue;
      list.optional_input({"d_outputs", stage.given.output}, back.d_outputs[output],
                          {x.extent(0), stage.shape.outputs, x.extent(2) + stage.growth});
    }
    list.entries("d_outputs", back.d_outputs.size(), outputs);
    list.optional_output("d_x", back.d_x, {x.extent(0), x.extent(1), x.extent(2)});
  }
};

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
