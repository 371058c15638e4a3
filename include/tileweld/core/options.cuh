// What all operators share in their options and in their account of a call.
#pragma once

#include <tileweld/core/memory.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE

/// How float tensors are multiplied. For the 16-bit types it only lets the FFT convolution and Hyena transform in fp16.
/// An operator may be more accurate than asked.
enum class precision {
  fp32,  ///< As accurate as float: split operands on the tensor cores.
  tf32,  ///< Operands of at least 11 bits: tf32, or fp16 scaled so that it cannot overflow.
  bf16,  ///< Operands of at least 8 bits.
};

/// What a training class's `forward` saves for `backward`.
enum class keep {
  activations,  ///< Whatever makes `backward` faster.
  nothing,      ///< Only statistics, and recurrent or solver states. `backward` computes the rest again.
};

/// A family of kernels.
enum class path {
  portable,  ///< `mma.sync` and `cp.async`: sm_80 and later, every valid shape and stride.
  hopper,    ///< Clusters and TMA, from sm_90 on; and `wgmma`, in a build for sm_90a.
};

constexpr const char* name_of(precision mode) {
  return mode == precision::fp32 ? "fp32" : mode == precision::tf32 ? "tf32" : "bf16";
}

constexpr const char* name_of(path family) { return family == path::hopper ? "hopper" : "portable"; }

/// The base of every operator's options. Set fields by name: later releases append more.
struct common_options {
  tileweld::precision precision = tileweld::precision::fp32;
  /// Keeps to the portable kernels, even where faster ones could run.
  bool force_portable = false;
  /// The most shared memory that a block may use, in bytes; 0 means the card's limit. At least 99 KB.
  std::size_t shared_memory_limit = 0;
  tileweld::allocator allocator;
  /// Of the training classes alone.
  tileweld::keep keep = tileweld::keep::activations;
};

/// The default for an operator's `Tiles` parameter: tiles are picked by shape, call by call.
struct automatic_tiles {};

/// What a call would do. The texts are for people, and their wording may change.
struct description {
  tileweld::path path = tileweld::path::portable;
  std::string kernel;          ///< The kernels and their tiles; empty if the arguments are not valid.
  std::string note;            ///< Why a faster path is not taken, or why the arguments are not valid.
  std::size_t held_bytes = 0;  ///< The device memory that the operator owns.
};

TILEWELD_END_NAMESPACE
