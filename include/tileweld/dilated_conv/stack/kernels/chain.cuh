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
//
// The tensor cores stand still between two stages, so the constants are fetched and judged once for all tiles.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/dilated_conv/kernels/piece_sm90.cuh>
#include <tileweld/dilated_conv/stack/kernels/chain_call.cuh>
#include <tileweld/dilated_conv/stack/kernels/chain_input.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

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
  static constexpr int piece_slots = 6;
  static constexpr int operand_barrier = 1;
  static constexpr int warps = chain_threads / warp_size;
  using values = float[length];
  using vectors = uint4[count];
  using link_constants = affine_constants<Channels>;

  /// What a link needs beyond the shortest way.
  enum need : unsigned {
    input_norm = 1,
    input_offsets = 2,
    output_scales = 4,
    output_rest = 8,  // the one of `packed_filter::finish`'s other two steps that `finish_of` seldom uses
  };

  /// Taps read past the operand's ends, for rows that are spoilt anyway. The constants lie there.
  union margin {
    link_constants of[max_chain_links];
    unsigned char rows[margin_bytes];
  };

  /// The warps fetch the pieces in turn. This is a warp's next one.
  struct piece_cursor {
    int tile;
    int turns = 0;  // the pieces to be freed before its slot is
    int link = 0;
    int bytes = 0;       // into the link's weights, and perhaps past them
    unsigned place = 0;  // in two laps of the ring
  };

 public:
  struct storage {
    unsigned char pieces[piece_slots][piece_bytes];
    tile::ring<piece_slots> ring;
    unsigned needs[max_chain_links];
    margin input_norms;
    alignas(group_bytes) unsigned char operand[chain_tile_bytes];  // a plane for each chunk
    margin finishes;
    uint4 buffers[chain_buffers][count][chain_threads];
  };

  TILEWELD_DEVICE explicit chain_block(const chain_call<T>& call)
      : call_(call), base_(arch::held_shared_address()), warp_(arch::warp_index()) {}

  TILEWELD_DEVICE void run() const {
    int tile = static_cast<int>(blockIdx.x);
    if (threadIdx.x == 0) shared().ring.init(1, warps);
    fetch_constants();
    __syncthreads();
    const int first_piece = warp_ % 4 * 4 + warp_ / 4;
    piece_cursor coming{tile, first_piece - piece_slots, 0, first_piece * piece_bytes,
                        static_cast<unsigned>(first_piece) % (2 * piece_slots)};
    if (coming.turns < 0) fetch_piece(coming);
    arch::wait_for_previous_grid();
    fetch_input(call_.links[0], tile);
    arch::wait_for_copies<1>();
    if (warp_ < call_.link_count) find_needs(warp_);
    __syncthreads();

    tile::ring_position at;
    vectors held = {};
#pragma unroll 1
    for (; tile < call_.tiling.tiles; tile += static_cast<int>(gridDim.x)) {
      const share own = share_of(tile);
#pragma unroll 1
      for (int number = 0; number < call_.link_count; ++number) take_link(number, own, held, at, coming);
    }
  }

 private:
  struct place {
    int sample;
    int time;  // of the thread's first row; it has one in each group
    int end;
    int steps;  // that the tile writes
  };

  /// A warp's part of a tile.
  struct share {
    int tile;
    bool has_rows;
    bool has_padding;
  };

  TILEWELD_DEVICE void take_link(int number, const share& part, vectors& held, tile::ring_position& at,
                                 piece_cursor& coming) const {
    const link& own = call_.links[number];
    const link_constants& ending = shared().finishes.of[number];
    const bool is_last = number + 1 == call_.link_count;
    const bool is_head = Channels == block_channels && is_last && call_.head.taps > 0;
    const auto fetch_next = [&] {
      fetch_input(call_.links[is_last ? 0 : number + 1], part.tile + (is_last ? static_cast<int>(gridDim.x) : 0));
    };
    arch::wait_for_copies();
    if (part.has_rows) {
      const unsigned needs = __shfl_sync(all_lanes, shared().needs[number], 0);
      if (own.buffers.input != in_registers) read(held, own.buffers.input);
      activate(held, own, shared().input_norms.of[number], needs, part, at);
      if (own.buffers.residual != in_registers) read(held, own.buffers.residual);
      sums_t sums;
      if constexpr (is_16_bit<T>) start(sums, ending, needs, held);
      arch::fence_async_shared();
      arch::meet_threads(operand_barrier, chain_threads);
      if (own.frees_next_input_early) fetch_next();
      multiply(sums, is_16_bit<T> && !is_head, own, at, coming);
      if (is_head) {
        spread_head(sums, at);
      } else {
        finish(sums, own, ending, needs, held);
        if (is_last) {
          write_result(held, place_of(part.tile));
        } else if (own.buffers.result != none) {
          write(own.buffers.result, held);
        }
      }
    } else {
      arch::meet_threads(operand_barrier, chain_threads);
      pass_pieces(own, at, coming);
    }
    if (!part.has_rows || !own.frees_next_input_early) fetch_next();
    if (is_head) write_head(ending, place_of(part.tile));
  }

  TILEWELD_DEVICE storage& shared() const { return *arch::shared_pointer<storage>(base_); }
  TILEWELD_DEVICE std::uint32_t piece(int slot) const { return base_ + slot * piece_bytes; }
  TILEWELD_DEVICE std::uint32_t operand() const { return arch::shared_address(shared().operand); }
  TILEWELD_DEVICE static int lane() {
    return is_16_bit<T> ? arch::fresh_thread_index() % warp_size : arch::lane_index();
  }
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

  /// The votes also tell the compiler that the warp's lanes agree.
  TILEWELD_DEVICE share share_of(int tile) const {
    const place at = place_of(tile);
    const bool has_rows = warp_ / 4 * 64 * Tile::products < at.steps + call_.spoilt_rows;
    const bool has_padding = at.time < 0 || at.time + 8 * (map::groups - 1) >= at.end || call_.channels < Channels;
    return {tile, __any_sync(all_lanes, has_rows) != 0, __any_sync(all_lanes, has_padding) != 0};
  }

  TILEWELD_DEVICE void fetch_piece(piece_cursor& next) const {
    next.turns += warps;
#pragma unroll 1
    while (next.bytes >= call_.links[next.link].bytes) {
      next.bytes -= static_cast<int>(round_up<unsigned>(call_.links[next.link].bytes, piece_bytes));
      if (++next.link == call_.link_count) next.link = 0, next.tile += static_cast<int>(gridDim.x);
    }
    if (next.tile >= call_.tiling.tiles) return;
    const link& own = call_.links[next.link];
    const int bytes = least(own.bytes - next.bytes, +piece_bytes);
    const int lap = next.place >= piece_slots ? 1 : 0;
    const tile::ring_position slot{static_cast<int>(next.place) - lap * piece_slots, lap};
    shared().ring.wait_until_free(slot);
    if (arch::elect_one()) {
      arch::mbarrier& full = shared().ring.full[slot.stage];
      full.arrive_expecting(bytes);
      arch::bulk_load(piece(slot.stage), own.weights + next.bytes, bytes, full);
    }
    __syncwarp();
    next.bytes += warps * piece_bytes;
    next.place = (next.place + warps) % (2 * piece_slots);
  }

  /// After the warp has freed a piece.
  TILEWELD_DEVICE void fetch_in_turn(piece_cursor& next) const {
    if (--next.turns < 0) fetch_piece(next);
  }

  /// A warp for each link.
  TILEWELD_DEVICE void fetch_constants() const {
    constexpr int floats = tile::vector_length<float>;
#pragma unroll 1
    for (int index = lane() * floats; warp_ < call_.link_count && index < 6 * Channels; index += warp_size * floats) {
      const int array = index / Channels;
      const bool exists = array >= 3 || index % Channels < call_.chunks * map::span;
      const margin& to = array < 3 ? shared().input_norms : shared().finishes;
      arch::copy_async(arch::shared_address(&to.of[warp_]) + index % (3 * Channels) * sizeof(float),
                       call_.links[warp_].constants[array] + (exists ? index % Channels : 0));
    }
    arch::commit_copies();
  }

  /// By the warp that fetched the link's constants.
  TILEWELD_DEVICE void find_needs(int number) const {
    const link_constants& norm = shared().input_norms.of[number];
    const link_constants& ending = shared().finishes.of[number];
    __syncwarp();
    unsigned needs = map::any_differs(norm.offset, 0) ? input_norm | input_offsets : 0;
    if (map::any_differs(norm.scale, 1) || map::any_differs(norm.shift, 0)) needs |= input_norm;
    if (map::any_differs(ending.scale, 1)) needs |= output_scales;
    if (map::any_differs(is_16_bit<T> ? ending.shift : ending.offset, 0)) needs |= output_rest;
    if (lane() == 0) shared().needs[number] = needs;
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
    arch::commit_copies();
  }

  /// The tensor cores wait for this, so a leaky ReLU without a norm, a vocoder's, goes straight from the registers.
  TILEWELD_DEVICE void activate(const vectors& input, const link& own, const link_constants& norm, unsigned needs,
                                const share& part, tile::ring_position next_piece) const {
    constexpr float least_slope = 0x1p-8F;  // for `leaky_operand`
    const float slope = own.before.kind == activation_kind::leaky_relu ? own.before.negative_slope : 0;
    const std::uint32_t corner = operand_corner();
    if ((needs & input_norm) != 0 || !(slope >= least_slope && slope <= 1)) {
      wait_for_operand(next_piece);
#pragma unroll
      for (int i = 0; i < count; ++i) *arch::shared_pointer<uint4>(corner + operand_offset(i)) = input[i];
      return activate_in_place(own, norm, place_of(part.tile), (needs & input_norm) != 0, (needs & input_offsets) != 0);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const uint4& x = input[i];
      const uint4 activated{leaky_operand<T>(x.x, slope), leaky_operand<T>(x.y, slope), leaky_operand<T>(x.z, slope),
                            leaky_operand<T>(x.w, slope)};
      if (i == 0) wait_for_operand(next_piece);
      *arch::shared_pointer<uint4>(corner + operand_offset(i)) = activated;
    }
    if (!part.has_padding) return;
    const place at = place_of(part.tile);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (!is_inside(at.time + i % map::groups * 8, at.end) || channel_of(i / map::groups) >= call_.channels)
        *arch::shared_pointer<uint4>(corner + operand_offset(i)) = {};
    }
  }

  /// Until every warp has freed the piece before `next`, and so has read the operand for the last time.
  TILEWELD_DEVICE void wait_for_operand(tile::ring_position next) const {
    shared().ring.wait_until_free(next.stage == 0 ? tile::ring_position{piece_slots - 1, next.parity}
                                                  : tile::ring_position{next.stage - 1, next.parity ^ 1});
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
      if (has_norm) normalise_vectors(x, norm, channel, offsets);
      activate_vectors(own.before, x);
      const int end = channel < call_.channels ? at.end : 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        store_operand<Tile>(corner + operand_offset(i), 0, x[i],
                            is_inside(at.time + (first % map::groups + i) * 8, end));
      }
    }
  }

  /// A piece is freed once the next one's products are under way. Without `has_start`, the first overwrite the sums.
  TILEWELD_DEVICE void multiply(sums_t& sums, bool has_start, const link& own, tile::ring_position& at,
                                piece_cursor& coming) const {
    constexpr int piece_taps = piece_bytes / tap_bytes;
    const int taps = __shfl_sync(all_lanes, own.taps, 0);
    const int tap_step = __shfl_sync(all_lanes, own.dilation * row_bytes, 0);
    std::uint64_t plane = input_descriptor<Tile>(operand() + (warp_ / 4 * 64 * Tile::products - own.left) * row_bytes);
    const std::uint64_t first_weights = weights_descriptor(piece(0));
    int tap = 0;
    int left = call_.chunks * taps;
    const auto issue_piece = [&](int& taps_left, bool accumulate, const auto& after_first_tap) {
      const std::uint64_t weights = tile::advance(first_weights, at.stage * piece_bytes);
      shared().ring.wait(at);
#pragma unroll
      for (int i = 0; i < piece_taps; ++i) {
        if (i > 0 && taps_left == 0) break;
        issue_shift<T>(sums, tile::advance(plane, tap * tap_step), weights + i * tap_bytes / vector_bytes,
                       accumulate || i > 0);
        if (++tap == taps) tap = 0, plane = tile::advance(plane, plane_bytes);
        --taps_left;
        if (i == 0) after_first_tap();
      }
    };
    issue_piece(left, has_start, [] {});
#pragma unroll 1
    while (left > 0) {
      const tile::ring_position read = at;
      at.advance(piece_slots);
      issue_piece(left, true, [&] { shared().ring.template release_after_wgmma<1>(read); });
      fetch_in_turn(coming);
    }
    shared().ring.template release_after_wgmma<0>(at);
    arch::pin(sums);
    at.advance(piece_slots);
    fetch_in_turn(coming);
  }

  /// A warp without rows still frees the pieces, and takes its turns to fetch them.
  TILEWELD_DEVICE void pass_pieces(const link& own, tile::ring_position& at, piece_cursor& coming) const {
#pragma unroll 1
    for (int bytes = own.bytes; bytes > 0; bytes -= piece_bytes) {
      shared().ring.wait(at);
      shared().ring.release_as_warp(at);
      at.advance(piece_slots);
      fetch_in_turn(coming);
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

  /// For a 16-bit type. Starting from the residual saves an instruction for each sum, but then every addition rounds at
  /// its magnitude, which only such a result hides.
  TILEWELD_DEVICE void start(sums_t& sums, const link_constants& ending, unsigned needs, const vectors& held) const {
    values offsets[map::vectors];
#pragma unroll
    for (int chunk = 0; chunk < map::vectors; ++chunk)
      tile::load_vector(offsets[chunk], ending.offset + channel_of(chunk));
    if ((needs & output_scales) == 0) {
      for_each_pair(sums, held, [&](float& sum, float x, int chunk, int i) { sum = x + offsets[chunk][i]; });
    } else {
      for_each_pair(sums, held, [&](float& sum, float /*x*/, int chunk, int i) { sum = offsets[chunk][i]; });
      arch::pin(sums);  // which keeps this a branch
    }
    arch::pin(sums);
  }

  /// `held` is the residual, and becomes the result.
  TILEWELD_DEVICE void finish(sums_t& sums, const link& own, const link_constants& ending, unsigned needs,
                              vectors& held) const {
    const auto add_held = [&](float scale) {
      for_each_pair(sums, held, [&](float& sum, float x, int /*chunk*/, int /*i*/) { sum = fmaf(sum, scale, x); });
    };
    const bool scales = (needs & output_scales) != 0;
    if (!is_16_bit<T> && (needs & output_rest) != 0) map::shift(sums, ending.offset);
    if (scales) map::scale(sums, ending.scale);
    if (!is_16_bit<T> || (needs & output_rest) != 0) map::shift(sums, ending.shift);
    if (!is_16_bit<T> || scales) add_held(1);
    if (own.buffers.addend != none || own.scale != 1) read(held, own.buffers.addend), add_held(own.scale);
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

  /// A head's sums take the operand's place, a row of floats for each step. No lane returns early, which would cost
  /// the products' loop its uniform registers.
  TILEWELD_DEVICE void spread_head(sums_t& sums, tile::ring_position next_piece) const {
    constexpr int floats = tile::vector_length<float>;
    static_assert(max_head_columns * sizeof(float) == row_bytes);
    wait_for_operand(next_piece);
#pragma unroll
    for (int first = 0; first < length; first += floats) {
      const std::uint32_t corner = operand() + vector_offset(row(), (channel_of(0) + first) / floats);
#pragma unroll
      for (int group = 0; group < map::groups; ++group) {
        const auto sum = [&](int i) { return map::at(sums, group, 0, first + i); };
        if (map::span <= max_head_columns || channel_of(0) < max_head_columns)
          *arch::shared_pointer<float4>(corner + group * group_bytes) = {sum(0), sum(1), sum(2), sum(3)};
      }
    }
  }

  /// By the whole block, with a thread for each step.
  TILEWELD_DEVICE void write_head(const link_constants& ending, const place& at) const {
    const chain_head& head = call_.head;
    const auto outputs = static_cast<int>(call_.to.extent(1));
    const int first_time = at.time - row() + call_.left;
    __syncthreads();
#pragma unroll 1
    for (int output = 0; output < outputs; ++output) {
#pragma unroll 1
      for (int step = arch::fresh_thread_index(); step < at.steps; step += chain_threads) {
        float x[] = {ending.offset[output]};
        std::uint32_t place = (call_.left + step - head.left) * row_bytes + output * sizeof(float);
#pragma unroll 4
        for (int tap = 0; tap < head.taps; ++tap, place += head.dilation * row_bytes + outputs * sizeof(float))
          x[0] += *arch::shared_pointer<const float>(operand() + tile::swizzled<row_bytes>(place));
        x[0] = fmaf(x[0], ending.scale[output], ending.shift[output]);
        tile::activate_each<tile::accuracy::full>(head.after, x);
        call_.to(at.sample, output, first_time + step) = convert<T>(first_time + step < at.end ? x[0] : 0.0F);
      }
    }
    __syncthreads();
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

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
