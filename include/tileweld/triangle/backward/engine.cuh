// The triangle update in training. `forward` is the inference engine. The a, b and t that it leaves are what is
// saved; without them, `backward` starts by computing them again. Then it takes three steps:
//
//     the last stage     d_out -> d_t, the output gate's share of d_z, and the last layers' gradients
//     two batched GEMMs  d_a = d_t b, and d_b = d_t^T a
//     the first stage    d_a, d_b -> the rest of d_z, and the first layers' gradients
#pragma once

#include <tileweld/training/calls.cuh>
#include <tileweld/triangle/backward/fused.cuh>
#include <tileweld/triangle/backward/scaled_planes.cuh>
#include <tileweld/triangle/backward/strips.cuh>
#include <tileweld/triangle/engine.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using planes = view<gradient, 3>;
  static constexpr bool has_fused_stages = !std::is_same_v<T, double>;
  static constexpr bool in_floats = std::is_same_v<gradient, float>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const triangle_options& options, cudaStream_t stream) {
    auto made = load_engine<triangle::engine<T, automatic_tiles>>(problem, device, options, stream);
    TILEWELD_TRY(made);
    forward_ = *std::move(made);
    forward_->leave_t_plain();
    keeps_ = options.keep == keep::activations;
    const precision mode = training::gradient_precision<T>(options.precision);
    TILEWELD_TRY(products_.load(mode, device));
    TILEWELD_TRY(strips_.load());
    if constexpr (has_fused_stages) TILEWELD_TRY(fused_.load(mode));
    if constexpr (in_floats) {
      if (forward_->format().scaled) TILEWELD_TRY(scaled_.load(fused_.exists()));
    }
    return load_kernels(device, transfer, fold_, unfold_, drop_out_);
  }

  void carve(arena& places) {
    forward_->carve(places);
    of_z_.carve(places, side_rows() + channels(), channels(), side_rows() + (problem.gate_reads_raw ? 0 : channels()));
    of_t_.carve(places, channels(), hidden(), channels());
    if constexpr (has_fused_stages) fused_.carve(places);
  }

  status pack(const triangle_weights& weights, cudaStream_t stream) {
    constexpr int block_rows = tile::run_threads / warp_size;
    TILEWELD_TRY(forward_->pack(weights, stream));
    TILEWELD_TRY(fold_.launch({ceil_div(side_rows() + channels(), block_rows), 2}, stream,
                              {of_z_, of_t_, weights, problem.width}));
    if constexpr (has_fused_stages) TILEWELD_TRY(fused_.pack(stream));
    return {};
  }

  struct room {
    void* forward;         // the inference engine's workspace
    bool leaves_planes;    // there, as a, b and t
    bool are_scaled;       // those planes
    view<T, 4> spare_out;  // where they are not kept, for running it again
    schedule plan;
    typename strip_launcher<T>::room strips;
    float* fused;
    rescaling scaled;
  };

  room carve_call(training::call_memory& places, const triangle_args<T>& args) const {
    const plane_format format{hidden(), sizeof(gradient), false};
    const index_t batch = args.z.extent(0);
    room at{};
    at.plan = *forward_->plan_for(args);  // without a limit it cannot fail
    const bool is_one_pass = std::exchange(at.plan.entries, batch) == batch;
    at.are_scaled = is_one_pass && forward_->format().scaled;
    at.leaves_planes = at.are_scaled || (is_one_pass && forward_->format().element_bytes == format.element_bytes);
    arena& scratch = places.workspace;
    arena& kept = keeps_ && at.leaves_planes ? places.saved : scratch;
    arena forward = kept;
    at.forward = forward.take<char>(at.leaves_planes ? 0 : static_cast<index_t>(*forward_->workspace_bytes(args)));

    call_tensors<gradient> call;
    const auto as_view = [&](void* data) {
      return planes(static_cast<gradient*>(data), batch, hidden(), at.plan.plane(at.plan.length).stride());
    };
    const auto take_planes = [&](arena& from, planes& a, planes& b, planes& t) {
      const workspace_planes all = workspace_planes::carve(from, at.plan, format);
      a = as_view(all.streamed.data), b = as_view(all.held.data), t = as_view(all.contracted);
    };
    const workspace_planes scaled =
        at.are_scaled ? workspace_planes::carve(kept, at.plan, forward_->format()) : workspace_planes();
    if (!at.are_scaled) take_planes(kept, call.a, call.b, call.t);
    arena again = scratch;
    if (!keeps_ && at.leaves_planes)
      at.spare_out = {again.take<T>(args.z.size()), batch, at.plan.length, at.plan.length, channels()};
    take_planes(scratch, call.d_a, call.d_b, call.d_t);
    if constexpr (in_floats) {
      if (at.are_scaled) {
        // Widened t and b have been read for the last time when d_a and d_b are written.
        call.a = as_view(scratch.take<gradient>(call.d_a.size())), call.b = call.d_b, call.t = call.d_a;
        at.scaled = take_rescaling(scratch, at.plan, scaled, call.d_t, forward_->packed());
      }
    }
    call.of_z = folded_gradients<real>::take(scratch, side_rows() + channels(), channels());
    call.of_t = folded_gradients<real>::take(scratch, channels(), hidden());
    arena fused = scratch;
    if constexpr (has_fused_stages) at.fused = fused_.take_room(fused, args.z);
    at.strips = strips_.take_room(scratch, at.plan, call);
    for (const arena& other : {at.leaves_planes ? again : forward, fused}) {
      if (other.bytes() > scratch.bytes()) scratch = other;
    }
    return at;
  }

  status forward(const triangle_training_args<T>& args, const room& at, cudaStream_t stream) const {
    triangle_args<T> update = args;
    if (args.dropout.present()) update.residual = {};
    TILEWELD_TRY(forward_->run(update, at.forward, stream));
    if (!args.dropout.present()) return {};
    const tile::run_grid<run_length<T>> grid(args.z.extent(0) * args.z.extent(1), args.z.extent(2), channels(), device);
    return drop_out_.launch(grid.size(), stream, args.out, args.dropout, args.residual, grid);
  }

  status backward(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    const call_tensors<gradient>& call = at.strips.call;
    if (at.spare_out.present()) {
      triangle_args<T> again = back.forward;
      again.out = at.spare_out;
      again.residual = {};
      TILEWELD_TRY(forward_->run(again, at.forward, stream));
    } else if (!at.leaves_planes) {
      TILEWELD_TRY(strips_.compute_sides(back.forward, at.strips, stream));
      TILEWELD_TRY(products_.multiply({squares(call.a, at.plan), squares(call.b, at.plan), squares(call.t, at.plan)},
                                      {}, stream));
    }
    if constexpr (has_fused_stages) {
      const bool fuses = fused_.takes(back) && at.are_scaled == forward_->format().scaled;
      TILEWELD_TRY(fuses ? take_fused_steps(back, at, stream) : take_steps_in_strips(back, at, stream));
    } else {
      TILEWELD_TRY(take_steps_in_strips(back, at, stream));
    }
    return unfold_.launch({greatest(channels(), hidden()), 2}, stream,
                          {{of_z_, of_t_, back.d_weights, problem.width}, {call.of_z, call.of_t}, back.accumulate});
  }

 private:
  int channels() const { return problem.width.channels; }
  int hidden() const { return problem.width.hidden; }
  int side_rows() const { return problem.side_rows(); }

  status through_contraction(const room& at, bool turns_d_a, cudaStream_t stream) const {
    const call_tensors<gradient>& call = at.strips.call;
    const auto square = [&](const planes& all) { return squares(all, at.plan); };
    gemm::arguments<gradient, gradient> for_a{square(call.d_t), square(call.b).transposed(), square(call.d_a)};
    if (turns_d_a) std::swap(for_a.a, for_a.b);
    TILEWELD_TRY(products_.multiply(for_a, {}, stream));
    return products_.multiply({square(call.d_t).transposed(), square(call.a).transposed(), square(call.d_b)}, {},
                              stream);
  }

  status take_steps_in_strips(const triangle_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    if constexpr (in_floats) {
      if (at.are_scaled) TILEWELD_TRY(scaled_.widen(at.scaled, at.plan, at.strips.call, stream));
    }
    TILEWELD_TRY(strips_.last_stage(back, at.strips, stream));
    TILEWELD_TRY(through_contraction(at, false, stream));
    return strips_.first_stage(back, at.strips, stream);
  }

  template <class Back>
  status take_fused_steps(const Back& back, const room& at, cudaStream_t stream) const {
    const call_tensors<gradient>& call = at.strips.call;
    const fused_call<T> last{last_fused_stage,
                             back.forward.z,
                             back.d_z,
                             by_row(call.t, at.plan),
                             {},
                             back.d_out,
                             by_row(call.d_t, at.plan),
                             back.forward.dropout,
                             problem.gate_reads_raw,
                             residual_is_z(back.forward),
                             at.scaled.contraction};
    TILEWELD_TRY(fused_.run({last}, {call.of_z, call.of_t}, at.fused, stream));
    // A GEMM transposes floats faster as its first operand, and the first stage can follow d_a either way round.
    const bool turns_d_a = in_floats && !at.are_scaled;
    if constexpr (in_floats) {
      TILEWELD_TRY(at.are_scaled ? scaled_.through_contraction(at.scaled, at.plan, call, stream)
                                 : through_contraction(at, turns_d_a, stream));
    } else {
      TILEWELD_TRY(through_contraction(at, turns_d_a, stream));
    }
    const auto side = [&](int which, const planes& incoming, bool is_turned) {
      const auto oriented = [&](const auto& pairs) {
        return is_turned && pairs.present() ? problem.oriented(pairs).transposed(1, 2) : problem.oriented(pairs);
      };
      return fused_call<T>{which, oriented(back.forward.z), oriented(back.d_z), by_row(incoming, at.plan),
                           oriented(back.forward.mask)};
    };
    return fused_.run({side(0, call.d_a, turns_d_a), side(1, call.d_b, false)}, {call.of_z, call.of_t}, at.fused,
                      stream);
  }

  owner<triangle::engine<T, automatic_tiles>> forward_{nullptr, nullptr};
  bool keeps_ = true;
  training::products<gradient> products_;
  folded_layers<gradient> of_z_;  // the four of the first stage, and the output gate
  folded_layers<gradient> of_t_;
  strip_launcher<T> strips_{problem, device, transfer, products_, of_z_, of_t_};
  fused_launcher<T> fused_{problem, device, of_z_, of_t_};
  scaled_planes<__half> scaled_{device};
  kernel<decltype(&fold_norms<gradient>)> fold_{fold_norms<gradient>, tile::run_launch};
  kernel<decltype(&unfold_norms<gradient>)> unfold_{unfold_norms<gradient>,
                                                    {unfold_threads, 0, launch_mode::overlapped}};
  kernel<decltype(&drop_out<T>)> drop_out_{drop_out<T>, tile::run_launch};
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
