// A tile as device code sees it: its constants, a thread's sums, and conversions of 16-byte vectors.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/dilated_conv/kernels/geometry.cuh>
#include <tileweld/dilated_conv/pack.cuh>
#include <tileweld/tile/activation.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// `tile_at(Index)` and T as constants.
template <class T, int Index>
struct tile_traits {
  using element = T;
  static constexpr bool hopper = tile_at(Index).hopper;
  static constexpr bool split = tile_at(Index).split;
  static constexpr int channels = tile_at(Index).channels;
  static constexpr int products = tile_at(Index).products;
  static constexpr int pairing = tile_at(Index).pairing;
  static constexpr int teams = tile_at(Index).teams;
  static constexpr int loaders = tile_at(Index).loaders;
  static constexpr bool takes_rows = tile_at(Index).takes(access::rows);
  static constexpr bool takes_any_access = tile_at(Index).takes(access::elements);
  static constexpr bool takes_boxes = tile_at(Index).takes_boxes();
  static constexpr bool shares_boxes = tile_at(Index).shares_boxes();
  static constexpr tile_shape shape = tile_at(Index);
  static constexpr int rows = tile_at(Index).rows();
  static constexpr int columns = tile_at(Index).columns();
  static constexpr int vector_length = tile::vector_length<T>;
  static constexpr int chunk_channels = vectors_per_row * vector_length;
  static constexpr int part_bytes = channels * row_bytes;  // of a tap
  static constexpr int tap_bytes = (split ? 2 : 1) * part_bytes;
  /// The sums take 64 registers, where they may take 128.
  static constexpr bool has_spare_registers = !split && products * columns <= 128;

  /// What the sums and the epilogue leave a Hopper loader.
  TILEWELD_HOST_DEVICE static constexpr int loader_registers() {
    if (has_spare_registers) return 96;
    if (channels > max_tile_channels || (!takes_rows && !is_16_bit<T>)) return 56;
    return is_16_bit<T> || split ? 72 : 64;
  }

  /// A thread's sums. Product m holds the team's groups of 8 rows m, m + products, ..., so that a warp's rows adjoin.
  using sums = float[products][columns / 2];
};

/// Which of a thread's sums is which.
template <class Tile>
struct sum_map {
  static constexpr int length = Tile::vector_length;
  static constexpr int groups = 2 * Tile::products;  // of 8 rows, in a warp
  static constexpr int span = 4 * length;            // the channels that four lanes' vectors cover
  static constexpr int vectors = Tile::columns / span;

  /// Channel vector * span + lane % 4 * length + i, of the warp's row 8 * group + lane / 4.
  TILEWELD_DEVICE static float& at(typename Tile::sums& sums, int group, int vector, int i) {
    return sums[group % Tile::products][(vector * length + i) / 2 * 4 + group / Tile::products * 2 + i % 2];
  }

  TILEWELD_DEVICE static void add(typename Tile::sums& sums, const typename Tile::sums& partial) {
#pragma unroll
    for (int m = 0; m < Tile::products; ++m) {
#pragma unroll
      for (int i = 0; i < Tile::columns / 2; ++i) sums[m][i] += partial[m][i];
    }
  }

  TILEWELD_DEVICE static void rectify(typename Tile::sums& sums) {
#pragma unroll
    for (int m = 0; m < Tile::products; ++m) tile::activate_each<activation_kind::relu, tile::accuracy::full>(sums[m]);
  }

  /// Registers cannot be indexed, so the sums take turns in the few that a long function is compiled for.
  TILEWELD_DEVICE static void activate(typename Tile::sums& sums, const activation& function) {
    if (function.kind == activation_kind::none) return;
    if (function.kind == activation_kind::relu) return rectify(sums);
    float turn[turn_sums];
#pragma unroll
    for (int i = 0; i < turn_sums; ++i) turn[i] = sums[0][i];
#pragma unroll 1
    for (int done = 0; done < turns; ++done) {
      tile::activate_for<typename Tile::element>(function, turn);
      end_turn<0, turns>(sums, turn, done);
    }
  }

  /// Starting from the offset costs nothing, but then every addition rounds at its magnitude. A float would show that,
  /// so its offset follows the products, as a `shift`.
  static constexpr bool starts_from_offset = is_16_bit<typename Tile::element>;

  // The three steps of `packed_filter::finish`. Each takes the tile's part of its array.
  TILEWELD_DEVICE static void start(typename Tile::sums& sums, const float* offsets) {
    for_each_sum(sums, offsets, [](float& sum, float offset) { sum = starts_from_offset ? offset : 0; });
  }

  TILEWELD_DEVICE static void scale(typename Tile::sums& sums, const float* scales) {
    for_each_sum(sums, scales, [](float& sum, float scale) { sum *= scale; });
  }

  TILEWELD_DEVICE static void shift(typename Tile::sums& sums, const float* shifts) {
    for_each_sum(sums, shifts, [](float& sum, float shift) { sum += shift; });
  }

  /// All that follows the products.
  TILEWELD_DEVICE static void finish(typename Tile::sums& sums, const packed_norm<float>& steps, int first_channel) {
    if constexpr (!starts_from_offset) shift(sums, steps.offset + first_channel);
    scale(sums, steps.scale + first_channel);
    shift(sums, steps.shift + first_channel);
  }

  /// Whether a step does anything. By a whole warp.
  TILEWELD_DEVICE static bool any_differs(const float* by_channel, float neutral) {
    bool differs = false;
#pragma unroll
    for (int first = 0; first < Tile::channels; first += warp_size)
      differs |= by_channel[first + arch::lane_index()] != neutral;
    return __any_sync(all_lanes, differs) != 0;
  }

 private:
  static constexpr int turn_sums = 8;
  static constexpr int turns = Tile::products * Tile::columns / 2 / turn_sums;

  /// Puts back turn `done`, which is from `First` to before `End`, and takes the next one.
  template <int First, int End>
  TILEWELD_DEVICE static void end_turn(typename Tile::sums& sums, float (&turn)[turn_sums], int done) {
    if constexpr (constexpr int middle = (First + End) / 2; middle > First) {
      done < middle ? end_turn<First, middle>(sums, turn, done) : end_turn<middle, End>(sums, turn, done);
    } else {
      const auto sum = [&](int i) -> float& {
        return sums[i / (Tile::columns / 2) % Tile::products][i % (Tile::columns / 2)];
      };
#pragma unroll
      for (int i = 0; i < turn_sums; ++i) sum(First * turn_sums + i) = turn[i], turn[i] = sum(End * turn_sums + i);
      arch::pin(turn);  // which keeps this a branch
    }
  }

  /// Calls `body` with each sum and its channel's value.
  template <class Body>
  TILEWELD_DEVICE static void for_each_sum(typename Tile::sums& sums, const float* by_channel, const Body& body) {
#pragma unroll
    for (int vector = 0; vector < vectors; ++vector) {
      float values[length];
      tile::load_vector(values, by_channel + vector * span % Tile::channels + arch::lane_index() % 4 * length);
#pragma unroll
      for (int group = 0; group < groups; ++group) {
#pragma unroll
        for (int i = 0; i < length; ++i) body(at(sums, group, vector, i), values[i]);
      }
    }
  }
};

template <class T>
TILEWELD_DEVICE void widen(float (&to)[tile::vector_length<T>], const uint4& bits) {
  const std::uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (is_16_bit<T>) {
      const float2 pair = arch::unpack<T>(words[i]);
      to[2 * i] = pair.x;
      to[2 * i + 1] = pair.y;
    } else {
      to[i] = __uint_as_float(words[i]);
    }
  }
}

template <class T>
TILEWELD_DEVICE uint4 narrow(const float (&x)[tile::vector_length<T>]) {
  if constexpr (is_16_bit<T>) {
    return {arch::pack<T>(x[0], x[1]), arch::pack<T>(x[2], x[3]), arch::pack<T>(x[4], x[5]), arch::pack<T>(x[6], x[7])};
  } else {
    return {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  }
}

/// `steps` along an axis with a small stride.
template <class T>
TILEWELD_DEVICE T* stepped(T* start, index_t stride, int steps) {
  return arch::add_product(start, static_cast<std::uint32_t>(stride * sizeof(T)), static_cast<std::uint32_t>(steps));
}

/// Calls `body` with `mode` as a constant.
template <class Tile, class Body>
TILEWELD_DEVICE void with_access(access mode, const Body& body) {
  if constexpr (!Tile::takes_any_access) {
    constexpr access only = Tile::takes_rows ? access::rows : access::columns;
    body(std::integral_constant<access, only>());
  } else if (mode == access::rows) {
    body(std::integral_constant<access, access::rows>());
  } else if (mode == access::columns) {
    body(std::integral_constant<access, access::columns>());
  } else {
    body(std::integral_constant<access, access::elements>());
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
