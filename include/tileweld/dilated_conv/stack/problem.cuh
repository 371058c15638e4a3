// A stack's stages, checked and connected: what each reads, and which buffer of the workspace keeps its result.
#pragma once

#include <tileweld/dilated_conv/problem.cuh>

#include <algorithm>
#include <set>
#include <utility>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

inline constexpr int none = dilated_conv_stage::none;
inline constexpr int stack_input = dilated_conv_stage::stack_input;

struct wired_stage : dilated_conv::problem {
  dilated_conv_stage given;  // its weights may have been freed
  int input = stack_input;   // as given, with `previous` resolved
  int residual = none;
  index_t growth = 0;  // the result's length less that of the stack's input
  int last_reader = none;
  int slot = none;  // where the result is kept, if it has a reader
};

/// A buffer of the workspace, which results take in turn.
struct slot {
  int last_reader = none;
  std::set<std::pair<int, index_t>> results;  // the channels and the growth of each

  index_t elements(index_t batch, index_t input_length) const {
    index_t most = 0;
    for (const auto& [channels, growth] : results) most = greatest(most, batch * (input_length + growth) * channels);
    return most;
  }
};

inline bool same_but_for_weights(const dilated_conv_stage& a, const dilated_conv_stage& b) {
  const auto same = [](const activation& f, const activation& g) {
    return f.kind == g.kind && f.negative_slope == g.negative_slope;
  };
  return a.dilation == b.dilation && a.padding == b.padding && a.pad_left == b.pad_left && a.pad_right == b.pad_right &&
         same(a.before, b.before) && same(a.after, b.after) && same(a.last, b.last) && a.epsilon == b.epsilon &&
         a.batch_statistics == b.batch_statistics && a.input == b.input && a.residual == b.residual &&
         a.output == b.output && a.output_scale == b.output_scale && a.accumulate == b.accumulate;
}

class problem {
 public:
  std::vector<wired_stage> stages;
  std::vector<slot> slots;

  int count() const { return static_cast<int>(stages.size()); }
  const wired_stage& at(int stage) const { return stages[static_cast<std::size_t>(stage)]; }
  index_t growth(int source) const { return source == stack_input ? 0 : at(source).growth; }

  static result<problem> of(const std::vector<dilated_conv_stage>& given,
                            const dilated_conv_stack_options& /*options*/) {
    if (given.empty()) return status(errc::invalid_argument, "stages is empty; expected at least one");
    problem wired;
    for (const dilated_conv_stage& stage : given) TILEWELD_TRY(wired.connect(stage));
    TILEWELD_TRY(wired.connect_outputs());
    wired.assign_slots();
    return wired;
  }

  void fields(field_list& list, const std::vector<dilated_conv_stage>& given) const {
    list.entries("stages", given.size(), stages.size());
    for (std::size_t i = 0; i < given.size() && !list.failed(); ++i) {
      list.enter("stage", static_cast<index_t>(i));
      list.require(same_but_for_weights(given[i], stages[i].given), "differs from create's in more than its weights");
      stages[i].fields(list, given[i].weights);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_stack_args<T>& args) const {
    const index_t batch = args.x.extent(0);
    const index_t length = args.x.extent(2);
    input_fields(list, args.x, args.lengths, channels(stack_input));
    for (int index = 0; index < count() && !list.failed(); ++index) {
      const wired_stage& stage = at(index);
      list.enter("stage", index);
      stage.check_length(list, "the input", length + growth(stage.input));
      if (static_cast<double>(batch) * stage.shape.outputs * static_cast<double>(length + stage.growth) >
          static_cast<double>(footprint::max_elements)) {
        list.refuse(errc::unsupported, "the result has more than 2^40 elements");
      }
    }
    list.leave();
    list.entries("outputs", args.outputs.size(), first_writers_.size());
    for (std::size_t i = 0; i < args.outputs.size() && !list.failed(); ++i) {
      const int writer = first_writers_[i];
      list.output({"outputs", static_cast<index_t>(i)}, args.outputs[i],
                  {batch, channels(writer), length + growth(writer)});
    }
  }

  template <class T>
  bool is_empty(const dilated_conv_stack_args<T>& args) const {
    const auto has_steps = [&](int writer) { return args.x.extent(2) + growth(writer) > 0; };
    return args.x.extent(0) == 0 || std::none_of(first_writers_.begin(), first_writers_.end(), has_steps);
  }

 private:
  int channels(int source) const { return source == stack_input ? at(0).shape.inputs : at(source).shape.outputs; }

  /// Checks the next stage against the earlier ones, and appends it.
  status connect(const dilated_conv_stage& given) {
    const int index = count();
    field_list check;
    check.enter("stage", index);
    const result<dilated_conv::problem> block = dilated_conv::problem::of(given.weights, given, check);
    TILEWELD_TRY(block);

    const int previous = index == 0 ? stack_input : index - 1;
    const auto resolve = [&](int source) { return source == dilated_conv_stage::previous ? previous : source; };
    const auto exists = [&](int source) { return source == stack_input || (source >= 0 && source < index); };
    stages.push_back({*block, given, resolve(given.input), resolve(given.residual)});
    wired_stage& stage = stages.back();
    check.require(exists(stage.input), "input is %d; expected an earlier stage, previous or stack_input", given.input);
    check.require(exists(stage.residual) || stage.residual == none,
                  "residual is %d; expected an earlier stage, previous, stack_input or none", given.residual);
    check.require(given.output >= none, "output is %d; expected an index or none", given.output);
    check.require(std::isfinite(given.output_scale), "output_scale is %g; expected a finite number",
                  given.output_scale);
    check.require(given.output != none || (given.output_scale == 1 && !given.accumulate),
                  "output_scale or accumulate is set; expected neither without an output");
    TILEWELD_TRY(check.verdict());

    stage.growth = growth(stage.input) + stage.shape.growth();
    check.require(channels(stage.input) == stage.shape.inputs, "weight takes %d channels; its input has %d",
                  stage.shape.inputs, channels(stage.input));
    if (stage.residual != none) {
      check.require(channels(stage.residual) == stage.shape.outputs, "residual has %d channels; expected %d",
                    channels(stage.residual), stage.shape.outputs);
      check.require(growth(stage.residual) >= stage.growth, "residual is %lld steps shorter than the result",
                    stage.growth - growth(stage.residual));
    }
    for (const int source : {stage.input, stage.residual}) {
      if (source >= 0) stages[static_cast<std::size_t>(source)].last_reader = index;
    }
    return check.verdict();
  }

  status connect_outputs() {
    field_list check;
    for (int index = 0; index < count(); ++index) {
      const wired_stage& stage = at(index);
      const int output = stage.given.output;
      check.enter("stage", index);
      check.require(output != none || stage.last_reader != none, "no stage reads its result; expected an output");
      check.require(output < count(), "output is %d; expected outputs numbered from 0 without gaps", output);
      TILEWELD_TRY(check.verdict());
      if (output == none) continue;
      first_writers_.resize(greatest(first_writers_.size(), static_cast<std::size_t>(output) + 1), none);
      int& first = first_writers_[static_cast<std::size_t>(output)];
      if (first == none) first = index;
      check.require(first == index || stage.given.accumulate, "overwrites stage %d's output; expected accumulate",
                    first);
      check.require(channels(first) == stage.shape.outputs && growth(first) == stage.growth,
                    "shares output %d with stage %d; expected the same channels and length", output, first);
    }
    check.leave();
    for (std::size_t output = 0; output < first_writers_.size(); ++output) {
      check.require(first_writers_[output] != none,
                    "no stage writes output %zu; expected outputs numbered from 0 without gaps", output);
    }
    return check.verdict();
  }

  /// A result takes the place of its residual where that is read for the last time, and otherwise the first free slot.
  void assign_slots() {
    for (int index = 0; index < count(); ++index) {
      wired_stage& stage = stages[static_cast<std::size_t>(index)];
      if (stage.last_reader == none) continue;
      if (stage.residual >= 0 && stage.residual != stage.input && at(stage.residual).last_reader == index &&
          growth(stage.residual) == stage.growth) {
        stage.slot = at(stage.residual).slot;
      } else {
        const auto is_free = [&](const slot& each) { return each.last_reader < index; };
        stage.slot = static_cast<int>(std::find_if(slots.begin(), slots.end(), is_free) - slots.begin());
        if (stage.slot == static_cast<int>(slots.size())) slots.emplace_back();
      }
      slot& taken = slots[static_cast<std::size_t>(stage.slot)];
      taken.last_reader = stage.last_reader;
      taken.results.emplace(stage.shape.outputs, stage.growth);
    }
  }

  std::vector<int> first_writers_;  // a stage for each output
};

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
