// The public device function that evaluates a network on a tile of samples. See also `ode_integrator`.
#pragma once

#include <tileweld/ode/kernels/integrator.cuh>
#include <tileweld/ode/kernels/shared_mlp.cuh>

TILEWELD_BEGIN_NAMESPACE

/// A block of `threads` threads, along x, evaluates mlp(x, t) on `samples` samples. Each thread holds `values` floats
/// of the input and of the output, at `sample(i)` and `feature(i)`; the calling kernel loads and stores them as it
/// likes. Inputs past the state's width must be zero, and outputs past the network's width are then zero too.
///
/// It is a field for `ode_integrator`. `Mode` matters for float alone.
template <class T, class Tiles = ode_block_tiles, precision Mode = precision::fp32>
class block_mlp {
  using arithmetic = detail::ode::arithmetic<T, Mode>;
  using implementation = detail::ode::shared_mlp<arithmetic, Tiles::samples>;
  static constexpr int hidden_blocks = detail::ceil_div(Tiles::hidden, detail::ode::unit_width);

 public:
  static constexpr int threads = detail::ode::block_threads;
  static constexpr int samples = Tiles::samples;
  static constexpr int values = implementation::values;

  /// Lives in shared memory, one for each network, for as long as the `block_mlp`.
  class storage {
    friend class block_mlp;
    alignas(16) unsigned char bytes_[detail::ode::block_layout(arithmetic::planes, samples / detail::ode::mma_samples,
                                                               detail::ode::block_warps, hidden_blocks, 0)
                                         .bytes()];
  };

  /// Call it on the host before the launch: whether `storage` has room for this network.
  static status check(const ode_network<T>& network) {
    const int needed = network.packed_.widest_hidden_blocks();
    if (needed <= hidden_blocks) return {};
    return detail::fail(errc::unsupported, "Tiles::hidden is %d; this network needs %d", Tiles::hidden,
                        needed * detail::ode::unit_width);
  }

  /// The whole block calls it, and every call that follows. `network` must outlive this object.
  TILEWELD_DEVICE block_mlp(const ode_network<T>& network, storage& shared)
      : network_(network.packed_), mlp_(network.packed_, shared.bytes_, 0, 1) {}

  TILEWELD_DEVICE static int sample(int i) { return implementation::sample(threadIdx.x, i); }
  TILEWELD_DEVICE static int feature(int i) { return implementation::feature(threadIdx.x, i); }

  TILEWELD_DEVICE void operator()(const float (&x)[values], float t, float (&output)[values]) {
    if constexpr (detail::arch::has_sm80) {
      mlp_(x, t, {network_.biases, network_.time_weights}, samples, output);
      if (feature(0) / detail::ode::unit_width < network_.blocks[network_.layers]) return;
    }
#pragma unroll
    for (int i = 0; i < values; ++i) output[i] = 0;
  }

 private:
  const detail::ode::packed_network& network_;
  implementation mlp_;
};

TILEWELD_END_NAMESPACE
