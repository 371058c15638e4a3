// A training step of each class, drawn from a book. The benchmark shares them.
//
// A model has `traits<T>` and `draw<T>(book)`. Whatever lies past a sample's length is NaN.
#pragma once

#include <tileweld/dilated_conv_training.cuh>
#include <tileweld/fft_conv_training.cuh>
#include <tileweld/gru_training.cuh>
#include <tileweld/hyena_training.cuh>
#include <tileweld/ode_training.cuh>
#include <tileweld/triangle_training.cuh>

#include <algorithm>
#include <array>

#include "common/error.hpp"
#include "support/book.hpp"

namespace training_test {

using support::book;
using support::role;
using tw::index_t;

template <class Traits>
struct step {
  typename Traits::weights weights;
  typename Traits::options options;
  typename Traits::backward_args back;
};

inline double fan_in(index_t inputs) { return 1 / std::sqrt(static_cast<double>(inputs)); }

struct fft_conv_model {
  template <class T>
  using traits = tw::fft_conv_traits<T>;

  index_t batch = 2;
  index_t channels = 4;
  index_t length = 300;
  index_t taps = length;
  index_t groups = channels;
  index_t lead = 0;
  bool has_skip = true;
  bool has_pre_gate = true;
  bool has_post_gate = true;
  std::vector<int> lengths = {};
  index_t max_length = length;

  template <class T>
  step<traits<T>> draw(book& from) const {
    using real = tw::detail::sum_t<T>;
    step<traits<T>> made;
    auto& [weights, options, back] = made;
    options.max_length = max_length;
    options.lengths = {length};
    options.channels = channels;
    options.lead = lead;
    from.weight<real>(weights.filter, back.d_weights.filter, "filter", {groups, taps}, fan_in(taps));
    if (has_skip) from.weight<T>(weights.skip, back.d_weights.skip, "skip", {channels}, 1);
    const index_t shape[] = {batch, channels, length};
    const auto row = [&](const char* name) -> support::entry {
      return {role::input, name, {}, 1, 0, {}, support::spoil_padding(lengths, shape[1] * shape[2], 1, shape[2])};
    };
    from.input<T>(back.forward.u, back.d_u, row("u"), shape);
    if (has_pre_gate) from.input<T>(back.forward.pre_gate, back.d_pre_gate, row("pre_gate"), shape);
    if (has_post_gate) from.input<T>(back.forward.post_gate, back.d_post_gate, row("post_gate"), shape);
    from.output<T>(back.forward.y, back.d_y, row("y"), shape);
    back.forward.lengths = from.lengths(lengths);
    return made;
  }
};

struct mixer_model {
  template <class T>
  using traits = tw::hyena_mixer_traits<T>;

  index_t batch = 2;
  index_t channels = 8;
  index_t length = 200;
  tw::hyena_form form = tw::hyena_form::causal;
  std::size_t order = 2;
  index_t taps = length;
  index_t short_taps = 3;
  index_t groups = channels;
  bool is_plain = false;  // without skips, and without a filter on the value

  template <class T>
  void draw_filters(book& from, tw::hyena_mixer_weights& weights, tw::hyena_options& options,
                    tw::hyena_mixer_gradients& gradients) const {
    options.form = form;
    options.max_length = length;
    weights.gate_filters.resize(order), gradients.gate_filters.resize(order);
    if (!is_plain) from.linear<T>(weights.value_filter, gradients.value_filter, "value_filter", groups, short_taps);
    for (std::size_t i = 0; i < order; ++i)
      from.linear<T>(weights.gate_filters[i], gradients.gate_filters[i], "gate_filter" + std::to_string(i), groups,
                     short_taps);
    for (std::size_t i = 0; i < (form == tw::hyena_form::base ? 1 : order - 1); ++i) {
      tw::hyena_filter& filter = weights.long_filters.emplace_back();
      tw::hyena_filter_gradients& wanted = gradients.long_filters.emplace_back();
      from.weight<tw::detail::sum_t<T>>(std::get<0>(filter.taps), wanted.taps, "taps" + std::to_string(i),
                                        {groups, taps}, fan_in(taps));
      if (!is_plain) from.weight<T>(filter.skip, wanted.skip, "skip" + std::to_string(i), {channels}, 0.5);
    }
  }

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    auto& [weights, options, back] = made;
    options.channels = channels;
    draw_filters<T>(from, weights, options, back.d_weights);
    const index_t shape[] = {batch, channels, length};
    from.input<T>(back.forward.value, back.d_value, {role::input, "value", {}}, shape);
    for (std::size_t i = 0; i < order; ++i) {
      from.input<T>(back.forward.gates.emplace_back(), back.d_gates.emplace_back(),
                    {role::input, "gates[" + std::to_string(i) + ']', {}}, shape);
    }
    from.output<T>(back.forward.y, back.d_y, {role::input, "y", {}}, shape);
    return made;
  }
};

struct hyena_model {
  template <class T>
  using traits = tw::hyena_traits<T>;

  mixer_model mixer = {};
  index_t inputs = mixer.channels;
  index_t outputs = mixer.channels;

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    auto& [weights, options, back] = made;
    const index_t streams = static_cast<index_t>(mixer.order + 1) * mixer.channels;
    from.linear<T>(weights.in_proj, back.d_weights.in_proj, "in_proj", streams, inputs);
    from.linear<T>(weights.out_proj, back.d_weights.out_proj, "out_proj", outputs, mixer.channels);
    mixer.draw_filters<T>(from, weights.mixer, options, back.d_weights.mixer);
    from.input<T>(back.forward.x, back.d_x, {role::input, "x", {}}, {mixer.batch, mixer.length, inputs});
    from.output<T>(back.forward.y, back.d_y, {role::input, "y", {}}, {mixer.batch, mixer.length, outputs});
    return made;
  }
};

struct triangle_model {
  template <class T>
  using traits = tw::triangle_traits<T>;
  enum class residual_is { absent, z, other };

  index_t batch = 2;
  index_t length = 9;
  index_t channels = 24;
  index_t hidden = 16;
  tw::triangle_direction direction = tw::triangle_direction::outgoing;
  bool is_biased = true;
  bool gate_reads_raw = false;
  residual_is residual = residual_is::absent;
  int dropout_axis = 0;  // along which the mask is shared; 0 for no mask

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    auto& [weights, options, back] = made;
    tw::triangle_gradients& wanted = back.d_weights;
    options.direction = direction;
    options.gate_reads_raw = gate_reads_raw;
    from.norm<T>(weights.norm_in, wanted.norm_in, "norm_in", channels);
    from.norm<T>(weights.norm_out, wanted.norm_out, "norm_out", hidden);
    from.linear<T>(weights.proj_a, wanted.proj_a, "proj_a", hidden, channels, is_biased);
    from.linear<T>(weights.gate_a, wanted.gate_a, "gate_a", hidden, channels, is_biased);
    from.linear<T>(weights.proj_b, wanted.proj_b, "proj_b", hidden, channels, is_biased);
    from.linear<T>(weights.gate_b, wanted.gate_b, "gate_b", hidden, channels, is_biased);
    from.linear<T>(weights.proj_out, wanted.proj_out, "proj_out", channels, hidden, is_biased);
    from.linear<T>(weights.gate_out, wanted.gate_out, "gate_out", channels, channels, is_biased);
    const index_t shape[] = {batch, length, length, channels};
    auto& args = back.forward;
    from.input<T>(args.z, back.d_z, {role::input, "z", {}}, shape);
    args.mask =
        from.take<float>({role::input, "mask", {}, 1, 0, {}, [](double value, index_t) { return value > -1 ? 1 : 0; }},
                         {batch, length, length});
    if (residual != residual_is::absent)
      args.residual = residual == residual_is::z ? args.z : from.take<T>({role::input, "residual", {}}, shape);
    if (dropout_axis != 0) {
      args.dropout =
          from.take<T>({role::input, "dropout", {}, 1, 0, {}, support::as_dropout}, {batch, length, channels})
              .broadcast(dropout_axis, length);
    }
    from.output<T>(args.out, back.d_out, {role::input, "out", {}}, shape);
    return made;
  }
};

/// One block's sizes and settings.
struct conv_block {
  index_t inputs = 24;
  index_t outputs = inputs;
  index_t taps = 3;
  tw::dilated_conv_layer layer = {};
  bool has_norm = true;
  bool has_norm_after = false;
  bool has_bias = true;

  index_t growth() const {
    const bool keeps_length = layer.padding == tw::conv_padding::same || layer.padding == tw::conv_padding::causal;
    return keeps_length ? 0 : layer.pad_left + layer.pad_right - layer.dilation * (taps - 1);
  }

  template <class T>
  void draw(book& from, const std::string& prefix, tw::dilated_conv_weights& weights,
            tw::dilated_conv_gradients& wanted, tw::running_statistics& running) const {
    using real = tw::detail::sum_t<T>;
    const auto statistics = [&](auto& to, role part, const std::string& name, index_t channels) {
      to.mean = from.take<real>({part, prefix + name + ".mean", {}, 0.3}, {channels});
      to.variance = from.take<real>({part, prefix + name + ".variance", {}, 0.1, 1}, {channels});
    };
    from.weight<T>(weights.weight, wanted.weight, prefix + "weight", {outputs, inputs, taps}, fan_in(inputs * taps));
    if (has_bias) from.weight<T>(weights.bias, wanted.bias, prefix + "bias", {outputs}, 0.2);
    if (has_norm) from.norm<real>(weights.norm, wanted.norm, prefix + "norm", inputs);
    if (layer.batch_statistics) {
      statistics(running, role::state, "running", inputs);
    } else if (has_norm) {
      statistics(weights.norm, role::weight, "norm", inputs);
    }
    if (!has_norm_after) return;
    from.norm<real>(weights.norm_after, wanted.norm_after, prefix + "norm_after", outputs);
    statistics(weights.norm_after, role::weight, "norm_after", outputs);
  }
};

/// The tensors around a block or a stack.
struct sequences {
  index_t batch = 3;
  index_t length = 70;
  bool channels_first = false;
  std::vector<int> lengths = {};

  support::entry request(const std::string& name, index_t channels, index_t growth) const {
    return {role::input,
            name,
            {},
            1,
            0,
            {channels_first ? std::vector{0, 1, 2} : std::vector{0, 2, 1}},
            support::spoil_padding(lengths, channels * (length + growth), 1, length + growth, growth)};
  }
};

struct conv_model {
  template <class T>
  using traits = tw::dilated_conv_traits<T>;
  enum class residual_is { absent, x, longer };

  conv_block block = {};
  sequences all = {};
  residual_is residual = residual_is::x;

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    auto& [weights, options, back] = made;
    auto& args = back.forward;
    static_cast<tw::dilated_conv_layer&>(options) = block.layer;
    block.draw<T>(from, "", weights, back.d_weights, args.running);
    const index_t length = all.length + block.growth();
    from.input<T>(args.x, back.d_x, all.request("x", block.inputs, 0), {all.batch, block.inputs, all.length});
    if (residual == residual_is::x) args.residual = args.x, back.d_residual = back.d_x;
    if (residual == residual_is::longer)
      from.input<T>(args.residual, back.d_residual, {role::input, "residual", {}},
                    {all.batch, block.outputs, length + 5});
    from.output<T>(args.y, back.d_y, all.request("y", block.outputs, block.growth()),
                   {all.batch, block.outputs, length});
    args.lengths = from.lengths(all.lengths);
    return made;
  }
};

/// A stem, a residual pair, a cropped residual of the same input, and a head; three skips add up in a second output.
struct stack_model {
  template <class T>
  using traits = tw::dilated_conv_stack_traits<T>;

  index_t channels = 20;
  sequences all = {};
  tw::activation function = tw::activation_kind::silu;

  template <class T>
  step<traits<T>> draw(book& from) const {
    constexpr index_t inputs = 4;
    constexpr index_t growth = -4;
    step<traits<T>> made;
    auto& back = made.back;
    const auto add = [&](conv_block block, int residual,
                         int output = tw::dilated_conv_stage::none) -> tw::dilated_conv_stage& {
      const std::string prefix = std::to_string(made.weights.size()) + '.';
      tw::dilated_conv_stage& stage = made.weights.emplace_back();
      block.layer.before = function;
      static_cast<tw::dilated_conv_layer&>(stage) = block.layer;
      block.draw<T>(from, prefix, stage.weights, back.d_weights.emplace_back(), back.forward.running.emplace_back());
      stage.residual = residual;
      stage.output = output;
      return stage;
    };
    constexpr int none = tw::dilated_conv_stage::none;
    add({inputs, channels, 1, {}, false}, none, 1).output_scale = 0.5;
    // Were the batch's statistics its only reader, they would cancel its biases' gradients down to their rounding.
    add({channels, channels, 3, {2}, true, true}, none, 1).accumulate = true;
    made.weights.back().after = function;
    conv_block measured{channels, channels, 3, {3, tw::conv_padding::causal}};
    measured.layer.batch_statistics = true;
    measured.layer.last = function;
    add(measured, 0, 1).accumulate = true;
    add({channels, channels, 3, {2, tw::conv_padding::valid}}, tw::dilated_conv_stage::previous);
    add({channels, inputs, 1}, tw::dilated_conv_stage::stack_input, 0);

    from.input<T>(back.forward.x, back.d_x, all.request("x", inputs, 0), {all.batch, inputs, all.length});
    from.output<T>(back.forward.outputs.emplace_back(), back.d_outputs.emplace_back(),
                   all.request("outputs[0]", inputs, growth), {all.batch, inputs, all.length + growth});
    from.output<T>(back.forward.outputs.emplace_back(), back.d_outputs.emplace_back(),
                   all.request("outputs[1]", channels, 0), {all.batch, channels, all.length});
    back.forward.lengths = from.lengths(all.lengths);
    return made;
  }
};

/// The first layer reads [conditioning, state, time].
struct ode_network {
  index_t batch = 37;
  index_t state = 5;
  std::array<index_t, 8> hidden = {40, 24};  // up to the first zero
  tw::activation_kind function = tw::activation_kind::silu;
  index_t time_columns = 1;
  index_t conditioning = 0;
  bool shares_conditioning = false;
  bool has_parts = false;  // time biases, skips, norms and a standardised input; and sinusoids, for even time columns

  index_t features() const { return time_columns > 0 ? time_columns : 4; }
  bool has_sinusoids() const { return has_parts && features() % 2 == 0; }
  bool takes_features() const { return time_columns > 1 && !has_sinusoids(); }

  template <class T, class Step>
  void draw(book& from, Step& made, index_t outputs, index_t time_rows) const {
    using real = tw::ode_state_t<T>;
    auto& [weights, options, back] = made;
    options.activation = function;
    options.columns = tw::ode_columns{{conditioning, state}, {conditioning + state, time_columns}, {0, conditioning}};
    index_t inputs = conditioning + state + time_columns;
    const auto depth = static_cast<std::size_t>(std::find(hidden.begin(), hidden.end(), 0) - hidden.begin());
    for (std::size_t i = 0; i <= depth; ++i) {
      const index_t width = i < depth ? hidden[i] : outputs;
      const std::string name = std::to_string(i);
      tw::ode_layer& layer = weights.layers.emplace_back();
      tw::ode_layer_gradients& wanted = back.d_weights.layers.emplace_back();
      from.linear<T>(layer.linear, wanted.linear, name, width, inputs);
      if (has_parts && i < depth) {
        if (i != 1) from.linear<T>(layer.time_bias, wanted.time_bias, name + ".time_bias", width, features());
        if (i != 2) from.norm<T>(layer.norm.emplace(), wanted.norm, name + ".norm", width);
        layer.skip = i > 0 && width == inputs;
      }
      inputs = width;
    }
    if (has_sinusoids())
      weights.time_frequencies = from.take<real>({role::weight, "frequencies", {}, 2}, {features() / 2});
    if (has_parts) {
      weights.input_shift = from.take<real>({role::weight, "input_shift", {}, 0.5}, {2, state});
      weights.input_variance = from.take<real>({role::weight, "input_variance", {}, 0.05, 1}, {3, state});
    }
    from.input<real>(back.forward.x, back.d_x, {role::input, "x", {}}, {batch, state});
    from.output<real>(back.forward.y, back.d_y, {role::input, "y", {}}, {batch, outputs});
    if (conditioning > 0) {
      from.input<real>(back.forward.conditioning, back.d_conditioning, {role::input, "conditioning", {}},
                       {shares_conditioning ? 1 : batch, conditioning});
    }
    if (takes_features())
      back.forward.time_features = from.take<real>({role::input, "time_features", {}}, {time_rows, time_columns});
  }
};

struct ode_model {
  template <class T>
  using traits = tw::ode_traits<T>;

  ode_network network = {};
  index_t steps = 3;
  tw::ode_tableau method = {};
  std::vector<index_t> trajectory_steps = {};
  bool is_uneven = false;
  double clamp = std::numeric_limits<double>::infinity();

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    network.draw<T>(from, made, network.state, steps * method.stages());
    tw::ode_args<T>& args = made.back.forward;
    args.method = method;
    args.clamp_low = -clamp;
    args.clamp_high = clamp;
    if (!is_uneven) args.steps = steps;
    for (index_t i = 0; is_uneven && i <= steps; ++i) args.times.push_back(1 - std::sqrt(static_cast<double>(i) / 5));
    args.trajectory_steps = trajectory_steps;
    if (trajectory_steps.empty()) return made;
    from.output<tw::ode_state_t<T>>(args.trajectory, made.back.d_trajectory, {role::input, "trajectory", {}},
                                    {static_cast<index_t>(trajectory_steps.size()), network.batch, network.state});
    return made;
  }
};

struct field_model {
  template <class T>
  using traits = tw::ode_field_traits<T>;

  ode_network network = {};
  index_t outputs = 7;
  bool shares_time = false;

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    network.draw<T>(from, made, outputs, shares_time ? 1 : network.batch);
    made.back.forward.t = 0.25;
    if (!shares_time && (network.time_columns == 1 || network.has_parts))
      made.back.forward.times = from.take<tw::ode_state_t<T>>({role::input, "times", {}}, {network.batch});
    return made;
  }
};

struct gru_model {
  template <class T>
  using traits = tw::gru_traits<T>;

  index_t steps = 5;
  index_t batch = 19;
  index_t inputs = 7;
  index_t hidden = 20;
  std::string layers = "bf";  // a letter for each: f(orward), r(everse) or b(oth)
  bool has_dropout = false;
  std::vector<int> lengths = {};
  bool reset_before = false;
  tw::gru_gate_order gate_order = tw::gru_gate_order::rzn;
  bool has_resets = false;
  double spike = 1;  // a factor on y's gradient, at the middle step

  template <class T>
  step<traits<T>> draw(book& from) const {
    step<traits<T>> made;
    auto& back = made.back;
    auto& args = back.forward;
    made.options.reset_before = reset_before;
    made.options.gate_order = gate_order;
    const auto sequence = [&](const std::string& name, index_t width) -> support::entry {
      return {role::input, name, {}, 1, 0, {}, support::spoil_padding(lengths, width, batch * width, steps)};
    };
    index_t width = inputs;
    index_t cells = 0;
    const auto draw_cell = [&](tw::gru_weights& cell, tw::gru_gradients& wanted) {
      const std::string prefix = std::to_string(cells++) + '.';
      from.weight<T>(cell.w_ih, wanted.w_ih, prefix + "w_ih", {3 * hidden, width}, fan_in(width));
      from.weight<T>(cell.w_hh, wanted.w_hh, prefix + "w_hh", {3 * hidden, hidden}, fan_in(hidden));
      from.weight<T>(cell.b_ih, wanted.b_ih, prefix + "b_ih", {3 * hidden}, 0.2);
      from.weight<T>(cell.b_hh, wanted.b_hh, prefix + "b_hh", {3 * hidden}, 0.2);
    };
    for (const char kind : layers) {
      if (has_dropout && cells > 0) {
        const std::string name = "dropout[" + std::to_string(args.dropout.size()) + ']';
        args.dropout.push_back(
            from.take<T>({role::input, name, {}, 1, 0, {}, support::as_dropout}, {steps, batch, width}));
      }
      tw::gru_layer& layer = made.weights.emplace_back();
      tw::gru_layer_gradients& wanted = back.d_weights.emplace_back();
      if (kind != 'r') draw_cell(layer.forward, wanted.forward);
      if (kind != 'f') draw_cell(layer.reverse, wanted.reverse);
      width = (kind == 'b' ? 2 : 1) * hidden;
    }
    from.input<T>(args.x, back.d_x, sequence("x", inputs), {steps, batch, inputs});
    from.input<T>(args.initial_state, back.d_initial_state, {role::input, "initial_state", {}}, {cells, batch, hidden});
    support::entry y = sequence("y", width);
    y.edit = [spoil = y.edit, size = batch * width, middle = steps / 2, factor = spike](double value, index_t i) {
      return (spoil ? spoil(value, i) : value) * (i / size == middle ? factor : 1);
    };
    from.output<T>(args.y, back.d_y, y, {steps, batch, width});
    from.output<T>(args.final_state, back.d_final_state, {role::input, "final_state", {}}, {cells, batch, hidden});
    args.lengths = from.lengths(lengths);
    const auto seldom = [](double value, index_t /*position*/) { return value > 0.7 ? 1 : 0; };
    if (has_resets) args.resets = from.take<bool>({role::input, "resets", {}, 1, 0, {}, seldom}, {steps, batch});
    return made;
  }
};

/// A step with its operator and its memory.
template <class Traits>
struct runner {
  runner(support::device_pool& gpu, step<Traits> drawn)
      : call(std::move(drawn)),
        layer(example::unwrap(tw::training<Traits>::create(call.weights, call.options))),
        saved(gpu.workspace(layer.saved_bytes(call.back.forward))),
        workspace(gpu.workspace(layer.workspace_bytes(call.back.forward))) {}

  tw::status forward(cudaStream_t stream = nullptr) const {
    return layer.forward(call.back.forward, saved, workspace, stream);
  }
  tw::status backward(cudaStream_t stream = nullptr) const {
    return layer.backward(call.back, saved, workspace, stream);
  }

  tw::status whole_step(cudaStream_t stream = nullptr) {
    TILEWELD_TRY(layer.set_weights(call.weights, stream));
    TILEWELD_TRY(forward(stream));
    return backward(stream);
  }

  step<Traits> call;
  tw::training<Traits> layer;
  tw::device_span saved;
  tw::device_span workspace;
};

}  // namespace training_test
