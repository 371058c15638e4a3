// How the blocks of a team share their GRU state: through shared memory, and in a cluster by st.async.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/gru/team.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The start of a resident block's shared memory. The state buffers follow it.
struct team_header {
  arch::mbarrier arrived[resident_shape::state_buffers];
  unsigned ticket;
};
static_assert(sizeof(team_header) <= resident_shape::header_bytes);

/// Zeroes the state buffers and sets up the barriers. It touches no global memory.
template <bool Clustered>
TILEWELD_DEVICE void open_team(int buffer_bytes) {
  auto* buffers = reinterpret_cast<uint4*>(arch::dynamic_shared() + resident_shape::header_bytes);
  for (unsigned i = threadIdx.x; i < resident_shape::state_buffers * buffer_bytes / sizeof(uint4); i += blockDim.x) {
    buffers[i] = {};
  }
  if constexpr (Clustered) {
    if (threadIdx.x == 0) {
      team_header& header = *arch::dynamic_shared<team_header>();
      for (arch::mbarrier& barrier : header.arrived) barrier.init(1);
      header.arrived[0].arrive_expecting(sizeof header.ticket);
      arch::fence_barrier_init();
    }
    arch::sync_cluster();
  }
}

/// Returns what the first thread of the team's first block passed in. In a cluster that ends the first barrier's first
/// phase, which stands for the initial state.
template <bool Clustered>
TILEWELD_DEVICE unsigned share_ticket(unsigned ticket, int blocks) {
  team_header& header = *arch::dynamic_shared<team_header>();
  if constexpr (Clustered) {
    if (threadIdx.x == 0 && arch::cluster_rank() == 0) {
      for (int to = 0; to < blocks; ++to) {
        arch::store_async(arch::address_in_block(arch::shared_address(&header.ticket), to), ticket,
                          arch::address_in_block(header.arrived[0].address(), to));
      }
    }
    header.arrived[0].wait(0);
  } else {
    if (threadIdx.x == 0) header.ticket = ticket;
    __syncthreads();
  }
  return header.ticket;
}

/// Every block's copy of the team's state, in three buffers taken in turn. A block gets a state only after all have
/// sent it, and so have finished with the state two before: no buffer is ever written while it is read.
///
/// In a cluster a warp first gathers its units in `staging`, as [sample][part][unit], so that each lane can send 16
/// bytes.
template <int Parts, int Width, int Splits>
class state_exchange {
  using member = tile_member<Splits>;
  static constexpr int first_buffer = resident_shape::header_bytes;
  static constexpr int staged_part_bytes = tile_units * half_bytes;
  static constexpr int sample_pieces = Parts * staged_part_bytes / tile::vector_bytes;
  static constexpr int warp_pieces = member::warp_samples * sample_pieces;

 public:
  using layout = state_tile<Parts, Width>;

  TILEWELD_DEVICE state_exchange(const member& self, int staging, int first_unit, int count, int blocks)
      : rows_(first_buffer + layout::matrix_row(self.split * Width / Splits)),
        mine_(Splits == 1 ? first_buffer + layout::offset(self.sample(), first_unit + self.unit())
                          : staging + self.sample() * Parts * staged_part_bytes + self.unit() * half_bytes),
        piece_(staging + piece(self) * tile::vector_bytes),
        target_(first_buffer + piece(self) / 2 % Parts * layout::part_bytes +
                layout::offset(piece(self) / sample_pieces, first_unit + piece(self) % 2 * (tile_units / 2))),
        first_block_{piece(self) / sample_pieces < count ? arch::lane_index() / warp_pieces : blocks} {
    arch::pin(first_block_);
  }

  /// Says how many bytes of stores make up the next state.
  TILEWELD_DEVICE void expect(int bytes) const {
    if constexpr (Splits > 1) {
      if (threadIdx.x == 0) barrier(next_).arrive_expecting(bytes);
    }
  }

  /// Waits for the current state, and returns the address of this lane's row for ldmatrix.
  TILEWELD_DEVICE std::uint32_t wait() const {
    if constexpr (Splits == 1) {
      __syncthreads();
    } else {
      barrier(current_).wait(parity_);
    }
    return rows_.address(current_ * layout::bytes);
  }

  /// Hands a thread's units of its `i`-th sample to every block, as the next state. The whole warp calls it.
  TILEWELD_DEVICE void publish(const float (&h)[member::units], float scale, int i, int blocks) const {
    if constexpr (Splits == 1) {
      store_operands<Parts>(mine_.at(next_ * layout::bytes + layout::offset(i * half_group, 0)), layout::part_bytes, h,
                            scale);
    } else {
      store_operands<Parts>(mine_.at(), staged_part_bytes, h, scale);
      __syncwarp();
      const uint4 value = *piece_.at<uint4>();
      const std::uint32_t target = target_.address(next_ * layout::bytes);
      const std::uint32_t counter = barrier(next_).address();
#pragma unroll 1
      for (int block = first_block_[0]; block < blocks; block += warp_size / warp_pieces) {
        arch::store_async(arch::address_in_block(target, block), value, arch::address_in_block(counter, block));
      }
    }
  }

  TILEWELD_DEVICE void advance() {
    current_ = next_;
    next_ = next_ == resident_shape::state_buffers - 1 ? 0 : next_ + 1;
    parity_ ^= static_cast<int>(current_ == 0);
  }

 private:
  TILEWELD_DEVICE static int piece(const member& self) {
    return self.split * warp_pieces + arch::lane_index() % warp_pieces;
  }
  TILEWELD_DEVICE static arch::mbarrier& barrier(int buffer) {
    return arch::dynamic_shared<team_header>()->arrived[buffer];
  }

  shared_place rows_;
  shared_place mine_;
  shared_place piece_;
  shared_place target_;
  int first_block_[1];  // that this lane sends to
  int current_ = 0;
  int next_ = 1;
  int parity_ = 0;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
