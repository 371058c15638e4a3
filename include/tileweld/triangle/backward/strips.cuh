// Both stages backwards for any type, width and strides: strip by strip, as elementwise kernels between GEMMs.
#pragma once

#include <tileweld/triangle/backward/kernels/planes.cuh>
#include <tileweld/triangle/backward/pack.cuh>
#include <tileweld/triangle/backward/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// What lasts through a backward pass. The planes are [entry, channel, position].
template <class G>
struct call_tensors {
  view<G, 3> a, b, t;
  view<G, 3> d_a, d_b, d_t;
  folded_gradients<sum_t<G>> of_z;
  folded_gradients<sum_t<G>> of_t;
};

template <class T>
class strip_launcher {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using matrix = view<gradient, 2>;
  using biases = training::biases<real>;

 public:
  strip_launcher(const problem& sizes, const device_facts& device, const training::transfer_kernel& transfer,
                 const training::products<gradient>& products, const folded_layers<gradient>& of_z,
                 const folded_layers<gradient>& of_t)
      : problem_(sizes), device_(device), transfer_(transfer), products_(products), of_z_(of_z), of_t_(of_t) {}

  status load() {
    return load_kernels(device_, normalize_pairs_, through_norm_in_, output_gate_, normalize_planes_, through_norm_out_,
                        gate_sides_, through_sides_);
  }

  struct room {
    call_tensors<gradient> call;
    strip first;
    matrix x;
    matrix d_x;
    gradient* wide;  // for the first stage's four layers, or for the last stage's two and t twice
    real* of_position;
    view<real, 3> bias_sums;
    real* partials[2];
  };

  room take_room(arena& memory, const schedule& plan, const call_tensors<gradient>& call) const {
    constexpr index_t element_bytes = sizeof(gradient);
    const index_t wide_rows = greatest(side_rows(), 2 * (padded_channels() + hidden()));
    const strip first =
        first_strip(plan, (wide_rows + 2 * padded_channels()) * element_bytes, hidden() * element_bytes);
    const int positions = first.positions();
    const auto count_partials = [&](int rows) { return products_.count_partials(channels(), rows, positions); };
    return {call,
            first,
            training::take_matrix<gradient>(memory, positions, channels()),
            training::take_matrix<gradient>(memory, positions, channels()),
            memory.take<gradient>(wide_rows * positions),
            memory.take<real>(positions),
            training::take_column_sums<real>(memory, 2, greatest(channels(), 2 * hidden()), device_),
            {memory.take<real>(greatest(count_partials(hidden()), count_partials(side_rows()))),
             memory.take<real>(count_partials(channels()))}};
  }

  /// a and b again.
  status compute_sides(const triangle_args<T>& args, const room& at, cudaStream_t stream) const {
    return for_each_strip(at.first, args.z.extent(0), [&](const strip& part) {
      const result<matrix> layers = project_sides(args, part, at, stream);
      return layers ? gate(gate_sides_, {*layers, at.of_position, {{at.call.a, part}, {at.call.b, part}}, {}}, stream)
                          .error()
                    : layers.error();
    });
  }

  status last_stage(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    return for_each_strip(at.first, back.d_out.extent(0),
                          [&](const strip& part) { return last_stage(back, part, at, stream); });
  }

  status first_stage(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    return for_each_strip(at.first, back.d_out.extent(0),
                          [&](const strip& part) { return first_stage(back, part, at, stream); });
  }

 private:
  int channels() const { return problem_.width.channels; }
  int padded_channels() const { return round_up(channels(), run_length<T>); }
  int hidden() const { return problem_.width.hidden; }
  int side_rows() const { return problem_.side_rows(); }

  pair_inputs<T> inputs_of(const view<const T, 4>& z, const strip& part, bool is_raw) const {
    return {part, part.of(z), static_cast<real>(problem_.epsilon), is_raw};
  }

  result<matrix> project_sides(const triangle_args<T>& args, const strip& part, const room& at,
                               cudaStream_t stream) const {
    const matrix x = at.x.slice(0, 0, part.positions());
    const matrix layers(at.wide, side_rows(), part.positions());
    TILEWELD_TRY(normalize_pairs_.for_each(index_t{part.positions()} * pair_lanes, stream,
                                           inputs_of(problem_.oriented(args.z), part, false), x.broadcast(0),
                                           part.of(problem_.oriented(args.mask)), at.of_position));
    TILEWELD_TRY(products_.multiply(layers, of_z_.folded.weight.slice(0, 0, side_rows()), x, stream,
                                    biases::of_rows(of_z_.folded.bias)));
    return layers;
  }

  /// Returns the blocks for each channel.
  result<int> gate(const kernel<void (*)(side_gates<gradient>)>& way, const side_gates<gradient>& gates,
                   cudaStream_t stream) const {
    const int runs = gates.sides[0].part.positions() / run_length<T>;
    const int blocks = clamped(tile::most_bands(device_) / hidden(), 1, ceil_div(runs, run_threads));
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
    const pair_inputs<T> in = inputs_of(back.forward.z, part, problem_.gate_reads_raw);
    const index_t plane_blocks = ceil_div(positions, channel_walk<gradient>::block_positions);

    TILEWELD_TRY(normalize_pairs_.for_each(positions * pair_lanes, stream, in, x.broadcast(0), {}, nullptr));
    TILEWELD_TRY(products_.multiply(logits, x, of_z_.folded.weight.slice(0, side_rows(), channels()), stream,
                                    biases::of_columns(of_z_.folded.bias.slice(0, side_rows(), channels()))));
    TILEWELD_TRY(normalize_planes_.launch(plane_blocks, stream, {at.call.t, part}, in.epsilon, t, at.of_position));
    TILEWELD_TRY(
        products_.multiply(values, t.transposed(), of_t_.folded.weight, stream, biases::of_columns(of_t_.folded.bias)));

    const index_t lines = index_t{part.entries} * part.rows;
    const tile::run_grid<run_length<T>> grid(lines, part.pitch, channels(), device_);
    TILEWELD_TRY(output_gate_.launch(
        grid.size(), stream,
        {part, part.of(back.d_out), part.of(back.forward.dropout), training::split_axis(values, 0, lines),
         training::split_axis(logits, 0, lines), at.bias_sums},
        grid));
    TILEWELD_TRY(products_.multiply(d_t, of_t_.folded.transposed, values, stream));
    TILEWELD_TRY(through_norm_out_.launch(plane_blocks, stream, d_t, t, at.of_position, {at.call.d_t, part}));

    training::transfers sums(transfer_, stream);
    const view<real, 3> bias_sums = grid.used(at.bias_sums).slice(2, 0, channels());
    sums.sum(at.call.of_t.bias, bias_sums.select(1, 0), !part.is_first());
    sums.sum(at.call.of_z.bias.slice(0, side_rows(), channels()), bias_sums.select(1, 1), !part.is_first());
    TILEWELD_TRY(add_gradient(at.call.of_t.weight, at.partials[0], values, t, part, sums, stream));
    TILEWELD_TRY(add_gradient(at.call.of_z.weight.slice(0, side_rows(), channels()), at.partials[1], logits,
                              x.transposed(), part, sums, stream));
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
        gate(through_sides_, {*layers, at.of_position, {{at.call.d_a, part}, {at.call.d_b, part}}, bias_sums}, stream);
    TILEWELD_TRY(blocks);

    training::transfers sums(transfer_, stream);
    sums.sum(at.call.of_z.bias.slice(0, 0, side_rows()), bias_sums.slice(0, 0, *blocks), !part.is_first());
    TILEWELD_TRY(add_gradient(at.call.of_z.weight.slice(0, 0, side_rows()).transposed(), at.partials[0],
                              at.x.slice(0, 0, part.positions()), *layers, part, sums, stream));
    TILEWELD_TRY(sums.launch());
    return add_to_d_z(inputs_of(problem_.oriented(back.forward.z), part, false), layers->transposed(), 0,
                      problem_.oriented(back.d_z), problem_.oriented(back.d_z), at, stream);
  }

  const problem& problem_;
  const device_facts& device_;
  const training::transfer_kernel& transfer_;
  const training::products<gradient>& products_;
  const folded_layers<gradient>& of_z_;
  const folded_layers<gradient>& of_t_;
  kernel<decltype(&normalize_pairs<T>)> normalize_pairs_{normalize_pairs<T>, tile::run_launch};
  kernel<decltype(&through_norm_in<T>)> through_norm_in_{through_norm_in<T>, tile::run_launch};
  kernel<decltype(&through_output_gate<T>)> output_gate_{through_output_gate<T>, tile::run_launch};
  kernel<decltype(&normalize_planes<gradient>)> normalize_planes_{normalize_planes<gradient>, tile::run_launch};
  kernel<decltype(&through_norm_out<gradient>)> through_norm_out_{through_norm_out<gradient>, tile::run_launch};
  kernel<void (*)(side_gates<gradient>)> gate_sides_{gate_sides<gradient, false>, tile::run_launch};
  kernel<void (*)(side_gates<gradient>)> through_sides_{gate_sides<gradient, true>, tile::run_launch};
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
