// A stack's stages, checked and connected: what each reads, and which buffer of the workspace keeps its result.
#pragma once

#include <tileweld/dilated_conv/problem.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

inline constexpr int none = dilated_conv_stage::none;
inline constexpr int stack_input = dilated_conv_stage::stack_input;

struct wired_stage {
  dilated_conv_stage given;  // its weights may have been freed
  layer_shape shape;
  int input = stack_input;  // as given, with `previous` resolved
  int residual = none;
  index_t growth = 0;  // the result's length less that of the stack's input
  int last_reader = none;
  int slot = none;  // where the result is kept, if it has a reader
};

struct wiring {
  std::vector<wired_stage> stages;
  std::vector<int> first_writers;  // a stage for each output
  int inputs = 0;                  // the channels of the stack's input
  int slots = 0;

  int count() const { return static_cast<int>(stages.size()); }
  const wired_stage& operator[](int stage) const { return stages[static_cast<std::size_t>(stage)]; }
  int channels(int source) const { return source == stack_input ? inputs : (*this)[source].shape.outputs; }
  index_t growth(int source) const { return source == stack_input ? 0 : (*this)[source].growth; }
};

/// Checks the next stage against the earlier ones, and appends it.
inline status connect(checker& check, wiring& wired, const dilated_conv_stage& given) {
  const int index = wired.count();
  const result<layer_shape> shape = check_layer(check, given.weights, given);
  TILEWELD_TRY(shape);
  if (index == 0) wired.inputs = shape->inputs;

  const int previous = index == 0 ? stack_input : index - 1;
  const auto resolve = [&](int source) { return source == dilated_conv_stage::previous ? previous : source; };
  const auto exists = [&](int source) { return source == stack_input || (source >= 0 && source < index); };
  wired_stage stage{given, *shape, resolve(given.input), resolve(given.residual)};
  check.require(exists(stage.input), "input is %d; expected an earlier stage, previous or stack_input", given.input);
  check.require(exists(stage.residual) || stage.residual == none,
                "residual is %d; expected an earlier stage, previous, stack_input or none", given.residual);
  check.require(given.output >= none, "output is %d; expected an index or none", given.output);
  check.require(std::isfinite(given.output_scale), "output_scale is %g; expected a finite number", given.output_scale);
  check.require(given.output != none || (given.output_scale == 1 && !given.accumulate),
                "output_scale or accumulate is set; expected neither without an output");
  TILEWELD_TRY(check.verdict());

  stage.growth = wired.growth(stage.input) + shape->growth();
  check.require(wired.channels(stage.input) == shape->inputs, "weight takes %d channels; its input has %d",
                shape->inputs, wired.channels(stage.input));
  if (stage.residual != none) {
    check.require(wired.channels(stage.residual) == shape->outputs, "residual has %d channels; expected %d",
                  wired.channels(stage.residual), shape->outputs);
    check.require(wired.growth(stage.residual) >= stage.growth, "residual is %lld steps shorter than the result",
                  stage.growth - wired.growth(stage.residual));
  }
  for (const int source : {stage.input, stage.residual}) {
    if (source >= 0) wired.stages[static_cast<std::size_t>(source)].last_reader = index;
  }
  wired.stages.push_back(stage);
  return check.verdict();
}

inline status connect_outputs(checker& check, wiring& wired) {
  for (int index = 0; index < wired.count(); ++index) {
    const wired_stage& stage = wired[index];
    const int output = stage.given.output;
    check.enter("stage", index);
    check.require(output != none || stage.last_reader != none, "no stage reads its result; expected an output");
    check.require(output < wired.count(), "output is %d; expected outputs numbered from 0 without gaps", output);
    TILEWELD_TRY(check.verdict());
    if (output == none) continue;
    wired.first_writers.resize(greatest(wired.first_writers.size(), static_cast<std::size_t>(output) + 1), none);
    int& first = wired.first_writers[static_cast<std::size_t>(output)];
    if (first == none) first = index;
    check.require(first == index || stage.given.accumulate, "overwrites stage %d's output; expected accumulate", first);
    check.require(wired.channels(first) == stage.shape.outputs && wired.growth(first) == stage.growth,
                  "shares output %d with stage %d; expected the same channels and length", output, first);
  }
  check.leave();
  for (std::size_t output = 0; output < wired.first_writers.size(); ++output) {
    check.require(wired.first_writers[output] != none,
                  "no stage writes output %zu; expected outputs numbered from 0 without gaps", output);
  }
  return check.verdict();
}

/// A result takes the place of its residual where that is read for the last time, and otherwise the first free slot.
inline void assign_slots(wiring& wired) {
  std::vector<int> busy_until;  // the last reader of what each slot holds
  for (int index = 0; index < wired.count(); ++index) {
    wired_stage& stage = wired.stages[static_cast<std::size_t>(index)];
    if (stage.last_reader == none) continue;
    if (stage.residual >= 0 && stage.residual != stage.input && wired[stage.residual].last_reader == index &&
        wired.growth(stage.residual) == stage.growth) {
      stage.slot = wired[stage.residual].slot;
    } else {
      const auto free = std::find_if(busy_until.begin(), busy_until.end(), [&](int reader) { return reader < index; });
      stage.slot = static_cast<int>(free - busy_until.begin());
      if (free == busy_until.end()) busy_until.push_back(none);
    }
    busy_until[static_cast<std::size_t>(stage.slot)] = stage.last_reader;
  }
  wired.slots = static_cast<int>(busy_until.size());
}

inline result<wiring> wire(checker& check, const std::vector<dilated_conv_stage>& stages) {
  check.require(!stages.empty(), "stages is empty; expected at least one");
  wiring wired;
  for (const dilated_conv_stage& stage : stages) {
    check.enter("stage", wired.count());
    TILEWELD_TRY(connect(check, wired, stage));
  }
  TILEWELD_TRY(connect_outputs(check, wired));
  assign_slots(wired);
  return wired;
}

inline bool same_but_for_weights(const dilated_conv_stage& a, const dilated_conv_stage& b) {
  const auto same = [](const activation& f, const activation& g) {
    return f.kind == g.kind && f.negative_slope == g.negative_slope;
  };
  return a.dilation == b.dilation && a.padding == b.padding && a.pad_left == b.pad_left && a.pad_right == b.pad_right &&
         same(a.before, b.before) && same(a.after, b.after) && same(a.last, b.last) && a.epsilon == b.epsilon &&
         a.batch_statistics == b.batch_statistics && a.input == b.input && a.residual == b.residual &&
         a.output == b.output && a.output_scale == b.output_scale && a.accumulate == b.accumulate;
}

inline status check_new_weights(checker& check, const wiring& wired, const std::vector<dilated_conv_stage>& stages) {
  check.require(stages.size() == wired.stages.size(), "stages has %zu entries; expected %d", stages.size(),
                wired.count());
  TILEWELD_TRY(check.verdict());
  for (int index = 0; index < wired.count(); ++index) {
    const dilated_conv_stage& stage = stages[static_cast<std::size_t>(index)];
    check.enter("stage", index);
    check.require(same_but_for_weights(stage, wired[index].given), "differs from create's in more than its weights");
    check_weights(check, stage.weights, stage, wired[index].shape);
  }
  check.leave();
  return check.verdict();
}

/// That every stage can take an input of this batch and length.
inline status check_extents(checker& check, const wiring& wired, index_t batch, index_t input_length) {
  check.require(batch >= 0 && input_length >= 0 && input_length <= max_padded_length,
                "x has a batch of %lld and length %lld; expected a length from 0 to %lld", batch, input_length,
                max_padded_length);
  TILEWELD_TRY(check.verdict());
  for (int index = 0; index < wired.count(); ++index) {
    const wired_stage& stage = wired[index];
    const index_t length = input_length + wired.growth(stage.input);
    check.enter("stage", index);
    check_length(check, "the input", length, stage.shape);
    check.require(
        static_cast<double>(batch) * stage.shape.outputs * static_cast<double>(length + stage.shape.growth()) <=
            static_cast<double>(footprint::max_elements),
        "the result has more than 2^40 elements");
  }
  check.leave();
  return check.verdict();
}

template <class T>
status check_call(checker& check, const wiring& wired, const dilated_conv_stack_args<T>& args) {
  TILEWELD_TRY(check_input(check, args.x, args.lengths, wired.inputs));
  const index_t batch = args.x.extent(0);
  TILEWELD_TRY(check_extents(check, wired, batch, args.x.extent(2)));
  check.require(args.outputs.size() == wired.first_writers.size(), "outputs has %zu entries; expected %zu",
                args.outputs.size(), wired.first_writers.size());
  TILEWELD_TRY(check.verdict());
  for (std::size_t output = 0; output < args.outputs.size(); ++output) {
    const int writer = wired.first_writers[output];
    check.output(("outputs[" + std::to_string(output) + ']').c_str(), args.outputs[output],
                 {batch, wired.channels(writer), args.x.extent(2) + wired.growth(writer)});
  }
  return check.verdict();
}

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
