// One block in training, for the single operator and for a stack's stages.
//
// `forward` is the inference kernel, and saves only the input norm. `backward` takes these steps, on the rows of
// plan.cuh:
//
//     the forward kernel again, for the inputs of `after` and `last`, where those are activations
//     through_output     y's gradient to the convolution's; a narrow layer skips it where they are the same
//     the forward kernel with the taps reversed, for the activated input's gradient
//     activate_input     and one GEMM, for the weights' gradient; or `correlate`, for a narrow layer
//     report_gradients
//     through_input      the activated input's gradient to x's
#pragma once

#include <tileweld/dilated_conv/backward/kernels/correlate.cuh>
#include <tileweld/dilated_conv/backward/problem.cuh>
#include <tileweld/dilated_conv/engine.cuh>
#include <tileweld/training/calls.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

/// What a block reads. x is `growth` longer than the operator's input.
template <class T>
struct block_inputs {
  view<const T, 3> x;
  view<const T, 3> residual;
  view<const int, 1> lengths;
  int growth = 0;
};

/// The gradients of a block's tensors, as [batch, channels, length]. Any may be absent.
template <class T, class D>
struct block_gradients {
  view<const T, 3> d_output;
  double output_scale = 1;
  view<const tile::gradient_t<T>, 3> d_result;
  view<D, 3> d_x;
  bool adds_to_d_x = false;
  view<D, 3> d_residual;  // may be `d_x` or `d_result`
  bool adds_to_d_residual = false;
  dilated_conv_gradients d_weights;
  bool accumulate = false;
};

/// `D` is the type of the gradients that it gives for x and the residual.
template <class T, class D>
class block {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using grid = pass_grid<T>;

 public:
  block(const dilated_conv::problem& sizes, const device_facts& device, const training::transfer_kernel& transfer)
      : layer_(sizes.layer), shape_(sizes.shape), device_(device), transfer_(transfer) {}

  status load(const common_options& common, cudaStream_t stream) {
    dilated_conv_options options{common, layer_};
    auto forward = load_engine<dilated_conv::engine<T, automatic_tiles>>({layer_, shape_}, device_, options, stream);
    TILEWELD_TRY(forward);
    forward_ = *std::move(forward);

    options.precision = training::gradient_precision<T>(common.precision);
    const dilated_conv_layer plain{1, conv_padding::same, 0, 0, activation_kind::none};
    auto reversed = load_engine<dilated_conv::engine<gradient, automatic_tiles>>(
        {plain, {shape_.outputs, shape_.inputs, shape_.taps, 1, shape_.taps - 1, 0}}, device_, options, stream);
    TILEWELD_TRY(reversed);
    reversed_ = *std::move(reversed);
    TILEWELD_TRY(products_.load(options.precision, device_));
    multiplies_tf32_ = std::is_same_v<gradient, float> && options.precision != precision::fp32;
    if constexpr (!std::is_same_v<T, double>) {
      if (is_16_bit<gradient> || multiplies_tf32_) correlation_ = plan_correlation(shape_, sizeof(gradient), device_);
      const auto bytes = static_cast<int>(correlation_.shared_bytes());
      correlate_ = {correlate<T>, {correlation_plan::threads, bytes, launch_mode::overlapped}};
    }
    return load_kernels(device_, hold_, save_, through_output_, activate_, correlate_, report_, through_input_);
  }

  void carve(arena& places) {
    forward_->carve(places);
    reversed_->carve(places);
    const auto take_norm = [&](int channels) -> held_norm {
      return {places.take<double>(channels), places.take<double>(channels), places.take<double>(channels),
              places.take<double>(channels)};
    };
    const auto take_weight = [&] {
      return view(places.take<real>(index_t{shape_.outputs} * shape_.inputs * shape_.taps), shape_.outputs,
                  shape_.inputs, shape_.taps);
    };
    held_ = {take_norm(shape_.inputs), take_norm(shape_.outputs), places.take<double>(shape_.outputs), take_weight(),
             take_weight()};
  }

  status pack(const dilated_conv_weights& weights, cudaStream_t stream) const {
    TILEWELD_TRY(forward_->pack(weights, stream));
    TILEWELD_TRY(hold_.launch(greatest(shape_.inputs, shape_.outputs), stream, weights, layer_.epsilon, held_));
    return reversed_->pack({{}, held_.scaled.transposed(0, 1).flipped(2), {}, {}}, stream);
  }

  saved_norm<real> take_saved(arena& memory) const {
    const int channels = shape_.inputs;
    return {memory.take<real>(channels),   memory.take<real>(channels),   memory.take<real>(channels),
            memory.take<double>(channels), memory.take<double>(channels), memory.take<double>(channels),
            memory.take<double>(1)};
  }

  struct scratch {
    void* statistics;
    view<T, 3> summed;
    view<T, 3> normed;
    view<gradient, 2> d_normed;  // [rows, channels], with room for a fold's rows after them
    view<gradient, 2> d_activated;
    view<gradient, 2> activated;  // likewise
    std::size_t spare_bytes;      // of those three, which a forward pass borrows for its copies
    view<real, 3> output_partials;
    view<real, 3> input_partials;
    real* product_partials;
    view<real, 2> folded_products;
    batch_sums<real> sums;
  };

  scratch take_scratch(arena& memory, index_t batch, index_t length) const {
    using training::take_matrix;
    const index_t steps = length + shape_.growth();
    const index_t rows = batch * phase_order(shape_, steps).sample_rows();
    const auto take_inputs_of = [&](const activation& function) {
      return function.kind == activation_kind::none ? view<T, 3>()
                                                    : take_sequences<T>(memory, batch, shape_.outputs, steps);
    };
    correlation_plan most = correlation_;
    if (most.blocks > 0) most.blocks = static_cast<int>(least<index_t>(most.blocks, batch + rows / most.stage_rows));
    const index_t spare = rows * (output_pitch() + 2 * input_pitch());
    return {
        memory.take<char>(static_cast<index_t>(forward_->launcher().statistics_bytes(0))),
        take_inputs_of(layer_.last),
        take_inputs_of(layer_.after),
        take_matrix<gradient>(memory, rows + fold(), shape_.outputs).slice(0, 0, rows),
        take_matrix<gradient>(memory, rows, shape_.inputs),
        take_matrix<gradient>(memory, rows + fold(), input_pitch()).slice(0, 0, rows),
        round_up(static_cast<std::size_t>(spare) * sizeof(gradient), memory_alignment),
        training::take_column_sums<real>(memory, 1, shape_.outputs, device_),
        training::take_column_sums<real>(memory, 2, shape_.inputs, device_),
        memory.take<real>(greatest(products_.count_partials(window(), folded_outputs(), rows),
                                   partial_products(nullptr, most).size())),
        take_matrix<real>(memory, fold() > 1 ? window() : 0, folded_outputs()),
        {take_matrix<double>(memory, 2, shape_.inputs), training::take_vector<double>(memory, shape_.outputs),
         training::split_axis(take_matrix<real>(memory, shape_.taps * input_pitch(), shape_.outputs), 0, shape_.taps),
         memory.take<real>(shape_.inputs), memory.take<real>(shape_.inputs)}};
  }

  /// [batch, channels, length], channels last.
  template <class Element>
  static view<Element, 3> take_sequences(arena& memory, index_t batch, index_t channels, index_t length) {
    return training::split_axis(training::take_matrix<Element>(memory, batch * length, channels), 0, batch)
        .transposed();
  }

  /// The whole block, without a tensor to write to.
  layer_call<T> call_on(const block_inputs<T>& in) const {
    layer_call<T> call = forward_->launcher().at(0).call_on(in.x, in.lengths, in.growth);
    call.steps[0].addend = cropped(in.residual, call.output_length);
    return call;
  }

  /// `report` needs only its targets.
  status forward(const layer_call<T>& call, const batch_report& report, const saved_norm<real>& saved,
                 const scratch& room, cudaStream_t stream) const {
    launch_context context{stream, room.statistics};
    context.mean = view(saved.mean, shape_.inputs);
    context.variance = view(saved.variance, shape_.inputs);
    context.copy_room = copy_room(forward_->launcher().copy_bytes(call), room);
    context.backwards = layer_.batch_statistics;  // so it starts on what they have left in L2
    TILEWELD_TRY(enqueue(*forward_, call, context));
    return save(call, report, saved, stream);
  }

  /// The same for a block alone, which may go through channels-last copies as in inference.
  status forward(dilated_conv_args<T> args, const batch_report& report, const saved_norm<real>& saved,
                 const scratch& room, cudaStream_t stream) const {
    args.mean = view(saved.mean, shape_.inputs);
    args.variance = view(saved.variance, shape_.inputs);
    TILEWELD_TRY(forward_->run(args, room.statistics, copy_room(forward_->optional_bytes(args), room), stream));
    return save(call_on({args.x, args.residual, args.lengths}), report, saved, stream);
  }

  /// A call again, or a part of it.
  status recompute(const layer_call<T>& call, const scratch& room, cudaStream_t stream) const {
    launch_context context{stream, room.statistics};
    context.copy_room = copy_room(forward_->launcher().copy_bytes(call), room);
    return enqueue(*forward_, call, context);
  }

  status backward(const block_inputs<T>& in, block_gradients<T, D> out, const saved_norm<real>& saved, scratch room,
                  cudaStream_t stream) const {
    const layer_call<T> call = call_on(in);
    const index_t batch = in.x.extent(0);
    shortcut<T> residual;
    if (out.d_x.present() && out.d_x.data() == out.d_residual.data()) {
      const bool is_unchanged = !room.summed.present() && !out.d_result.present() && out.output_scale == 1;
      if (is_unchanged) {
        residual = {out.d_output.transposed(), call.output_lengths, -shape_.growth() / 2};
        out.d_residual = {};
      } else {
        out.adds_to_d_x = true;
      }
    }

    const dilated_conv_gradients& wanted = out.d_weights;
    const bool needs_input = out.d_x.present() || wanted.norm.weight.present() || wanted.norm.bias.present();
    const bool needs_products = wanted.weight.present() || wanted.norm_after.weight.present();
    const correlation_plan narrow =
        needs_products ? plan_call(correlation_, shape_, batch, call.output_length) : correlation_plan();
    const bool is_narrow = narrow.blocks > 0;
    const phase_order order =
        is_narrow ? phase_order::natural(shape_, call.output_length) : phase_order(shape_, call.output_length);
    for (view<gradient, 2>* each : {&room.d_normed, &room.d_activated})
      *each = each->slice(0, 0, batch * order.sample_rows());

    training::transfers sums(transfer_, stream);
    layer_call<gradient> reversed = reversed_call(room.d_normed.broadcast(0), room.d_activated.broadcast(0), is_narrow);
    reversed.is_activated = true;
    view<const gradient, 3> d_normed = by_sample(room.d_normed, batch);
    if (const view<const gradient, 3> given = unchanged_gradient(out, room); is_narrow && given.present()) {
      layer_call<gradient> direct = reversed_call(given, by_sample(room.d_activated, batch), true);
      direct.input_lengths = call.output_lengths;
      const auto bytes = static_cast<std::size_t>(room.d_normed.size()) * sizeof(gradient);
      if (!needs_input || form_of(direct.x).rows || !pays_to_copy(shape_of(direct), shape_of(reversed), bytes, device_))
        reversed = direct, d_normed = given;
    }
    if (reversed.is_activated) TILEWELD_TRY(take_through_output(call, out, order, room, sums, stream));
    input_pass<T> pass{order, call.input_lengths, shape_.left, in.x.transposed(), saved, layer_.before, {}};
    if (needs_input) {
      TILEWELD_TRY(enqueue(*reversed_, reversed, {stream, nullptr}));
      pass.d_activated = by_sample(room.d_activated, batch);
    }

    gradient_report<real> report{held_, saved, room.sums, wanted, out.accumulate, needs_input};
    if (is_narrow) {
      TILEWELD_TRY(sum_narrow(narrow, pass, d_normed, call.output_lengths, !reversed.is_activated, room, sums, stream));
    } else {
      const grid over_rows(batch, order.sample_rows(), shape_.inputs, device_, close_rows_of(in.x, {}));
      TILEWELD_TRY(activate_.launch(over_rows.size(), stream, pass,
                                    needs_products ? by_sample(room.activated, batch) : view<gradient, 3>(),
                                    room.input_partials, have_whole_runs(pass.x), over_rows));
      sums.sum(room.sums.of_input, over_rows.used(room.input_partials));
      if (needs_products) TILEWELD_TRY(sum_products(room, sums, stream));
    }
    if (!needs_products) report.sums.products = {};
    TILEWELD_TRY(sums.launch());
    TILEWELD_TRY(report_.launch(greatest(shape_.inputs, shape_.outputs), stream, report));

    if (!out.d_x.present()) return {};
    const grid over_steps(batch, in.x.extent(2), shape_.inputs, device_, close_rows_of(in.x, out.d_x));
    return through_input_.launch(over_steps.size(), stream, pass, room.sums, residual,
                                 {out.d_x.transposed(), out.adds_to_d_x},
                                 have_whole_runs(pass.x, residual.d_y, out.d_x.transposed()), over_steps);
  }

 private:
  index_t input_pitch() const { return round_up(shape_.inputs, run_length<T>); }
  index_t output_pitch() const { return round_up(shape_.outputs, run_length<T>); }
  int fold() const { return folded_rows(output_pitch()); }
  index_t window() const { return (shape_.taps + fold() - 1) * input_pitch(); }
  index_t folded_outputs() const { return (fold() - 1) * output_pitch() + shape_.outputs; }

  static void* copy_room(std::size_t bytes, const scratch& room) {
    return bytes > 0 && bytes <= room.spare_bytes ? room.d_normed.data() : nullptr;
  }

  status save(const layer_call<T>& call, batch_report report, const saved_norm<real>& saved,
              cudaStream_t stream) const {
    report.is_measured = layer_.batch_statistics;
    report.epsilon = layer_.epsilon;
    report.lengths = call.input_lengths;
    report.batch = static_cast<int>(call.x.extent(0));
    return save_.launch(shape_.inputs, stream, held_.norm, report, saved);
  }

  static tile::close_rows close_rows_of(const view<const T, 3>& read, const view<D, 3>& written) {
    if (form_of(written).time_major) return tile::close_rows::written;
    return form_of(read).time_major ? tile::close_rows::read : tile::close_rows::none;
  }

  template <class... Tensors>
  static bool have_whole_runs(const Tensors&... tensors) {
    return (tile::has_whole_runs<run_length<T>>(tensors) && ...);
  }

  static view<gradient, 3> by_sample(const view<gradient, 2>& rows, index_t batch) {
    return training::split_axis(rows, 0, batch);
  }

  template <class Element>
  static status enqueue(const dilated_conv::engine<Element, automatic_tiles>& with, const layer_call<Element>& call,
                        const launch_context& context) {
    const result<plan> chosen = with.launcher().plan_for(call, context.copy_room);
    return chosen ? with.launcher().enqueue(0, call, *chosen, context) : chosen.error();
  }

  /// The convolution's gradient as [batch, steps, channels], if it is a given tensor that nothing else has to read.
  static view<const gradient, 3> unchanged_gradient(const block_gradients<T, D>& out, const scratch& room) {
    if (room.summed.present() || room.normed.present() || out.d_residual.present()) return {};
    if (!out.d_output.present()) return out.d_result.transposed();
    if constexpr (std::is_same_v<T, gradient>) {
      if (!out.d_result.present() && out.output_scale == 1) return out.d_output.transposed();
    }
    return {};
  }

  /// Between [sequences, rows, channels]. Each row of `to` reads its own in `from`, and earlier ones.
  layer_call<gradient> reversed_call(const view<const gradient, 3>& from, const view<gradient, 3>& to,
                                     bool is_natural) const {
    layer_call<gradient> call = reversed_->launcher().at(0).call_on(from.transposed(), {}, 0);
    if (is_natural) call.filter.dilation = shape_.dilation, call.left = shape_.reach();
    call.output_length = static_cast<int>(to.extent(1));
    call.output_lengths = {{}, call.output_length};
    call.steps[0].to = to.transposed();
    return call;
  }

  view<real, 4> partial_products(real* data, const correlation_plan& narrow) const {
    return view(data, narrow.blocks, shape_.taps, narrow.input_groups.value() * narrow.channels,
                narrow.output_groups * narrow.channels);
  }

  /// Leaves the last step towards `batch_sums` to `sums`.
  status sum_narrow(const correlation_plan& narrow, const input_pass<T>& pass, const view<const gradient, 3>& d_normed,
                    const sample_lengths& lengths, bool sums_outputs, const scratch& room, training::transfers& sums,
                    cudaStream_t stream) const {
    const view<real, 4> products = partial_products(room.product_partials, narrow);
    const view<real, 3> of_input = room.input_partials.slice(0, 0, narrow.blocks);
    const view<real, 3> of_output = sums_outputs ? room.output_partials.slice(0, 0, narrow.blocks) : view<real, 3>();
    sums.sum(room.sums.products, products.slice(2, 0, input_pitch()).slice(3, 0, shape_.outputs));
    sums.sum(room.sums.of_input, of_input);
    if (sums_outputs) sums.sum(room.sums.of_output, of_output.select(1, 0));
    return correlate_.launch({narrow.blocks, narrow.groups()}, stream,
                             {pass, d_normed, lengths, narrow, have_whole_runs(pass.x, d_normed),
                              form_of(pass.x.transposed()).time_major, products, of_input, of_output});
  }

  /// Leaves the last step towards `batch_sums::products` to `sums`.
  status sum_products(const scratch& room, training::transfers& sums, cudaStream_t stream) const {
    const index_t rows = room.activated.extent(0);
    const index_t depth = ceil_div(greatest<index_t>(rows - (shape_.taps - 1), 0), fold());
    training::transfers zeros(transfer_, stream);
    const auto tail_of = [&](const view<gradient, 2>& all) {
      return view(all.data() + rows * all.stride(0), fold() - 1, all.stride(0));
    };
    zeros.copy(tail_of(room.activated), any_view<2>());
    zeros.copy(tail_of(room.d_normed), any_view<2>());
    TILEWELD_TRY(zeros.launch());
    const auto terms = products_.gradient(
        room.product_partials, {room.activated.data(), {window(), depth}, {1, fold() * input_pitch()}},
        {room.d_normed.data(), {folded_outputs(), depth}, {1, fold() * output_pitch()}}, stream);
    TILEWELD_TRY(terms);
    if (fold() == 1) return sums.sum(room.sums.products, training::split_axis(*terms, 1, shape_.taps)), status();
    const view<real, 2>& folded = room.folded_products;
    sums.sum(folded, *terms);
    TILEWELD_TRY(sums.launch());
    const index_t tap_stride = input_pitch() * folded.stride(0);
    sums.sum(room.sums.products, view<real, 4>(folded.data(), {fold(), shape_.taps, input_pitch(), shape_.outputs},
                                               {tap_stride + output_pitch(), tap_stride, folded.stride(0), 1}));
    return {};
  }

  status take_through_output(layer_call<T> call, const block_gradients<T, D>& out, const phase_order& order,
                             const scratch& room, training::transfers& sums, cudaStream_t stream) const {
    output_step<T>& epilogue = call.steps[0];
    epilogue.last = activation_kind::none;
    epilogue.to = room.summed;
    if (room.summed.present()) TILEWELD_TRY(recompute(call, room, stream));
    epilogue = {};
    epilogue.to = room.normed;
    if (room.normed.present()) TILEWELD_TRY(recompute(call, room, stream));

    const int steps = call.output_length;
    if (out.d_residual.present() && !out.adds_to_d_residual) {  // what the crop leaves out
      const index_t spare = out.d_residual.extent(2) - steps;
      training::transfers zeros(transfer_, stream);
      zeros.copy(out.d_residual.slice(2, 0, spare / 2), any_view<3>());
      zeros.copy(out.d_residual.slice(2, spare / 2 + steps, spare - spare / 2), any_view<3>());
      TILEWELD_TRY(zeros.launch());
    }
    const index_t batch = call.x.extent(0);
    const grid over_rows(batch, order.sample_rows(), shape_.outputs, device_, close_rows_of(out.d_output, {}));
    sums.sum(room.sums.of_output, over_rows.used(room.output_partials).select(1, 0));
    return through_output_.launch(
        over_rows.size(), stream,
        {order,
         call.output_lengths,
         steps,
         out.d_output.transposed(),
         static_cast<real>(out.output_scale),
         out.d_result.transposed(),
         room.summed.transposed(),
         layer_.last,
         room.normed.transposed(),
         layer_.after,
         {cropped(out.d_residual, steps).transposed(), out.adds_to_d_residual},
         by_sample(room.d_normed, batch),
         multiplies_tf32_,
         room.output_partials},
        have_whole_runs(out.d_output.transposed(), cropped(out.d_residual, steps).transposed()), over_rows);
  }

  dilated_conv_layer layer_;
  layer_shape shape_;
  const device_facts& device_;
  const training::transfer_kernel& transfer_;
  owner<dilated_conv::engine<T, automatic_tiles>> forward_{nullptr, nullptr};
  owner<dilated_conv::engine<gradient, automatic_tiles>> reversed_{nullptr, nullptr};
  training::products<gradient> products_;
  bool multiplies_tf32_ = false;
  correlation_plan correlation_;
  held_weights<real> held_{};
  kernel<decltype(&hold_weights<real>)> hold_{hold_weights<real>, {channel_threads}};
  kernel<decltype(&save_norm<real>)> save_{save_norm<real>, {warp_size}};
  kernel<decltype(&through_output<T, D>)> through_output_{through_output<T, D>, tile::run_launch};
  kernel<decltype(&activate_input<T>)> activate_{activate_input<T>, tile::run_launch};
  kernel<void (*)(correlation<T>)> correlate_;
  kernel<decltype(&report_gradients<real>)> report_{report_gradients<real>, {channel_threads}};
  kernel<decltype(&through_input<T, D>)> through_input_{through_input<T, D>, tile::run_launch};
};

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
