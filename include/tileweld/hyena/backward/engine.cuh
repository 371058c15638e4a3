// Hyena in training: the chain between GEMMs. The streams are [channels, tokens], so that each GEMM takes all samples.
#pragma once

#include <tileweld/hyena/backward/mixer.cuh>
#include <tileweld/hyena/plan.cuh>
#include <tileweld/training/kernels/runs.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using matrix = view<gradient, 2>;
  using biases = training::biases<real>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const hyena_options& options, cudaStream_t stream) {
    keeps_ = options.keep == keep::activations;
    TILEWELD_TRY(products_.load(training::gradient_precision<T>(options.precision), device));
    TILEWELD_TRY(load_kernels(device, transfer, summer_));
    return chain_.load(options, device, stream);
  }

  void carve(arena& places) {
    in_proj_.carve(places, problem.streams() * problem.channels, problem.inputs);
    out_proj_.carve(places, problem.outputs, problem.channels);
    chain_.carve(places);
  }

  status pack(const hyena_weights& weights, cudaStream_t stream) {
    training::transfers copies(transfer, stream);
    in_proj_.pack(weights.in_proj, copies);
    out_proj_.pack(weights.out_proj, copies);
    TILEWELD_TRY(chain_.pack(weights.mixer, copies, stream));
    return copies.launch();
  }

  struct call_room {
    index_t batch;
    // What `forward` leaves:
    matrix streams;
    typename chain<gradient>::kept results;
    matrix mixed;

    matrix inputs;  // [tokens, features], for tensors that a GEMM cannot take as they are
    matrix outputs;
    matrix d_mixed;
    matrix d_streams;
    real* in_partials;
    real* out_partials;
    view<real, 3> bias_sums;
    typename chain<gradient>::scratch scratch;
  };

  call_room carve_call(training::call_memory& places, const hyena_args<T>& args) const {
    auto& [saved, workspace] = places;
    const view<const T, 3>& x = args.x;
    using training::take_matrix;
    const index_t tokens = x.extent(0) * x.extent(1);
    const index_t all_channels = problem.streams() * problem.channels;
    arena& kept = keeps_ ? saved : workspace;
    return {x.extent(0),
            take_matrix<gradient>(kept, all_channels, tokens),
            chain_.take_results(kept, x.extent(0), x.extent(1)),
            take_matrix<gradient>(kept, problem.channels, tokens),
            take_matrix<gradient>(workspace, tokens, problem.inputs),
            take_matrix<gradient>(workspace, tokens, problem.outputs),
            take_matrix<gradient>(workspace, problem.channels, tokens),
            take_matrix<gradient>(workspace, all_channels, tokens),
            workspace.take<real>(products_.count_partials(problem.inputs, all_channels, tokens)),
            workspace.take<real>(products_.count_partials(problem.outputs, problem.channels, tokens)),
            training::take_column_sums<real>(workspace, 1, problem.outputs, device),
            chain_.take_scratch(workspace, x.extent(0), x.extent(1))};
  }

  status forward(const hyena_args<T>& args, const call_room& room, cudaStream_t stream) const {
    training::transfers copies(transfer, stream);
    const view<const gradient, 2> x = read_tokens(args.x, room.inputs, copies);
    TILEWELD_TRY(copies.launch());
    TILEWELD_TRY(mix(x, room, stream));
    return write_tokens(args.y, room.outputs, room.mixed, out_proj_.weight, biases::of_columns(out_proj_.bias), stream);
  }

  status backward(const hyena_backward_args<T>& back, const call_room& room, cudaStream_t stream) const {
    training::transfers copies(transfer, stream);
    const view<const gradient, 2> x = read_tokens(back.forward.x, room.inputs, copies);
    const view<const gradient, 2> d_y = read_tokens(back.d_y, room.outputs, copies);
    TILEWELD_TRY(copies.launch());
    if (!keeps_) TILEWELD_TRY(mix(x, room, stream));

    const auto sum_weight = [&](const any_mutable_view<2>& to, real* partials, const view<const gradient, 2>& tokens,
                                const matrix& streams) -> status {
      if (!to.present()) return {};
      const auto terms = products_.gradient(partials, tokens.transposed(), streams, stream);
      if (terms) copies.sum(to, *terms, back.accumulate);
      return terms.error();
    };
    const hyena_gradients& d_weights = back.d_weights;
    TILEWELD_TRY(sum_weight(d_weights.out_proj.weight, room.out_partials, d_y, room.mixed));
    if (d_weights.out_proj.bias.present()) {
      const auto terms = summer_.run(room.bias_sums, d_y, device, stream);
      TILEWELD_TRY(terms);
      copies.sum(d_weights.out_proj.bias, *terms, back.accumulate);
    }
    TILEWELD_TRY(products_.multiply(room.d_mixed, out_proj_.transposed, d_y, stream));
    typename chain<gradient>::gradients wanted{
        list_of<gradient>(room.d_streams, room), {}, d_weights.mixer, back.accumulate};
    for (index_t i = 0; d_weights.in_proj.bias.present() && i < problem.streams(); ++i)
      wanted.biases.push_back(d_weights.in_proj.bias.chunk(0, place_of(i), problem.streams()));
    TILEWELD_TRY(chain_.backward(list_of<const gradient>(room.streams, room), room.results,
                                 by_sample(room.d_mixed, room), wanted, room.scratch, copies, stream));
    TILEWELD_TRY(sum_weight(d_weights.in_proj.weight.transposed(), room.in_partials, x, room.d_streams));
    TILEWELD_TRY(copies.launch());
    return back.d_x.present() ? write_tokens(back.d_x, room.inputs, room.d_streams, in_proj_.transposed, {}, stream)
                              : status();
  }

 private:
  static view<gradient, 3> by_sample(const matrix& streams, const call_room& room) {
    return training::split_axis(streams, 1, room.batch).transposed(0, 1);
  }

  /// In the in-projection, of a stream by the chain's numbers.
  index_t place_of(index_t i) const { return i == problem.order() ? problem.value_stream() : problem.gate_stream(i); }

  template <class Element>
  stream_list<Element> list_of(const matrix& streams, const call_room& room) const {
    stream_list<Element> list;
    for (index_t i = 0; i < problem.streams(); ++i)
      list.push_back(by_sample(streams.chunk(0, place_of(i), problem.streams()), room));
    return list;
  }

  status mix(const view<const gradient, 2>& x, const call_room& room, cudaStream_t stream) const {
    TILEWELD_TRY(products_.multiply(room.streams, in_proj_.weight, x, stream, biases::of_rows(in_proj_.bias)));
    return chain_.forward(list_of<const gradient>(room.streams, room), room.results, by_sample(room.mixed, room),
                          room.scratch, stream);
  }

  /// A [batch, length, features] tensor as a matrix of whole 16-byte words; absent if it is not one.
  template <class Element, class U>
  static view<Element, 2> as_tokens([[maybe_unused]] const view<U, 3>& tensor) {
    if constexpr (std::is_same_v<Element, U>) {
      if (can_join_samples(tensor) && fits_tma(tensor) && tensor.extent(1) > 1 && tensor.stride(2) == 1 &&
          tensor.extent(2) % tile::vector_length<U> == 0) {
        return join_samples(tensor).select(0, 0);
      }
    }
    return {};
  }

  static view<const gradient, 2> read_tokens(const view<const T, 3>& tensor, const matrix& spare,
                                             training::transfers& copies) {
    if (const auto tokens = as_tokens<const gradient>(tensor); tokens.present()) return tokens;
    copies.copy(training::split_axis(spare, 0, tensor.extent(0)), tensor);
    return spare;
  }

  status write_tokens(const view<T, 3>& tensor, const matrix& spare, const matrix& streams, const matrix& weight,
                      const biases& terms, cudaStream_t stream) const {
    const matrix tokens = as_tokens<gradient>(tensor);
    TILEWELD_TRY(products_.multiply(tokens.present() ? tokens : spare, streams.transposed(), weight, stream, terms));
    training::transfers copies(transfer, stream);
    if (!tokens.present()) copies.copy(tensor, training::split_axis(spare, 0, tensor.extent(0)));
    return copies.launch();
  }

  training::products<gradient> products_;
  training::column_summer<gradient> summer_;
  training::packed_linear<gradient> in_proj_;
  training::packed_linear<gradient> out_proj_;
  chain<gradient> chain_{problem};
  bool keeps_ = true;
};

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
