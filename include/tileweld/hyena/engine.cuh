// The whole operator: a mixer between two GEMMs.
//
//     streams[channel, token] = in_proj[channel, :] . x[token, :]        the weights on the side of the rows
//     mixed = mixer(streams)
//     y[token, output] = mixed[:, token] . out_proj[output, :]           mixed is read along its tokens, as it lies
//
// Where it applies, the gating projection takes the first line and part of the second.
#pragma once

#include <tileweld/hyena/launchers/gating.cuh>
#include <tileweld/hyena/launchers/projection.cuh>
#include <tileweld/hyena/mixer/engine.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const hyena_options& options, cudaStream_t stream) {
    TILEWELD_TRY(packer_.load(device));
    TILEWELD_TRY(project_in_.load(problem.streams() * problem.channels, problem.inputs, options.precision, device));
    TILEWELD_TRY(project_out_.load(problem.outputs, problem.channels, options.precision, device));
    TILEWELD_TRY(project_and_gate_.load(problem, options.precision, device));
    return mixer_.load(options, stream);
  }

  void carve(arena& places) {
    project_in_.carve(places);
    project_out_.carve(places);
    project_and_gate_.carve(places, problem.inputs);
    mixer_.carve(places);
  }

  status pack(const hyena_weights& weights, cudaStream_t stream) {
    TILEWELD_TRY(mixer_.pack(weights.mixer, stream));
    TILEWELD_TRY(project_in_.pack(packer_, weights.in_proj, stream));
    const auto filter_of = [&](index_t which) -> const auto& { return mixer_.short_filter_of(which); };
    TILEWELD_TRY(project_and_gate_.pack(problem, project_in_.layer(), filter_of, stream));
    return project_out_.pack(packer_, weights.out_proj, stream);
  }

  result<std::size_t> workspace_bytes(const hyena_args<T>& args) const {
    arena workspace;
    carve_intermediates(workspace, args);
    return workspace.bytes() + mixer_.workspace_bytes(args.x.extent(0), args.x.extent(1), is_stateful(args));
  }

  std::size_t optional_bytes(const hyena_args<T>& args) const {
    arena copies;
    staged(copies, args);
    return copies.bytes();
  }

  status run(const hyena_args<T>& args, void* workspace, void* room, cudaStream_t stream) const {
    if (room == nullptr) return run(args, false, workspace, stream);
    arena copies(room);
    const auto [x, y] = staged(copies, args);
    if (x.present()) TILEWELD_TRY(mixer_.copies().run(x, args.x, stream));
    TILEWELD_TRY(run(between(args, x, y), y.present(), workspace, stream));
    return y.present() ? mixer_.copies().run(args.y, y, stream) : status();
  }

  result<description> describe(const hyena_args<T>& given) const {
    arena workspace(memory.data());  // any aligned address will do: nothing is read
    const auto [x, y] = staged(workspace, given);
    const hyena_args<T> args = between(given, x, y);
    if (args.x.size() == 0) return mixer_.describe(mixer::call<T>{});
    const auto [streams, mixed, copy] = carve_intermediates(workspace, args);
    const description in = project_in_.describe(args.x, streams.transposed(), true, device);
    const description out = project_out_.describe(mixed.transposed(), args.y, y.present(), device);
    const bool gated = is_gated(args);
    description account = mixer_.describe(mixing(args, streams, mixed));
    const bool starts_on_hopper = gated || in.path == path::hopper;
    account.kernel = (gated ? "wgmma gating projection" : in.kernel) + ", " + account.kernel + ", " + out.kernel;
    account.path = starts_on_hopper ? out.path : path::portable;
    if (account.path == path::portable) account.note = starts_on_hopper ? out.note : in.note;
    if (x.present() || y.present()) account.note = "x or y goes through a copy, whose rows are aligned to 16 bytes";
    return account;
  }

 private:
  using wanted = tiles_or_default<Tiles>;
  static constexpr bool has_gating = wanted::gating_projection && (wanted::reduced_precision || is_16_bit<T>);

  struct intermediates {
    view<T, 3> streams;
    view<T, 3> mixed;
    gating::half_copy copy;
  };

  /// The gating projection's short filters know no past.
  bool is_gated(const hyena_args<T>& args) const { return !is_stateful(args) && project_and_gate_.takes(args.x); }

  /// With those of the copies that are present.
  static hyena_args<T> between(hyena_args<T> args, const view<T, 3>& x, const view<T, 3>& y) {
    if (x.present()) args.x = x;
    if (y.present()) args.y = y;
    return args;
  }

  /// Copies of x and y, where their rows would keep the projections off the Hopper path.
  std::pair<view<T, 3>, view<T, 3>> staged(arena& copies, const hyena_args<T>& args) const {
    const auto copy_of = [&](const view<const T, 3>& tokens, bool fits) -> view<T, 3> {
      if (!device.hopper || std::is_same_v<T, double> || tokens.size() == 0 || fits) return {};
      const index_t pitch = aligned_pitch<T>(tokens.extent(2));
      return {copies.take<T>(tokens.extent(0) * tokens.extent(1) * pitch),
              {tokens.extent(0), tokens.extent(1), tokens.extent(2)},
              {tokens.extent(1) * pitch, pitch, 1}};
    };
    return {copy_of(args.x, fits_tma(args.x) || is_gated(args)),
            copy_of(args.y, fits_tma(args.y) && args.y.extent(2) % tile::vector_length<T> == 0)};
  }

  status run(const hyena_args<T>& args, bool owns_y, void* base, cudaStream_t stream) const {
    arena workspace(base);
    const auto [streams, mixed, copy] = carve_intermediates(workspace, args);
    if (args.x.size() == 0) return mixer_.run(mixing(args, streams, mixed), nullptr, nullptr, stream);
    TILEWELD_TRY(is_gated(args) ? project_and_gate_.run(problem, args.x, copy, streams, device, stream)
                                : project_in_.run(args.x, streams.transposed(), true, device, stream));
    TILEWELD_TRY(mixer_.run(mixing(args, streams, mixed), workspace.take<char>(0), nullptr, stream));
    return project_out_.run(mixed.transposed(), args.y, owns_y, device, stream);
  }

  intermediates carve_intermediates(arena& workspace, const hyena_args<T>& args) const {
    const index_t length = args.x.extent(1);
    const bool joinable = can_join_samples(args.x) && can_join_samples(args.y);
    // The gating projection takes no joined samples, and writes floats in whole lines.
    const bool gapless =
        is_gated(args) ? is_16_bit<T> && prefers_gapless<T>(length, false) : prefers_gapless<T>(length, joinable);
    const auto carve_channels = [&](index_t channels) {
      return carve_streams<T>(workspace, args.x.extent(0), channels, length, gapless);
    };
    return {carve_channels(problem.streams() * problem.channels), carve_channels(problem.channels),
            project_and_gate_.carve_copy(workspace, args.x)};
  }

  /// What is left for the mixer to do with the in-projection's streams.
  mixer::call<T> mixing(const hyena_args<T>& args, const view<T, 3>& streams, const view<T, 3>& mixed) const {
    const bool gated = is_gated(args);
    const auto operand = [&](index_t stream) -> fft_conv::operand<T> {
      const view<const T, 3> data = streams.chunk(1, stream, problem.streams());
      return gated ? fft_conv::operand<T>{data, {}} : mixer_.filtered(data, stream);
    };
    // A stored product lies in the place of its first factor.
    const bool multiplied = gated && gating::stores_product<T>(problem.form);
    const bool is_base = problem.form == hyena_form::base;
    const index_t used_gate = !multiplied ? -1 : is_base ? 1 : problem.order() - 1;
    mixer::call<T> call{operand(multiplied && !is_base ? problem.gate_stream(used_gate) : problem.value_stream()),
                        {},
                        mixed,
                        args.initial_state,
                        args.final_state,
                        args.lengths};
    for (index_t gate = 0; gate < problem.order(); ++gate) {
      if (gate != used_gate) call.gates.push_back(operand(problem.gate_stream(gate)));
    }
    return call;
  }

  mixer::engine<T, Tiles> mixer_{problem, device};
  gating::projection<T, has_gating> project_and_gate_;
  projection<T, Tiles, gemm::major::k> project_in_;
  projection<T, Tiles, gemm::major::mn> project_out_;
  layer_packer<T> packer_;
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
