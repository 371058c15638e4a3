// The triangle multiplicative update of AlphaFold and its descendants. See docs/triangle.md.
#pragma once

#include <tileweld/triangle/types.cuh>

#include <memory>

TILEWELD_BEGIN_NAMESPACE

namespace detail::trimul {
template <class T>
class engine;
struct access;
}  // namespace detail::trimul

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

 public:
  /// Checks the weights, picks the kernels and packs the weights in `stream`. Once the stream has got that far, the
  /// source weights may be freed and other streams may run the operator.
  static result<triangle> create(const triangle_weights& weights, const triangle_options& options = {},
                                 cudaStream_t stream = nullptr);

  /// Packs other weights of the same widths, under the same rule. It allocates nothing: captured graphs stay valid.
  status set_weights(const triangle_weights& weights, cudaStream_t stream = nullptr);

  /// The workspace that `run` needs, from the shape of z and `workspace_limit` alone; 0 where those are not valid.
  std::size_t workspace_bytes(const triangle_args<T>& args) const;

  /// Only enqueues. Threads and streams may share the operator, each with its own workspace.
  status run(const triangle_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const triangle_args<T>& args) const;

  triangle(triangle&& other) noexcept;
  triangle& operator=(triangle&& other) noexcept;
  ~triangle();

 private:
  friend struct detail::trimul::access;
  explicit triangle(std::unique_ptr<detail::trimul::engine<T>> engine);

  std::unique_ptr<detail::trimul::engine<T>> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/triangle/operator.cuh>
#endif
