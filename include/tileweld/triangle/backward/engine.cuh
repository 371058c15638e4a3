// The triangle update in training. `forward` is the inference engine. Where that leaves a, b and t in the gradients'
// type, they are what is saved; otherwise `backward` starts by computing them again. Then it takes three steps:
//
//     the last stage, strip by strip    d_out -> d_t, the output gate's share of d_z, and the last layers' gradients
//     two batched GEMMs                 d_a = d_t b, and d_b = d_t^T a
//     the first stage, strip by strip   d_a, d_b -> the rest of d_z, and the first layers' gradients
#pragma once

#include <tileweld/training/calls.cuh>
#include <tileweld/triangle/backward/kernels/planes.cuh>
#include <tileweld/triangle/backward/pack.cuh>
#include <tileweld/triangle/backward/problem.cuh>
#include <tileweld/triangle/engine.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using matrix = view<gradient, 2>;
  using planes = view<gradient, 3>;  // [entry, channel, position]
  using biases = training::biases<real>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const triangle_options& options, cudaStream_t stream) {
    auto made = load_engine<triangle::engine<T, automatic_tiles>>(problem, device, options, stream);
    TILEWELD_TRY(made);
    forward_ = *std::move(made);
    options_ = options;
    TILEWELD_TRY(products_.load(training::gradient_precision<T>(options.precision), device));
    return load_kernels(device, transfer, fold_, unfold_, normalize_pairs_, through_norm_in_, output_gate_, drop_out_,
                        normalize_planes_, through_norm_out_, gate_sides_, through_sides_);
  }

  void carve(arena& places) {
    forward_->carve(places);
    of_z_.carve(places, side_rows() + channels(), channels(), side_rows() + (options_.gate_reads_raw ? 0 : channels()));
    of_t_.carve(places, channels(), hidden(), channels());
  }

  status pack(const triangle_weights& weights, cudaStream_t stream) {
    training::transfers copies(transfer, stream);
    of_z_.hold(weights.norm_in, copies);
    of_t_.hold(weights.norm_out, copies);
    of_t_.hold(weights.proj_out, 0, copies);
    for_each_layer_of_z(weights,
                        [&](const linear_weights& layer, int first, int) { of_z_.hold(layer, first, copies); });
    TILEWELD_TRY(copies.launch());
    for (const auto* layers : {&of_z_, &of_t_})
      TILEWELD_TRY(fold_.for_each(layers->weight.extent(0) * warp_size, stream, *layers));
    return forward_->pack(weights, stream);
  }

  struct room {
    void* forward;  // the inference engine's workspace
    bool is_saved;  // it still holds a, b and t
    strip first;
    planes a, b, t;
    planes d_a, d_b, d_t;
    // Of a strip:
    matrix x;
    matrix d_x;
    gradient* wide;  // room for the first stage's four layers, or for the last stage's two and t twice
    real* of_position;
    view<real, 3> bias_sums;
    real* partials[2];
    // Of the call:
    folded_gradients<real> of_z;
    folded_gradients<real> of_t;
  };

  room carve_call(training::call_memory& places, const triangle_args<T>& args) const {
    schedule plan = *forward_->plan_for(args);  // without a limit it cannot fail
    const plane_format format{hidden(), sizeof(gradient), false};
    room at{};
    at.is_saved = options_.keep == keep::activations && plan.entries == args.z.extent(0) &&
                  forward_->format().element_bytes == format.element_bytes && !forward_->format().scaled;
    const std::size_t forward_bytes = at.is_saved ? 0 : *forward_->workspace_bytes(args);
    at.forward = (at.is_saved ? places.saved : places.workspace).template take<char>(0);

    arena& memory = places.workspace;
    plan.entries = args.z.extent(0);
    const auto take_planes = [&](arena& from, planes& a, planes& b, planes& t) {
      const workspace_planes all = workspace_planes::carve(from, plan, format);
      const auto as_view = [&](void* data) {
        return planes(static_cast<gradient*>(data), plan.entries, hidden(), plan.plane(plan.length).stride());
      };
      a = as_view(all.streamed.data), b = as_view(all.held.data), t = as_view(all.contracted);
    };
    take_planes(at.is_saved ? places.saved : memory, at.a, at.b, at.t);
    take_planes(memory, at.d_a, at.d_b, at.d_t);

    const index_t wide_rows = greatest(side_rows(), 2 * (padded_channels() + hidden()));
    constexpr index_t element_bytes = sizeof(gradient);
    at.first = first_strip(plan, (wide_rows + 2 * padded_channels()) * element_bytes, hidden() * element_bytes);
    const int positions = at.first.positions();
    at.x = training::take_matrix<gradient>(memory, positions, channels());
    at.d_x = training::take_matrix<gradient>(memory, positions, channels());
    at.wide = memory.take<gradient>(wide_rows * positions);
    at.of_position = memory.take<real>(positions);
    at.bias_sums = training::take_column_sums<real>(memory, 2, greatest(channels(), 2 * hidden()), device);
    const auto count_partials = [&](int rows) { return products_.count_partials(channels(), rows, positions); };
    at.partials[0] = memory.take<real>(greatest(count_partials(hidden()), count_partials(side_rows())));
    at.partials[1] = memory.take<real>(count_partials(channels()));
    at.of_z = folded_gradients<real>::take(memory, side_rows() + channels(), channels());
    at.of_t = folded_gradients<real>::take(memory, channels(), hidden());
    if (memory.bytes() < forward_bytes) memory.take<char>(static_cast<index_t>(forward_bytes - memory.bytes()));
    return at;
  }

  status forward(const triangle_training_args<T>& args, const room& at, cudaStream_t stream) const {
    triangle_args<T> update = args;
    if (!args.dropout.present()) return forward_->run(update, at.forward, stream);
    update.residual = {};
    TILEWELD_TRY(forward_->run(update, at.forward, stream));
    const training::run_grid<run_length<T>> grid(args.z.extent(0) * args.z.extent(1), args.z.extent(2), channels(),
                                                 device);
    return drop_out_.launch(grid.size(), stream, args.out, args.dropout, args.residual, grid);
  }

  status backward(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    const index_t batch = back.forward.z.extent(0);
    const auto square = [&](const planes& all) {
      return planes(all.data(), {batch * hidden(), at.first.columns, at.first.columns},
                    {all.stride(1), at.first.pitch, 1});
    };
    if (!at.is_saved) {
      TILEWELD_TRY(for_each_strip(at.first, batch, [&](const strip& part) {
        const result<matrix> layers = project_sides(back.forward, part, at, stream);
        return layers ? gate(gate_sides_, {*layers, at.of_position, {{at.a, part}, {at.b, part}}, {}}, stream).error()
                      : layers.error();
      }));
      TILEWELD_TRY(products_.multiply({square(at.a), square(at.b), square(at.t)}, {}, stream));
    }
    TILEWELD_TRY(
        for_each_strip(at.first, batch, [&](const strip& part) { return last_stage(back, part, at, stream); }));
    TILEWELD_TRY(products_.multiply({square(at.d_t), square(at.b).transposed(), square(at.d_a)}, {}, stream));
    TILEWELD_TRY(
        products_.multiply({square(at.d_t).transposed(), square(at.a).transposed(), square(at.d_b)}, {}, stream));
    TILEWELD_TRY(
        for_each_strip(at.first, batch, [&](const strip& part) { return first_stage(back, part, at, stream); }));
    return report(back, at, stream);
  }

 private:
  int channels() const { return problem.width.channels; }
  int padded_channels() const { return round_up(channels(), run_length<T>); }
  int hidden() const { return problem.width.hidden; }
  int side_rows() const { return 4 * hidden(); }

  /// Calls `body(layer, first row, rows)`, for weights or for their gradients.
  template <class Layers, class Body>
  void for_each_layer_of_z(const Layers& all, const Body& body) const {
    int first = 0;
    for (const auto* layer : {&all.proj_a, &all.gate_a, &all.proj_b, &all.gate_b}) {
      body(*layer, first, hidden());
      first += hidden();
    }
    body(all.gate_out, first, channels());
  }

  /// The first stage sees the incoming direction as the outgoing one, transposed.
  template <class View>
  View oriented(const View& tensor) const {
    return problem.direction == triangle_direction::incoming ? tensor.transposed(1, 2) : tensor;
  }

  pair_inputs<T> inputs_of(const view<const T, 4>& z, const strip& part, bool is_raw) const {
    return {part, part.of(z), static_cast<real>(options_.epsilon), is_raw};
  }

  result<matrix> project_sides(const triangle_args<T>& args, const strip& part, const room& at,
                               cudaStream_t stream) const {
    const matrix x = at.x.slice(0, 0, part.positions());
    const matrix layers(at.wide, side_rows(), part.positions());
    TILEWELD_TRY(normalize_pairs_.for_each(index_t{part.positions()} * pair_lanes, stream,
                                           inputs_of(oriented(args.z), part, false), x.broadcast(0),
                                           part.of(oriented(args.mask)), at.of_position));
    TILEWELD_TRY(products_.multiply(layers, of_z_.folded.weight.slice(0, 0, side_rows()), x, stream,
                                    biases::of_rows(of_z_.folded.bias)));
    return layers;
  }

  /// Returns the blocks for each channel.
  result<int> gate(const kernel<void (*)(side_gates<gradient>)>& way, const side_gates<gradient>& gates,
                   cudaStream_t stream) const {
    const int runs = gates.sides[0].part.positions() / run_length<T>;
    const int blocks = clamped(training::most_bands(device) / hidden(), 1, ceil_div(runs, run_threads));
    TILEWELD_TRY(way.launch({blocks, hidden(), 2}, stream, gates));
    return blocks;
  }

  /// Adds a strip's share to the gradient of some layers, as [C, rows].
  status add_gradient(const view<real, 2>& to, real* partials, const matrix& by_position, const matrix& rows,
                      const strip& part, training::transfers& sums, cudaStream_t stream) const {
    const auto terms = products_.gradient(partials, by_position.transposed(), rows, stream);
    if (terms) sums.sum(to, *terms, !part.is_first());
    return terms.error();
  }

  /// d_z = addend + the norm's transpose of `operand` times some of the folded layers.
  status add_to_d_z(const pair_inputs<T>& in, const matrix& operand, int first_row, const view<const T, 4>& addend,
                    const view<T, 4>& d_z, const room& at, cudaStream_t stream) const {
    if (!d_z.present()) return {};
    const matrix d_x = at.d_x.slice(0, 0, in.part.positions());
    TILEWELD_TRY(
        products_.multiply(d_x, operand, of_z_.folded.transposed.slice(1, first_row, operand.extent(1)), stream));
    return through_norm_in_.for_each(index_t{in.part.positions()} * pair_lanes, stream, in, d_x.broadcast(0),
                                     in.part.of(addend), in.part.of(d_z));
  }

  status last_stage(const triangle_backward_args<T>& back, const strip& part, const room& at,
                    cudaStream_t stream) const {
    const index_t positions = part.positions();
    const auto by_position = [&](int which) {
      return matrix(at.wide + which * positions * padded_channels(), {positions, channels()}, {padded_channels(), 1});
    };
    const matrix values = by_position(0);
    const matrix logits = by_position(1);
    const matrix t(by_position(2).data(), hidden(), positions);
    const matrix d_t(t.data() + t.size(), hidden(), positions);
    const matrix x = at.x.slice(0, 0, positions);
    const pair_inputs<T> in = inputs_of(back.forward.z, part, options_.gate_reads_raw);
    const index_t plane_blocks = ceil_div(positions, channel_walk<gradient>::block_positions);

    TILEWELD_TRY(normalize_pairs_.for_each(positions * pair_lanes, stream, in, x.broadcast(0), {}, nullptr));
    TILEWELD_TRY(products_.multiply(logits, x, of_z_.folded.weight.slice(0, side_rows(), channels()), stream,
                                    biases::of_columns(of_z_.folded.bias.slice(0, side_rows(), channels()))));
    TILEWELD_TRY(normalize_planes_.launch(plane_blocks, stream, {at.t, part}, in.epsilon, t, at.of_position));
    TILEWELD_TRY(
        products_.multiply(values, t.transposed(), of_t_.folded.weight, stream, biases::of_columns(of_t_.folded.bias)));

    const index_t lines = index_t{part.entries} * part.rows;
    const training::run_grid<run_length<T>> grid(lines, part.pitch, channels(), device);
    TILEWELD_TRY(output_gate_.launch(
        grid.size(), stream,
        {part, part.of(back.d_out), part.of(back.forward.dropout), training::split_axis(values, 0, lines),
         training::split_axis(logits, 0, lines), at.bias_sums},
        grid));
    TILEWELD_TRY(products_.multiply(d_t, of_t_.folded.transposed, values, stream));
    TILEWELD_TRY(through_norm_out_.launch(plane_blocks, stream, d_t, t, at.of_position, {at.d_t, part}));

    training::transfers sums(transfer, stream);
    const view<real, 3> bias_sums = grid.used(at.bias_sums).slice(2, 0, channels());
    sums.sum(at.of_t.bias, bias_sums.select(1, 0), !part.is_first());
    sums.sum(at.of_z.bias.slice(0, side_rows(), channels()), bias_sums.select(1, 1), !part.is_first());
    TILEWELD_TRY(add_gradient(at.of_t.weight, at.partials[0], values, t, part, sums, stream));
    TILEWELD_TRY(add_gradient(at.of_z.weight.slice(0, side_rows(), channels()), at.partials[1], logits, x.transposed(),
                              part, sums, stream));
    TILEWELD_TRY(sums.launch());
    return add_to_d_z(in, logits, side_rows(), residual_is_z(back.forward) ? back.d_out : view<const T, 4>(), back.d_z,
                      at, stream);
  }

  status first_stage(const triangle_backward_args<T>& back, const strip& part, const room& at,
                     cudaStream_t stream) const {
    const result<matrix> layers = project_sides(back.forward, part, at, stream);
    TILEWELD_TRY(layers);
    const view<real, 2> bias_sums(at.bias_sums.data(), at.bias_sums.extent(0), side_rows());
    const result<int> blocks =
        gate(through_sides_, {*layers, at.of_position, {{at.d_a, part}, {at.d_b, part}}, bias_sums}, stream);
    TILEWELD_TRY(blocks);

    training::transfers sums(transfer, stream);
    sums.sum(at.of_z.bias.slice(0, 0, side_rows()), bias_sums.slice(0, 0, *blocks), !part.is_first());
    TILEWELD_TRY(add_gradient(at.of_z.weight.slice(0, 0, side_rows()).transposed(), at.partials[0],
                              at.x.slice(0, 0, part.positions()), *layers, part, sums, stream));
    TILEWELD_TRY(sums.launch());
    return add_to_d_z(inputs_of(oriented(back.forward.z), part, false), layers->transposed(), 0, oriented(back.d_z),
                      oriented(back.d_z), at, stream);
  }

  status report(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    TILEWELD_TRY(unfold_.for_each(index_t{channels()} * warp_size, stream, of_z_, at.of_z));
    TILEWELD_TRY(unfold_.for_each(index_t{hidden()} * warp_size, stream, of_t_, at.of_t));
    training::transfers copies(transfer, stream);
    const auto give = [&](const auto& to, const auto& weight, const view<real, 1>& bias) {
      copies.copy_or_add(to.weight, weight, back.accumulate);
      copies.copy_or_add(to.bias, bias, back.accumulate);
    };
    for_each_layer_of_z(back.d_weights, [&](const linear_gradients& to, int first, int rows) {
      give(to, at.of_z.weight.slice(0, first, rows), at.of_z.bias.slice(0, first, rows));
    });
    give(back.d_weights.proj_out, at.of_t.weight, at.of_t.bias);
    give(back.d_weights.norm_in, at.of_z.norm.select(0, 0), at.of_z.norm.select(0, 1));
    give(back.d_weights.norm_out, at.of_t.norm.select(0, 0), at.of_t.norm.select(0, 1));
    return copies.launch();
  }

  owner<triangle::engine<T, automatic_tiles>> forward_{nullptr, nullptr};
  triangle_options options_;
  training::products<gradient> products_;
  folded_layers<gradient> of_z_;  // the four of the first stage, and the output gate
  folded_layers<gradient> of_t_;
  kernel<decltype(&fold_norm<gradient>)> fold_{fold_norm<gradient>};
  kernel<decltype(&unfold_norm<gradient>)> unfold_{unfold_norm<gradient>, {2 * warp_size}};
  kernel<decltype(&normalize_pairs<T>)> normalize_pairs_{normalize_pairs<T>, training::run_launch};
  kernel<decltype(&through_norm_in<T>)> through_norm_in_{through_norm_in<T>, training::run_launch};
  kernel<decltype(&through_output_gate<T>)> output_gate_{through_output_gate<T>, training::run_launch};
  kernel<decltype(&drop_out<T>)> drop_out_{drop_out<T>, training::run_launch};
  kernel<decltype(&normalize_planes<gradient>)> normalize_planes_{normalize_planes<gradient>, training::run_launch};
  kernel<decltype(&through_norm_out<gradient>)> through_norm_out_{through_norm_out<gradient>, training::run_launch};
  kernel<void (*)(side_gates<gradient>)> gate_sides_{gate_sides<gradient, false>, training::run_launch};
  kernel<void (*)(side_gates<gradient>)> through_sides_{gate_sides<gradient, true>, training::run_launch};
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
