// The epilogue: from a team's sums to global memory. Every warp works alone, on its own 16 * products rows.
//
//   rows       straight from registers: the packed weights give a lane 16 bytes of neighbouring channels. It takes any
//              activations and output steps
//   columns    blocks of 512 sums turn round in the warp's scratch, and leave as 16 bytes of steps
//   elements   see store_elements.cuh
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/dilated_conv/kernels/accumulators.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// `access::rows` and `access::columns`. Construct it before the products, which then hide the residual's latency.
template <class Tile, access Mode>
class tile_writer {
  using T = typename Tile::element;
  using map = sum_map<Tile>;
  using sums_t = typename Tile::sums;
  static constexpr bool by_rows = Mode == access::rows;
  static constexpr int length = Tile::vector_length;
  static constexpr int count = map::groups * map::vectors;  // a thread's vectors
  // They lie in lines, whose vectors start at the same time step. With `access::columns` a channel's part of a line is
  // as long as the warp's rows allow, up to the 128 bytes that L1 takes in a cycle.
  static constexpr int line_rows = by_rows ? 8 : least(8 * map::groups, 8 * length);
  static constexpr int lines = Tile::pairing * 8 * map::groups / line_rows;
  static constexpr int line_vectors = count / lines;
  // With `access::columns`: the lanes that share a channel, and the neighbouring channels that one access takes.
  static constexpr int channel_lanes = line_rows / length;
  static constexpr int access_channels = by_rows ? length : 8 / channel_lanes;
  static constexpr int block_vectors = 4 * column_slots / length;
  // Where `write_in_steps` would outlast the other team's products.
  static constexpr bool has_own_gelu = is_16_bit<T> && Tile::teams == 2 && Tile::channels >= 2 * block_channels;
  static constexpr bool is_cramped = !is_16_bit<T> && (Tile::channels > max_tile_channels || !Tile::takes_rows);
  static constexpr int never = -(1 << 30);

  /// The residual's vectors that have registers while the products run.
  TILEWELD_HOST_DEVICE static constexpr int room_for_residual() {
    if (Tile::hopper && Tile::has_spare_registers) return by_rows ? 16 : 12;
    if (!Tile::hopper || !by_rows) return is_cramped ? 5 : 4;
    if (Tile::channels > max_tile_channels) return 2;
    return is_16_bit<T> ? 6 : 5;
  }
  static constexpr int early = least(count, room_for_residual());

 public:
  TILEWELD_DEVICE tile_writer(const layer_call<T>& call, const schedule& order, const tile_place& place,
                              int first_channel, int warp)
      : call_(call), order_(order), sample_(place.sample), end_(call.output_lengths.of(place.sample)) {
    const int lane = arch::fresh_thread_index() % warp_size;
    channel_ = first_channel + (by_rows ? lane % 4 * length : lane / 8 * length + lane % 8 / channel_lanes);
    const int first_row = warp * 8 * map::groups + (by_rows ? lane / 4 : lane % channel_lanes * length);
    const row_mark mark = order.after(place.first, first_row);
#pragma unroll
    for (int line = 0; line < lines / Tile::pairing; ++line) {
      const int row = line * line_rows;
      times_[line] = order.owns(mark, row) ? order.time(mark, row) : never;
    }
    fetch(call.steps[0].addend, 0, early);
    if constexpr (by_rows && Tile::teams == 2 && Tile::pairing == 1) {
      if (call.step_count > 1) prefetch(call.steps[call.step_count - 1].addend);
    }
  }

  TILEWELD_DEVICE void write(sums_t& sums, float* scratch) {
    if constexpr (by_rows) {
      const bool takes_gelu = has_own_gelu && order_.output_is_gelu;
      if (!order_.output_is_simple && !takes_gelu) return write_in_steps(sums);
      if (takes_gelu) {
#pragma unroll
        for (int m = 0; m < Tile::products; ++m) tile::short_gelu<T>(sums[m]);
      }
    }
    const output_step<T>& step = call_.steps[0];
    if (step.first.kind == activation_kind::relu) map::rectify(sums);
    if (step.last.kind == activation_kind::none && end_ == call_.output_length) {
      write_all<true>(sums, scratch);
    } else {
      write_all<false>(sums, scratch);
    }
  }

 private:
  /// A pairing kernel's first columns are the later step's.
  TILEWELD_DEVICE int time_of(int index) const {
    const int line = index / line_vectors;
    return times_[line / Tile::pairing] + (Tile::pairing - 1 - line % Tile::pairing) * call_.filter.dilation;
  }

  /// From the thread's first.
  TILEWELD_DEVICE static constexpr int channel_of(int index) {
    const int in_line = index % line_vectors * access_channels;
    return in_line / length * map::span + in_line % length;
  }

  TILEWELD_DEVICE bool exists(int index, int end) const {
    return is_inside(time_of(index), end) && channel_of(index) < call_.filter.layout.outputs - channel_;
  }

  template <class U>
  TILEWELD_DEVICE U* address_of(const view<U, 3>& tensor, int index) const {
    U* sample = tensor.data() + sample_ * tensor.stride(0);
    if constexpr (by_rows) {
      return stepped(sample + channel_, tensor.stride(2), time_of(index)) + channel_of(index);
    } else {
      return stepped(stepped(sample, tensor.stride(1), channel_) + time_of(index), tensor.stride(1), channel_of(index));
    }
  }

  TILEWELD_DEVICE void fetch(const view<const T, 3>& addend, int from, int to) {
    const int end = addend.data() == nullptr ? 0 : end_;
#pragma unroll
    for (int index = 0; index < count; ++index) {
      if (index < from || index >= to) continue;
      residual_[index] = arch::load_or_zero(address_of(addend, index), exists(index, end));
    }
  }

  /// Calls a tile's part of a tensor to L2. Each of a row's four lanes takes a quarter of it.
  TILEWELD_DEVICE void prefetch(const view<const T, 3>& addend) const {
    const int ahead = arch::fresh_thread_index() % 4 * (line_vectors - 1) * length;
    const int end = addend.data() != nullptr && channel_ + ahead < call_.filter.layout.outputs ? end_ : 0;
#pragma unroll
    for (int index = 0; index < count; index += line_vectors) {
      if (is_inside(time_of(index), end)) arch::prefetch_to_l2(address_of(addend, index) + ahead);
    }
  }

  /// How many of the residual's vectors have been fetched once `done` are written, each of which frees registers. A
  /// vector needs four in a row, and one of floats shares those with a line in the second half.
  TILEWELD_DEVICE static constexpr int fetched(int done) {
    const int freed = is_cramped ? greatest(done - count / 2, 0) : done / 2;
    return done + least(early + freed, greatest(early, 10));
  }

  /// Moves the sums of the block from vector `index` on to scratch[slot][lane % 4][32 steps]. The slots run over a
  /// line's steps, and then over the channels in a lane's vector of sums.
  TILEWELD_DEVICE static void spill_block(sums_t& sums, int index, float* scratch) {
    constexpr int line_slots = line_rows / warp_size;
    const int lane = arch::lane_index();
    const int first_group = index / line_vectors * line_rows / 8;
    const int channel = channel_of(index);
    float* corner = scratch + lane % 4 * column_pitch + lane / 4;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * column_slots; ++i) {
      corner[i / 4 * slot_pitch + i % 4 * 8] = map::at(sums, first_group + i % (4 * line_slots), channel / map::span,
                                                       channel % length + i / (4 * line_slots));
    }
    __syncwarp();
  }

  TILEWELD_DEVICE static void read_sums(float (&x)[length], sums_t& sums, int index, float* scratch) {
    if constexpr (by_rows) {
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = map::at(sums, index / map::vectors, index % map::vectors, i);
    } else {
      if (index % block_vectors == 0) spill_block(sums, index, scratch);
      const int lane = arch::lane_index();
      const int step = lane % 8 * length;
      const int slot = index % block_vectors * (length / 4) + step / warp_size;
      const float* from = scratch + slot * slot_pitch + lane / 8 * column_pitch + step % warp_size;
#pragma unroll
      for (int i = 0; i < length; i += 4) arch::load_shared(x + i, arch::shared_address(from + i));
    }
  }

  /// `Plain`: no last ReLU, and no zeros past the sample's end.
  template <bool Plain>
  TILEWELD_DEVICE void write_all(sums_t& sums, float* scratch) {
    const output_step<T>& step = call_.steps[0];
    const float floor = step.last.kind == activation_kind::relu ? 0 : -INFINITY;
#pragma unroll
    for (int index = 0; index < count; ++index) {
      float x[length];
      float addend[length];
      read_sums(x, sums, index, scratch);
      widen<T>(addend, residual_[index]);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        x[i] += addend[i];
        if constexpr (!Plain) x[i] = time_of(index) + (by_rows ? 0 : i) < end_ ? arch::max_keeping_nan(x[i], floor) : 0;
      }
      arch::store_if(exists(index, call_.output_length), address_of(step.to, index), narrow<T>(x));
      fetch(step.addend, fetched(index), fetched(index + 1));
    }
  }

  /// Both halves of each step share one loop, so that the activations are compiled once.
  TILEWELD_DEVICE void write_in_steps(sums_t& sums) {
    const auto sum = [&](int index, int i) -> float& {
      return map::at(sums, index / map::vectors, index % map::vectors, i);
    };
#pragma unroll 1
    for (int half = 0; half < 2 * call_.step_count; ++half) {
      const output_step<T>& step = call_.steps[half / 2];
      map::activate(sums, half % 2 == 0 ? step.first : step.last);
      arch::pin(times_);  // or the loop would keep every address in a register
      if (half % 2 == 0) {
        if (half > 0 || Tile::loaders <= 1) fetch(step.addend, 0, early);
#pragma unroll
        for (int index = 0; index < count; ++index) {
          float addend[length];
          widen<T>(addend, residual_[index]);
#pragma unroll
          for (int i = 0; i < length; ++i) sum(index, i) = fmaf(sum(index, i), step.scale, addend[i]);
          fetch(step.addend, index + early, index + early + 1);
        }
      } else if (step.to.data() != nullptr) {
#pragma unroll
        for (int index = 0; index < count; ++index) {
          float x[length];
          read_sums(x, sums, index, nullptr);
          arch::store_if(exists(index, call_.output_length), address_of(step.to, index),
                         time_of(index) < end_ ? narrow<T>(x) : uint4{});
        }
      }
    }
  }

  const layer_call<T>& call_;
  const schedule& order_;
  int sample_;
  int end_;  // the sample's length
  int channel_;
  int times_[lines / Tile::pairing];  // `never` for a row that is not the tile's to write
  uint4 residual_[count];
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
