// The weights, options, arguments and tiles of the triangle multiplicative update.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/options.cuh>

TILEWELD_BEGIN_NAMESPACE

/// C is the width of z and H the hidden width. Every bias is optional.
struct triangle_weights {
  layer_norm_weights norm_in;   ///< [C]
  linear_weights proj_a;        ///< [H, C]
  linear_weights gate_a;        ///< [H, C]
  linear_weights proj_b;        ///< [H, C]
  linear_weights gate_b;        ///< [H, C]
  layer_norm_weights norm_out;  ///< [H]
  linear_weights proj_out;      ///< [C, H]
  linear_weights gate_out;      ///< [C, C]
};

enum class triangle_direction {
  outgoing,  ///< t[i, j] = sum over k of a[i, k] b[j, k]
  incoming,  ///< t[i, j] = sum over k of a[k, i] b[k, j]
};

struct triangle_options : common_options {
  triangle_direction direction = triangle_direction::outgoing;
  /// The output gate reads z itself, rather than its normalised form.
  bool gate_reads_raw = false;
  /// Of both norms.
  double epsilon = 1e-5;
};

template <class T>
struct triangle_args {
  view<const T, 4> z;  ///< [B, N, N, C]
  /// [B, N, N]; optional. Bool or floating. A stride of 0 broadcasts it.
  any_view<3> mask;
  /// [B, N, N, C]; optional. Added to the update.
  view<const T, 4> residual;
  /// [B, N, N, C]. May be the same view as `z`, as `residual`, or as both.
  view<T, 4> out;
  /// The most workspace that the call may ask for, in bytes; 0 means no limit. A limit trades time for memory.
  std::size_t workspace_limit = 0;
};

/// Fixes the tiles of the first and last stages. Derive from it and redeclare the fields to change.
struct triangle_tiles {
  static constexpr int positions = 64;  ///< The pairs (i, j) that a block takes: 32, 64 or 128.
  static constexpr int warpgroups = 1;  ///< Groups of 128 threads in a block: 1 or 2.
};

TILEWELD_END_NAMESPACE
