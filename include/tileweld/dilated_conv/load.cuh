// Fills a slab: a team of 128 threads copies the raw input into it, and later activates it in place.
//
// Thread i activates vector i % 4 of rows i / 4, i / 4 + 32, and so on. With `access::rows` it has copied those
// itself; otherwise the team must synchronise in between.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/thread.cuh>
#include <tileweld/dilated_conv/pack.cuh>
#include <tileweld/dilated_conv/tiles.cuh>
#include <tileweld/tile/activation.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

/// `tile_at(Index)` and T as constants that device code can use.
template <class T, int Index>
struct tile_traits {
  using element = T;
  static constexpr bool split = tile_at(Index).split;
  static constexpr int channels = tile_at(Index).channels;
  static constexpr int products = tile_at(Index).products;
  static constexpr int pairing = tile_at(Index).pairing;
  static constexpr int teams = tile_at(Index).teams;
  static constexpr int slab_slots = tile_at(Index).slab_slots;
  static constexpr int rows = tile_at(Index).rows();
  static constexpr int columns = tile_at(Index).columns();
  static constexpr int vector_length = tile::vector_length<T>;
  static constexpr int chunk_channels = vectors_per_row * vector_length;
  static constexpr int tap_bytes = (split ? 2 : 1) * channels * row_bytes;
  /// The sums take 64 registers, where they may take 128.
  static constexpr bool has_spare_registers = !split && products * columns <= 128;
  // tanh.approx is as coarse as the rounding of fp16 and tf32, and GELU and the sigmoid magnify its error near zero.
  static constexpr tile::accuracy level =
      std::is_same_v<T, __nv_bfloat16> ? tile::accuracy::fast : tile::accuracy::full;

  /// A thread's sums. Product m holds the team's groups of 8 rows m, m + products, ..., so that a warp's rows adjoin.
  using sums = float[products][columns / 2];
};

inline constexpr int pass_rows = warpgroup_size / vectors_per_row;
inline constexpr int pass_bytes = pass_rows * row_bytes;
inline constexpr int group_bytes = 8 * row_bytes;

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

TILEWELD_DEVICE void store_or_zero(void* to, const uint4& bits, bool keep) {
  *static_cast<uint4*>(to) = keep ? bits : uint4{};
}

/// `narrow` of the ReLUs, which the 16-bit types get for nothing.
template <class T>
TILEWELD_DEVICE uint4 narrow_relu(const float (&x)[tile::vector_length<T>]) {
  if constexpr (is_16_bit<T>) {
    return {arch::pack_relu<T>(x[0], x[1]), arch::pack_relu<T>(x[2], x[3]), arch::pack_relu<T>(x[4], x[5]),
            arch::pack_relu<T>(x[6], x[7])};
  } else {
    float positive[] = {x[0], x[1], x[2], x[3]};
    tile::activate_each<activation_kind::relu, tile::accuracy::full>(positive);
    return narrow<T>(positive);
  }
}

/// Step `time` from `start` on, in a tensor that `access::rows` suits: one multiplication of 32-bit numbers.
template <class T>
TILEWELD_DEVICE T* row_at(T* start, const view<T, 3>& tensor, int time) {
  using byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const auto pitch = static_cast<std::uint32_t>(tensor.stride(2)) * static_cast<std::uint32_t>(sizeof(T));
  return reinterpret_cast<T*>(reinterpret_cast<byte*>(start) + std::uint64_t{static_cast<std::uint32_t>(time)} * pitch);
}

/// Writes a vector of a slab in the form that the tensor cores take, or zeros.
template <class Tile, bool Relu = false>
TILEWELD_DEVICE void store_operand(unsigned char* to, int part_bytes, float (&x)[Tile::vector_length], bool keep) {
  using T = typename Tile::element;
  if constexpr (is_16_bit<T>) {
    store_or_zero(to, Relu ? narrow_relu<T>(x) : narrow<T>(x), keep);
  } else {
    if constexpr (Relu) tile::activate_each<activation_kind::relu, Tile::level>(x);
    const float_operands operands = split_vector<false>(x);
    store_or_zero(to, operands.high, keep);
    if constexpr (Tile::split) store_or_zero(to + part_bytes, operands.correction, keep);
  }
}

/// Which slab: a tile's rows, one chunk of channels, and the shifts from `first_shift` on.
struct slab_source {
  tile_place place;
  int length;  // of the sample
  int chunk;
  int first_shift;
};

/// The rows by which a slab starts early.
template <class T>
TILEWELD_DEVICE int lead_rows(const layer_call<T>& call, const schedule& order, int first_shift) {
  return (first_shift * call.filter.dilation - call.left) & order.lead_mask;
}

template <class Tile>
class slab_loader {
  using T = typename Tile::element;
  static constexpr int length = Tile::vector_length;
  static constexpr int part_bits = 32 / Tile::pairing;

 public:
  TILEWELD_DEVICE slab_loader(const layer_call<T>& call, const schedule& order)
      : call_(call), order_(order), thread_(arch::fresh_thread_index() % warpgroup_size) {}

  TILEWELD_DEVICE bool needs_team_barrier() const { return Tile::pairing == 1 && order_.load != access::rows; }

  /// Starts the copies. Returns a bit for each of the thread's rows: whether it is input, rather than padding.
  TILEWELD_DEVICE std::uint32_t copy(unsigned char* slab, const slab_source& from) const {
    const int offset =
        from.first_shift * call_.filter.dilation - call_.left - lead_rows(call_, order_, from.first_shift);
    const T* chunk = call_.x.data() + call_.x.offset(from.place.sample, from.chunk * Tile::chunk_channels, 0);
    const int channels = call_.filter.layout.inputs - from.chunk * Tile::chunk_channels;
    if (!needs_team_barrier()) return visit_rows<true>(slab, from, chunk, channels, offset);
    if (order_.load == access::columns) {
      copy_columns(slab, from, chunk, channels, offset);
    } else {
      copy_elements(slab, from, chunk, channels, offset);
    }
    return visit_rows<false>(slab, from, chunk, Tile::chunk_channels, offset);
  }

  struct vector_norm {
    float centre[length];
    float scale[length];
    float shift[length];
  };

  TILEWELD_DEVICE vector_norm load_norm(int chunk) const {
    const int channel = chunk * Tile::chunk_channels + vector() * length;
    vector_norm norm{};
    if constexpr (!is_16_bit<T>) tile::load_vector(norm.centre, call_.norm.centre + channel);
    tile::load_vector(norm.scale, call_.norm.scale + channel);
    tile::load_vector(norm.shift, call_.norm.shift + channel);
    return norm;
  }

  /// Applies the norm and the activation to what `copy` brought, and zeroes the padding.
  TILEWELD_DEVICE void activate(unsigned char* slab, const vector_norm& norm, std::uint32_t live) const {
#pragma unroll 1
    for (int part = 0; part < Tile::pairing; ++part) {
      activate_from<activation_kind::relu>(slab + part * order_.part_bytes(), norm, live >> part * part_bits);
    }
  }

 private:
  TILEWELD_DEVICE int vector() const { return thread_ % vectors_per_row; }
  TILEWELD_DEVICE int first_row() const { return thread_ / vectors_per_row; }

  TILEWELD_DEVICE static bool is_inside(int t, int end) {
    return static_cast<unsigned>(t) < static_cast<unsigned>(end);
  }

  template <bool Copy>
  TILEWELD_DEVICE std::uint32_t visit_rows(unsigned char* slab, const slab_source& from, const T* chunk, int channels,
                                           int offset) const {
    const int end = vector() * length < channels ? from.length : 0;
    const T* source = chunk + vector() * length;
    std::uint32_t to = arch::shared_address(slab) + vector_offset(first_row(), vector());
    std::uint32_t live = 0;
#pragma unroll 1
    for (int pass = 0; pass * pass_rows < order_.slab_rows; ++pass, to += pass_bytes) {
      const int row = pass * pass_rows + first_row();
#pragma unroll
      for (int part = 0; part < Tile::pairing; ++part) {
        const int t = order_.time(from.place, row) + offset + part * call_.filter.dilation;
        const bool inside = row < order_.slab_rows && is_inside(t, end);
        if (inside) live |= 1U << (part * part_bits + pass);
        if (Copy && inside) arch::copy_async(to + part * order_.part_bytes(), row_at(source, call_.x, t));
      }
    }
    return live;
  }

  /// With `access::columns` a group of 8 rows first holds [channel][8 steps]. This is a channel's place in it, chosen
  /// so that neither the copies nor `read_vector` meet a bank conflict.
  TILEWELD_DEVICE static int column_offset(int channel, int group) {
    if constexpr (is_16_bit<T>) {
      return (channel % 8 / 2 * 8 + ((channel / 8 * 2 + channel % 2) ^ group % 4 * 2)) * vector_bytes;
    } else {
      return (channel % 4 * 4 + (channel / 4 ^ group % 4)) * 2 * vector_bytes;
    }
  }

  TILEWELD_DEVICE void copy_columns(unsigned char* slab, const slab_source& from, const T* chunk, int channels,
                                    int offset) const {
    constexpr int threads_per_channel = pass_rows / length;
    const int channel = thread_ / threads_per_channel;
    const int first = thread_ % threads_per_channel * length;
    const int end = channel < channels ? from.length : 0;
    const T* source = chunk + channel * call_.x.stride(1);
    std::uint32_t to = arch::shared_address(slab) + first / 8 * group_bytes + column_offset(channel, first / 8) +
                       first % 8 * static_cast<int>(sizeof(T));
#pragma unroll 1
    for (int row = 0; row < order_.slab_rows; row += pass_rows, to += pass_bytes) {
      const int t = order_.time(from.place, row + first) + offset;
      const int count = is_inside(t, end) ? least(end - t, length) : 0;
      if (row + first < order_.slab_rows) {
        arch::copy_async(to, count > 0 ? source + t : chunk, count * static_cast<int>(sizeof(T)));
      }
    }
  }

  TILEWELD_DEVICE void copy_elements(unsigned char* slab, const slab_source& from, const T* chunk, int channels,
                                     int offset) const {
    constexpr int batch = Tile::has_spare_registers ? 4 : 16 / length;
    const index_t channel_stride = call_.x.stride(1);
    const bool along_time = llabs(call_.x.stride(2)) < llabs(channel_stride);
    const int first = along_time ? thread_ % pass_rows : first_row();
    const int which = along_time ? thread_ / pass_rows : vector();
    const T* source = chunk + which * length * channel_stride;
    unsigned char* to = slab + vector_offset(first, which);
#pragma unroll 1
    for (int start = 0; start < order_.slab_rows; start += batch * pass_rows, to += batch * pass_bytes) {
      const int row = start + first;
      tile::vector<T, length> values[batch] = {};
#pragma unroll
      for (int pass = 0; pass < batch; ++pass) {
        const int t = order_.time(from.place, row + pass * pass_rows) + offset;
        const bool inside = row + pass * pass_rows < order_.slab_rows && is_inside(t, from.length);
        const int count = inside ? channels - which * length : 0;
        const T* element = source + t * call_.x.stride(2);
#pragma unroll
        for (int i = 0; i < length; ++i, element += channel_stride) {
          if (i < count) values[pass].items[i] = *element;
        }
      }
#pragma unroll
      for (int pass = 0; pass < batch; ++pass) {
        if (row + pass * pass_rows >= order_.slab_rows) break;
        *reinterpret_cast<tile::vector<T, length>*>(to + pass * pass_bytes) = values[pass];
      }
    }
  }

  /// The thread's raw vector in the pass that starts at `pass`.
  TILEWELD_DEVICE uint4 read_vector(const unsigned char* pass, bool transposed) const {
    if (!transposed) return *reinterpret_cast<const uint4*>(pass + vector_offset(first_row(), vector()));
    const int warp = thread_ / warp_size;
    const int lane = thread_ % warp_size;
    const unsigned char* group = pass + warp * group_bytes;
    std::uint32_t words[4];
    if constexpr (is_16_bit<T>) {
      const int channel = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
      arch::load_matrices<true>(words, arch::shared_address(group) + column_offset(channel, warp));
    } else {
#pragma unroll
      for (int i = 0; i < length; ++i) {
        words[i] = reinterpret_cast<const std::uint32_t*>(group + column_offset(vector() * length + i, warp))[lane / 4];
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  /// Branches once, to the loop of the call's activation. `none` is a leaky ReLU of slope 1.
  template <activation_kind Kind>
  TILEWELD_DEVICE void activate_from(unsigned char* rows, const vector_norm& norm, std::uint32_t live) const {
    const activation_kind kind = call_.before.kind;
    if (kind == Kind || (Kind == activation_kind::leaky_relu && kind == activation_kind::none)) {
      activate_rows<Kind>(rows, norm, live, kind == activation_kind::none ? 1 : call_.before.negative_slope);
    } else if constexpr (Kind != activation_kind::selu) {
      activate_from<static_cast<activation_kind>(static_cast<int>(Kind) + 1)>(rows, norm, live);
    }
  }

  template <activation_kind Kind>
  TILEWELD_DEVICE void activate_rows(unsigned char* rows, const vector_norm& norm, std::uint32_t live,
                                     float slope) const {
    // Five passes cover 128 rows and a short halo. Only the cheap functions gain from having their loads overlap.
    constexpr bool is_relu = Kind == activation_kind::relu;
    constexpr int batch = is_relu && Tile::rows > 64 ? 5 : Kind <= activation_kind::leaky_relu ? 3 : 1;
    const bool transposed = Tile::pairing == 1 && order_.load == access::columns;
    const int warp_row = thread_ / warp_size * 8;
#pragma unroll 1
    for (int start = 0; start < order_.slab_rows; start += batch * pass_rows) {
      const int left = order_.slab_rows - start - warp_row;
      uint4 raw[batch] = {};
#pragma unroll
      for (int pass = 0; pass < batch; ++pass) {
        if (pass * pass_rows < left) raw[pass] = read_vector(rows + pass * pass_bytes, transposed);
      }
      if (transposed) __syncwarp();
#pragma unroll
      for (int pass = 0; pass < batch; ++pass) {
        if (pass * pass_rows >= left) break;
        float x[length];
        widen<T>(x, raw[pass]);
#pragma unroll
        for (int i = 0; i < length; ++i) {
          x[i] = fmaf(is_16_bit<T> ? x[i] : x[i] - norm.centre[i], norm.scale[i], norm.shift[i]);
        }
        if constexpr (!is_relu) tile::activate_each<Kind, Tile::level>(x, slope);
        store_operand<Tile, is_relu>(rows + pass * pass_bytes + vector_offset(first_row(), vector()),
                                     order_.part_bytes(), x, (live >> pass & 1) != 0);
      }
      rows += batch * pass_bytes;
      live >>= batch;
    }
  }

  const layer_call<T>& call_;
  const schedule& order_;
  int thread_;
};

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
