// A 16-bit or tf32 layer of the `wide` kernel on Hopper, where whole tiles of the GEMM would leave much of the card
// idle.
//
// A cluster takes 64 outputs of 64 or 128 samples, and its blocks divide the depth. Each then sends every fragment of
// its sums to the block that finishes it. A warp there has that one job, and has fetched the epilogue's terms
// meanwhile. The first weights do not wait for the layer before.
#pragma once

#include <tileweld/gemm/kernels/ring_sm90.cuh>
#include <tileweld/ode/kernels/fragment_finisher.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::cluster_gemm {

inline constexpr int side = 64;
inline constexpr int warps = 8;  // that multiply; as many finish, and one more loads
inline constexpr int threads = (2 * warps + 1) * warp_size;
inline constexpr int most_slices = 8;
inline constexpr int stages_ahead = 4;  // whose weights are loaded before the previous launch has ended

/// It takes a whole multiprocessor. Two smaller blocks would often share one, and hold up all others.
struct storage {
  static constexpr int ring_size = 7;

  struct {
    unsigned char inputs[2 * side * gemm::line_bytes];
    unsigned char weights[side * gemm::line_bytes];
  } stages[ring_size];
  fragment_part parts[2 * warps + most_slices - 1];  // by the warp that finishes them, and by their slice
  tile::ring<ring_size> ring;
  arch::mbarrier parts_have_come;
};

template <class Out, class Epilogue>
struct params {
  CUtensorMap inputs;
  CUtensorMap weights;
  view<Out, 3> outputs;
  int samples;  // of a tile
  int stages;   // of the whole depth
  Epilogue epilogue;
};

/// A block's part of the product.
template <class T>
class slice {
  using boxes = gemm::operand_boxes<T, gemm::major::k>;

 public:
  TILEWELD_DEVICE explicit slice(int stages)
      : first_(static_cast<int>(stages * blockIdx.x / gridDim.x)),
        end_(static_cast<int>(stages * (blockIdx.x + 1) / gridDim.x)) {}

  /// By one thread.
  template <class Params>
  TILEWELD_DEVICE void produce(const Params& p, int row, int column) const {
    const int rows = least(p.samples, round_up(static_cast<int>(p.outputs.extent(1)) - row, side));
    const auto load_weights = [&](int stage, tile::ring_position at) {
      boxes::template load<side>(arch::shared_address(shared_.stages[at.stage].weights), p.weights, 0, column, side,
                                 stage, shared_.ring.acquire(at, (rows + side) * gemm::line_bytes), false, 0);
    };
    const int ahead = least(end_ - first_, stages_ahead);
    for (int i = 0; i < ahead; ++i) load_weights(first_ + i, {i, 0});
    arch::wait_for_previous_grid();
    tile::ring_position at;
    for (int stage = first_; stage < end_; ++stage, at.advance(storage::ring_size)) {
      if (stage >= first_ + ahead) load_weights(stage, at);
      boxes::template load<2 * side>(arch::shared_address(shared_.stages[at.stage].inputs), p.inputs, 0, row, rows,
                                     stage, shared_.ring.full[at.stage], false, 0);
    }
  }

  /// By a warpgroup, from this row and column of the tile on.
  template <int Count>
  TILEWELD_DEVICE void multiply(float (&sums)[Count], int row, int column) const {
    tile::ring_position at;
    tile::ring_position previous;
    for (int stage = first_; stage < end_; ++stage, previous = at, at.advance(storage::ring_size)) {
      const std::uint32_t inputs = arch::shared_address(shared_.stages[at.stage].inputs) + row * gemm::line_bytes;
      const std::uint32_t weights = arch::shared_address(shared_.stages[at.stage].weights) + column * gemm::line_bytes;
      shared_.ring.wait(at);
      arch::wgmma_fence(sums);
#pragma unroll
      for (int k = 0; k < gemm::wgmmas_per_stage; ++k)
        arch::wgmma<T>(sums, boxes::descriptor(inputs, k), boxes::descriptor(weights, k), stage > first_ || k > 0);
      arch::wgmma_commit();
      if (stage > first_) shared_.ring.template release_after_wgmma<1>(previous);
    }
    arch::wgmma_wait<0>(sums);
  }

 private:
  storage& shared_ = *arch::dynamic_shared<storage>();
  int first_;
  int end_;
};

/// By a warp, to the block that finishes the fragment.
TILEWELD_DEVICE void send_fragment(const float* sums, unsigned fragment) {
  storage& shared = *arch::dynamic_shared<storage>();
  const unsigned block = fragment % gridDim.x;
  fragment_part& to = shared.parts[fragment - block + blockIdx.x];
  block == blockIdx.x ? store_part(to, sums) : send_part(to, sums, static_cast<int>(block), shared.parts_have_come);
}

/// Waits for all slices' sums, and adds those of one fragment in their order.
TILEWELD_DEVICE void add_parts(float (&totals)[fragment_sums], int first) {
  storage& shared = *arch::dynamic_shared<storage>();
  shared.parts_have_come.wait(0);
#pragma unroll 1
  for (unsigned block = 0; block < gridDim.x; ++block) add_part(totals, shared.parts[first + block]);
}

/// Block (x, y, z) takes slice x of the outputs y and the samples z. A tile of 128 samples has two slices or more.
template <class T, class Out, class Epilogue>
__global__ void __launch_bounds__(hopper_bound(threads), 1) kernel(const __grid_constant__ params<Out, Epilogue> p) {
  if constexpr (arch::has_sm90a) {
    storage& shared = *arch::dynamic_shared<storage>();
    const slice<T> own(p.stages);
    const int warp = arch::warp_index();
    const auto rank = static_cast<int>(blockIdx.x);
    const auto slices = static_cast<int>(gridDim.x);
    const int row = static_cast<int>(blockIdx.z) * p.samples;
    const int column = static_cast<int>(blockIdx.y) * side;
    // They run down the tile, then across. Fragment f is summed by warp f % warps, and finished in block f % slices.
    const int down = p.samples / fragment_rows;
    const int fragments = down * (side / fragment_columns);
    if (warp == 2 * warps && arch::elect_one()) {
      arch::prefetch_tensor_map(p.weights);
      arch::prefetch_tensor_map(p.inputs);
      shared.parts_have_come.init(1 + warps * warp_size);
      shared.ring.init(1, warps);
      shared.parts_have_come.arrive_expecting(ceil_div(fragments - rank, slices) * (slices - 1) *
                                              static_cast<int>(sizeof(fragment_part)));
    }
    __syncthreads();
    // Without a cluster, that barrier would be the block's, which its warps may not reach in different places.
    if (slices > 1) arch::cluster_arrive_relaxed();
    const auto wait_for_cluster = [&] {
      if (slices > 1) arch::cluster_wait();
    };
    arch::let_next_grid_start();
    if (warp == 2 * warps) {
      if (arch::elect_one()) own.produce(p, row, column);
      __syncwarp();
      wait_for_cluster();
    } else if (warp < warps) {
      float sums[2 * fragment_sums];
      if (p.samples > side) {
        own.multiply(sums, arch::warpgroup_index() * side, 0);
      } else {
        own.multiply(reinterpret_cast<float (&)[fragment_sums]>(sums), 0, arch::warpgroup_index() * fragment_columns);
      }
      wait_for_cluster();
      send_fragment(sums, warp);
      if (p.samples > side) send_fragment(sums + fragment_sums, warps + warp);
      shared.parts_have_come.arrive();
    } else {
      wait_for_cluster();
      const int first_part = (warp - warps) * slices;
      const int fragment = first_part + rank;
      if (fragment >= fragments) return;
      arch::wait_for_previous_grid();
      const fragment_finisher<Out, Epilogue> finisher(p.outputs, p.epilogue, row + fragment % down * fragment_rows,
                                                      column + fragment / down * fragment_columns, true);
      float totals[fragment_sums] = {};
      add_parts(totals, first_part);
      finisher.finish(p.outputs, p.epilogue, totals);
    }
  }
}

}  // namespace detail::ode::cluster_gemm
TILEWELD_END_NAMESPACE
