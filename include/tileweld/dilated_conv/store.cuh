// The epilogue: from a team's sums to global memory. Every warp works alone, on its own 16 * products rows.
//
//   rows       straight from registers: the packed weights give a lane 16 bytes of neighbouring channels
//   columns    blocks of 32 steps by 32 channels turn round in the warp's scratch, and leave as 16 bytes of steps
//   elements   the same blocks, through rolled loops that take any strides, activations and output steps
#pragma once

#include <tileweld/dilated_conv/load.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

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
    for (int m = 0; m < Tile::products; ++m) {
#pragma unroll
      for (int i = 0; i < Tile::columns / 2; ++i) sums[m][i] = arch::max_keeping_nan(sums[m][i], 0);
    }
  }

  /// Starts every sum from its channel's bias.
  TILEWELD_DEVICE static void start(typename Tile::sums& sums, const float* bias) {
#pragma unroll
    for (int vector = 0; vector < vectors; ++vector) {
      float values[length];
      tile::load_vector(values, bias + vector * span % Tile::channels + arch::lane_index() % 4 * length);
#pragma unroll
      for (int group = 0; group < groups; ++group) {
#pragma unroll
        for (int i = 0; i < length; ++i) at(sums, group, vector, i) = values[i];
      }
    }
  }
};

template <class Tile>
class tile_writer {
  using T = typename Tile::element;
  using map = sum_map<Tile>;
  using sums_t = typename Tile::sums;
  static constexpr int length = Tile::vector_length;
  static constexpr int count = map::groups * map::vectors;  // a thread's vectors
  static constexpr int block_vectors = block_channels / length;
  static constexpr int channel_blocks = Tile::channels / block_channels;
  static constexpr int blocks = count / block_vectors;
  // The residual's vectors that are fetched before the products start, and the most that are ever in flight.
  static constexpr int early = least(count, Tile::has_spare_registers ? 8 : 0);
  static constexpr int most_in_flight = 10;

 public:
  TILEWELD_DEVICE tile_writer(const layer_call<T>& call, const schedule& order, const tile_place& place,
                              int first_channel, int warp)
      : call_(call),
        order_(order),
        place_(place),
        first_channel_(first_channel),
        first_row_(warp * 8 * map::groups),
        end_(call.output_lengths.of(place.sample)) {}

  TILEWELD_DEVICE void prefetch() {
    if (mode() == access::rows) {
      fetch<access::rows>(0, early);
    } else if (mode() == access::columns) {
      fetch<access::columns>(0, early);
    }
  }

  TILEWELD_DEVICE void write(sums_t& sums, float* scratch) {
    lane_ = arch::fresh_thread_index() % warp_size;
    if (mode() == access::rows) {
      write_vectors<access::rows>(sums, scratch);
    } else if constexpr (Tile::pairing == 1) {
      if (mode() == access::columns) {
        write_vectors<access::columns>(sums, scratch);
      } else {
        write_elements(sums, scratch);
      }
    }
  }

 private:
  TILEWELD_DEVICE access mode() const { return Tile::pairing == 2 ? access::rows : order_.store; }

  /// A thread's vectors lie in lines. A line's vectors start at the same time step, `channel_step` channels apart.
  template <access Mode>
  struct line_shape {
    static constexpr int channel_step = Mode == access::rows ? map::span : length;
    static constexpr int vectors = Tile::channels / channel_step;
  };

  template <class U>
  struct cursor {
    U* address;
    int time;
    int channels;  // from the line's first on; 0 if the line is not to be touched
  };

  /// Moves a cursor to the thread's vector `index`, from the one before. Returns whether that exists, before `end`.
  template <access Mode, class U>
  TILEWELD_DEVICE bool advance(cursor<U>& at, const view<U, 3>& tensor, int index, int end) const {
    using shape = line_shape<Mode>;
    constexpr bool by_rows = Mode == access::rows;
    if (index % shape::vectors == 0) {
      const int line = index / shape::vectors;
      const int row = first_row_ + (by_rows ? line / Tile::pairing * 8 + lane_ / 4
                                            : line * warp_size + lane_ % block_vectors * length);
      const int channel = first_channel_ + (by_rows ? lane_ % 4 * length : lane_ / block_vectors);
      // A pairing kernel's first columns are the later step's.
      at.time = order_.time(place_, row) + (Tile::pairing == 2 && line % 2 == 0 ? call_.filter.dilation : 0);
      at.channels = order_.owns(place_, row) && at.time < end ? call_.filter.layout.outputs - channel : 0;
      U* sample = tensor.data() + place_.sample * tensor.stride(0);
      at.address = by_rows ? row_at(sample + channel, tensor, at.time) : sample + channel * tensor.stride(1) + at.time;
    } else {
      at.address += shape::channel_step * (by_rows ? 1 : tensor.stride(1));
    }
    return index % shape::vectors * shape::channel_step < at.channels;
  }

  template <access Mode>
  TILEWELD_DEVICE void fetch(int from, int to) {
    const view<const T, 3>& addend = call_.steps[0].addend;
    const int end = addend.data() == nullptr ? 0 : end_;
#pragma unroll
    for (int index = 0; index < count; ++index) {
      if (index < from || index >= to) continue;
      residual_[index] = {};
      if (advance<Mode>(fetching_, addend, index, end)) {
        residual_[index] = *reinterpret_cast<const uint4*>(fetching_.address);
      }
    }
  }

  /// A thread's sum i of 32 in a block: channel i % 8 of its 8, in the block's group i / 8.
  TILEWELD_DEVICE static float& block_sum(sums_t& sums, int block, int i) {
    constexpr int vectors = block_channels / map::span;
    return map::at(sums, block / channel_blocks * 4 + i / 8, block % channel_blocks * vectors + i % 8 / length,
                   i % length);
  }

  /// Writes one block of the sums to scratch[channel][row].
  TILEWELD_DEVICE void spill_block(sums_t& sums, int block, float* scratch) const {
    float* corner = scratch + lane_ % 4 * length * scratch_pitch + lane_ / 4;
#pragma unroll
    for (int i = 0; i < block_channels; ++i) {
      corner[(i % 8 / length * map::span + i % length) * scratch_pitch + i / 8 * 8] = block_sum(sums, block, i);
    }
  }

  /// How many of the residual's vectors have been fetched once `done` are written, each of which frees registers.
  TILEWELD_DEVICE static constexpr int fetched(int done) {
    const int first = Tile::split ? 8 : greatest(early, 3);
    return least(first + (is_16_bit<T> ? 3 : 2) * done, done + most_in_flight);
  }

  /// Writes the first `live` values, and zeros after them.
  template <access Mode>
  TILEWELD_DEVICE static void write_vector(T* to, float (&x)[length], int live, bool rectified) {
    if (live >= length && !rectified) {
      *reinterpret_cast<uint4*>(to) = narrow<T>(x);
    } else if constexpr (Mode == access::rows) {
      store_or_zero(to, narrow_relu<T>(x), live > 0);
    } else {
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = i < live ? x[i] : 0;
      *reinterpret_cast<uint4*>(to) = rectified ? narrow_relu<T>(x) : narrow<T>(x);
    }
  }

  template <access Mode>
  TILEWELD_DEVICE void write_vectors(sums_t& sums, float* scratch) {
    const output_step<T>& step = call_.steps[0];
    fetch<Mode>(early, fetched(0));
    cursor<T> at{};
    if (step.first.kind == activation_kind::relu) map::rectify(sums);
#pragma unroll
    for (int index = 0; index < count; ++index) {
      if (Mode == access::columns && index % block_vectors == 0) {
        __syncwarp();
        spill_block(sums, index / block_vectors, scratch);
        __syncwarp();
      }
      const bool exists = advance<Mode>(at, step.to, index, call_.output_length);
      float x[length];
      widen<T>(x, residual_[index]);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        const float sum = Mode == access::rows
                              ? map::at(sums, index / map::vectors, index % map::vectors, i)
                              : scratch[(index % block_vectors * length + lane_ / block_vectors) * scratch_pitch +
                                        lane_ % block_vectors * length + i];
        x[i] += sum;
      }
      const int live = Mode == access::rows ? (at.time < end_ ? length : 0) : end_ - at.time;
      if (exists) write_vector<Mode>(at.address, x, live, step.last.kind == activation_kind::relu);
      fetch<Mode>(fetched(index), fetched(index + 1));
    }
  }

  /// A block in scratch, and the time of its row `lane`, or -1 for a row that is not the tile's to write.
  struct block_in_scratch {
    float* values;
    int first_channel;
    int time;
  };

  /// Adds a tensor's elements to the block, or stores the block there. Lanes run along the tensor's finer axis.
  template <bool AlongTime, class U>
  TILEWELD_DEVICE void exchange_along(const view<U, 3>& tensor, const block_in_scratch& block) const {
    constexpr bool adds = std::is_const_v<U>;
    constexpr int batch = adds && count * length <= 64 ? 16 : 8;
    const int channels = call_.filter.layout.outputs - block.first_channel;
    const auto end = static_cast<unsigned>(adds ? end_ : call_.output_length);
    U* line = tensor.data() +
              tensor.offset(place_.sample, block.first_channel + (AlongTime ? 0 : lane_), AlongTime ? block.time : 0);
    float* values = block.values + (AlongTime ? lane_ : lane_ * scratch_pitch);
#pragma unroll 1
    for (int first = 0; first < (AlongTime ? least(channels, warp_size) : warp_size); first += batch) {
      T loaded[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int time = AlongTime ? block.time : __shfl_sync(all_lanes, block.time, first + i);
        const bool exists = static_cast<unsigned>(time) < end && (AlongTime ? first + i : lane_) < channels;
        U* element = AlongTime ? line : line + time * tensor.stride(2);
        if constexpr (adds) {
          if (exists) loaded[i] = *element;
        } else {
          const float value = values[(first + i) * (AlongTime ? scratch_pitch : 1)];
          if (exists) *element = convert<T>(time < end_ ? value : 0.0F);
        }
        if constexpr (AlongTime) line += tensor.stride(1);
      }
#pragma unroll
      for (int i = 0; i < (adds ? batch : 0); ++i) {
        values[(first + i) * (AlongTime ? scratch_pitch : 1)] += convert<float>(loaded[i]);
      }
    }
  }

  template <class U>
  TILEWELD_DEVICE void exchange(const view<U, 3>& tensor, const block_in_scratch& block) const {
    if (tensor.data() == nullptr) return;
    if (llabs(tensor.stride(2)) < llabs(tensor.stride(1))) {
      exchange_along<true>(tensor, block);
    } else {
      exchange_along<false>(tensor, block);
    }
    __syncwarp();
  }

  TILEWELD_DEVICE void transform(float* scratch, const activation& function, float scale) const {
    constexpr int batch = 2;
    if (function.kind == activation_kind::none && scale == 1) return;
#pragma unroll 1
    for (float* values = scratch + lane_; values < scratch + warp_scratch_floats; values += batch * scratch_pitch) {
      float x[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) x[i] = values[i * scratch_pitch];
      tile::activate_each<Tile::level>(function, x);
#pragma unroll
      for (int i = 0; i < batch; ++i) values[i * scratch_pitch] = scale * x[i];
    }
    __syncwarp();
  }

  TILEWELD_DEVICE void write_elements(sums_t& sums, float* scratch) const {
#pragma unroll 1
    for (int index = 0; index < blocks; ++index) {
      const int row = first_row_ + index / channel_blocks * warp_size + lane_;
      const block_in_scratch block{scratch, first_channel_ + index % channel_blocks * block_channels,
                                   order_.owns(place_, row) ? order_.time(place_, row) : -1};
      // Registers cannot be indexed at run time, so the blocks move up to the first.
      spill_block(sums, 0, scratch);
#pragma unroll
      for (int i = 0; i < (blocks - 1) * block_channels; ++i) {
        const int block = i / block_channels;
        block_sum(sums, block, i % block_channels) = block_sum(sums, block + 1, i % block_channels);
      }
      __syncwarp();
      // Both halves of a step share this loop, so that the activations are compiled once.
#pragma unroll 1
      for (int half = 0; half < 2 * call_.step_count; ++half) {
        const output_step<T>& step = call_.steps[half / 2];
        const bool is_first = half % 2 == 0;
        transform(scratch, is_first ? step.first : step.last, is_first ? step.scale : 1);
        if (is_first) {
          exchange(step.addend, block);
        } else {
          exchange(step.to, block);
        }
      }
    }
  }

  const layer_call<T>& call_;
  const schedule& order_;
  tile_place place_;
  int first_channel_;
  int first_row_;
  int lane_ = arch::fresh_thread_index() % warp_size;
  int end_;  // the sample's length
  cursor<const T> fetching_{};
  uint4 residual_[count] = {};
};

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
