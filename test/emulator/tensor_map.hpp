// TMA's descriptors and boxes.
#pragma once

#include "emulator/machine.hpp"

namespace emulator {

inline constexpr int max_rank = 5;

/// What a CUtensorMap holds here. Axes are innermost first.
struct tensor_map {
  unsigned char* data;
  long long extents[max_rank];
  long long pitches[max_rank - 1];
  short sides[max_rank];  // of the box
  int rank;
  int element_bytes;
  int swizzle_bytes;
  CUtensorMapDataType type;
};
static_assert(sizeof(tensor_map) <= sizeof(CUtensorMap));

/// A map at some coordinates, and its tile in shared memory.
class box {
 public:
  /// Faults where the card would. `at` is outermost first.
  box(const CUtensorMap& encoded, const int* at, int rank, u32 address);

  const shared_place& tile() const { return tile_; }
  u32 bytes() const { return bytes_; }

  void note_access(access kind) const;
  void load() const;
  /// `from` is a copy of the tile, or the tile itself.
  void store(const unsigned char* from) const;

 private:
  template <class Visit>
  void for_each_piece(const Visit& visit) const;

  tensor_map map_;
  int start_[max_rank] = {};
  u32 bytes_;
  shared_place tile_;
};

/// Where a swizzle of rows `width` bytes wide puts the piece at an address.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - piece_bytes)); }

}  // namespace emulator
