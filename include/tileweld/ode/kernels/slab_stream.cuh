// The streaming kernel's weights on their way from L2: one TMA box for each stage of a ring. Hopper.
#pragma once

#include <tileweld/arch/tma.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

struct slab_ring {
  static constexpr int size = 6;
  static constexpr int stage_bytes = 16 * 1024;

  unsigned char stages[size][stage_bytes];
  tile::ring<size> barriers;
};

/// A stage holds a block's rows of some slabs, where each consumer computes `slice` outputs. Their count is a power of
/// two, so that a block's own inputs are whole stages.
TILEWELD_HOST_DEVICE constexpr int slabs_in_stage(int slice) {
  int slabs = 1;
  while (2 * slabs * streaming_consumers * slice * slab_row_bytes <= slab_ring::stage_bytes) slabs *= 2;
  return slabs;
}

/// Each layer as [slabs, groups of eight rows, a group's elements]. Past its edges, TMA reads zeros.
struct slab_maps {
  static constexpr int group_rows = 8;

  CUtensorMap of_layer[max_layers];
};

template <class T>
status map_slabs(slab_maps& maps, const packed_network& network, const candidate& kernel, int planes,
                 const device_facts& device) {
  constexpr int group = slab_maps::group_rows * slab_depth;
  for (int layer = 0; layer < network.layers; ++layer) {
    const int rows = (layer == network.layers - 1 ? kernel.state : kernel.hidden) / kernel.cluster;
    const index_t groups = network.blocks[layer + 1] * unit_width / slab_maps::group_rows;
    const view slabs(
        reinterpret_cast<const __half*>(network.slabs + index_t{network.first_unit[layer]} * unit_vectors<T>),
        {index_t{network.blocks[layer]} * planes * unit_width / slab_depth, groups, index_t{group}},
        {groups * group * stored_planes<T> / planes, index_t{group}, index_t{1}});
    TILEWELD_TRY(make_tensor_map(maps.of_layer[layer], device, slabs,
                                 {slabs_in_stage(rows / streaming_consumers), rows / slab_maps::group_rows, group},
                                 16));
  }
  return {};
}

/// A block takes a layer's stages from `own_first` to the last, then those before. Up to `own_end`, it made their
/// inputs itself.
struct stage_order {
  int stages;
  int own_first;
  int own_end;
};

/// For a layer whose slices are `Slice` wide, in a network whose hidden slices are `Width` wide.
template <int Planes, int Width, int Slice>
TILEWELD_DEVICE stage_order order_of(const packed_network& network, int layer, int rank) {
  constexpr unsigned stage_inputs = slabs_in_stage(Slice) / Planes * slab_depth;
  const auto stages =
      static_cast<int>(ceil_div(static_cast<unsigned>(network.blocks[layer] * unit_width), stage_inputs));
  const int own =
      layer == 0 ? streaming_consumers * Width / 4 / stage_inputs : streaming_consumers * Width / stage_inputs;
  return {stages, least(rank * own, stages), least((rank + 1) * own, stages)};
}

/// One thread calls it.
template <int Planes, int Width, int Slice>
TILEWELD_DEVICE void stream_layer(slab_ring& ring, tile::ring_position& at, const slab_maps& maps,
                                  const packed_network& network, int layer, int rank) {
  const stage_order order = order_of<Planes, Width, Slice>(network, layer, rank);
  const int first_group = rank * (streaming_consumers * Slice / slab_maps::group_rows);
  constexpr int slabs = slabs_in_stage(Slice);
  const auto load_stages = [&](int first, int end) {
#pragma unroll 1
    for (int stage = first; stage < end; ++stage, at.advance(slab_ring::size)) {
      arch::tma_load(arch::shared_address(ring.stages[at.stage]), maps.of_layer[layer], {stage * slabs, first_group, 0},
                     ring.barriers.acquire(at, slabs * streaming_consumers * Slice * slab_row_bytes));
    }
  };
  load_stages(order.own_first, order.stages);
  load_stages(0, order.own_first);
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
