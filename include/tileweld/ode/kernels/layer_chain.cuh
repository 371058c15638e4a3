// Many evaluations of the `wide` kernel in one launch, where every layer is a single wave of small tiles. Hopper.
//
// Such a layer takes less time than the way from one launch to the next. Here a pair of blocks takes 64 outputs of two
// bands of samples in each layer, and each block half of the depth. A band waits only for its own outputs of the layer
// before, which a counter announces. The two warpgroups take one band each, in turn, so one multiplies while the
// other's outputs travel. The weights serve both, and wait for nothing.
//
//     band 0    multiply  exchange, finish, announce, load  multiply ...
//     band 1              multiply  exchange, finish, announce, load  multiply ...
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/gemm/kernels/ring_sm90.cuh>
#include <tileweld/ode/kernels/fragment_finisher.cuh>
#include <tileweld/ode/kernels/wide.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::layer_chain {

inline constexpr int side = sliced_side;
inline constexpr int bands = 2;  // of a tile
inline constexpr int band_warps = warpgroup_size / warp_size;
inline constexpr int warps = bands * band_warps;  // that multiply; two more load
inline constexpr int threads = (warps + 2) * warp_size;
inline constexpr int tile_announcements = 2;  // to each band's counter
static_assert(side == band_samples && side == 2 * fragment_columns);

inline constexpr int box_bytes = side * gemm::line_bytes;
inline constexpr int stage_boxes = chained_depth / side;  // one would take less time than its barriers
inline constexpr int stage_bytes = stage_boxes * box_bytes;
inline constexpr int weight_stages = 8;
inline constexpr int input_stages = 4;

struct storage {
  unsigned char weights[weight_stages][stage_bytes];
  unsigned char inputs[input_stages][stage_bytes];
  fragment_part parts[warps][2];  // from the other block, for alternate tiles
  tile::ring<weight_stages> weight_ring;
  tile::ring<input_stages> input_ring;
  arch::mbarrier part_has_come[warps][2];
};

template <class T>
struct layer {
  T* outputs;
  const float* biases;
  int pitch;
  int width;
  int stages;          // of the whole depth
  unsigned announced;  // by the layers before, in one evaluation
};

template <class T>
struct evaluation {
  const float* first_biases;
  float t;
  update_epilogue<T> update;
};

template <class T>
struct params {
  static constexpr int capacity = 16;

  CUtensorMap inputs[max_layers];
  CUtensorMap weights[max_layers];
  layer<T> layers[max_layers];
  evaluation<T> evaluations[capacity];
  hidden_epilogue<T, tile::accuracy::fast> first;  // without its evaluation's biases and time
  unsigned* counters;                              // `counter_pitch` apart
  unsigned announced;                              // before this launch
  unsigned announced_by_evaluation;
  int layer_count;
  int evaluation_count;
  int samples;
};

/// A block's share of a layer in one evaluation.
struct job {
  int evaluation;
  int layer;
  int first_band;
  int column;
  int first_stage;
  int end_stage;

  /// Calls `body(first, count)` for as many stages at a time as the ring of weights holds.
  template <class Body>
  TILEWELD_DEVICE void for_each_round(const Body& body) const {
#pragma unroll 1
    for (int first = first_stage; first < end_stage; first += weight_stages)
      body(first, least(end_stage - first, weight_stages));
  }
};

TILEWELD_DEVICE storage& shared() { return *arch::dynamic_shared<storage>(); }
TILEWELD_DEVICE int rank() { return static_cast<int>(blockIdx.x % 2); }

template <class T, class Body>
TILEWELD_DEVICE void for_each_job(const params<T>& p, const Body& body) {
  const auto down = static_cast<unsigned>(ceil_div(p.samples, bands * side));
  const auto first_band = static_cast<int>(blockIdx.x / 2 % down * bands);
  const auto column = static_cast<int>(blockIdx.x / 2 / down * side);
#pragma unroll 1
  for (int number = 0; number < p.evaluation_count; ++number) {
#pragma unroll 1
    for (int index = 0; index < p.layer_count; ++index) {
      const int stages = p.layers[index].stages;
      if (column < p.layers[index].width)
        body(job{number, index, first_band, column, stages * rank() / 2, stages * (rank() + 1) / 2});
    }
  }
}

template <class Stages, class Ring>
TILEWELD_DEVICE void load_stage(Stages& stages, Ring& ring, tile::ring_position at, const CUtensorMap& map, int row,
                                int stage) {
  arch::mbarrier& full = ring.acquire(at, stage_bytes);
#pragma unroll
  for (int i = 0; i < stage_boxes; ++i)
    arch::tma_load(arch::shared_address(stages[at.stage]) + i * box_bytes, map,
                   {0, row, stage * chained_depth + i * side}, full);
}

/// By one thread.
template <class T>
TILEWELD_DEVICE void load_weights(const params<T>& p) {
  tile::ring_position at;
  for_each_job(p, [&](const job& own) {
#pragma unroll 1
    for (int stage = own.first_stage; stage < own.end_stage; ++stage, at.advance(weight_stages))
      load_stage(shared().weights, shared().weight_ring, at, p.weights[own.layer], own.column, stage);
  });
}

/// By one thread.
template <class T>
TILEWELD_DEVICE void load_inputs(const params<T>& p) {
  tile::ring_position at;
  for_each_job(p, [&](const job& own) {
    const unsigned goal = p.announced + own.evaluation * p.announced_by_evaluation + p.layers[own.layer].announced;
    arch::prefetch_tensor_map(p.inputs[own.layer]);
    own.for_each_round([&](int first, int count) {
#pragma unroll 1
      for (int band = own.first_band; band < own.first_band + bands; ++band) {
        while (static_cast<int>(arch::load_acquire(p.counters + band * counter_pitch) - goal) < 0) arch::keep_waiting();
        arch::fence_async_global();
#pragma unroll 1
        for (int stage = first; stage < first + count; ++stage, at.advance(input_stages))
          load_stage(shared().inputs, shared().input_ring, at, p.inputs[own.layer], band * side, stage);
      }
    });
  });
}

/// A warpgroup's band of each of the block's jobs.
template <class T>
class band_worker {
  using boxes = gemm::operand_boxes<T, gemm::major::k>;
  static constexpr int turn_barriers = 1;
  static constexpr int band_barriers = turn_barriers + bands;

 public:
  TILEWELD_DEVICE explicit band_worker(const params<T>& p) : p_(p) {}

  TILEWELD_DEVICE void run() {
    if (band_ == 1) pass_turn();
    for_each_job(p_, [&](const job& own) {
      const evaluation<T>& now = p_.evaluations[own.evaluation];
      if (own.layer == p_.layer_count - 1) return take(own, update_epilogue<T>(now.update));
      hidden_epilogue<T, tile::accuracy::fast> epilogue = p_.first;
      epilogue.t = now.t;
      epilogue.terms.row = now.first_biases;
      if (own.layer > 0) epilogue.terms = {p_.layers[own.layer].biases};
      take(own, epilogue);
    });
    if (band_ == 0) take_turn();
  }

 private:
  TILEWELD_DEVICE void take_turn() const { arch::sync_threads(turn_barriers + band_, warps * warp_size); }
  TILEWELD_DEVICE void pass_turn() const { arch::arrive_threads(turn_barriers + 1 - band_, warps * warp_size); }

  /// Each warp has two fragments, side by side, and finishes that of its block's rank.
  template <class Epilogue>
  TILEWELD_DEVICE void take(const job& own, const Epilogue& epilogue) {
    const layer<T>& to = p_.layers[own.layer];
    const view<T, 3> outputs(to.outputs, {1, p_.samples, to.width}, {0, to.pitch, 1});
    const fragment_finisher<T, Epilogue> finisher(outputs, epilogue, own.first_band * side + warp_ * fragment_rows,
                                                  own.column + rank() * fragment_columns, true);
    float sums[2 * fragment_sums] = {};
    own.for_each_round([&](int /*first*/, int count) { multiply(sums, count); });
    float totals[fragment_sums];
    exchange(totals, sums);
    finisher.finish(outputs, epilogue, totals);
    arch::sync_threads(band_barriers + band_, warpgroup_size);
    if (threadIdx.x % warpgroup_size == 0) arch::add_release(p_.counters + (own.first_band + band_) * counter_pitch, 1);
  }

  TILEWELD_DEVICE void multiply(float (&sums)[2 * fragment_sums], unsigned count) {
    storage& held = *arch::shared_pointer<storage>(address_);
    const std::uint64_t inputs = boxes::descriptor(address_ + sizeof held.weights, 0);
    const std::uint64_t weights = boxes::descriptor(address_, 0);
    const unsigned end = uses_ + count;
    const unsigned inputs_ahead = uses_ + band_ * count;  // that ring is used twice as often
    const auto weight_at = [&](unsigned use) { return tile::ring_position::after<weight_stages>(use); };
    const auto input_at = [&](unsigned use) { return tile::ring_position::after<input_stages>(use + inputs_ahead); };
    take_turn();
#pragma unroll 1
    for (unsigned use = uses_; use != end; ++use) {
      const std::uint64_t a = tile::advance(inputs, input_at(use).stage * stage_bytes);
      const std::uint64_t b = tile::advance(weights, weight_at(use).stage * stage_bytes);
      held.weight_ring.wait(weight_at(use));
      held.input_ring.wait(input_at(use));
      arch::wgmma_fence(sums);
#pragma unroll
      for (int k = 0; k < stage_boxes * gemm::wgmmas_per_stage; ++k) {
        const int offset =
            k / gemm::wgmmas_per_stage * box_bytes + k % gemm::wgmmas_per_stage * gemm::wgmma_depth_bytes;
        arch::wgmma<T>(sums, tile::advance(a, offset), tile::advance(b, offset));
      }
      arch::wgmma_commit();
      if (use != uses_) release<1>(held, input_at(use - 1), weight_at(use - 1));
    }
    pass_turn();
    release<0>(held, input_at(end - 1), weight_at(end - 1));
    arch::pin(sums);
    uses_ = end;
  }

  template <int Pending>
  TILEWELD_DEVICE static void release(storage& held, tile::ring_position input, tile::ring_position weight) {
    held.input_ring.release_after_wgmma<Pending>(input);
    held.weight_ring.release_after_wgmma<Pending>(weight);
  }

  /// A warp cannot overrun its twin in the other block, since it needs that one's part of each tile to reach the next.
  TILEWELD_DEVICE void exchange(float (&totals)[fragment_sums], const float (&sums)[2 * fragment_sums]) {
    fragment_part& part = shared().parts[warp_][tiles_ % 2];
    arch::mbarrier& has_come = shared().part_has_come[warp_][tiles_ % 2];
    float others[fragment_sums];
#pragma unroll
    for (int i = 0; i < fragment_sums; ++i) {
      totals[i] = rank() == 0 ? sums[i] : sums[fragment_sums + i];
      others[i] = rank() == 0 ? sums[fragment_sums + i] : sums[i];
    }
    send_part(part, others, 1 - rank(), has_come);
    if (arch::lane_index() == 0) has_come.arrive_expecting(sizeof part);
    has_come.wait(static_cast<int>(tiles_++ / 2 % 2));
    add_part(totals, part);
  }

  const params<T>& p_;
  int warp_ = arch::warp_index();
  int band_ = arch::warpgroup_index();
  std::uint32_t address_ = arch::held_shared_address();
  unsigned uses_ = 0;  // of the ring of weights
  unsigned tiles_ = 0;
};

/// A cooperative launch, in clusters of two. Their tiles run down the samples, then across.
template <class T>
__global__ void __launch_bounds__(hopper_bound(threads), 1) kernel(const __grid_constant__ params<T> p) {
  if constexpr (arch::has_sm90a) {
    static_assert(sizeof(storage) <= hopper_shared_bytes && sizeof p <= 4096);
    if (threadIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < 2 * warps; ++i) shared().part_has_come[i / 2][i % 2].init(1);
      shared().weight_ring.init(1, warps);
      shared().input_ring.init(1, band_warps);
    }
    arch::sync_cluster();
    const int warp = arch::warp_index();
    if (warp < warps) {
      band_worker<T>(p).run();
    } else if (arch::elect_one()) {
      warp == warps ? load_weights(p) : load_inputs(p);
    }
  }
}

}  // namespace detail::ode::layer_chain
TILEWELD_END_NAMESPACE
