#include "emulator/tensor_map.hpp"

namespace emulator {
namespace {

constexpr int tile_alignment = 128;
constexpr u64 piece_units = 12;

}  // namespace

box::box(const CUtensorMap& encoded, const int* at, int rank, u32 address)
    : map_(bit_cast<tensor_map>(encoded)), bytes_(map_.element_bytes) {
  if (map_.rank != rank) fault("a tensor map of rank %d is used at %d coordinates", map_.rank, rank);
  std::reverse_copy(at, at + rank, start_);
  if (1LL * start_[0] * map_.element_bytes % piece_bytes != 0) {
    fault("a box starts at element %d of its rows, which is not on 16 bytes", start_[0]);
  }
  for (int axis = 0; axis < rank; ++axis) bytes_ *= map_.sides[axis];
  tile_ = locate(address, bytes_, tile_alignment);
  charge(bytes_ / piece_bytes * piece_units);
}

/// Calls `visit(offset in the tile, global pointer, bytes inside the tensor)` for every 16 bytes of the box.
template <class Visit>
void box::for_each_piece(const Visit& visit) const {
  const u32 row_bytes = map_.sides[0] * map_.element_bytes;
  for (u32 row = 0; row < bytes_ / row_bytes; ++row) {
    long long row_start = 0;
    long long valid_bytes = map_.extents[0] * map_.element_bytes;
    for (int axis = 1, rest = static_cast<int>(row); axis < map_.rank; rest /= map_.sides[axis++]) {
      const long long at = start_[axis] + rest % map_.sides[axis];
      if (at < 0 || at >= map_.extents[axis]) valid_bytes = 0;
      row_start += at * map_.pitches[axis - 1];
    }
    for (u32 byte = 0; byte < row_bytes; byte += piece_bytes) {
      const long long at = 1LL * start_[0] * map_.element_bytes + byte;
      visit(swizzled(tile_.address + row * row_bytes + byte, map_.swizzle_bytes) - tile_.address,
            map_.data + row_start + at, at < 0 ? 0 : std::clamp<long long>(valid_bytes - at, 0, piece_bytes));
    }
  }
}

void box::note_access(access kind) const {
  for_each_piece([&](u32 /*offset*/, const unsigned char* global, std::size_t valid_bytes) {
    note_global_access(global, valid_bytes, kind);
  });
}

void box::load() const {
  for_each_piece([&](u32 offset, const unsigned char* global, std::size_t valid_bytes) {
    u32 words[piece_bytes / sizeof(u32)] = {};
    if (valid_bytes > 0) std::memcpy(words, global, valid_bytes);
    if (map_.type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) {
      for (u32& word : words) word = round_fraction(bit_cast<float>(word), 10, true);
    }
    std::memcpy(tile_.data + offset, words, sizeof words);
  });
}

void box::store(const unsigned char* from) const {
  // The card writes all of a row's last 16 bytes, even where the tensor ends inside them.
  for_each_piece([&](u32 offset, unsigned char* global, std::size_t valid_bytes) {
    if (valid_bytes == 0) return;
    check_global(global, piece_bytes, access::write);
    std::memcpy(global, from + offset, piece_bytes);
  });
}

}  // namespace emulator

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* pitches, const cuuint32_t* sides,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  using emulator::max_rank, emulator::piece_bytes;
  constexpr int element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // in the enumeration's order
  if (rank < 1 || rank > max_rank || type >= std::size(element_bytes)) return CUDA_ERROR_INVALID_VALUE;
  emulator::tensor_map map{};
  map.data = static_cast<unsigned char*>(data);
  map.rank = static_cast<int>(rank);
  map.element_bytes = element_bytes[type];
  map.swizzle_bytes = piece_bytes << swizzle;
  map.type = type;

  const int row_bytes = static_cast<int>(sides[0]) * map.element_bytes;
  const bool is_swizzled = swizzle != CU_TENSOR_MAP_SWIZZLE_NONE;
  bool valid = reinterpret_cast<std::uintptr_t>(encoded) % 64 == 0 &&
               reinterpret_cast<std::uintptr_t>(data) % piece_bytes == 0 && row_bytes % piece_bytes == 0 &&
               (!is_swizzled || row_bytes <= map.swizzle_bytes);
  bool emulated = interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
                  (!is_swizzled || row_bytes == map.swizzle_bytes);
  for (unsigned axis = 0; axis < rank; ++axis) {
    valid = valid && extents[axis] >= 1 && extents[axis] <= 1ULL << 32 && sides[axis] >= 1 && sides[axis] <= 256;
    valid = valid && (axis == 0 || (pitches[axis - 1] % piece_bytes == 0 && pitches[axis - 1] < 1ULL << 40));
    emulated = emulated && steps[axis] == 1;
    map.extents[axis] = static_cast<long long>(extents[axis]);
    map.sides[axis] = static_cast<short>(sides[axis]);
    if (axis > 0) map.pitches[axis - 1] = static_cast<long long>(pitches[axis - 1]);
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  if (!emulated) emulator::fault("interleaving, steps, NaN filling and rows narrower than a swizzle are not emulated");
  std::memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}
