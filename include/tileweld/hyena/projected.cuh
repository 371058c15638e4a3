// The whole operator behind its argument checks: a mixer between two matrix products.
//
//     streams[channel, token] = in_proj[channel, :] . x[token, :]        the weights on the side of the rows
//     mixed = mixer(streams)
//     y[token, output] = mixed[:, token] . out_proj[output, :]           mixed is read along its tokens, as it lies
//
// Where they apply, the gating projection takes the first line and part of the second, and the Toeplitz product the
// rest.
#pragma once

#include <tileweld/hyena/gating_projection.cuh>
#include <tileweld/hyena/mixer.cuh>
#include <tileweld/hyena/toeplitz_conv.cuh>
#include <tileweld/product/product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

/// A projection's product, in the arithmetic that the options ask for.
template <class T, class Tiles, class Bias, major AMajor>
class projection {
  using layout = product_layout<AMajor, major::k>;
  using widths = typename projection_widths<Tiles>::type;
  static constexpr bool is_float = std::is_same_v<T, float>;
  static constexpr bool reduces = !is_float || tiles_or_default<Tiles>::reduced_precision;
  using exact = product<T, T, Bias, layout, is_float ? product_math::split : product_math::native, widths>;
  using native = std::conditional_t<reduces, product<T, T, Bias, layout, product_math::native, widths>, exact>;

 public:
  status initialize(precision mode, const device_facts& device) {
    is_exact_ = mode == precision::fp32;
    return is_exact_ ? keep(exact_, exact::create(device)) : keep(native_, native::create(device));
  }

  product_plan plan(const product_args<T, T>& args) const {
    return with_product([&](const auto& kernels) { return kernels.plan(args); });
  }

  status run(const product_args<T, T>& args, const sum_t<T>* bias, cudaStream_t stream) const {
    return with_product([&](const auto& kernels) { return kernels.run(args, Bias(bias), stream); });
  }

 private:
  template <class Product>
  static status keep(Product& place, const result<Product>& made) {
    if (made) place = *made;
    return made.error();
  }

  template <class Body>
  auto with_product(const Body& body) const {
    return is_exact_ ? body(exact_) : body(native_);
  }

  native native_;
  exact exact_;
  bool is_exact_ = false;
};

template <class T, class Tiles>
class hyena_core {
 public:
  hyena_core(sizes size, const device_facts& device) : mixer_(std::move(size), device) {}

  const sizes& size() const { return mixer_.size(); }
  const device_facts& device() const { return mixer_.device(); }
  std::size_t held_bytes() const { return memory_.bytes() + mixer_.held_bytes(); }

  status initialize(const hyena_weights& weights, const hyena_options& options, cudaStream_t stream) {
    TILEWELD_TRY(prepare_kernel(repeat_rows_kernel<T>, device()));
    TILEWELD_TRY(project_in_.initialize(options.precision, device()));
    TILEWELD_TRY(project_out_.initialize(options.precision, device()));
    TILEWELD_TRY(project_and_gate_.initialize(size(), options.precision, device()));
    if (project_and_gate_.is_used() && gating::stores_product<T>(size().form)) {
      TILEWELD_TRY(toeplitz_.initialize(size(), options.precision, device()));
    }
    result<buffer> memory = buffer::allocate(carve(nullptr), options.allocator, stream);
    TILEWELD_TRY(memory);
    memory_ = *std::move(memory);
    carve(memory_.data());
    TILEWELD_TRY(mixer_.initialize(weights.mixer, options, stream, toeplitz_packer(stream)));
    return pack_projections(weights, stream);
  }

  status set_weights(const hyena_weights& weights, cudaStream_t stream) {
    TILEWELD_TRY(mixer_.set_weights(weights.mixer, stream, toeplitz_packer(stream)));
    return pack_projections(weights, stream);
  }

  std::size_t workspace_bytes(const hyena_args<T>& args) const {
    arena workspace;
    carve_intermediates(workspace, args);
    return workspace.bytes() + mixer_.workspace_bytes(args.x.extent(0), args.x.extent(1));
  }

  status run(const hyena_args<T>& args, void* memory, cudaStream_t stream) const {
    arena workspace(memory);
    const auto [streams, mixed, copy] = carve_intermediates(workspace, args);
    const bool gated = project_and_gate_.takes(args.x);
    TILEWELD_TRY(gated ? project_and_gate_.run(size(), args.x, copy, streams, device(), stream)
                       : project_in_.run(in_product(args.x, streams), in_proj_.bias.data(), stream));
    const mixer_call<T> rest = mixing(streams, mixed, gated);
    const toeplitz::schedule sheets = toeplitz_plan(args.x);
    TILEWELD_TRY(sheets.samples > 0
                     ? toeplitz_.run(sheets, rest.value.data, rest.gates[0].data, mixed, device(), stream)
                     : mixer_.run(rest, workspace.take<char>(0), stream));
    return project_out_.run(out_product(mixed, args.y), out_proj_.bias.data(), stream);
  }

  description describe(const hyena_args<T>& args) const {
    arena workspace(memory_.data());  // any aligned address will do: nothing is read
    const auto [streams, mixed, copy] = carve_intermediates(workspace, args);
    const product_plan in = project_in_.plan(in_product(args.x, streams));
    const product_plan out = project_out_.plan(out_product(mixed, args.y));
    const bool gated = project_and_gate_.takes(args.x);
    const int samples = toeplitz_plan(args.x).samples;
    description account =
        samples > 0 ? description{path::hopper, "wgmma Toeplitz product of " + std::to_string(samples) + " samples", ""}
                    : mixer_.describe(mixing(streams, mixed, gated));
    account.kernel = (gated ? "wgmma gating projection" : in.text()) + ", " + account.kernel + ", " + out.text();
    account.path = (gated || in.hopper) && out.hopper ? path::hopper : path::portable;
    if (account.path == path::portable) account.note = gated || in.hopper ? out.reason : in.reason;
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

  std::size_t carve(void* base) {
    arena memory(base);
    in_proj_.carve(memory, size().streams() * size().channels, size().inputs, aligned_pitch<T>(size().inputs));
    out_proj_.carve(memory, size().outputs, size().channels, aligned_pitch<T>(size().channels));
    project_and_gate_.carve(memory, size().inputs);
    toeplitz_.carve(memory);
    return memory.bytes();
  }

  intermediates carve_intermediates(arena& workspace, const hyena_args<T>& args) const {
    const index_t length = args.x.extent(1);
    const bool joinable = can_join_samples(args.x) && can_join_samples(args.y);
    // The gating projection takes no joined samples, and writes floats in whole lines.
    const bool gapless = project_and_gate_.takes(args.x) ? is_16_bit<T> && prefers_gapless<T>(length, false)
                                                         : prefers_gapless<T>(length, joinable);
    const auto carve_channels = [&](index_t channels) {
      return carve_streams<T>(workspace, args.x.extent(0), channels, length, gapless);
    };
    return {carve_channels(size().streams() * size().channels), carve_channels(size().channels),
            project_and_gate_.carve_copy(workspace, args.x)};
  }

  status pack_projections(const hyena_weights& weights, cudaStream_t stream) const {
    TILEWELD_TRY(in_proj_.pack(weights.in_proj.weight, weights.in_proj.bias, device(), stream));
    const auto filter_of = [&](index_t which) -> const auto& { return mixer_.short_filter_of(which); };
    TILEWELD_TRY(project_and_gate_.pack(size(), in_proj_, filter_of, device(), stream));
    return out_proj_.pack(weights.out_proj.weight, weights.out_proj.bias, device(), stream);
  }

  taps_reader toeplitz_packer(cudaStream_t stream) const {
    return [this, stream](const fft_conv_weights& taps) { return toeplitz_.pack(taps, device(), stream); };
  }

  /// It has no short filters and one gate, so it can only follow a gating projection that stores a product.
  toeplitz::schedule toeplitz_plan(const view<const T, 3>& x) const {
    return project_and_gate_.takes(x) ? toeplitz_.plan(x.extent(0), x.extent(1), device()) : toeplitz::schedule{};
  }

  /// What is left for the mixer to do with the in-projection's streams.
  mixer_call<T> mixing(const view<T, 3>& streams, const view<T, 3>& mixed, bool gated) const {
    const hyena_mixer_args<T> args = split_streams(streams, mixed, size());
    if (!gated) return mixer_.with_filters(args);
    mixer_call<T> call{{args.value, {}}, {}, mixed};
    for (const view<const T, 3>& gate : args.gates) call.gates.push_back({gate, {}});
    if (!gating::stores_product<T>(size().form)) return call;
    if (size().form == hyena_form::base) {
      call.gates.erase(call.gates.begin() + 1);
    } else {
      call.value = call.gates.back();
      call.gates.pop_back();
    }
    return call;
  }

  product_args<T, T> in_product(const view<const T, 3>& x, const view<T, 3>& streams) const {
    const auto [from, to] = as_tokens(x, streams.transposed());
    return {in_proj_.weight.broadcast(0, from.extent(0)), from, to.transposed()};
  }

  product_args<T, T> out_product(const view<const T, 3>& mixed, const view<T, 3>& y) const {
    const auto [from, to] = as_tokens(mixed.transposed(), y);
    product_args<T, T> args{from, out_proj_.weight.broadcast(0, from.extent(0)), to};
    args.keeps_padding = true;
    return args;
  }

  static std::pair<view<const T, 3>, view<T, 3>> as_tokens(const view<const T, 3>& from, const view<T, 3>& to) {
    if (can_join_samples(from) && can_join_samples(to)) return {join_samples(from), join_samples(to)};
    return {from, to};
  }

  mixer_core<T, Tiles> mixer_;
  gating::projection<T, has_gating> project_and_gate_;
  toeplitz::convolution<T, has_gating && wanted::reduced_precision && wanted::toeplitz_product> toeplitz_;
  projection<T, Tiles, add_row_bias<sum_t<T>>, major::k> project_in_;
  projection<T, Tiles, add_column_bias<sum_t<T>>, major::mn> project_out_;
  buffer memory_;
  packed_layer<T> in_proj_;
  packed_layer<T> out_proj_;
};

}  // namespace detail::hyenas
TILEWELD_END_NAMESPACE
