// The mixer in training, between the caller's streams.
#pragma once

#include <tileweld/hyena/backward/chain.cuh>
#include <tileweld/tile/gradient.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

/// Streams of __half go through the chain as copies in float.
template <class T>
class mixer_engine : public training::engine_base<mixer_problem> {
  using gradient = tile::gradient_t<T>;
  static constexpr bool copies_streams = !std::is_same_v<T, gradient>;

 public:
  using training::engine_base<mixer_problem>::engine_base;

  status load(const hyena_options& options, cudaStream_t stream) {
    keeps_ = options.keep == keep::activations;
    TILEWELD_TRY(transfer.load(device));
    return chain_.load(options, device, stream);
  }

  void carve(arena& places) { chain_.carve(places); }

  status pack(const hyena_mixer_weights& weights, cudaStream_t stream) {
    training::transfers copies(transfer, stream);
    TILEWELD_TRY(chain_.pack(weights, copies, stream));
    return copies.launch();
  }

  struct call_room {
    typename chain<gradient>::kept results;
    view<gradient, 3> copies;  // of the streams, and then of y or d_y
    view<gradient, 3> d_copies;
    typename chain<gradient>::scratch scratch;
  };

  call_room carve_call(training::call_memory& places, const hyena_mixer_args<T>& args) const {
    const index_t batch = args.value.extent(0);
    const index_t length = args.value.extent(2);
    const auto take_copies = [&](index_t count) {
      return take_streams<gradient>(places.workspace, batch, copies_streams ? count * problem.channels : 0, length);
    };
    return {chain_.take_results(keeps_ ? places.saved : places.workspace, batch, length),
            take_copies(problem.streams() + 1), take_copies(problem.streams()),
            chain_.take_scratch(places.workspace, batch, length)};
  }

  status forward(const hyena_mixer_args<T>& args, const call_room& room, cudaStream_t stream) const {
    training::transfers copies(transfer, stream);
    const stream_list<const gradient> streams = streams_of(args, room, copies);
    TILEWELD_TRY(copies.launch());
    const view<gradient, 3> y = in_place_of(args.y, room.copies, problem.streams());
    TILEWELD_TRY(chain_.forward(streams, room.results, y, room.scratch, stream));
    if (copies_streams) copies.copy(args.y, y);
    return copies.launch();
  }

  status backward(const hyena_mixer_backward_args<T>& back, const call_room& room, cudaStream_t stream) const {
    training::transfers copies(transfer, stream);
    const stream_list<const gradient> streams = streams_of(back.forward, room, copies);
    const view<const gradient, 3> d_y = copied(back.d_y, room, problem.streams(), copies);
    TILEWELD_TRY(copies.launch());
    if (!keeps_) TILEWELD_TRY(chain_.forward(streams, room.results, {}, room.scratch, stream));

    const auto wanted = [&](index_t which) {
      return which == problem.order() ? back.d_value
                                      : training::entry_or_empty(back.d_gates, static_cast<std::size_t>(which));
    };
    stream_list<gradient> d_streams;
    for (index_t i = 0; i < problem.streams(); ++i) d_streams.push_back(in_place_of(wanted(i), room.d_copies, i));
    TILEWELD_TRY(chain_.backward(streams, room.results, d_y, {d_streams, {}, back.d_weights, back.accumulate},
                                 room.scratch, copies, stream));
    for (index_t i = 0; copies_streams && i < problem.streams(); ++i)
      copies.copy(wanted(i), d_streams[static_cast<std::size_t>(i)]);
    return copies.launch();
  }

 private:
  /// The tensor itself, or the place of its copy.
  template <class U>
  auto in_place_of(const view<U, 3>& tensor, [[maybe_unused]] const view<gradient, 3>& places,
                   [[maybe_unused]] index_t which) const {
    if constexpr (copies_streams) {
      return tensor.present() ? places.slice(1, which * problem.channels, problem.channels) : view<gradient, 3>();
    } else {
      return tensor;
    }
  }

  view<const gradient, 3> copied(const view<const T, 3>& tensor, const call_room& room, index_t which,
                                 [[maybe_unused]] training::transfers& copies) const {
    const auto place = in_place_of(tensor, room.copies, which);
    if constexpr (copies_streams) copies.copy(place, tensor);
    return place;
  }

  stream_list<const gradient> streams_of(const hyena_mixer_args<T>& args, const call_room& room,
                                         training::transfers& copies) const {
    stream_list<const gradient> streams;
    index_t which = 0;
    for (const view<const T, 3>& gate : args.gates) streams.push_back(copied(gate, room, which++, copies));
    streams.push_back(copied(args.value, room, which, copies));
    return streams;
  }

  chain<gradient> chain_{problem};
  bool keeps_ = true;
};

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
