// Which calls the resident kernels can take, and their launches.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/triangle/kernels/cluster.cuh>
#include <tileweld/triangle/kernels/resident.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Until `load` finds it kernels, it takes no call.
template <class T>
class resident_launcher {
 public:
  status load(widths width, const device_facts& device) {
    span_ = resident_span(width);
    if (span_ == 0) return {};
    if (span_ == block_span) {
      first_ = {first_resident<T>, shape_with<block_first_storage<T>>};
      if (width.hidden <= block_span) {
        last_ = {last_resident<T, block_span>, shape_with<block_last_storage<T, block_span>>};
      } else if constexpr (is_16_bit<T>) {  // floats leave too few stages
        last_ = {last_resident<T, middle_span>, shape_with<block_last_storage<T, middle_span>>};
      }
    } else if (span_ == wide_span) {
      choose_cluster_kernels<wide_span, block_span>();
    } else if (width.hidden <= block_span) {
      choose_cluster_kernels<middle_span, block_span>();
    } else {
      choose_cluster_kernels<middle_span, middle_span>();
    }
    TILEWELD_TRY(load_kernels(device, first_, last_));
    // Each kernel takes a whole multiprocessor, so one count serves both.
    for (int cluster = 1; cluster <= (span_ == block_span ? 1 : max_cluster); ++cluster) {
      const result<int> blocks = first_.in_clusters_of(cluster).resident_blocks(device);
      TILEWELD_TRY(blocks);
      clusters_[cluster - 1] = static_cast<unsigned>(*blocks / cluster);
      if (*blocks == 0) span_ = 0;
    }
    return {};
  }

  bool exist() const { return span_ != 0 && last_; }

  bool takes(stage which, const triangle_args<T>& args) const {
    if (span_ == 0 || !fills_pieces(args.z.extent(2)) || args.z.extent(3) % tile::vector_length<T> != 0) return false;
    if (which == stage::first) return fits_tma(args.z);
    const bool takes_residual =
        span_ == block_span ? coincide(footprint::of(args.residual), footprint::of(args.z)) : fits_tma(args.residual);
    return last_ && fits_tma(args.z) && fits_tma(args.out) && (!args.residual.present() || takes_residual);
  }

  /// A stream's green context may be too small for a cluster.
  result<bool> fit(cudaStream_t stream, const device_facts& device) const {
    if (span_ == block_span) return true;
    const auto partition = partition_of(stream, device);
    TILEWELD_TRY(partition);
    if (!*partition) return true;
    const result<int> blocks = last_.in_clusters_of(max_cluster).resident_blocks(**partition, stream);
    TILEWELD_TRY(blocks);
    return *blocks > 0;
  }

  std::string text() const { return span_ == block_span ? "resident" : "resident in clusters"; }

  status run(const first_params<T>& params, const device_facts& device, cudaStream_t stream) const {
    const band_division division(params.weights.width, span_, params.sides[0].data != nullptr,
                                 params.sides[1].data != nullptr);
    resident_first_params told{{},
                               {},
                               params.weights,
                               params.mask,
                               order_of(params.z),
                               division,
                               params.shape,
                               {params.sides[0].amaxes, params.sides[1].amaxes}};
    told.read_policy = read_policy(params, device);
    TILEWELD_TRY(map_z(told.z, params.z, device));
    for (int side = 0; side < 2; ++side) {
      if (params.sides[side].data == nullptr) continue;
      // The padding is written too, which leaves no sector of memory partly written.
      TILEWELD_TRY(map_planes(told.sides[side], params.sides[side].data, params, params.shape.pitch,
                              division.bands_each * band_hidden, device));
    }
    return start(first_, told, division.multipliers, stream);
  }

  status run(const last_params<T>& params, const device_facts& device, cudaStream_t stream) const {
    const widths width = params.weights.width;
    const int t_bytes = padded_depth(width.hidden) * piece_positions * static_cast<int>(sizeof(operand));
    resident_last_params told{
        {}, {}, {}, {}, params.weights, order_of(params.z), params.t_units, params.residual.present(), t_bytes};
    told.read_policy = read_policy(params, device);
    TILEWELD_TRY(map_z(told.z, params.z, device));
    TILEWELD_TRY(map_planes(told.t, params.t, params, params.shape.columns, padded_depth(width.hidden), device));
    if (told.has_residual) TILEWELD_TRY(map_pairs(told.residual, params.residual, device));
    TILEWELD_TRY(map_pairs(told.out, params.out, device));
    return start(last_, told, output_bands(width), stream);
  }

 private:
  template <class Storage>
  static constexpr launch_shape shape_with{resident_threads, sizeof(Storage), launch_mode::overlapped};

  template <int Span, int Hidden>
  void choose_cluster_kernels() {
    first_ = {first_in_cluster<T, Span>, shape_with<cluster_first_storage<T, Span>>};
    last_ = {last_in_cluster<T, Span, Hidden>, shape_with<cluster_last_storage<T, Span>>};
  }

  static piece_order order_of(const view<const T, 4>& z) { return {z.extent(0), z.extent(1), z.extent(2)}; }

  /// For the kernels of one block. Where L2 can hold a and b, what is read once should make way for them: that gains 3%
  /// at N = 256, and would lose 1% at N = 1024.
  template <class Params>
  arch::cache_policy read_policy(const Params& params, const device_facts& device) const {
    const index_t elements = 2 * params.z.extent(0) * params.weights.width.hidden * params.shape.stride();
    const bool fits_l2 = elements * static_cast<index_t>(sizeof(narrow_plane<T>)) <= device.l2_bytes;
    return span_ == block_span && fits_l2 ? arch::cache_policy::evict_first : arch::cache_policy::normal;
  }

  static status map_pairs(CUtensorMap& map, const view<const T, 4>& pairs, const device_facts& device) {
    using layout = pair_piece<T, band_rows>;
    return make_tensor_map(map, device, pairs, {1, 1, piece_positions, layout::panel_columns}, layout::swizzle_bytes);
  }

  status map_z(CUtensorMap& map, const view<const T, 4>& z, const device_facts& device) const {
    constexpr int unswizzled = 16;
    if (span_ == block_span) return map_pairs(map, z, device);
    return make_tensor_map(map, device, z, {1, 1, quarter_rows, quarter_box_channels}, unswizzled);
  }

  template <class Params>
  static status map_planes(CUtensorMap& map, const void* data, const Params& params, int columns, int box_planes,
                           const device_facts& device) {
    const plane_shape& shape = params.shape;
    const index_t hidden = params.weights.width.hidden;
    const view planes(static_cast<const narrow_plane<T>*>(data),
                      {params.z.extent(0), hidden, index_t{shape.rows}, index_t{columns}},
                      {hidden * shape.stride(), shape.stride(), index_t{shape.pitch}, index_t{1}});
    return make_tensor_map(map, device, planes, {1, box_planes, 1, piece_positions},
                           plane_piece<T, band_hidden>::swizzle_bytes);
  }

  /// The blocks that share a piece lie along the grid's x.
  template <class Params>
  status start(const kernel<void (*)(Params)>& chosen, const Params& params, int busy_multipliers,
               cudaStream_t stream) const {
    const int blocks = ceil_div(busy_multipliers, multipliers);
    const int cluster = span_ == block_span ? 1 : blocks;
    const unsigned teams = greatest(clusters_[cluster - 1] * cluster / blocks, 1U);
    return chosen.in_clusters_of(cluster).launch({blocks, least(params.order.count, teams)}, stream, params);
  }

  int span_ = 0;
  kernel<void (*)(resident_first_params)> first_;
  kernel<void (*)(resident_last_params)> last_;
  unsigned clusters_[max_cluster] = {};  // of each size, that the card holds at once
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
