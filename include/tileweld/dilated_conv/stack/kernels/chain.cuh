// Several narrow stages in one launch, on Hopper. A block takes a tile of steps through all of them, and only the last
// result leaves shared memory. Every stage computes the whole tile, whose ends are spoilt a little further by each.
//
//     registers --norm, activation--> operand --taps, by wgmma--> sums --residual, addend--> registers
//         ^                                           ^                                         |
//       buffer              packed weights --> ring of pieces                                 buffer
//
// Four warpgroups have a quarter of the rows each. A thread has the same vectors throughout, those of its sums, so only
// the operand needs barriers. Its registers hold a stage's input, then its residual, and then its result, which takes a
// buffer only if it is more than the next stage's input.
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
  int spoilt_rows;  // of a tile, at both ends
  chain_tiling tiling;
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
  static constexpr int operand_barrier = 1;
  static constexpr int warps = chain_threads / warp_size;
  using values = float[length];
  using vectors = uint4[count];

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
    vectors held = {};
#pragma unroll 1
    for (int number = 0, turn = 0; tile < call_.tiling.tiles; turn ^= 1) {
      const link& own = call_.links[number];
      const bool is_last = ++number == call_.link_count;
      if (is_last) number = 0;
      const link& next = call_.links[number];
      const int next_tile = is_last ? tile + static_cast<int>(gridDim.x) : tile;
      const bool writes_vectors = is_last && (Channels > block_channels || !call_.has_head);
      const bool fetches_early =
          next.buffers.loaded != own.buffers.addend && (writes_vectors || next.buffers.loaded != own.buffers.result);

      const place where = place_of(tile);
      const bool has_rows = warp_ / 4 * 64 * Tile::products < where.steps + call_.spoilt_rows;
      const auto fetch_next = [&] {
        fetch_constants(next, turn ^ 1);
        if (fetches_early) fetch_input(next, next_tile);
      };

      arch::commit_copies();
      arch::wait_for_copies();
      __syncthreads();
      if (has_rows) {
        const link_constants& ending = shared().constants[turn][1];
        if (own.buffers.input != in_registers) read(held, own.buffers.input);
        activate(held, own, shared().constants[turn][0], where);
        if (own.buffers.residual != in_registers) read(held, own.buffers.residual);
        sums_t sums;
        const bool scales = map::any_differs(ending.scale, 1);
        start(sums, ending.offset, held, scales);
        arch::fence_async_shared();
        arch::sync_threads(operand_barrier, chain_threads);
        fetch_next();
        multiply(sums, own, at, coming);
        finish(sums, own, ending, held, scales);
        if (writes_vectors) {
          write_result(held, place_of(tile));
        } else if (Channels == block_channels && is_last) {
          write_head(sums, own.buffers.result, place_of(tile));
        } else if (own.buffers.result != none) {
          write(own.buffers.result, held);
        }
      } else {
        arch::sync_threads(operand_barrier, chain_threads);
        fetch_next();
        pass_pieces(own, at, coming);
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
    int steps;  // that the tile writes
  };

  TILEWELD_DEVICE storage& shared() const { return *arch::shared_pointer<storage>(base_); }
  TILEWELD_DEVICE std::uint32_t piece(int slot) const { return base_ + slot * piece_bytes; }
  TILEWELD_DEVICE std::uint32_t operand() const { return piece(piece_slots) + margin_bytes; }
  TILEWELD_DEVICE static int lane() { return arch::fresh_thread_index() % warp_size; }
  TILEWELD_DEVICE static int channel_of(int chunk) { return chunk * map::span + lane() % 4 * length; }
  TILEWELD_DEVICE int row() const { return warp_ * map::groups * 8 + lane() / 4; }

  TILEWELD_DEVICE uint4& vector_of(int buffer, int index) const { return shared().buffers[buffer][index][threadIdx.x]; }

  TILEWELD_DEVICE void read(vectors& to, int buffer) const {
    if (buffer == none) {
#pragma unroll
      for (int i = 0; i < count; ++i) to[i] = {};
    } else {
#pragma unroll
      for (int i = 0; i < count; ++i) to[i] = vector_of(buffer, i);
    }
  }

  TILEWELD_DEVICE void write(int buffer, const vectors& from) const {
#pragma unroll
    for (int i = 0; i < count; ++i) vector_of(buffer, i) = from[i];
  }

  /// Where the thread's first vector of the operand lies, and how far on its others do.
  TILEWELD_DEVICE std::uint32_t operand_corner() const { return operand() + vector_offset(row(), lane() % 4); }
  TILEWELD_DEVICE static int operand_offset(int index) {
    return index / map::groups * plane_bytes + index % map::groups * group_bytes;
  }

  TILEWELD_DEVICE place place_of(int tile) const {
    const chain_tiling::span own = call_.tiling.span_of(tile);
    return {own.sample, own.first - call_.left + row(), call_.lengths.of(own.sample), own.steps};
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
      next.bytes = next.tile < call_.tiling.tiles ? call_.links[next.link].bytes : 0;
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
    if (own.buffers.loaded == none || tile >= call_.tiling.tiles) return;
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

  /// The tensor cores wait for this, so a leaky ReLU without a norm, a vocoder's, goes straight from the registers.
  TILEWELD_DEVICE void activate(const vectors& input, const link& own, const link_constants& norm,
                                const place& at) const {
    constexpr float least_slope = 0x1p-8F;  // for `leaky_operand`
    const bool offsets = map::any_differs(norm.offset, 0);
    const bool scales = map::any_differs(norm.scale, 1);
    const bool has_norm = map::any_differs(norm.shift, 0) || scales || offsets;
    const float slope = own.before.kind == activation_kind::leaky_relu ? own.before.negative_slope : 0;
    const std::uint32_t corner = operand_corner();
    if (has_norm || !(slope >= least_slope && slope <= 1)) {
#pragma unroll
      for (int i = 0; i < count; ++i) *arch::shared_pointer<uint4>(corner + operand_offset(i)) = input[i];
      return activate_in_place(own, norm, at, has_norm, offsets);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const uint4& x = input[i];
      const int end = channel_of(i / map::groups) < call_.channels ? at.end : 0;
      arch::store_shared_or_zero(
          corner + operand_offset(i),
          {leaky_operand(x.x, slope), leaky_operand(x.y, slope), leaky_operand(x.z, slope), leaky_operand(x.w, slope)},
          is_inside(at.time + i % map::groups * 8, end));
    }
  }

  /// Of one word. Halves stay in pairs, and meet the slope in two parts, so that it is not rounded.
  TILEWELD_DEVICE static std::uint32_t leaky_operand(std::uint32_t word, float slope) {
    const auto leaky = [&](float x) { return fmaxf(x, slope * x); };
    if constexpr (std::is_same_v<T, __half>) {
      const __half2 high = __float2half2_rn(slope);
      const __half2 low = __float2half2_rn(slope - __low2float(high));
      const __half2 x = reinterpret_cast<const __half2&>(word);
      const __half2 y = __hmax2(x, __hfma2(x, high, __hmul2(x, low)));
      return reinterpret_cast<const std::uint32_t&>(y);
    } else if constexpr (is_16_bit<T>) {
      const float2 x = arch::unpack<T>(word);
      return arch::pack<T>(leaky(x.x), leaky(x.y));
    } else {
      return arch::pack_tf32<false>(leaky(__uint_as_float(word)));
    }
  }

  /// Most layers need only some of these steps, so each is a branch round a whole batch of values.
  TILEWELD_DEVICE void activate_in_place(const link& own, const link_constants& norm, const place& at, bool has_norm,
                                         bool offsets) const {
    constexpr int batch = least(map::groups, 4);
#pragma unroll 1
    for (int first = 0; first < call_.chunks * map::groups; first += batch) {
      const int channel = channel_of(first / map::groups);
      const std::uint32_t corner = operand_corner() + operand_offset(first);
      values x[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) widen<T>(x[i], *arch::shared_pointer<const uint4>(corner + operand_offset(i)));
      if (has_norm) normalise(x, norm, channel, offsets);
      apply(own.before, x);
      const int end = channel < call_.channels ? at.end : 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        store_operand<Tile>(corner + operand_offset(i), 0, x[i],
                            is_inside(at.time + (first % map::groups + i) * 8, end));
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

  /// A warp without rows still frees the pieces, and takes its turns to fetch them.
  TILEWELD_DEVICE void pass_pieces(const link& own, tile::ring_position& at, piece_cursor& coming) const {
#pragma unroll 1
    for (int bytes = own.bytes; bytes > 0; bytes -= piece_bytes) {
      shared().ring.wait(at);
      shared().ring.release_as_warp(at);
      at.advance(piece_slots);
      fetch_piece(coming);
    }
  }

  /// Calls `body(sum, value, chunk, i)` for element i of each vector, and the sum in its place.
  template <class Body>
  TILEWELD_DEVICE static void for_each_pair(sums_t& sums, const vectors& bits, const Body& body) {
#pragma unroll
    for (int index = 0; index < count; ++index) {
      values x;
      widen<T>(x, bits[index]);
#pragma unroll
      for (int i = 0; i < length; ++i)
        body(map::at(sums, index % map::groups, index / map::groups, i), x[i], index / map::groups, i);
    }
  }

  /// Starting from the residual saves an instruction for each sum, but then every addition rounds at its magnitude.
  /// A 16-bit result hides that.
  TILEWELD_DEVICE static bool starts_from_residual(bool scales) { return is_16_bit<T> && !scales; }

  TILEWELD_DEVICE static void start(sums_t& sums, const float* by_channel, const vectors& residual, bool scales) {
    values offsets[map::vectors];
#pragma unroll
    for (int chunk = 0; chunk < map::vectors; ++chunk)
      tile::load_vector(offsets[chunk], by_channel + channel_of(chunk));
    if (starts_from_residual(scales)) {
      for_each_pair(sums, residual, [&](float& sum, float x, int chunk, int i) { sum = x + offsets[chunk][i]; });
    } else {
      for_each_pair(sums, residual, [&](float& sum, float /*x*/, int chunk, int i) { sum = offsets[chunk][i]; });
      arch::pin(sums);  // which keeps this a branch
    }
    arch::pin(sums);
  }

  /// `held` is the residual, and becomes the result.
  TILEWELD_DEVICE void finish(sums_t& sums, const link& own, const link_constants& norm, vectors& held,
                              bool scales) const {
    const auto add_held = [&](float scale) {
      for_each_pair(sums, held, [&](float& sum, float x, int /*chunk*/, int /*i*/) { sum = fmaf(sum, scale, x); });
    };
    if (scales) map::scale(sums, norm.scale);
    if (map::any_differs(norm.shift, 0)) map::shift(sums, norm.shift);
    if (!starts_from_residual(scales)) add_held(1);
    if (own.buffers.addend != none || own.scale != 1) {
      read(held, own.buffers.addend);
      add_held(own.scale);
    }
#pragma unroll
    for (int index = 0; index < count; ++index) {
      values x;
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = map::at(sums, index % map::groups, index / map::groups, i);
      held[index] = narrow<T>(x);
    }
  }

  TILEWELD_DEVICE void write_result(const vectors& result, const place& at) const {
    T* sample = call_.to.data() + at.sample * call_.to.stride(0);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int rows_on = i % map::groups * 8;
      const int time = at.time + rows_on;
      const int channel = channel_of(i / map::groups);
      arch::store_if(is_inside(row() + rows_on - call_.left, at.steps) && channel < call_.channels,
                     stepped(sample + channel, call_.channels, time), time < at.end ? result[i] : uint4{});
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
      if (is_inside(first_row + own - call_.left, at.steps))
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
/// only after the one before it. One block does that, and the others leave their room to the next launch.
template <int LineBytes>
__global__ void prefetch_weights(const char* weights, index_t lines) {
  arch::let_next_grid_start();
  for_each_index(lines, [&](index_t line) { arch::prefetch_to_l2(weights + line * LineBytes); });
  if (blockIdx.x == 0) arch::wait_for_previous_grid();
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
