// Fills a slab: a team of 128 threads copies the raw input into it, and later activates it in place.
//
// Every warp activates what it has copied itself, so the team need not synchronise in between.
//
//   rows       The team covers 32 rows in a pass, and a thread has the same vector of one row in every pass.
//   columns    A warp takes every fourth pass alone. It copies [channel][32 steps], and turns that round.
//   elements   The same passes, gathered through registers.
//
// Beside the tensor cores a warp gets through an instruction only every four or five cycles, so a loader's speed is its
// instruction count. Hence the batches of vectors without a branch, and the one word that marks a slab's padding.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/dilated_conv/kernels/accumulators.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int pass_rows = warpgroup_size / vectors_per_row;
inline constexpr int pass_bytes = pass_rows * row_bytes;
inline constexpr int group_bytes = 8 * row_bytes;

/// Writes a vector of a slab in the form that the tensor cores take, or zeros. The ReLU is part of the rounding.
template <class Tile, bool Relu = false>
TILEWELD_DEVICE void store_operand(std::uint32_t to, int part_bytes, float (&x)[Tile::vector_length], bool keep) {
  using T = typename Tile::element;
  if constexpr (Tile::split) {
    if constexpr (Relu) tile::activate_each<activation_kind::relu, tile::accuracy::full>(x);
    const float_operands operands = split_vector(x);
    arch::store_shared_or_zero(to, operands.high, keep);
    arch::store_shared_or_zero(to + part_bytes, operands.low, keep);
  } else {
    const auto word = [&](int i) {
      if constexpr (is_16_bit<T>) {
        return Relu ? arch::pack_relu<T>(x[2 * i], x[2 * i + 1]) : arch::pack<T>(x[2 * i], x[2 * i + 1]);
      } else {
        return arch::pack_tf32<Relu>(x[i]);
      }
    };
    arch::store_shared_or_zero(to, {word(0), word(1), word(2), word(3)}, keep);
  }
}

/// The rows by which the slab for the shifts from `first_shift` on starts early.
template <class T>
TILEWELD_DEVICE int lead_rows(const layer_call<T>& call, const schedule& order, int first_shift) {
  return (first_shift * call.filter.dilation - call.left) & order.lead_mask;
}

/// What a loader has to do to its input. It refers to constants, or to the kernel's parameters, whose copies would make
/// a slower loop.
struct input_work {
  const activation& function;
  bool has_offsets;     // may be false where the norm's are all 0
  const bool& is_done;  // see `layer_call::is_activated`
};

template <class Tile, access Mode>
class slab_loader {
  using T = typename Tile::element;
  static constexpr bool by_rows = Mode == access::rows;
  static constexpr bool by_columns = Mode == access::columns;
  // The others copy the norm with each slab, and so keep no load in flight. The tallest tile mostly has only one chunk.
  static constexpr bool holds_norm = by_rows || (by_columns && Tile::products > 2);
  static constexpr int length = Tile::vector_length;
  static constexpr int parts = Tile::pairing;
  // A thread's rows in a batch, and the distance between them.
  static constexpr int batch_size = least(Tile::rows / pass_rows, 4);
  static constexpr int row_step = by_rows ? pass_rows : 8;
  static constexpr int batch_rows = batch_size * pass_rows;

 public:
  /// A slab whose copies have started.
  struct raw_slab {
    int chunk;
    std::uint32_t live;  // a bit for each of the thread's vectors: input, rather than padding
  };

  struct vector_norm {
    float offset[length];
    float scale[length];
    float shift[length];
  };

  TILEWELD_DEVICE slab_loader(const layer_call<T>& call, const schedule& order) : call_(call), order_(order) {
    warp_ = arch::warp_index() % 4;
    const int lane = arch::lane_index();
    row_ = (by_rows ? warp_ * 8 : 0) + lane / vectors_per_row;
    channel_ = lane % vectors_per_row * length;
    offset_ = vector_offset(row_, lane % vectors_per_row);
  }

  TILEWELD_DEVICE void start_tile(const tile_place& place) {
    first_ = place.first;
    sample_ = call_.x.data() + place.sample * call_.x.stride(0);
    end_ = call_.input_lengths.of(place.sample);
  }

  /// Gathers would wait for memory once in every pass. So each tile calls an equal share of its sample's steps to L2,
  /// for itself and for its neighbours, which start at about the same time.
  TILEWELD_DEVICE void prefetch(int tile) const {
    constexpr int line_elements = arch::cache_line_bytes / sizeof(T);
    const bool along_time = call_.x.stride(2) == 1;
    if ((!along_time && call_.x.stride(1) != 1) || blockIdx.y != 0) return;
    const int index = order_.index_of(tile);
    const int first = order_.tiles_per_sample.remainder(index) * order_.tile_steps;
    const int steps = least(order_.tile_steps, static_cast<int>(call_.x.extent(2)) - first);
    const int inputs = call_.filter.layout.inputs;
    const T* corner = call_.x.data() + call_.x.offset(order_.tiles_per_sample.quotient(index), 0, first);
#pragma unroll 1
    for (int i = arch::fresh_thread_index() % warpgroup_size; i < (along_time ? inputs : steps); i += warpgroup_size) {
      const T* from = corner + i * call_.x.stride(along_time ? 1 : 2);
#pragma unroll 1
      for (int at = 0; at < (along_time ? steps : inputs); at += line_elements) arch::prefetch_to_l2(from + at);
    }
  }

  /// Starts the copies of one chunk of channels, for the shifts from `first_shift` on.
  TILEWELD_DEVICE raw_slab copy(std::uint32_t slab, int chunk, int first_shift) const {
    row_mark first = first_;
    first.time += first_shift * call_.filter.dilation - call_.left;
    if constexpr (by_columns) first.time -= lead_rows(call_, order_, first_shift);
    const int channel = chunk * Tile::chunk_channels + channel_;
    const int end = channel < call_.filter.layout.inputs ? end_ : 0;
    if constexpr (!by_rows) {
      if constexpr (!holds_norm) copy_norm(slab, chunk);
      for_each_batch(slab, [&](auto /*size*/, int start) {
        by_columns ? copy_columns(slab, first, chunk, start) : copy_elements(slab, first, chunk, start);
      });
      if (first.time >= 0 && time_of(first, order_.slab_rows - 1) < end_) return {chunk, all_lanes};
    }
    std::uint32_t live = 0;
    for_each_batch(slab, [&](auto size, int start) {
      const row_mark mark = order_.after(first, start + row_);
      std::uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < decltype(size)::value * parts; ++i) {
        const int t = time_of(mark, i / parts * row_step) + i % parts * call_.filter.dilation;
        if (is_inside(t, end)) bits |= 1U << i;
        if constexpr (by_rows) {
          arch::copy_async_if(is_inside(t, end), place_of(first_vector(slab), start, i),
                              stepped(sample_ + channel, call_.x.stride(2), t));
        }
      }
      live |= bits << first_bit(start);
    });
    return {chunk, live};
  }

  /// For `activate`, where the loader `holds_norm`. Neither this nor a slab's copy includes the offsets of a 16-bit
  /// type, which seldom has any.
  TILEWELD_DEVICE vector_norm load_norm(int chunk) const {
    vector_norm norm{};
    if (Tile::split && call_.is_activated) {  // it has only to be split
#pragma unroll
      for (float& scale : norm.scale) scale = 1;
    } else if constexpr (holds_norm) {
      if constexpr (!is_16_bit<T>) load_part(norm.offset, call_.norm.offset, chunk);
      load_part(norm.scale, call_.norm.scale, chunk);
      load_part(norm.shift, call_.norm.shift, chunk);
    }
    return norm;
  }

  /// Applies the norm and the activation to what `copy` brought, and zeroes the padding.
  TILEWELD_DEVICE void activate(std::uint32_t slab, vector_norm norm, const raw_slab& raw,
                                const input_work& work) const {
    if constexpr (!by_rows) __syncwarp();
    if constexpr (!holds_norm) {
      const float* copied = arch::shared_pointer<const float>(norm_of(slab)) + channel_;
      tile::load_vector(norm.scale, copied);
      tile::load_vector(norm.shift, copied + Tile::chunk_channels);
      if constexpr (!is_16_bit<T>) tile::load_vector(norm.offset, copied + 2 * Tile::chunk_channels);
    } else if constexpr (by_rows && !Tile::split) {
      if (work.is_done) return zero_padding(slab, raw.live);
    }
    const bool is_short = is_linear_in_parts(work.function);
    if constexpr (is_16_bit<T>) {
      if (is_short && !work.has_offsets) return activate_short<false>(slab, norm, raw.live, work.function);
      if (work.has_offsets) load_part(norm.offset, call_.norm.offset, raw.chunk);
    }
    if (is_short) {
      activate_short<true>(slab, norm, raw.live, work.function);
    } else {
      activate_one_by_one(slab, norm, raw.live);
    }
  }

 private:
  TILEWELD_DEVICE int time_of(const row_mark& mark, int row) const { return order_.time(mark, row, side::input); }

  /// Where the warp keeps its copy of a slab's scales, shifts and offsets.
  TILEWELD_DEVICE std::uint32_t norm_of(std::uint32_t slab) const {
    return slab + order_.slab_bytes - slab_norm_bytes + warp_ * (slab_norm_bytes / 4);
  }

  TILEWELD_DEVICE void copy_norm(std::uint32_t slab, int chunk) const {
    const int value = arch::fresh_thread_index() % warp_size * tile::vector_length<float>;
    const int part = value / Tile::chunk_channels;
    const float* from = part == 0 ? call_.norm.scale : is_16_bit<T> || part == 1 ? call_.norm.shift : call_.norm.offset;
    arch::copy_async_if(part < (is_16_bit<T> ? 2 : 3), norm_of(slab) + value * sizeof(float),
                        from + static_cast<unsigned>(chunk * Tile::chunk_channels + value % Tile::chunk_channels));
  }

  TILEWELD_DEVICE void load_part(float (&to)[length], const float* by_channel, int chunk) const {
    tile::load_vector(to, by_channel + static_cast<unsigned>(chunk * Tile::chunk_channels + channel_));
  }

  /// Where the thread's first vector of a slab lies. `access::elements` has no register to keep that in.
  TILEWELD_DEVICE std::uint32_t first_vector(std::uint32_t slab) const {
    if constexpr (Mode == access::elements) {
      const int lane = arch::fresh_thread_index() % warp_size;
      return slab + vector_offset(lane / vectors_per_row, lane % vectors_per_row);
    } else {
      return slab + offset_;
    }
  }

  /// Where vector i of the batch from row `start` on lies, given where the slab's first does.
  TILEWELD_DEVICE std::uint32_t place_of(std::uint32_t first, int start, int i) const {
    return first + (start + i / parts * row_step) * row_bytes + i % parts * order_.part_bytes();
  }

  /// Of that batch, in `live`.
  TILEWELD_DEVICE static int first_bit(int start) {
    const auto row = static_cast<unsigned>(start);
    return static_cast<int>(by_rows ? row / (pass_rows / parts) : row / batch_rows * batch_size);
  }

  /// Of the warp's first batch. The warps' turns run on from slab to slab, so that they share the odd passes.
  TILEWELD_DEVICE int first_row(std::uint32_t slab) const {
    return by_rows ? 0 : static_cast<int>((warp_ - slab / pass_bytes) % 4 * pass_rows);
  }

  /// Calls `body(size, first row)` for the thread's whole batches, and then for each of its rows that remain.
  template <class Body>
  TILEWELD_DEVICE void for_each_batch(std::uint32_t slab, const Body& body) const {
    constexpr bool single = by_rows && Tile::rows == batch_rows;
    int start = first_row(slab);
#pragma unroll 1
    do {
      body(std::integral_constant<int, batch_size>(), start);
      start += batch_rows;
    } while (!single && start + (by_rows ? batch_rows : pass_rows) <= order_.slab_rows);
    if constexpr (by_rows) {
#pragma unroll 1
      for (; start + row_ < order_.slab_rows; start += pass_rows) body(std::integral_constant<int, 1>(), start);
    }
  }

  /// Copies a pass as [channel][32 steps]. The 8 steps of group g lie at g ^ (channel / length), which spares
  /// `read_vector` bank conflicts. A copy is slow unless what adjoins in global memory shares a row of banks.
  TILEWELD_DEVICE void copy_columns(std::uint32_t slab, const row_mark& first, int chunk, int start) const {
    if (sizeof(T) == word_bytes && order_.copies_words) return copy_words(slab, first, chunk, start);
    constexpr int channel_lanes = pass_rows / length;
    const int lane = arch::lane_index();
    const int channel = chunk * Tile::chunk_channels + lane / channel_lanes;
    const int row = start + lane % channel_lanes * length;
    const int t = time_of(first, row);
    // The tensor's length is whole vectors, so a vector may pass the sample's end.
    const bool wanted = is_inside(t, end_) && row < order_.read_rows;
    const T* source = stepped(sample_ + t, call_.x.stride(1), channel);
    const int channels = call_.filter.layout.inputs - channel;
    const auto place = [&](int i) { return place_of(slab + (lane * vector_bytes ^ i * 8 * sizeof(T)), start, i); };
#pragma unroll
    for (int i = 0; i < vectors_per_row; ++i)
      arch::copy_async_if(wanted && i * length < channels, place(i), stepped(source, call_.x.stride(1), i * length));
    if ((chunk + 1) * Tile::chunk_channels <= call_.filter.layout.inputs) return;
#pragma unroll 1
    for (int i = ceil_div(greatest(channels, 0), length); i < vectors_per_row; ++i)
      *arch::shared_pointer<uint4>(place(i)) = {};
  }

  /// The same layout, for floats at any address. A lane takes one step.
  TILEWELD_DEVICE void copy_words(std::uint32_t slab, const row_mark& first, int chunk, int start) const {
    const int lane = arch::fresh_thread_index() % warp_size;
    const int channel = chunk * Tile::chunk_channels;
    const int t = time_of(first, start + lane);
    const int channels = is_inside(t, end_) ? call_.filter.layout.inputs - channel : 0;
    const T* source = stepped(sample_ + t, call_.x.stride(1), channel);
#pragma unroll
    for (int i = 0; i < Tile::chunk_channels; ++i) {
      arch::copy_async<word_bytes>(slab + start * row_bytes + (i * pass_rows + (lane ^ i / length * 8)) * word_bytes,
                                   stepped(source, call_.x.stride(1), i), i < channels ? word_bytes : 0);
    }
  }

  /// Gathers a pass. Padding repeats the sample's nearest step, which `live` undoes. Dense tensors whose rows are
  /// merely not aligned take one round trip, with the lanes along their finer axis.
  TILEWELD_DEVICE void copy_elements(std::uint32_t slab, const row_mark& first, int chunk, int start) const {
    using vector = tile::vector<T, length>;
    if (end_ == 0) return;
    const int lane = arch::fresh_thread_index() % warp_size;
    const index_t stride = call_.x.stride(1);
    const int first_channel = chunk * Tile::chunk_channels;
    const int channels = call_.filter.layout.inputs - first_channel;
    const auto source = [&](int row, int channel) {
      return sample_ + call_.x.offset(0, first_channel + channel, clamped(time_of(first, start + row), 0, end_ - 1));
    };
    const auto place = [&](int row, int which) {
      return arch::shared_pointer<vector>(slab + start * row_bytes + vector_offset(row, which));
    };

    if (stride == 1) {
      if constexpr (is_16_bit<T>) {
        const int t = time_of(first, start);
        if (order_.input_gap == 0 && t >= 0 && t + pass_rows <= end_)
          return copy_adjoining(slab + start * row_bytes, t, first_channel);
      }
      const int which = lane % vectors_per_row;
      vector values[vectors_per_row];
#pragma unroll
      for (int i = 0; i < vectors_per_row; ++i) {
        values[i] = gather(source(8 * i + lane / vectors_per_row, which * length), 1, channels - which * length);
      }
#pragma unroll
      for (int i = 0; i < vectors_per_row; ++i) *place(8 * i + lane / vectors_per_row, which) = values[i];
    } else if (channels >= Tile::chunk_channels && is_small_stride<T>(stride)) {
      const T* from = stepped(source(lane, -first_channel), stride, first_channel);
      vector values[vectors_per_row];
#pragma unroll
      for (int c = 0; c < Tile::chunk_channels; ++c, from += static_cast<int>(stride))
        values[c / length].items[c % length] = *from;
#pragma unroll
      for (int i = 0; i < vectors_per_row; ++i) *place(lane, i) = values[i];
    } else {
#pragma unroll 1
      for (int i = 0; i < vectors_per_row; ++i)
        *place(lane, i) = gather(source(lane, i * length), stride, channels - i * length);
    }
  }

  /// A pass of consecutive steps whose channels adjoin. With a lane for each channel, a load touches few cache lines.
  TILEWELD_DEVICE void copy_adjoining(std::uint32_t pass, int first_step, int first_channel) const {
    const int lane = arch::fresh_thread_index() % warp_size;
    T values[pass_rows] = {};
    if (first_channel + lane < call_.filter.layout.inputs) {
      const T* from = arch::add_product(sample_ + first_step * call_.x.stride(2), sizeof(T), first_channel + lane);
#pragma unroll
      for (int row = 0; row < pass_rows; ++row, from += call_.x.stride(2)) values[row] = *from;
    }
#pragma unroll
    for (int row = 0; row < pass_rows; ++row)
      *arch::shared_pointer<T>(pass + (lane * sizeof(T) ^ vector_offset(row % 8, 0)) + row / 8 * group_bytes) =
          values[row];
  }

  /// The first `count` elements of a vector, and then zeros.
  TILEWELD_DEVICE static tile::vector<T, length> gather(const T* from, index_t stride, int count) {
    tile::vector<T, length> values = {};
#pragma unroll
    for (int i = 0; i < length; ++i) {
      if (i < count) values.items[i] = from[i * stride];
    }
    return values;
  }

  TILEWELD_DEVICE uint4 read_vector(std::uint32_t slab, int start, int i) const {
    if constexpr (by_columns) {
      constexpr int channel_bytes = pass_rows * sizeof(T);
      const int lane = arch::lane_index();
      const std::uint32_t pass = slab + start * row_bytes;
      std::uint32_t words[4];
      if constexpr (is_16_bit<T>) {
        const int channel = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
        arch::load_matrices<true>(words, pass + channel * channel_bytes + (i ^ channel / length) * vector_bytes);
      } else {
        const auto* steps = arch::shared_pointer<const std::uint32_t>(pass + channel_ * channel_bytes);
#pragma unroll
        for (int c = 0; c < length; ++c) words[c] = steps[c * pass_rows + (i ^ lane % 4) * 8 + row_];
      }
      return {words[0], words[1], words[2], words[3]};
    } else {
      return *arch::shared_pointer<const uint4>(place_of(first_vector(slab), start, i));
    }
  }

  template <int Count>
  TILEWELD_DEVICE void read_batch(uint4 (&raw)[Count], std::uint32_t slab, int start) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) raw[i] = read_vector(slab, start, i);
    if constexpr (by_columns) __syncwarp();
  }

  template <bool Offsets>
  TILEWELD_DEVICE static void normalise(float (&x)[length], const uint4& raw, const vector_norm& norm) {
    widen<T>(x, raw);
#pragma unroll
    for (int i = 0; i < length; ++i) x[i] = fmaf(Offsets ? x[i] + norm.offset[i] : x[i], norm.scale[i], norm.shift[i]);
  }

  TILEWELD_DEVICE void zero_padding(std::uint32_t slab, std::uint32_t live) const {
    const int vectors = ceil_div(order_.slab_rows - row_, pass_rows) * parts;
#pragma unroll 1
    for (std::uint32_t dead = ~live & all_lanes >> (warp_size - vectors); dead != 0; dead &= dead - 1)
      *arch::shared_pointer<uint4>(place_of(first_vector(slab), 0, __ffs(static_cast<int>(dead)) - 1)) = {};
  }

  /// The ReLU, the leaky one, or none.
  template <bool Offsets>
  TILEWELD_DEVICE void activate_short(std::uint32_t slab, const vector_norm& norm, std::uint32_t live,
                                      const activation& function) const {
    if (function.kind == activation_kind::relu) {
      activate_batches<Offsets, true>(slab, norm, live, [](auto& /*x*/) {});
    } else {
      const float slope = function.kind == activation_kind::none ? 1 : function.negative_slope;
      activate_batches<Offsets, false>(slab, norm, live, [&](auto& x) {
        tile::activate_each<activation_kind::leaky_relu, tile::accuracy::full>(x, slope);
      });
    }
  }

  template <bool Offsets, bool Relu, class Function>
  TILEWELD_DEVICE void activate_batches(std::uint32_t slab, const vector_norm& norm, std::uint32_t live,
                                        const Function& function) const {
    for_each_batch(slab, [&](auto size, int start) {
      uint4 raw[decltype(size)::value * parts];
      read_batch(raw, slab, start);
      const std::uint32_t bits = live >> first_bit(start);
#pragma unroll
      for (int i = 0; i < decltype(size)::value * parts; ++i) {
        float x[length];
        normalise<Offsets>(x, raw[i], norm);
        function(x);
        store_operand<Tile, Relu>(place_of(first_vector(slab), start, i), order_.part_bytes(), x, (bits >> i & 1) != 0);
      }
    });
  }

  /// The long functions are compiled once, for four values.
  TILEWELD_DEVICE void activate_one_by_one(std::uint32_t slab, const vector_norm& norm, std::uint32_t live) const {
#pragma unroll 1
    for (int start = first_row(slab); start + row_ < order_.slab_rows; start += by_rows ? pass_rows : batch_rows) {
      if constexpr (by_columns) {
        uint4 raw[batch_size];
        read_batch(raw, slab, start);
#pragma unroll
        for (int i = 0; i < batch_size; ++i)
          *arch::shared_pointer<uint4>(place_of(first_vector(slab), start, i)) = raw[i];
      }
#pragma unroll 1
      for (int i = 0; i < (by_rows ? parts : batch_size); ++i, live >>= 1) {
        const std::uint32_t place = place_of(first_vector(slab), start, i);
        float x[length];
        normalise<true>(x, *arch::shared_pointer<const uint4>(place), norm);
#pragma unroll 1
        for (int done = 0; done < length; done += 4) {
          float four[] = {x[0], x[1], x[2], x[3]};
          tile::activate_for<T>(call_.before, four);
#pragma unroll
          for (int j = 0; j < length; ++j) x[j] = j + 4 < length ? x[(j + 4) % length] : four[j % 4];
        }
        store_operand<Tile>(place, order_.part_bytes(), x, (live & 1) != 0);
      }
    }
  }

  const layer_call<T>& call_;
  const schedule& order_;
  int warp_;              // in the team
  int row_;               // the thread's first, in a batch
  int channel_;           // its first, in a chunk
  std::uint32_t offset_;  // of that vector, in a batch
  row_mark first_{};      // the tile's first row
  const T* sample_ = nullptr;
  int end_ = 0;  // the sample's length
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
