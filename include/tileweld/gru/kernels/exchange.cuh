// How the blocks of a cluster share their GRU state.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/gru/kernels/team.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The start of a block's shared memory.
struct cluster_header {
  static constexpr int released_steps = cluster_ring_steps / 2;

  /// Full when a step may begin: its state has arrived from every block, its input projections are in from L2, and the
  /// state two before has been fed to the next layer. Empty once the stepping warps have read the first two,
  /// but a release's fence lengthens a step, so only the last stage of every `released_steps` says so, for them all.
  tile::ring<cluster_ring_steps> steps;
  /// The products for the next layer, a stage for each warp that hands them on.
  tile::ring<drain_warps> drains;
  /// The stepping warps have ended a step's product, and leave the tensor cores to those that feed.
  arch::mbarrier multiplied[cluster_state_buffers];
  arch::mbarrier has_ticket;
  unsigned ticket;
  unsigned resets[cluster_ring_steps];  // of each step, a bit for each sample

  /// By one thread, before a cluster barrier. As many threads feed as step.
  TILEWELD_DEVICE void init(int stepping_threads) {
    has_ticket.init(1);
    has_ticket.arrive_expecting(sizeof ticket);
    for (arch::mbarrier& each : multiplied) each.init(stepping_threads);
    steps.init(2, stepping_threads);
    drains.init(stepping_threads, warp_size);
  }

  /// By all threads of the cluster. Its first block draws the ticket, and sends it to all.
  TILEWELD_DEVICE void draw_ticket(unsigned* dispenser, int blocks) {
    if (threadIdx.x < warp_size && arch::cluster_rank() == 0) {
      const int block = arch::lane_index();
      const unsigned drawn = __shfl_sync(all_lanes, block == 0 ? atomicAdd(dispenser, 1) : 0, 0);
      if (block < blocks) {
        arch::store_async(arch::address_in_block(arch::shared_address(&ticket), block), drawn,
                          arch::address_in_block(has_ticket.address(), block));
      }
    }
  }

  TILEWELD_DEVICE unsigned await_ticket() {
    has_ticket.wait(0);
    return ticket;
  }
};
static_assert(sizeof(cluster_header) <= resident_shape::header_bytes);

/// Sends a warp's samples of one tile of the state to every block. The warp first gathers them in a copy of the tile,
/// so that a lane sends 16 bytes and one instruction serves several blocks.
template <class Layout>
class state_sender {
 public:
  /// The warp has `samples` samples from `first` on, and this thread `unit` of `sample`.
  TILEWELD_DEVICE state_sender(int staging, int tile, int first, int samples, int sample, int unit, int blocks)
      : mine_(staging + Layout::offset(sample, unit)),
        piece_(staging + piece(first, samples)),
        target_(resident_shape::header_bytes + tile * Layout::tile_bytes + piece(first, samples)) {
    const int pieces = samples * sample_pieces * Layout::parts;
    const int stride = warp_size / pieces;
    const int block = arch::lane_index() / pieces;
    route_[0] = block;
    route_[1] = stride;
    route_[2] = block < stride ? (blocks - block + stride - 1) / stride : 0;
    arch::pin(route_);
  }

  /// The whole warp calls it. `buffer` is the state buffer's offset.
  template <class State>
  TILEWELD_DEVICE void send(const State& state, int buffer, const arch::mbarrier& ready) const {
    std::uint32_t local[] = {target_.address(buffer), ready.address()};
    state.store_operands(mine_.at(), Layout::part_bytes);
    __syncwarp();
    const uint4 value = *piece_.at<uint4>();
    arch::pin(local);
    const auto send_two = [&](int done) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int block = route_[0] + (done + i) * route_[1];
        if (done + i < route_[2])
          arch::store_async(arch::address_in_block(local[0], block), value, arch::address_in_block(local[1], block));
      }
    };
    send_two(0);  // with no branch before it
#pragma unroll 1
    for (int done = 2; done < route_[2]; done += 2) send_two(done);
  }

 private:
  static constexpr int sample_pieces = Layout::sample_bytes / tile::vector_bytes;

  /// Where this lane's 16 bytes lie in the tile. Neighbouring lanes take neighbouring pieces, which travel together.
  TILEWELD_DEVICE static int piece(int first, int samples) {
    const int run = samples * sample_pieces;
    return arch::lane_index() / run % Layout::parts * Layout::part_bytes + first * Layout::sample_bytes +
           arch::lane_index() % run * tile::vector_bytes;
  }

  shared_place mine_;
  shared_place piece_;
  shared_place target_;
  int route_[3];  // the first block that this lane sends to, the distance to its next, and their number
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
