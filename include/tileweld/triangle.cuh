// The triangle multiplicative update of AlphaFold and its descendants. See docs/triangle.md, and
// docs/getting_started.md for the five calls.
#pragma once

#include <tileweld/triangle/types.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::triangle {
template <class T, class Tiles>
class engine;
struct access;
}  // namespace detail::triangle

/// With x = norm_in(z):
///
///     a = mask sigmoid(gate_a(x)) proj_a(x), and b likewise
///     t = the sum over k of a b, as `triangle_direction` says
///     out = residual + sigmoid(gate_out(x)) proj_out(norm_out(t))
///
/// T is float, __half, __nv_bfloat16 or double. `Tiles` is `automatic_tiles`, or derives from `triangle_tiles`.
template <class T, class Tiles = automatic_tiles>
class triangle {
  static_assert(detail::is_real<T>, "tileweld::triangle takes float, __half, __nv_bfloat16 or double");
  static_assert(std::is_same_v<Tiles, automatic_tiles> || std::is_base_of_v<triangle_tiles, Tiles>,
                "Tiles is automatic_tiles, or derives from triangle_tiles");
  using engine = detail::triangle::engine<T, Tiles>;

 public:
  static result<triangle> create(const triangle_weights& weights, const triangle_options& options = {},
                                 cudaStream_t stream = nullptr);
  status set_weights(const triangle_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// From the shape of z and `workspace_limit`.
  std::size_t workspace_bytes(const triangle_args<T>& args) const;
  status run(const triangle_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const triangle_args<T>& args) const;

  explicit triangle(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  friend struct detail::triangle::access;
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/triangle/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

TILEWELD_DEFINE_CALLS(triangle, triangle_weights)

TILEWELD_END_NAMESPACE
#endif
