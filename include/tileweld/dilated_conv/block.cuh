// The convolution of one tile, for users' own kernels. It is the portable kernel's product between the user's hooks.
#pragma once

#include <tileweld/dilated_conv.cuh>
#include <tileweld/dilated_conv/kernels/sm80.cuh>

TILEWELD_BEGIN_NAMESPACE

/// A block of `threads` threads, along x, computes `steps` time steps of `channels` output channels:
///
///     result(channel, step) = norm_after(bias[channel] + sum of weight[channel, c, k] * load(c, step + k * dilation))
///
/// The rest of the block, the input's norm, the activations, the padding and the residual, is up to the hooks.
/// T is float, __half or __nv_bfloat16; it needs sm_80 or later.
template <class T>
class block_dilated_conv {
  static_assert(detail::is_16_bit<T> || std::is_same_v<T, float>,
                "block_dilated_conv takes float, __half or __nv_bfloat16");
  static constexpr int max_halo = 128;
  static constexpr int max_taps = 4;  // of a piece

  template <bool Split>
  using tile = detail::dilated_conv::tile_traits<T, detail::dilated_conv::narrow_portable_tile(Split)>;

 public:
  static constexpr int threads = detail::warpgroup_size;
  static constexpr int steps = tile<false>::rows;
  static constexpr int channels = tile<false>::channels;

  /// Place it in shared memory. It is free again when `run` returns.
  class storage {
    friend block_dilated_conv;
    static constexpr int part_bytes = (steps + max_halo) * detail::dilated_conv::row_bytes;
    alignas(16) unsigned char slab_[(std::is_same_v<T, float> ? 2 : 1) * part_bytes];
    alignas(16) unsigned char piece_[max_taps * tile<false>::tap_bytes];
  };

  TILEWELD_DEVICE block_dilated_conv(storage& shared, const dilated_conv_filter<T>& filter)
      : shared_(shared), filter_(filter.packed_) {}

  /// By the whole block. `first_channel` is a multiple of `channels`, below the filter's output channels.
  ///
  /// `load(int channel, int offset) -> float` may be asked more than once for each input channel and each offset below
  /// steps + dilation * (taps - 1). `store(int channel, int step, float result)` is called once for each result.
  template <class Load, class Store>
  TILEWELD_DEVICE void run(int first_channel, const Load& load, const Store& store) const {
    if constexpr (detail::arch::has_sm80) {
      if constexpr (std::is_same_v<T, float>) {
        if (filter_.layout.parts == 2) return run_with<tile<true>>(first_channel, load, store);
      }
      run_with<tile<false>>(first_channel, load, store);
    }
  }

 private:
  template <class Tile, class Load>
  TILEWELD_DEVICE void fill_slab(int chunk, int first_offset, int rows, const Load& load) const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int vector = thread % detail::dilated_conv::vectors_per_row;
    const int channel = chunk * Tile::chunk_channels + vector * Tile::vector_length;
    for (int row = thread / detail::dilated_conv::vectors_per_row; row < rows; row += detail::dilated_conv::pass_rows) {
      float x[Tile::vector_length];
#pragma unroll
      for (int i = 0; i < Tile::vector_length; ++i) {
        x[i] = channel + i < filter_.layout.inputs ? load(channel + i, first_offset + row) : 0.0F;
      }
      detail::dilated_conv::store_operand<Tile>(
          detail::arch::shared_address(shared_.slab_) + detail::dilated_conv::vector_offset(row, vector),
          storage::part_bytes, x, true);
    }
  }

  template <class Tile, class Load, class Store>
  TILEWELD_DEVICE void run_with(int first_channel, const Load& load, const Store& store) const {
    using map = detail::dilated_conv::sum_map<Tile>;
    const detail::dilated_conv::filter_layout& layout = filter_.layout;
    const int dilation = filter_.dilation;
    const int piece_taps = detail::least(max_taps / layout.parts, max_halo / dilation + 1);

    typename Tile::sums sums;
    map::start(sums, filter_.finish.offset + first_channel);
    for (int chunk = 0; chunk < layout.chunks(); ++chunk) {
      int slab_start = 0;  // the offsets that the slab holds
      int slab_end = 0;
      for (int tap = 0; tap < layout.taps; tap += piece_taps) {
        const int count = detail::least(piece_taps, layout.taps - tap);
        detail::dilated_conv::copy_piece<Tile>(shared_.piece_, filter_, first_channel, chunk, tap, count);
        detail::arch::commit_copies();
        if (steps + (tap + count - 1) * dilation > slab_end) {
          slab_start = tap * dilation;
          slab_end = steps + detail::least(tap + max_halo / dilation, layout.taps - 1) * dilation;
          fill_slab<Tile>(chunk, slab_start, slab_end - slab_start, load);
        }
        detail::arch::wait_for_copies();
        __syncthreads();
        detail::dilated_conv::multiply_taps<Tile>(sums, shared_.slab_, storage::part_bytes, tap * dilation - slab_start,
                                                  dilation, shared_.piece_, count);
        __syncthreads();
      }
    }
    map::finish(sums, filter_.finish, first_channel);

    const int lane = detail::arch::lane_index();
    const int first_step = static_cast<int>(threadIdx.x) / detail::warp_size * 8 * map::groups + lane / 4;
#pragma unroll
    for (int group = 0; group < map::groups; ++group) {
#pragma unroll
      for (int i = 0; i < map::vectors * map::length; ++i) {
        const int channel = first_channel + i / map::length * map::span + lane % 4 * map::length + i % map::length;
        if (channel >= layout.outputs) continue;
        store(channel, first_step + 8 * group, map::at(sums, group, i / map::length, i % map::length));
      }
    }
  }

  storage& shared_;
  detail::dilated_conv::packed_filter<float> filter_;
};

TILEWELD_END_NAMESPACE
