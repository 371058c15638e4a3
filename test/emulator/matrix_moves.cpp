// ldmatrix, stmatrix and movmatrix, on matrices of 8 x 8 elements of 16 bits. Lane l holds elements 2l and 2l + 1.
#include "emulator/machine.hpp"

namespace emulator {
namespace {

constexpr int side = 8;
constexpr u64 matrix_units = 100;

struct matrix_move {
  u32 row;
  void* registers;
  int count;
  bool transpose;
};

template <access Kind>
void move_matrices(void* const* lanes) {
  const matrix_move shape = operands_of<matrix_move>(lanes, 0);
  std::uint16_t* held[warp_size];
  for (int lane = 0; lane < warp_size; ++lane) {
    held[lane] = static_cast<std::uint16_t*>(operands_of<matrix_move>(lanes, lane).registers);
  }
  charge(shape.count * matrix_units);
  for (int source = 0; source < side * shape.count; ++source) {
    const int matrix = source / side;
    const int row = source % side;
    const shared_place place = locate(operands_of<matrix_move>(lanes, source).row, piece_bytes, piece_bytes);
    note_plain_access(*running->in_warp, place, piece_bytes, Kind);
    auto* line = reinterpret_cast<std::uint16_t*>(place.data);
    for (int column = 0; column < side; ++column) {
      const int at = shape.transpose ? side * column + row : side * row + column;
      std::uint16_t& element = held[at / 2][2 * matrix + at % 2];
      if constexpr (Kind == access::write) line[column] = element;
      if constexpr (Kind == access::read) element = line[column];
    }
  }
}

void transpose(void* const* lanes) {
  const auto element = [&](int at) -> std::uint16_t& { return (&operands_of<std::uint16_t>(lanes, at / 2))[at % 2]; };
  for (int row = 0; row < side; ++row) {
    for (int column = 0; column < row; ++column) std::swap(element(side * row + column), element(side * column + row));
  }
}

}  // namespace

void load_matrices(u32* to, int count, u32 row, bool transpose) {
  matrix_move mine{row, to, count, transpose};
  converge("ldmatrix", move_matrices<access::read>, &mine);
}

void store_matrices(u32 row, const u32* from, int count, bool transpose) {
  require_sm90("stmatrix");
  matrix_move mine{row, const_cast<u32*>(from), count, transpose};
  converge("stmatrix", move_matrices<access::write>, &mine);
}

u32 transpose_matrix(u32 pair) {
  converge("movmatrix", transpose, &pair);
  return pair;
}

}  // namespace emulator
