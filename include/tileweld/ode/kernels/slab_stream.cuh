// The streaming kernel's weights on their way from L2: one TMA box for each stage of a ring. Hopper.
#pragma once

#include <tileweld/arch/tma.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/ode/kernels/stream_layout.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

using slab_ring = tile::ring<stream_layout::most_stages>;

struct stream_params {
  static constexpr int group_rows = 8;

  /// Each layer as [slabs, groups of eight rows, a group's elements]. Past its edges, TMA reads zeros.
  CUtensorMap maps[max_layers];
  stream_layout layout;
  stage_order orders[max_layers][most_streaming_blocks] = {};
};

/// Fills in all but the layout.
template <class T>
status map_slabs(stream_params& stream, const packed_network& network, int planes, const device_facts& device) {
  constexpr int group = stream_params::group_rows * slab_depth;
  for (int layer = 0; layer < network.layers; ++layer) {
    const streamed_layer& cut = stream.layout.layers[layer];
    for (int rank = 0; rank < most_streaming_blocks; ++rank) stream.orders[layer][rank] = {cut, rank};
    const index_t groups = network.blocks[layer + 1] * unit_width / stream_params::group_rows;
    const view slabs(
        reinterpret_cast<const __half*>(network.slabs + index_t{network.first_unit[layer]} * unit_vectors<T>),
        {index_t{cut.slabs} * planes, groups, index_t{group}},
        {groups * group * stored_planes<T> / planes, index_t{group}, index_t{1}});
    TILEWELD_TRY(make_tensor_map(
        stream.maps[layer], device, slabs,
        {planes << cut.stage_bits, streaming_consumers * cut.slice / stream_params::group_rows, group}, 16));
  }
  return {};
}

/// One thread calls it.
template <int Planes>
TILEWELD_DEVICE void stream_layer(slab_ring& ring, tile::ring_position& at, const stream_params& stream, int layer,
                                  int rank) {
  const stream_layout& layout = stream.layout;
  const streamed_layer cut = layout.layers[layer];
  const int first = stream.orders[layer][rank].own_first;
  const int first_group = rank * cut.slice / (stream_params::group_rows / streaming_consumers);
  const std::uint32_t start = arch::shared_address(arch::dynamic_shared()) + layout.ring;
  const auto load_stages = [&](int begin, int end) {
#pragma unroll 1
    for (int stage = begin; stage < end; ++stage, at.advance(layout.stages)) {
      arch::tma_load(start + at.stage * layout.stage_bytes, stream.maps[layer],
                     {stage * Planes << cut.stage_bits, first_group, 0}, ring.acquire(at, cut.stage_bytes));
    }
  };
  load_stages(first, cut.stages);
  load_stages(0, first);
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
