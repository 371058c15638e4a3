// Launches the fused stages, where a call suits them.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/triangle/backward/kernels/block_sums.cuh>
#include <tileweld/triangle/backward/kernels/fused_scaled_sm90.cuh>
#include <tileweld/triangle/backward/kernels/fused_sm90.cuh>
#include <tileweld/triangle/backward/kernels/fused_split_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// The planes are [B, H, N, N].
template <class T>
struct fused_call {
  using gradient = tile::gradient_t<T>;

  int stage;  // a's side, b's side, or the last
  view<const T, 4> z;
  view<T, 4> d_z;
  view<const gradient, 4> planes;  // the side's gradient, or t
  any_view<3> mask = {};
  // Of the last stage:
  view<const T, 4> d_out = {};
  view<gradient, 4> d_t = {};
  view<const T, 4> dropout = {};
  bool is_raw = false;
  bool adds = true;
};

inline constexpr int last_fused_stage = fused_stages - 1;

template <class T>
class fused_launcher {
  using gradient = tile::gradient_t<T>;
  using gradients = folded_gradients<float>;
  static constexpr int line_bytes = 128;
  static constexpr bool in_floats = std::is_same_v<gradient, float>;

 public:
  fused_launcher(const problem& sizes, const device_facts& device, const folded_layers<gradient>& of_z,
                 const folded_layers<gradient>& of_t)
      : problem_(sizes), device_(device), layers_{&of_z, &of_t} {}

  status load(precision mode) {
    const auto suits = [](int channels) { return channels <= fused_width && channels % 8 == 0; };
    if (!device_.hopper || !suits(problem_.width.channels) || !suits(problem_.width.hidden)) return {};
    if constexpr (!in_floats) {
      return offer<fused_storage>(narrow_, through_fused_stage<false>, through_fused_stage<true>);
    } else if (mode != precision::fp32) {
      scaled_.pack = {scale_weights<scaled_weights>, tile::run_launch};
      TILEWELD_TRY(scaled_.pack.load(device_));
      return offer<scaled_storage<T>>(narrow_, through_scaled_stage<T, false>, through_scaled_stage<T, true>);
    } else if constexpr (std::is_same_v<T, float>) {
      fragments_.pack = {pack_fragments<stage_fragments>, {warpgroup_size, 0, launch_mode::overlapped}};
      TILEWELD_TRY(fragments_.pack.load(device_));
      return offer<split_storage>(split_, through_split_stage<false>, through_split_stage<true>);
    }
    return {};
  }

  void carve(arena& places) {
    scaled_.carve(places);
    fragments_.carve(places);
  }

  /// After the layers are folded.
  status pack(cudaStream_t stream) const {
    if constexpr (in_floats) {
      TILEWELD_TRY(pack(scaled_, {fused_width * warp_size / tile::run_threads, 2, fused_stages}, stream));
      TILEWELD_TRY(pack(fragments_, {stage_fragments::steps, 4 * stage_fragments::bands, fused_stages}, stream));
    }
    return {};
  }

  bool takes(const triangle_backward_args<T>& back) const {
    constexpr index_t longest = 1 << 14;  // which keeps a plane of floats under 4 GiB
    const view<const T, 4>& z = back.forward.z;
    return add_ && z.extent(1) <= longest && count_pieces(z) <= 1 << 30 && fits_tma(z) && fits_tma(back.d_out) &&
           (!back.d_z.present() || fits_tma(back.d_z)) &&
           has_vectors(back.forward.dropout, in_floats ? position_floats::run : 2);
  }

  /// For the sums of each block.
  float* take_room(arena& memory, const view<const T, 4>& z) const {
    return memory.take<float>(add_ ? count_blocks(z) * 2 * fused_width * (fused_width + 1) : 0);
  }

  /// `totals` are those of the layers that read z, and of the one that reads t.
  status run(const fused_call<T>& call, const gradients (&totals)[2], float* room, cudaStream_t stream) const {
    const index_t blocks = count_blocks(call.z);
    const layer_rows rows[] = {rows_of(call.stage, false), rows_of(call.stage, true)};
    const auto bias_of = [&](const layer_rows& own) { return own.of(layers_[own.group]->folded.bias).data(); };
    const auto totals_of = [&](const layer_rows& own) {
      return gradients{own.of(totals[own.group].weight), own.of(totals[own.group].bias)};
    };
    const stage_job common{{call.z.extent(0), call.z.extent(1), call.z.extent(2)},
                           static_cast<int>(call.z.extent(1)),
                           problem_.width,
                           static_cast<float>(problem_.epsilon),
                           {bias_of(rows[0]), bias_of(rows[1])},
                           call.mask,
                           view(room, blocks, 2, fused_width + 1, fused_width),
                           call.is_raw,
                           call.adds};
    TILEWELD_TRY(start(common, call, blocks, stream));
    return add_.launch({fused_width + 1, 2}, stream, {common.sums, {totals_of(rows[0]), totals_of(rows[1])}});
  }

 private:
  /// One layer among the folded ones.
  struct layer_rows {
    template <class View>
    View of(const View& all) const {
      return all.slice(0, first, count);
    }

    int group;
    int first;
    int count;
  };

  layer_rows rows_of(int stage, bool is_gate) const {
    const auto [channels, hidden] = problem_.width;
    if (stage != last_fused_stage) return {0, (2 * stage + (is_gate ? 1 : 0)) * hidden, hidden};
    return is_gate ? layer_rows{0, problem_.side_rows(), channels} : layer_rows{1, 0, channels};
  }

  view<gradient, 2> weight_of(const layer_rows& own) const { return own.of(layers_[own.group]->folded.weight); }

  /// Of the first stage, and of the last.
  template <class Job>
  using stage_kernels = kernel<void (*)(Job)>[2];

  /// Every stage's weights in the form that one kind of kernel reads, if that kind is in use.
  template <class Weights>
  struct operands {
    void carve(arena& places) { stages = places.take<Weights>(pack ? fused_stages : 0); }

    kernel<void (*)(packing<Weights>)> pack;
    Weights* stages = nullptr;
  };

  template <class Storage, class Job>
  status offer(stage_kernels<Job>& kernels, void (*first)(Job), void (*last)(Job)) {
    constexpr launch_shape shape{fused_threads, sizeof(Storage), launch_mode::overlapped};
    if (device_.shared_bytes < shape.shared_bytes) return {};
    kernels[0] = {first, shape};
    kernels[1] = {last, shape};
    add_ = {add_block_sums<fused_width>, tile::run_launch};
    return load_kernels(device_, kernels[0], kernels[1], add_);
  }

  template <class Weights>
  status pack(const operands<Weights>& form, grid_size grid, cudaStream_t stream) const {
    packing<Weights> job{{}, form.stages};
    for (int i = 0; i < 2 * fused_stages; ++i) job.weights[i / 2][i % 2] = weight_of(rows_of(i / 2, i % 2));
    return form.pack ? form.pack.launch(grid, stream, job) : status();
  }

  template <class Element>
  status map_pieces(CUtensorMap& to, const view<Element, 4>& tensor, bool is_plane) const {
    return make_tensor_map(
        to, device_, tensor,
        {1, is_plane ? fused_width : 1, is_plane ? 1 : fused_positions, line_bytes / sizeof(Element)}, line_bytes);
  }

  status start(const stage_job& common, const fused_call<T>& call, index_t blocks, cudaStream_t stream) const {
    const bool is_last = call.stage == last_fused_stage;
    if constexpr (in_floats) {
      const float_stage<T> tensors{common, call.z, call.d_z, call.planes, call.d_out, call.dropout, call.d_t};
      if constexpr (std::is_same_v<T, float>) {
        if (split_[is_last]) return split_[is_last].launch(blocks, stream, {tensors, fragments_.stages + call.stage});
      }
      scaled_stage<T> job{tensors, scaled_.stages + call.stage, {}, {}};
      TILEWELD_TRY(map_pieces(job.z_map, call.z, false));
      TILEWELD_TRY(map_pieces(job.planes_map, call.planes, true));
      return narrow_[is_last].launch(blocks, stream, job);
    } else {
      fused_stage job{common, {}, {}, {}, {}, {}, {}, call.dropout, call.d_z.present()};
      TILEWELD_TRY(map_pieces(job.z, call.z, false));
      TILEWELD_TRY(map_pieces(job.incoming, is_last ? call.d_out : call.planes, !is_last));
      TILEWELD_TRY(map_pieces(job.d_z, call.d_z.present() ? call.d_z : call.z, false));
      if (is_last) TILEWELD_TRY(map_pieces(job.t, call.planes, true));
      if (is_last) TILEWELD_TRY(map_pieces(job.d_t, call.d_t, true));
      for (int i = 0; i < 2; ++i) {
        TILEWELD_TRY(make_tensor_map(job.weights[i], device_, weight_of(rows_of(call.stage, i == 1)),
                                     {fused_width, weight_layout::panel_columns}, line_bytes));
      }
      return narrow_[is_last].launch(blocks, stream, job);
    }
  }

  static index_t count_pieces(const view<const T, 4>& z) {
    return z.extent(0) * z.extent(1) * ceil_div(z.extent(2), fused_positions);
  }
  index_t count_blocks(const view<const T, 4>& z) const {
    return least<index_t>(count_pieces(z), device_.multiprocessors);
  }

  const problem& problem_;
  const device_facts& device_;
  const folded_layers<gradient>* layers_[2];
  stage_kernels<std::conditional_t<in_floats, scaled_stage<T>, fused_stage>> narrow_;  // they multiply 16 bits
  stage_kernels<split_stage> split_;
  operands<scaled_weights> scaled_;
  operands<stage_fragments> fragments_;
  kernel<void (*)(block_sums)> add_;
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
