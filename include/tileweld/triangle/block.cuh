// The first and last stages of the triangle update as block collectives, for use in other kernels.
#pragma once

#include <tileweld/triangle.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::triangle {
struct access {
  template <class T, class Tiles>
  static const engine<T, Tiles>& engine_of(const tileweld::triangle<T, Tiles>& update) {
    return *update.engine_;
  }
};
}  // namespace detail::triangle

enum class triangle_side { a, b };

/// The work of `triangle<T>` before and after the sum over k, on a tile of up to `positions` pairs (i, j). All
/// `threads` threads of a one-dimensional block call each function together. It uses wgmma where it is compiled for
/// sm_90a.
///
/// The hooks take and give floats. They are called by any thread, only for positions below `count`; a load hook may be
/// called several times for one element. Every load of a call comes before its first store.
template <class T, int MaxChannels, int MaxHidden, precision Mode = precision::fp32, class Tiles = triangle_tiles>
class block_triangle {
  static_assert(std::is_same_v<T, float> || detail::is_16_bit<T>,
                "block_triangle takes float, __half or __nv_bfloat16");
  static_assert(Tiles::warpgroups == 1 || Tiles::warpgroups == 2, "Tiles::warpgroups is 1 or 2");

  static constexpr bool split = std::is_same_v<T, float> && Mode == precision::fp32;
  using traits = detail::triangle::stage_traits<T, split, Tiles::positions, detail::arch::has_sm90a>;
  using tile = detail::triangle::operand_tile<traits, detail::arch::contiguous::k>;
  using stream = detail::triangle::weight_stream<traits>;

 public:
  static constexpr int positions = Tiles::positions;
  static constexpr int threads = Tiles::warpgroups * detail::warpgroup_size;

  /// Lives in shared memory, on a 1024-byte boundary.
  class alignas(1024) storage {
    friend block_triangle;
    unsigned char tiles_[positions * detail::triangle::output_depth({MaxChannels, MaxHidden}) * 2 * traits::parts];
    detail::triangle::input_table<positions> inputs_;
    float t_units_[positions];
  };

  /// A kernel parameter that points into an operator: valid as long as that, and updated by its `set_weights`.
  class weights {
    friend block_triangle;
    detail::triangle::packed_weights<float> packed_;
  };

  template <class OperatorTiles>
  static result<weights> weights_of(const triangle<T, OperatorTiles>& update) {
    using detail::triangle::arithmetic;
    const auto& engine = detail::triangle::access::engine_of(update);
    const detail::triangle::widths width = engine.packed().width;
    if (width.channels > MaxChannels || width.hidden > MaxHidden) {
      return detail::fail(errc::invalid_argument, "the operator has C = %d and H = %d; expected at most %d and %d",
                          width.channels, width.hidden, MaxChannels, MaxHidden);
    }
    if (engine.math() == arithmetic::plain) {
      return detail::fail(errc::unsupported, "C = %d and H = %d are too wide for a tile in shared memory",
                          width.channels, width.hidden);
    }
    if ((engine.math() == arithmetic::split) != split) {
      return detail::fail(errc::invalid_argument, "the operator was created with another precision than %s",
                          name_of(Mode));
    }
    weights made;
    made.packed_ = engine.packed();
    return made;
  }

  TILEWELD_DEVICE block_triangle(storage& shared, const weights& model) : shared_(shared), packed_(model.packed_) {}

  /// From `load_z(position, channel)` and `load_mask(position)` to `store(side, position, hidden channel, value)`.
  template <class LoadZ, class LoadMask, class Store>
  TILEWELD_DEVICE void first_stage(int count, const LoadZ& load_z, const LoadMask& load_mask,
                                   const Store& store) const {
    if constexpr (detail::arch::has_sm80) {
      const tile x{shared_.tiles_, packed_.width.channels};
      __syncthreads();
      normalise(x, detail::triangle::form_of_x<traits>(false), count, load_z, detail::triangle::run_order<traits>{},
                shared_.inputs_.x_units);
      const int index = static_cast<int>(threadIdx.x);
      if (index < positions) shared_.inputs_.masks[index] = index < count ? static_cast<float>(load_mask(index)) : 0;
      stream bands(packed_.first, x.depth(), 0, 2 * detail::triangle::side_bands(packed_.width));
      detail::triangle::publish_tiles<traits>();
      detail::triangle::project(packed_, bands, x, shared_.inputs_, [&](int side, int channel) {
        const int slot = side * detail::triangle::side_channels(packed_.width) + channel;
        const float unit = traits::scaled ? packed_.plane_units[slot] : 1;
        const int stored = channel < packed_.width.hidden ? count : 0;
        return [&store, stored, side, channel, unit](int first, const auto& values) {
#pragma unroll
          for (int i = 0; i < detail::triangle::run_length<traits>; ++i) {
            if (first + i < stored) store(static_cast<triangle_side>(side), first + i, channel, values[i] * unit);
          }
        };
      });
    }
  }

  /// From `load_z(position, channel)` and `load_t(position, hidden channel)` to `store(position, channel, update)`.
  template <class LoadZ, class LoadT, class Store>
  TILEWELD_DEVICE void last_stage(int count, const LoadZ& load_z, const LoadT& load_t, const Store& store) const {
    if constexpr (detail::arch::has_sm80) {
      const detail::triangle::widths width = packed_.width;
      const tile x{shared_.tiles_, width.channels};
      const tile t{x.end(), width.hidden};
      __syncthreads();
      normalise(x, detail::triangle::form_of_x<traits>(packed_.gate_reads_raw), count, load_z,
                detail::triangle::natural_order{}, shared_.inputs_.x_units);
      normalise(t, detail::triangle::row_form::magnified, count, load_t, detail::triangle::natural_order{},
                shared_.t_units_);
      stream bands(packed_.last, detail::triangle::output_depth(width), 0, detail::triangle::output_bands(width));
      detail::triangle::publish_tiles<traits>();
      detail::triangle::finish(packed_, bands, x, shared_.inputs_.x_units, t, shared_.t_units_,
                               [&](int first, const auto& updates) {
#pragma unroll
                                 for (int i = 0; i < traits::sums; ++i) {
                                   const int position = detail::triangle::sum_position(i);
                                   const int channel = first + i / 2 % 2;
                                   if (position < count && channel < width.channels)
                                     store(position, channel, updates[i]);
                                 }
                               });
    }
  }

 private:
  template <class Load, class Column>
  TILEWELD_DEVICE void normalise(const tile& to, detail::triangle::row_form form, int count, const Load& load,
                                 const Column& column_of, float* units) const {
    const auto load_or_zero = [&](int position, int channel) {
      return position < count ? static_cast<float>(load(position, channel)) : 0.0F;
    };
    detail::triangle::normalise_elements(to, form, packed_.epsilon, load_or_zero, column_of, units);
  }

  storage& shared_;
  detail::triangle::packed_weights<float> packed_;
};

TILEWELD_END_NAMESPACE
