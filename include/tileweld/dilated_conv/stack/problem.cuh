// A stack's stages, checked and connected: what each reads, and which buffer of the workspace keeps its result.
#pragma once

#include <tileweld/dilated_conv/problem.cuh>

#include <algorithm>
#include <utility>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

inline constexpr int none = dilated_conv_stage::none;
inline constexpr int stack_input = dilated_conv_stage::stack_input;

struct wired_stage : dilated_conv::problem {
  dilated_conv_stage given;  // its weights may have been freed
  int input = stack_input;   // as given, with `previous` resolved
  int residual = none;
  int addend = none;
  int rate = 0;
  index_t growth = 0;  // the result's length less that of its rate
  int last_reader = none;
  int slot = none;  // where the result is kept, if it has a reader
};

/// A length that strides and upsampling have made of the stack's input's, which is rate 0.
struct rate {
  int parent = none;
  resampling rule;

  bool operator==(const rate& other) const {
    return parent == other.parent && rule.upsample == other.rule.upsample && rule.stride == other.rule.stride &&
           rule.growth == other.rule.growth;
  }
};

/// A buffer of the workspace, which results take in turn.
struct slot {
  int last_reader = none;
  std::vector<int> writers;  // but for those whose results have the size of an earlier one's
};

inline bool same_but_for_weights(const dilated_conv_stage& a, const dilated_conv_stage& b) {
  const auto same = [](const activation& f, const activation& g) {
    return f.kind == g.kind && f.negative_slope == g.negative_slope;
  };
  return a.dilation == b.dilation && a.padding == b.padding && a.pad_left == b.pad_left && a.pad_right == b.pad_right &&
         same(a.before, b.before) && same(a.after, b.after) && same(a.last, b.last) && a.epsilon == b.epsilon &&
         a.batch_statistics == b.batch_statistics && a.input == b.input && a.residual == b.residual &&
         a.output == b.output && a.output_scale == b.output_scale && a.accumulate == b.accumulate &&
         a.stride == b.stride && a.upsample == b.upsample && a.gate == b.gate && a.sample_bias == b.sample_bias &&
         a.scale == b.scale && a.addend == b.addend;
}

class problem {
 public:
  std::vector<wired_stage> stages;
  std::vector<rate> rates{1};
  std::vector<slot> slots;

  int count() const { return static_cast<int>(stages.size()); }
  const wired_stage& at(int stage) const { return stages[static_cast<std::size_t>(stage)]; }
  index_t growth(int source) const { return source == stack_input ? 0 : at(source).growth; }
  int rate_of(int source) const { return source == stack_input ? 0 : at(source).rate; }
  int channels(int source) const {
    return source == stack_input ? at(0).shape.inputs : at(source).shape.result_channels();
  }

  bool are_alike(int first, int second) const {
    return channels(first) == channels(second) && rate_of(first) == rate_of(second) && growth(first) == growth(second);
  }

  index_t length_at(int number, index_t input_length) const {
    const rate& own = rates[static_cast<std::size_t>(number)];
    return number == 0 ? input_length : own.rule.of(length_at(own.parent, input_length));
  }

  index_t length(int source, index_t input_length) const {
    return greatest<index_t>(length_at(rate_of(source), input_length) + growth(source), 0);
  }

  /// In its slot, where a transposed convolution's result has room for the ends that it cuts.
  index_t kept_length(int writer, index_t input_length) const {
    const wired_stage& stage = at(writer);
    return stage.shape.is_transposed() ? stage.shape.uncut_length(length(stage.input, input_length))
                                       : length(writer, input_length);
  }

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
    const auto length_of = [&](int source) { return length(source, args.x.extent(2)); };
    list.require(args.sample_biases.size() == sample_bias_count_, "sample_biases has %zu entries; expected %zu",
                 args.sample_biases.size(), sample_bias_count_);
    input_fields(list, args.x, args.lengths, channels(stack_input));
    for (int index = 0; index < count() && !list.failed(); ++index) {
      const wired_stage& stage = at(index);
      list.enter("stage", index);
      stage.check_length(list, "the input", length_of(stage.input));
      if (list.failed()) break;
      stage.check_result(list, batch, length_of(stage.input));
      if (const int bias = stage.given.sample_bias; bias != none)
        list.input({"sample_biases", bias}, args.sample_biases[static_cast<std::size_t>(bias)],
                   {batch, stage.shape.outputs});
      if (stage.residual == none || rate_of(stage.residual) == stage.rate) continue;
      list.require(length_of(stage.residual) >= length_of(index), "residual has length %lld; expected at least %lld",
                   length_of(stage.residual), length_of(index));
      if (args.lengths.present())
        list.refuse(errc::unsupported,
                    "with lengths, a residual must have gone through the result's strides and upsampling");
    }
    list.leave();
    const std::size_t outputs = list.output_entries("outputs", args.outputs.size(), first_writers_.size());
    for (std::size_t i = 0; i < outputs && !list.failed(); ++i) {
      const int writer = first_writers_[i];
      list.output({"outputs", static_cast<index_t>(i)}, args.outputs[i], {batch, channels(writer), length_of(writer)});
    }
  }

  template <class T>
  bool is_empty(const dilated_conv_stack_args<T>& args) const {
    const auto has_steps = [&](int writer) { return length(writer, args.x.extent(2)) > 0; };
    return args.x.extent(0) == 0 || std::none_of(first_writers_.begin(), first_writers_.end(), has_steps);
  }

 private:
  void find_length(wired_stage& stage) {
    stage.rate = rate_of(stage.input);
    stage.growth = growth(stage.input) * stage.shape.upsample + stage.shape.growth();
    if (!stage.shape.resamples()) return;
    const rate own{stage.rate, {stage.shape.upsample, stage.shape.stride, std::exchange(stage.growth, 0)}};
    stage.rate = static_cast<int>(std::find(rates.begin(), rates.end(), own) - rates.begin());
    if (stage.rate == static_cast<int>(rates.size())) rates.push_back(own);
  }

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
    stages.push_back({*block, given, resolve(given.input), resolve(given.residual), resolve(given.addend)});
    wired_stage& stage = stages.back();
    check.require(exists(stage.input), "input is %d; expected an earlier stage, previous or stack_input", given.input);
    check.require(exists(stage.residual) || stage.residual == none,
                  "residual is %d; expected an earlier stage, previous, stack_input or none", given.residual);
    check.require(exists(stage.addend) || stage.addend == none,
                  "addend is %d; expected an earlier stage, previous, stack_input or none", given.addend);
    check.require(std::isfinite(given.scale), "scale is %g; expected a finite number", given.scale);
    check.require(given.sample_bias >= none, "sample_bias is %d; expected an index or none", given.sample_bias);
    check.require(given.output >= none, "output is %d; expected an index or none", given.output);
    check.require(std::isfinite(given.output_scale), "output_scale is %g; expected a finite number",
                  given.output_scale);
    check.require(given.output != none || (given.output_scale == 1 && !given.accumulate),
                  "output_scale or accumulate is set; expected neither without an output");
    TILEWELD_TRY(check.verdict());

    find_length(stage);
    sample_bias_count_ = greatest(sample_bias_count_, static_cast<std::size_t>(index_t{given.sample_bias} + 1));
    check.require(channels(stage.input) == stage.shape.inputs, "weight takes %d channels; its input has %d",
                  stage.shape.inputs, channels(stage.input));
    if (stage.residual != none) {
      check.require(channels(stage.residual) == channels(index), "residual has %d channels; expected %d",
                    channels(stage.residual), channels(index));
      check.require(rate_of(stage.residual) != stage.rate || growth(stage.residual) >= stage.growth,
                    "residual is %lld steps shorter than the result", stage.growth - growth(stage.residual));
    }
    check.require(stage.addend == none || are_alike(stage.addend, index),
                  "addend differs from the result; expected the same channels and length");
    for (const int source : {stage.input, stage.residual, stage.addend}) {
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
      check.require(are_alike(first, index), "shares output %d with stage %d; expected the same channels and length",
                    output, first);
    }
    check.leave();
    for (std::size_t output = 0; output < first_writers_.size(); ++output) {
      check.require(first_writers_[output] != none,
                    "no stage writes output %zu; expected outputs numbered from 0 without gaps", output);
    }
    return check.verdict();
  }

  /// A result takes the place of its residual or its addend where that is read for the last time, and otherwise the
  /// first free slot.
  void assign_slots() {
    for (int index = 0; index < count(); ++index) {
      wired_stage& stage = stages[static_cast<std::size_t>(index)];
      if (stage.last_reader == none) continue;
      const auto lies_alike = [&](int other) {
        return are_alike(other, index) && !at(other).shape.is_transposed() && !stage.shape.is_transposed();
      };
      const auto is_free = [&](const slot& each) { return each.last_reader < index; };
      stage.slot = static_cast<int>(std::find_if(slots.begin(), slots.end(), is_free) - slots.begin());
      for (const int source : {stage.addend, stage.residual}) {
        if (source >= 0 && source != stage.input && at(source).last_reader == index && lies_alike(source))
          stage.slot = at(source).slot;
      }
      if (stage.slot == static_cast<int>(slots.size())) slots.emplace_back();
      slot& taken = slots[static_cast<std::size_t>(stage.slot)];
      taken.last_reader = stage.last_reader;
      if (std::none_of(taken.writers.begin(), taken.writers.end(), lies_alike)) taken.writers.push_back(index);
    }
  }

  std::vector<int> first_writers_;  // a stage for each output
  std::size_t sample_bias_count_ = 0;
};

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
