// Several narrow stages in one launch, on Hopper. A block takes a tile of steps through all of them, and only the last
// result leaves shared memory. Every stage computes the whole tile, whose ends are spoilt a little further by each.
//
//     buffer --norm, activation--> operand --taps, by wgmma--> sums --residual, addend--> buffer
//                                                  ^
//                        packed weights --> ring of pieces
//
// Four warpgroups have a quarter of the rows each. A thread has the same vectors of every buffer, those of its sums, so
// only the operand needs barriers. The residual waits in registers, which frees its buffer for the next stage's input.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/dilated_conv/kernels/piece_sm90.cuh>
#include <tileweld/dilated_conv/stack/chains.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// Tensors are channels last, with dense steps, but for a head's output.
template <class T>
struct chain_call {
  struct link {
    const unsigned char* weights;
    int bytes;
    const float* constants[6];  // the input's `packed_norm`, and then `packed_filter::finish`
    activation before;
    int taps;
    int dilation;
    int left;
    float scale;
    link_buffers buffers;
    const T* loads;
    index_t sample_stride;
  };

  link links[max_chain_links];
  int link_count;
  int channels;
  int chunks;
  bool has_head;
  activation after_head;
  view<T, 3> to;
  sample_lengths lengths;
  int left;
  int tile_steps;  // that a tile writes
  divisor tiles_per_sample;
  int tiles;
};

/// What `sum_map` and `store_operand` need to know of a warpgroup's rows.
template <class T, int Channels>
struct chain_traits {
  using element = T;
  static constexpr bool split = false;
  static constexpr int channels = Channels;
  static constexpr int columns = Channels;
  static constexpr int vector_length = tile::vector_length<T>;
  static constexpr int rows = chain_tile_bytes / (Channels * static_cast<int>(sizeof(T)));  // of the block
  static constexpr int products = rows / (chain_threads / warpgroup_size * 64);
  using sums = float[products][Channels / 2];
};

template <class T, int Channels>
class chain_block {
  using Tile = chain_traits<T, Channels>;
  using map = sum_map<Tile>;
  using sums_t = typename Tile::sums;
  using link = typename chain_call<T>::link;
  static constexpr int length = Tile::vector_length;
  static constexpr int count = map::vectors * map::groups;  // a thread's vectors, chunk by chunk
  static constexpr int plane_bytes = Tile::rows * row_bytes;
  static constexpr int margin_bytes = max_chain_padding * row_bytes;
  static constexpr int tap_bytes = Channels * row_bytes;
  static constexpr int piece_bytes = max_chain_channels * row_bytes;
  static constexpr int piece_slots = 5;
  static constexpr int warps = chain_threads / warp_size;
  using values = float[length];

  struct link_constants {
    float offset[Channels];
    float scale[Channels];
    float shift[Channels];
  };

  /// The next piece to fetch. Every warp follows it, and they fetch in turn.
  struct piece_cursor {
    int tile;
    int link;
    int bytes;  // of its weights from here on; 0 after the last tile
    int turns;  // before this warp's
    tile::ring_position slot = {};
  };

 public:
  struct storage {
    unsigned char pieces[piece_slots][piece_bytes];
    unsigned char operand[margin_bytes + chain_tile_bytes + margin_bytes];  // a plane for each chunk
    uint4 buffers[chain_buffers][count][chain_threads];
    link_constants constants[2][2];  // of every other link: the input's, and the result's
    tile::ring<piece_slots> ring;
  };

  TILEWELD_DEVICE explicit chain_block(const chain_call<T>& call)
      : call_(call), base_(arch::held_shared_address()), warp_(arch::warp_index()) {}

  TILEWELD_DEVICE void run() const {
    int tile = static_cast<int>(blockIdx.x);
    if (threadIdx.x == 0) shared().ring.init(1, warps);
    fetch_constants(call_.links[0], 0);
    __syncthreads();
    piece_cursor coming{tile, 0, call_.links[0].bytes, warp_ % 4 * 4 + warp_ / 4};
#pragma unroll 1
    for (int slot = 1; slot < piece_slots; ++slot) fetch_piece(coming);
    arch::wait_for_previous_grid();
    fetch_input(call_.links[0], tile);

    tile::ring_position at;
#pragma unroll 1
    for (int number = 0, turn = 0; tile < call_.tiles; turn ^= 1) {
      const link& own = call_.links[number];
      const bool is_last = ++number == call_.link_count;
      if (is_last) number = 0;
      const link& next = call_.links[number];
      const int next_tile = is_last ? tile + static_cast<int>(gridDim.x) : tile;
      const bool writes_vectors = is_last && (Channels > block_channels || !call_.has_head);
      const bool fetches_early =
          next.buffers.loaded != own.buffers.addend && (writes_vectors || next.buffers.loaded != own.buffers.result);

      arch::commit_copies();
      arch::wait_for_copies();
      __syncthreads();
      activate(own, shared().constants[turn][0], place_of(tile));
      uint4 residual[count];
#pragma unroll
      for (int i = 0; i < count; ++i)
        residual[i] = own.buffers.residual == none ? uint4{} : vector_of(own.buffers.residual, i);
      arch::fence_async_shared();
      __syncthreads();
      fetch_constants(next, turn ^ 1);
      if (fetches_early) fetch_input(next, next_tile);

      sums_t sums;
      map::start(sums, shared().constants[turn][1].offset);
      multiply(sums, own, at, coming);
      finish(sums, own, shared().constants[turn][1], residual);
      if (writes_vectors) {
        write_result(sums, place_of(tile));
      } else if (Channels == block_channels && is_last) {
        write_head(sums, own.buffers.result, place_of(tile));
      } else {
        keep_result(sums, own.buffers.result);
      }
      if (!fetches_early) fetch_input(next, next_tile);
      tile = next_tile;
    }
    arch::commit_copies();
    arch::wait_for_copies();
  }

 private:
  struct place {
    int sample;
    int time;  // of the thread's first row; it has one in each group
    int end;
  };

  TILEWELD_DEVICE storage& shared() const { return *arch::shared_pointer<storage>(base_); }
  TILEWELD_DEVICE std::uint32_t piece(int slot) const { return base_ + slot * piece_bytes; }
  TILEWELD_DEVICE std::uint32_t operand() const { return piece(piece_slots) + margin_bytes; }
  TILEWELD_DEVICE static int lane() { return arch::fresh_thread_index() % warp_size; }
  TILEWELD_DEVICE static int channel_of(int chunk) { return chunk * map::span + lane() % 4 * length; }
  TILEWELD_DEVICE int row() const { return warp_ * map::groups * 8 + lane() / 4; }

  TILEWELD_DEVICE uint4& vector_of(int buffer, int index) const { return shared().buffers[buffer][index][threadIdx.x]; }

  TILEWELD_DEVICE place place_of(int tile) const {
    const int sample = call_.tiles_per_sample.quotient(tile);
    return {sample, call_.tiles_per_sample.remainder(tile) * call_.tile_steps - call_.left + row(),
            call_.lengths.of(sample)};
  }

  TILEWELD_DEVICE void fetch_piece(piece_cursor& next) const {
    if (next.bytes == 0) return;
    if (next.turns-- == 0) {
      next.turns = warps - 1;
      const link& own = call_.links[next.link];
      const unsigned char* from = own.weights + (own.bytes - next.bytes);
      const int bytes = least(next.bytes, +piece_bytes);
      shared().ring.wait_until_free(next.slot);
      if (arch::elect_one()) {
        arch::mbarrier& full = shared().ring.full[next.slot.stage];
        full.arrive_expecting(bytes);
        arch::bulk_load(piece(next.slot.stage), from, bytes, full);
      }
      __syncwarp();
    }
    next.slot.advance(piece_slots);
    next.bytes -= piece_bytes;
    if (next.bytes <= 0) {
      if (++next.link == call_.link_count) next.link = 0, next.tile += static_cast<int>(gridDim.x);
      next.bytes = next.tile < call_.tiles ? call_.links[next.link].bytes : 0;
    }
  }

  TILEWELD_DEVICE void fetch_constants(const link& own, int turn) const {
    constexpr int floats = tile::vector_length<float>;
    const int index = arch::fresh_thread_index() * floats;
    const int array = index / Channels;
    if (array >= 6) return;
    const bool exists = array >= 3 || index % Channels < call_.chunks * map::span;
    arch::copy_async(arch::shared_address(shared().constants[turn]) + index * sizeof(float),
                     own.constants[array] + (exists ? index % Channels : 0));
  }

  /// Starts the copy of a result from before the chain, if the link reads a new one.
  TILEWELD_DEVICE void fetch_input(const link& own, int tile) const {
    if (own.buffers.loaded == none || tile >= call_.tiles) return;
    const place at = place_of(tile);
    const T* sample = own.loads + at.sample * own.sample_stride;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int time = at.time + i % map::groups * 8;
      const int channel = channel_of(i / map::groups);
      arch::copy_async_if(is_inside(time, at.end) && channel < call_.channels,
                          arch::shared_address(&vector_of(own.buffers.loaded, i)),
                          stepped(sample + channel, call_.channels, time));
    }
  }

  /// Most layers need only some of these steps, so each is a branch round a whole batch of values.
  TILEWELD_DEVICE void activate(const link& own, const link_constants& norm, const place& at) const {
    constexpr int batch = least(map::groups, 4);
    const bool offsets = map::any_differs(norm.offset, 0);
    const bool scales = offsets || map::any_differs(norm.scale, 1) || map::any_differs(norm.shift, 0);
    const std::uint32_t corner = operand() + vector_offset(row(), lane() % 4);
#pragma unroll 1
    for (int first = 0; first < call_.chunks * map::groups; first += batch) {
      const int chunk = first / map::groups;
      const int channel = channel_of(chunk);
      values x[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) widen<T>(x[i], vector_of(own.buffers.input, first + i));
      if (scales) normalise(x, norm, channel, offsets);
      apply(own.before, x);
      const int end = channel < call_.channels ? at.end : 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int rows_on = (first % map::groups + i) * 8;
        store_operand<Tile>(corner + chunk * plane_bytes + rows_on * row_bytes, 0, x[i],
                            is_inside(at.time + rows_on, end));
      }
    }
  }

  template <int Count>
  TILEWELD_DEVICE static void normalise(values (&x)[Count], const link_constants& norm, int channel, bool offsets) {
    values scale;
    values shift;
    if (offsets) {
      tile::load_vector(shift, norm.offset + channel);
#pragma unroll
      for (int i = 0; i < Count * length; ++i) x[i / length][i % length] += shift[i % length];
    }
    tile::load_vector(scale, norm.scale + channel);
    tile::load_vector(shift, norm.shift + channel);
#pragma unroll
    for (int i = 0; i < Count * length; ++i)
      x[i / length][i % length] = fmaf(x[i / length][i % length], scale[i % length], shift[i % length]);
  }

  /// The vectors take turns in the first, for which alone the long functions are compiled.
  template <int Count>
  TILEWELD_DEVICE static void apply(const activation& function, values (&x)[Count]) {
    if (function.kind == activation_kind::leaky_relu) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        tile::activate_each<activation_kind::leaky_relu, tile::accuracy::full>(x[i], function.negative_slope);
    } else if (function.kind == activation_kind::relu) {
#pragma unroll
      for (int i = 0; i < Count; ++i) tile::activate_each<activation_kind::relu, tile::accuracy::full>(x[i]);
    } else if (function.kind != activation_kind::none) {
#pragma unroll 1
      for (int turn = 0; turn < Count; ++turn) {
        values own;
#pragma unroll
        for (int i = 0; i < length; ++i) own[i] = x[0][i];
        tile::activate_each<tile::accuracy::full>(function, own);
#pragma unroll
        for (int i = 0; i < Count * length; ++i)
          x[i / length][i % length] =
              i / length + 1 < Count ? x[(i / length + 1) % Count][i % length] : own[i % length];
      }
    }
  }

  /// While a warpgroup waits for a piece's products, the others' keep the tensor cores busy.
  TILEWELD_DEVICE void multiply(sums_t& sums, const link& own, tile::ring_position& at, piece_cursor& coming) const {
    const int taps = own.taps;
    const int tap_step = own.dilation * row_bytes;
    std::uint32_t rows = operand() + (warp_ / 4 * 64 * Tile::products - own.left) * row_bytes;
    int tap = 0;
    int left = call_.chunks * taps;
#pragma unroll 1
    do {
      std::uint64_t weights = weights_descriptor(piece(at.stage));
      const int rest = greatest(left - piece_bytes / tap_bytes, 0);
      shared().ring.wait(at);
#pragma unroll 1
      do {
        issue_shift<T>(sums, input_descriptor<Tile>(rows + tap * tap_step), weights);
        weights = tile::advance(weights, tap_bytes);
        if (++tap == taps) tap = 0, rows += plane_bytes;
      } while (--left > rest && piece_bytes > tap_bytes);
      shared().ring.template release_after_wgmma<0>(at);
      arch::pin(sums);
      at.advance(piece_slots);
      fetch_piece(coming);
    } while (left > 0);
  }

  /// sums = scale * sums + a vector of a buffer.
  TILEWELD_DEVICE static void add(sums_t& sums, int index, float scale, const uint4& bits) {
    values addend;
    widen<T>(addend, bits);
#pragma unroll
    for (int i = 0; i < length; ++i) {
      float& sum = map::at(sums, index % map::groups, index / map::groups, i);
      sum = fmaf(sum, scale, addend[i]);
    }
  }

  TILEWELD_DEVICE void finish(sums_t& sums, const link& own, const link_constants& norm,
                              const uint4 (&residual)[count]) const {
    if (map::any_differs(norm.scale, 1)) map::scale(sums, norm.scale);
    if (map::any_differs(norm.shift, 0)) map::shift(sums, norm.shift);
#pragma unroll
    for (int i = 0; i < count; ++i) add(sums, i, 1, residual[i]);
    if (own.buffers.addend == none && own.scale == 1) return;
#pragma unroll
    for (int i = 0; i < count; ++i)
      add(sums, i, own.scale, own.buffers.addend == none ? uint4{} : vector_of(own.buffers.addend, i));
  }

  TILEWELD_DEVICE static uint4 result_of(sums_t& sums, int index) {
    values x;
#pragma unroll
    for (int i = 0; i < length; ++i) x[i] = map::at(sums, index % map::groups, index / map::groups, i);
    return narrow<T>(x);
  }

  TILEWELD_DEVICE void keep_result(sums_t& sums, int buffer) const {
#pragma unroll
    for (int i = 0; i < count; ++i) vector_of(buffer, i) = result_of(sums, i);
  }

  TILEWELD_DEVICE void write_result(sums_t& sums, const place& at) const {
    T* sample = call_.to.data() + at.sample * call_.to.stride(0);
    const auto steps = static_cast<int>(call_.to.extent(2));
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int rows_on = i % map::groups * 8;
      const int time = at.time + rows_on;
      const int channel = channel_of(i / map::groups);
      arch::store_if(
          is_inside(row() + rows_on - call_.left, call_.tile_steps) && time < steps && channel < call_.channels,
          stepped(sample + channel, call_.channels, time), time < at.end ? result_of(sums, i) : uint4{});
    }
  }

  /// Every fourth lane has all of a row's sums. They pass through its vectors of `buffer`, to a lane for each row.
  TILEWELD_DEVICE void write_head(sums_t& sums, int buffer, const place& at) const {
#pragma unroll
    for (int group = 0; group < map::groups; ++group) {
      const auto bits = [&](int i) { return __float_as_uint(map::at(sums, group, 0, i)); };
      vector_of(buffer, group) = {bits(0), bits(1), bits(2), bits(3)};
    }
    __syncwarp();
    const int first_row = row() - lane() / 4;
#pragma unroll 1
    for (int i = lane(); i < call_.to.extent(1) * map::groups * 8; i += warp_size) {
      const int channel = i / (map::groups * 8);
      const int own = i % (map::groups * 8);
      const uint4& from = shared().buffers[buffer][own / 8][warp_ * warp_size + own % 8 * 4];
      float x[] = {__uint_as_float(reinterpret_cast<const std::uint32_t*>(&from)[channel])};
      tile::activate_each<tile::accuracy::full>(call_.after_head, x);
      const int time = at.time - lane() / 4 + own;
      if (is_inside(first_row + own - call_.left, call_.tile_steps) && time < call_.to.extent(2))
        call_.to(at.sample, channel, time) = convert<T>(time < at.end ? x[0] : 0.0F);
    }
    __syncwarp();
  }

  const chain_call<T>& call_;
  std::uint32_t base_;  // of shared memory
  int warp_;
};

template <class T, int Channels>
__global__ void __launch_bounds__(hopper_bound(chain_threads), 1)
    convolve_chain(const __grid_constant__ chain_call<T> call) {
  if constexpr (arch::has_sm90a) {
    arch::let_next_grid_start();
    chain_block<T, Channels>(call).run();
  }
}

/// A small call would otherwise wait for memory at each stage. The next launch waits for this one alone, so it ends
/// only after the one before it.
template <int LineBytes>
__global__ void prefetch_weights(const char* weights, index_t lines) {
  arch::let_next_grid_start();
  for_each_index(lines, [&](index_t line) { arch::prefetch_to_l2(weights + line * LineBytes); });
  arch::wait_for_previous_grid();
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
