// The epilogue for any strides, activations and output steps. A warp moves its sums to its scratch in blocks of 32
// steps by 32 channels, which it can then walk along either axis.
#pragma once

#include <tileweld/dilated_conv/kernels/store.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class Tile>
class tile_writer<Tile, access::elements> {
  using T = typename Tile::element;
  using map = sum_map<Tile>;
  using sums_t = typename Tile::sums;
  static constexpr int length = Tile::vector_length;
  static constexpr int channel_blocks = Tile::channels / block_channels;
  static constexpr int blocks = map::groups / 4 * channel_blocks;
  static constexpr bool fetches_early = Tile::hopper && Tile::has_spare_registers;

 public:
  TILEWELD_DEVICE tile_writer(const layer_call<T>& call, const schedule& order, const tile_place& place,
                              int first_channel, int warp)
      : call_(call),
        order_(order),
        mark_(order.after(place.first, warp * 8 * map::groups + arch::lane_index())),
        sample_(place.sample),
        first_channel_(first_channel),
        end_(call.output_lengths.of(place.sample)),
        has_whole_lines_(has_whole_lines()) {
    if (fetches_early && has_whole_lines_) fetch_lines(0);
  }

  TILEWELD_DEVICE void write(sums_t& sums, float* scratch) {
    if (order_.output_is_regular && call_.steps[0].first.kind == activation_kind::relu) map::rectify(sums);
    if (has_whole_lines_) return write_lines(sums, scratch);
#pragma unroll 1
    for (int index = 0; index < blocks; ++index) {
      const block_in_scratch block{scratch, channel_of(index), time_of(index)};
      if (block.first_channel >= call_.filter.layout.outputs) continue;
      // Registers cannot be indexed at run time.
#pragma unroll
      for (int known = 0; known < blocks; ++known) {
        if (known == index) spill_block(sums, known, scratch);
      }
      __syncwarp();
      if (order_.output_is_regular && write_at_once(block)) continue;
      // Both halves of a step share this loop, so that the activations are compiled once.
#pragma unroll 1
      for (int half = 0; half < 2 * call_.step_count; ++half) {
        const output_step<T>& step = call_.steps[half / 2];
        const bool is_first = half % 2 == 0;
        transform(block, is_first ? step.first : step.last, is_first ? step.scale : 1);
        if (is_first) {
          exchange(step.addend, block);
        } else {
          exchange(step.to, block);
        }
      }
    }
  }

 private:
  /// A block in scratch[channel][row], and the time of its row `lane`, or -1 for a row that is not the tile's to write.
  struct block_in_scratch {
    float* values;
    int first_channel;
    int time;
  };

  TILEWELD_DEVICE int channel_of(int block) const { return first_channel_ + block % channel_blocks * block_channels; }

  TILEWELD_DEVICE int time_of(int block) const {
    const int row = block / channel_blocks * warp_size;
    return order_.owns(mark_, row) ? order_.time(mark_, row) : -1;
  }

  TILEWELD_DEVICE float floor() const { return call_.steps[0].last.kind == activation_kind::relu ? 0 : -INFINITY; }

  /// To scratch[channel][row], or to scratch[row][channel].
  template <bool ByChannel = true>
  TILEWELD_DEVICE static void spill_block(sums_t& sums, int block, float* scratch) {
    constexpr int vectors = block_channels / map::span;
    const int lane = arch::lane_index();
    constexpr int channel_pitch = ByChannel ? element_pitch : 1;
    constexpr int row_pitch = ByChannel ? 1 : element_pitch;
    float* corner = scratch + lane % 4 * length * channel_pitch + lane / 4 * row_pitch;
#pragma unroll
    for (int i = 0; i < block_channels; ++i) {
      const int group = i / 8;
      const int vector = i % 8 / length;
      corner[(vector * map::span + i % length) * channel_pitch + group * 8 * row_pitch] =
          map::at(sums, block / channel_blocks * 4 + group, block % channel_blocks * vectors + vector, i % length);
    }
  }

  /// The narrowest and the widest tiles have no other lines: the choice costs their channels-first calls 2%.
  TILEWELD_DEVICE bool lines_go_along_time() const {
    return Tile::channels == block_channels || Tile::channels == max_tile_channels || order_.output_is_time_major;
  }

  /// Whether the output is regular, and the warp's blocks need no zeros and have 32 lines each: channels, where its
  /// steps adjoin, and otherwise consecutive steps.
  TILEWELD_DEVICE bool has_whole_lines() const {
    const int channels = least(call_.filter.layout.outputs - first_channel_, +Tile::channels);
    const bool passes_end = __any_sync(all_lanes, !is_inside(time_of(blocks - 1), end_)) != 0;
    if (!lines_go_along_time()) return order_.output_is_regular && order_.gap == 0 && !passes_end;
    return order_.output_is_regular && order_.output_is_time_major && channels % block_channels == 0 &&
           (!passes_end || end_ == call_.output_length);
  }

  /// The lane's step or channel in a block's lines, or -1.
  TILEWELD_DEVICE int place_in_line(int block) const {
    const int own = lines_go_along_time() ? time_of(block) : channel_of(block) + arch::lane_index();
    return own < (lines_go_along_time() ? end_ : call_.filter.layout.outputs) ? own : -1;
  }

  /// Calls `body(i, element)` for one place in each line of a block.
  template <class U, class Body>
  TILEWELD_DEVICE void for_each_line(const view<U, 3>& tensor, int block, int place, const Body& body) const {
    const bool along_time = lines_go_along_time();
    const auto stride = static_cast<int>(tensor.stride(along_time ? 1 : 2));
    U* element = stepped(tensor.data() + sample_ * tensor.stride(0) + place * tensor.stride(along_time ? 2 : 1), stride,
                         along_time ? channel_of(block) : time_of(block) - arch::lane_index());
#pragma unroll
    for (int i = 0; i < block_channels; ++i, element += stride) body(i, *element);
  }

  /// A lane with nothing to add reads the start of each line, which spares a branch.
  TILEWELD_DEVICE void fetch_lines(int block) {
    T(&to)[block_channels] = residual_[block % 2];
    if (call_.steps[0].addend.data() != nullptr && channel_of(block) < call_.filter.layout.outputs) {
      for_each_line(call_.steps[0].addend, block, greatest(place_in_line(block), 0),
                    [&](int i, const T& element) { to[i] = element; });
    } else {
#pragma unroll
      for (int i = 0; i < block_channels; ++i) to[i] = T{};
    }
  }

  /// A block's residual is fetched while the one before it is written, into the registers that the sums have left.
  TILEWELD_DEVICE void write_lines(sums_t& sums, float* scratch) {
    const float* values = scratch + arch::lane_index();
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      if (channel_of(block) >= call_.filter.layout.outputs) return;
      lines_go_along_time() ? spill_block(sums, block, scratch) : spill_block<false>(sums, block, scratch);
      __syncwarp();
      if (block == 0 && !fetches_early) fetch_lines(0);
      if (block + 1 < blocks) fetch_lines(block + 1);
      if (const int place = place_in_line(block); place >= 0) {
        for_each_line(call_.steps[0].to, block, place, [&](int i, T& element) {
          const float sum = values[i * element_pitch] + convert<float>(residual_[block % 2][i]);
          element = convert<T>(arch::max_keeping_nan(sum, floor()));
        });
      }
      __syncwarp();
    }
  }

  /// The whole epilogue of a regular output, where the block needs no zeros and, along time, has all its channels.
  TILEWELD_DEVICE bool write_at_once(const block_in_scratch& block) const {
    const int channels = call_.filter.layout.outputs - block.first_channel;
    if (__any_sync(all_lanes, block.time >= end_ && block.time < call_.output_length)) return false;
    if (!order_.output_is_time_major) {
      write_along<false>(block, arch::lane_index() < channels);
    } else if (channels < block_channels) {
      return false;
    } else if (is_inside(block.time, end_)) {
      write_along<true>(block, true);
    }
    __syncwarp();
    return true;
  }

  template <bool AlongTime>
  TILEWELD_DEVICE void write_along(const block_in_scratch& block, bool has_channel) const {
    constexpr int batch = 16;
    constexpr int axis = AlongTime ? 1 : 2;
    const output_step<T>& step = call_.steps[0];
    const int lane = arch::lane_index();
    const int end = has_channel ? end_ : 0;
#pragma unroll 1
    for (int first = 0; first < warp_size; first += batch) {
      const auto position = [&](int i) { return AlongTime ? i : __shfl_sync(all_lanes, block.time, first + i); };
      const auto line_of = [&](const auto& tensor) {
        return tensor.data() +
               tensor.offset(sample_, block.first_channel + (AlongTime ? first : lane), AlongTime ? block.time : 0);
      };
      float addend[batch] = {};
      if (step.addend.data() != nullptr) {
        const T* from = line_of(step.addend);
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          // A lane with nothing to add reads an element that exists, which spares a branch.
          const int at = position(i);
          const T* element = stepped(from, step.addend.stride(axis), at);
          addend[i] = convert<float>(*(AlongTime || is_inside(at, end) ? element : step.addend.data()));
        }
      }
      T* to = line_of(step.to);
      const float* values = block.values + (AlongTime ? first * element_pitch + lane : lane * element_pitch + first);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int at = position(i);
        const T value =
            convert<T>(arch::max_keeping_nan(values[i * (AlongTime ? element_pitch : 1)] + addend[i], floor()));
        T* element = stepped(to, step.to.stride(axis), at);
        if (AlongTime || is_inside(at, end)) *element = value;
      }
    }
  }

  /// Adds a tensor's elements to the block, or stores the block there. Lanes run along the tensor's finer axis.
  template <bool AlongTime, class U>
  TILEWELD_DEVICE void exchange_along(const view<U, 3>& tensor, const block_in_scratch& block) const {
    constexpr bool adds = std::is_const_v<U>;
    constexpr int batch = 8;
    constexpr int value_step = AlongTime ? element_pitch : 1;
    const int lane = arch::lane_index();
    const int channels = call_.filter.layout.outputs - block.first_channel;
    const int end = adds ? end_ : call_.output_length;
    // Along time, a lane has `limit` elements; otherwise, those whose time is below it.
    const int limit = AlongTime ? (is_inside(block.time, end) ? channels : 0) : lane < channels ? end : 0;
    const index_t stride = tensor.stride(AlongTime ? 1 : 2);
    U* line = tensor.data() +
              tensor.offset(sample_, block.first_channel + (AlongTime ? 0 : lane), AlongTime ? block.time : 0);
    float* values = block.values + (AlongTime ? lane : lane * element_pitch);
#pragma unroll 1
    for (int first = 0; first < (AlongTime ? least(channels, warp_size) : warp_size); first += batch) {
      T loaded[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int time = AlongTime ? block.time : __shfl_sync(all_lanes, block.time, first + i);
        const bool exists = AlongTime ? i < limit - first : is_inside(time, limit);
        U* element = AlongTime ? line : line + time * stride;
        if constexpr (adds) {
          if (exists) loaded[i] = *element;
        } else {
          const T value = convert<T>(time < end_ ? values[i * value_step] : 0.0F);
          if (exists) *element = value;
        }
        if constexpr (AlongTime) line += stride;
      }
#pragma unroll
      for (int i = 0; i < (adds ? batch : 0); ++i) values[i * value_step] += convert<float>(loaded[i]);
      values += batch * value_step;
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

  TILEWELD_DEVICE void transform(const block_in_scratch& block, const activation& function, float scale) const {
    constexpr int batch = 2;
    if (function.kind == activation_kind::none && scale == 1) return;
    const int channels = least(call_.filter.layout.outputs - block.first_channel, +block_channels);
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += batch) {
      float* values = block.values + channel * element_pitch + arch::lane_index();
      float x[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) x[i] = values[i * element_pitch];
      tile::activate_for<T>(function, x);
#pragma unroll
      for (int i = 0; i < batch; ++i) values[i * element_pitch] = scale * x[i];
    }
    __syncwarp();
  }

  const layer_call<T>& call_;
  const schedule& order_;
  row_mark mark_;  // of the lane's first row
  int sample_;
  int first_channel_;
  int end_;  // the sample's length
  bool has_whole_lines_;
  T residual_[2][block_channels];  // of every other block
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
