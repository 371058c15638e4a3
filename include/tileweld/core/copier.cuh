// Copies a tensor between any two layouts, for kernels that are fast on only one.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/core/view.cuh>

#include <cstdlib>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// A block moves a tile of the last two axes through shared memory, so that each side is walked along its finer axis.
struct copy_tile {
  static constexpr int threads = 256;
  static constexpr int bits = 12;
  static constexpr int elements = 1 << bits;
  static constexpr int least_side_bits = 4;

  int column_bits;
  index_t across;  // tiles
  index_t down;
  bool reads_down;
  bool writes_down;
};

/// Calls `move(its number, whether it exists, its address, its place in the tile)` for each of a thread's elements.
template <class T, class Move>
TILEWELD_DEVICE void for_each_in_tile(const view<T, 3>& tensor, const copy_tile& tile, bool goes_down,
                                      const Move& move) {
  const int row_bits = copy_tile::bits - tile.column_bits;
  const int fine_bits = goes_down ? row_bits : tile.column_bits;
  const int fine = static_cast<int>(threadIdx.x) & ((1 << fine_bits) - 1);
  const int coarse = static_cast<int>(threadIdx.x) >> fine_bits;
  const int step = copy_tile::threads >> fine_bits;
  const int row = goes_down ? fine : coarse;
  const int column = goes_down ? coarse : fine;
  const auto band = static_cast<unsigned>(blockIdx.x / static_cast<unsigned>(tile.across));
  const index_t at[] = {band / static_cast<unsigned>(tile.down),
                        (index_t{band % static_cast<unsigned>(tile.down)} << row_bits) + row,
                        (index_t{blockIdx.x % static_cast<unsigned>(tile.across)} << tile.column_bits) + column};
  const index_t rows = tensor.extent(1) - at[1];
  const index_t columns = tensor.extent(2) - at[2];
  const auto left =
      static_cast<int>(least(rows, columns) <= 0 ? 0 : least<index_t>(goes_down ? columns : rows, copy_tile::elements));
  const int pitch = (1 << tile.column_bits) + 1;
  T* element = tensor.data() + tensor.offset(at[0], at[1], at[2]);
#pragma unroll
  for (int i = 0; i < copy_tile::elements / copy_tile::threads; ++i) {
    move(i, i * step < left, element, row * pitch + column + i * step * (goes_down ? 1 : pitch));
    element += step * (goes_down ? tensor.stride(2) : tensor.stride(1));
  }
}

template <class T>
__global__ void __launch_bounds__(copy_tile::threads, 4)
    copy_tiles(const __grid_constant__ view<T, 3> to, const __grid_constant__ view<const T, 3> from,
               const copy_tile tile) {
  struct alignas(greatest(sizeof(T), sizeof(float))) cell {
    T value;
  };
  __shared__ cell cells[copy_tile::elements + (copy_tile::elements >> copy_tile::least_side_bits)];
  arch::let_next_grid_start();
  arch::wait_for_previous_grid();
  T values[copy_tile::elements / copy_tile::threads];
  for_each_in_tile(from, tile, tile.reads_down,
                   [&](int i, bool exists, const T* element, int /*place*/) { values[i] = exists ? *element : T{}; });
  for_each_in_tile(from, tile, tile.reads_down,
                   [&](int i, bool /*exists*/, const T* /*element*/, int place) { cells[place].value = values[i]; });
  __syncthreads();
  for_each_in_tile(to, tile, tile.writes_down, [&](int /*i*/, bool exists, T* element, int place) {
    if (exists) *element = cells[place].value;
  });
}

template <class T>
class copier {
 public:
  status load(const device_facts& device) { return kernel_.load(device); }

  /// The rows of `to` may be the longer, and then end in zeros.
  status run(view<T, 3> to, view<const T, 3> from, cudaStream_t stream) const {
    const auto is_finest = [](const view<const T, 3>& tensor, int axis) {
      const auto is_finer_than = [&](int other) {
        return tensor.extent(other) == 1 || std::llabs(tensor.stride(axis)) < std::llabs(tensor.stride(other));
      };
      return tensor.extent(axis) > 1 && is_finer_than(1 - axis) && is_finer_than(2);
    };
    const auto counts = [&](int axis) { return is_finest(from, axis) || is_finest(to, axis); };
    if (!counts(1) && (counts(0) || to.extent(0) > to.extent(1)))
      to = to.transposed(0, 1), from = from.transposed(0, 1);

    copy_tile tile{copy_tile::least_side_bits, 0, 0, is_finest(from, 1), is_finest(to, 1)};
    const auto rows = [&] { return copy_tile::elements >> tile.column_bits; };
    const auto should_widen = [&] {
      const bool is_square = tile.column_bits >= copy_tile::bits / 2;
      return 1 << tile.column_bits < to.extent(2) && (!is_square || !counts(1) || rows() / 2 >= to.extent(1));
    };
    while (rows() > 1 << copy_tile::least_side_bits && should_widen()) ++tile.column_bits;
    tile.across = ceil_div(to.extent(2), 1 << tile.column_bits);
    tile.down = ceil_div(to.extent(1), rows());
    return kernel_.launch(to.extent(0) * tile.down * tile.across, stream, to, from, tile);
  }

 private:
  kernel<decltype(&copy_tiles<T>)> kernel_{copy_tiles<T>, {copy_tile::threads, 0, launch_mode::overlapped}};
};

}  // namespace detail
TILEWELD_END_NAMESPACE
