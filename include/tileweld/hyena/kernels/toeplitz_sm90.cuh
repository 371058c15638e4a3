// y = gate conv(value) as Toeplitz products: persistent blocks of three consumer warpgroups and four helping warps.
//
//     producer     one thread loads a sheet of the value and its channel's table, one sheet ahead.
//     consumers    share the sheets' tasks of 128 columns. A task's sums stay in registers while the T_d pass through
//                  as A operands, read from the table; B is the sheet, shifted.
//     servers      one thread for each consumer loads a task's gate into that consumer's tile. It is multiplied
//                  there, and the server stores it as y.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/fft_conv/types.cuh>
#include <tileweld/hyena/kernels/toeplitz_geometry.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::toeplitz {

inline constexpr int consumers = 3;
inline constexpr int threads = (consumers + 1) * warpgroup_size;
inline constexpr int ring_size = 2;
inline constexpr int column_bytes = span * 2;
inline constexpr int slice_depth = 16;  // of one wgmma
inline constexpr int slices = span / slice_depth;

using column_tile = tile::swizzled_tile<std::uint16_t, task_columns, span>;
using task_sums = float[task_columns / 2];

struct storage {
  struct sheet {
    uint4 zeros[chunk_columns * column_bytes / sizeof(uint4)];  // what lies before the start of a row
    unsigned char columns[sheet_columns * column_bytes];
  };

  sheet sheets[ring_size];
  unsigned char gates[consumers][column_tile::bytes];
  std::uint32_t tables[ring_size][table_words(max_length / span + 1)];  // consumers read one diagonal ahead
  // A stage is full once its table is in. Its columns arrive task by task.
  tile::ring<ring_size> ring;
  arch::mbarrier columns_arrived[ring_size][sheet_columns / task_columns];
  arch::mbarrier gate_arrived[consumers];
  arch::mbarrier result_ready[consumers];
};

struct params {
  CUtensorMap value;  // all three [batch, channels, length], in boxes of a span of a sheet's samples
  CUtensorMap gate;
  CUtensorMap y;
  const std::int32_t* tables;
  const float* units;  // what 1 in a channel's table stands for
  int table_pitch;
  schedule plan;
  int channel_sheets;
  int sheets;

  TILEWELD_DEVICE int channel_of(int sheet) const { return sheet / channel_sheets; }

  /// Calls `body(sheet, is_first)` for each of the block's sheets.
  template <class Body>
  TILEWELD_DEVICE void for_each_sheet(const Body& body) const {
    for (unsigned sheet = blockIdx.x; sheet < static_cast<unsigned>(sheets); sheet += gridDim.x) {
      body(static_cast<int>(sheet), sheet == blockIdx.x);
    }
  }

  /// Calls `body(address, at)` for each box of a task's columns, which start at the shared address `start`.
  template <class Body>
  TILEWELD_DEVICE void for_each_box(int sheet, int task, std::uint32_t start, const Body& body) const {
    const int first = plan.end_of(task) - task_columns;
    int at[] = {sheet % channel_sheets * plan.samples, channel_of(sheet), greatest(first, 0) / plan.samples * span};
#pragma unroll 1
    for (int column = greatest(-first, 0); column < task_columns; column += plan.samples, at[2] += span) {
      body(start + column * column_bytes, at);
    }
  }

  /// Inputs are read once, so they give way in L2 to the result, which the next kernel reads.
  TILEWELD_DEVICE void load(const CUtensorMap& map, int sheet, int task, std::uint32_t start,
                            arch::mbarrier& arrived) const {
    arrived.arrive_expecting(least(plan.end_of(task), int{task_columns}) * column_bytes);
    for_each_box(sheet, task, start, [&](std::uint32_t to, const int (&at)[3]) {
      arch::tma_load(to, map, at, arrived, arch::cache_policy::evict_first);
    });
  }

  TILEWELD_DEVICE std::uint32_t columns_of(const storage& shared, int stage, int task) const {
    return arch::shared_address(shared.sheets[stage].columns) + (plan.end_of(task) - task_columns) * column_bytes;
  }
};

/// Deals each task to the consumer that has had the least work. Every role that needs the outcome keeps its own count.
class dealer {
 public:
  TILEWELD_DEVICE explicit dealer(int consumer) : consumer_(consumer) {}

  /// Calls `body(task)` for this consumer's tasks of the next sheet. The long, late ones go first, which evens out the
  /// end; but a block's first sheet starts with the columns that arrive first.
  template <class Body>
  TILEWELD_DEVICE void deal(const schedule& plan, bool is_first, const Body& body) {
    for (int turn = 0; turn < plan.tasks(); ++turn) {
      const int task = is_first ? turn : plan.tasks() - 1 - turn;
      const int cost = least(plan.end_of(task), plan.diagonals * plan.samples);
      const int fewest = least(work_[0], least(work_[1], work_[2]));
      const int chosen = work_[0] == fewest ? 0 : work_[1] == fewest ? 1 : 2;
#pragma unroll
      for (int i = 0; i < consumers; ++i) work_[i] += (i == chosen ? cost : 0) - fewest;
      if (chosen == consumer_) body(task);
    }
  }

 private:
  static_assert(consumers == 3);
  int consumer_;
  int work_[consumers] = {};
};

TILEWELD_DEVICE void produce(const params& call, storage& shared) {
  const int table_bytes = table_words(call.plan.diagonals) * static_cast<int>(sizeof(std::uint32_t));
  tile::ring_position at;
  call.for_each_sheet([&](int sheet, bool is_first) {
    arch::bulk_load(arch::shared_address(shared.tables[at.stage]),
                    call.tables + index_t{call.channel_of(sheet)} * call.table_pitch, table_bytes,
                    shared.ring.acquire(at, table_bytes));
    for (int task = 0; task < call.plan.tasks(); ++task) {
      call.load(call.value, sheet, task, call.columns_of(shared, at.stage, task),
                shared.columns_arrived[at.stage][task]);
    }
    // The first sheet must not share the memory's bandwidth with the second.
    if (is_first) shared.columns_arrived[0][call.plan.tasks() - 1].wait(0);
    at.advance(ring_size);
  });
}

/// Brings one consumer's gates, and takes its results away.
TILEWELD_DEVICE void serve(const params& call, storage& shared, int consumer) {
  const std::uint32_t tile = arch::shared_address(shared.gates[consumer]);
  dealer tasks(consumer);
  int parity = 0;
  call.for_each_sheet([&](int sheet, bool is_first) {
    tasks.deal(call.plan, is_first, [&](int task) {
      if (is_first) shared.columns_arrived[0][task].wait(0);  // the gate is needed later
      call.load(call.gate, sheet, task, tile, shared.gate_arrived[consumer]);
      shared.result_ready[consumer].wait(parity);
      call.for_each_box(sheet, task, tile,
                        [&](std::uint32_t from, const int (&at)[3]) { arch::tma_store(call.y, at, from); });
      arch::commit_stores();
      arch::wait_for_store_reads();
      parity ^= 1;
    });
  });
}

/// Adds the diagonals from `first` to before `last` to the sums of the columns at the shared address `columns`.
template <class T, int Count>
TILEWELD_DEVICE void add_diagonals(float (&sums)[Count], const std::uint32_t* table, std::uint32_t columns, int samples,
                                   int first, int last) {
  // A lane's share of a T_d is nine words of the table, eight apart, and most fill two registers of A. ptxas would make
  // plain copies between the wgmmas and so serialise them, but it cannot see that these two are zero.
  constexpr int word_step = 8;
  constexpr int word_count = span / word_step + 1;
  const std::uint32_t zeros[] = {samples & 1U, samples & 2U};
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  table += word_step + tile::sum_row(thread, 0) - tile::sum_column(thread, 0);
  std::uint32_t words[word_count];
  const auto fetch = [&](int d) {
#pragma unroll
    for (int i = 0; i < word_count; ++i) words[i] = table[d * span + i * word_step];
  };

  fetch(first);
#pragma unroll 1
  for (int d = first; d < last; ++d) {
    std::uint32_t a[slices][4];
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      const int middle = word_count - 2 - 2 * slice;
      a[slice][0] = words[middle] ^ zeros[0];
      a[slice][1] = words[middle + 1] ^ zeros[0];
      a[slice][2] = words[middle - 1] ^ zeros[1];
      a[slice][3] = words[middle] ^ zeros[1];
    }
    arch::wgmma_fence(sums, a);
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      arch::wgmma<T>(sums, a[slice],
                     column_tile::k_major(columns - d * samples * column_bytes, 0, slice * slice_depth));
    }
    arch::wgmma_commit();
    fetch(d + 1);
    arch::wgmma_wait<0>(sums, a);
  }
}

/// Multiplies the gate in `tile` by the sums. Each warp has 16 positions of every column.
template <class T>
TILEWELD_DEVICE void apply_gate(const task_sums& sums, float unit, std::uint32_t tile, int warp) {
  const int lane = arch::lane_index();
#pragma unroll
  for (int column = 0; column < task_columns; column += 16) {
    const std::uint32_t row =
        tile + column_tile::offset(column + lane / 16 * 8 + lane % 8, 16 * warp + lane / 8 % 2 * 8);
    std::uint32_t words[4];
    arch::load_matrices<true>(words, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &sums[column / 2 + 2 * i];
      const float2 gate = arch::unpack<T>(words[i]);
      words[i] = arch::pack<T>(pair[0] * unit * gate.x, pair[1] * unit * gate.y);
    }
    arch::store_matrices<true>(row, words);
  }
}

template <class T>
TILEWELD_DEVICE void consume(const params& call, storage& shared, int consumer, int warp) {
  const schedule& plan = call.plan;
  dealer tasks(consumer);
  int gate_parity = 0;
  tile::ring_position at;
  call.for_each_sheet([&](int sheet, bool is_first) {
    const float unit = call.units[call.channel_of(sheet)];
    const std::uint32_t* table = shared.tables[at.stage];
    shared.ring.wait(at);
    tasks.deal(plan, is_first, [&](int task) {
      for (int earlier = 0; earlier <= task; ++earlier) shared.columns_arrived[at.stage][earlier].wait(at.parity);
      // The task's second chunk is later in time, so more diagonals reach it.
      const std::uint32_t columns = call.columns_of(shared, at.stage, task);
      const int for_both = plan.diagonals_of(plan.end_of(task) - chunk_columns);
      float second[chunk_columns / 2] = {};
      add_diagonals<T>(second, table, columns + chunk_columns * column_bytes, plan.samples, for_both,
                       plan.diagonals_of(plan.end_of(task)));
      task_sums sums = {};  // added to, since ptxas would merge a copy's registers and serialise the wgmmas
#pragma unroll
      for (int i = 0; i < chunk_columns / 2; ++i) sums[chunk_columns / 2 + i] += second[i];
      add_diagonals<T>(sums, table, columns, plan.samples, 0, for_both);

      shared.gate_arrived[consumer].wait(gate_parity);
      gate_parity ^= 1;
      apply_gate<T>(sums, unit, arch::shared_address(shared.gates[consumer]), warp);
      arch::fence_async_shared();
      shared.result_ready[consumer].arrive();
    });
    shared.ring.release(at);
    at.advance(ring_size);
  });
}

template <class T>
__global__ void __launch_bounds__(hopper_bound(threads), 1) toeplitz_sm90(const __grid_constant__ params call) {
  if constexpr (arch::has_sm90a) {
    storage& shared = *arch::dynamic_shared<storage>();
    if (threadIdx.x == 0) {
      arch::prefetch_tensor_map(call.value);
      arch::prefetch_tensor_map(call.gate);
      arch::prefetch_tensor_map(call.y);
      for (auto& stage : shared.columns_arrived) {
        for (arch::mbarrier& each : stage) each.init(1);
      }
      for (arch::mbarrier& each : shared.gate_arrived) each.init(1);
      for (arch::mbarrier& each : shared.result_ready) each.init(warpgroup_size);
      shared.ring.init(1, consumers * warpgroup_size);
    }
    for (storage::sheet& each : shared.sheets) {
      for (unsigned i = threadIdx.x; i < sizeof each.zeros / sizeof(uint4); i += threads) each.zeros[i] = {};
    }
    arch::fence_async_shared();
    arch::let_next_grid_start();
    __syncthreads();
    arch::wait_for_previous_grid();

    constexpr int warps = warpgroup_size / warp_size;
    if (const int warp = arch::warp_index(); warp < consumers * warps) {
      consume<T>(call, shared, warp / warps, warp % warps);
    } else if (arch::elect_one()) {
      warp % warps == consumers ? produce(call, shared) : serve(call, shared, warp % warps);
    }
  }
}

/// A warp for each channel. The skip joins tap 0, and a power of two keeps small taps within the range of __half.
template <class T>
__global__ void make_tables(const view<std::int32_t, 2> tables, float* units, const fft_conv_weights weights) {
  if constexpr (arch::has_sm80) {
    constexpr int largest_exponent = 14;
    for_each_index(tables.extent(0) * warp_size, [&](index_t thread) {
      const index_t channel = thread / warp_size;
      const index_t group = channel * weights.filter.extent(0) / tables.extent(0);
      const auto tap = [&](index_t k) {
        const float value = k >= 0 && k < weights.filter.extent(1) ? weights.filter.load<float>(group, k) : 0;
        return k == 0 && weights.skip.present() ? value + weights.skip.load<float>(channel) : value;
      };
      const float amax = tile::amax_by_warp(tables.extent(1), [&](index_t i) { return tap(i - span); });
      const float scale = std::is_same_v<T, __half> ? tile::scale_to_exponent(amax, largest_exponent) : 1;
      for (index_t i = thread % warp_size; i < tables.extent(1); i += warp_size) {
        tables(channel, i) = static_cast<std::int32_t>(arch::pack<T>(scale * tap(i - span), scale * tap(i - span - 1)));
      }
      if (thread % warp_size == 0) units[channel] = 1 / scale;
    });
  }
}

}  // namespace detail::hyena::toeplitz
TILEWELD_END_NAMESPACE
