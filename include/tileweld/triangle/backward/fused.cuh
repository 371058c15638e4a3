// Launches the fused stages, where a call suits them.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/triangle/backward/kernels/block_sums.cuh>
#include <tileweld/triangle/backward/kernels/fused_scaled_sm90.cuh>
#include <tileweld/triangle/backward/kernels/fused_sm90.cuh>
#include <tileweld/triangle/backward/kernels/fused_split_sm90.cuh>
#include <tileweld/triangle/backward/kernels/rescale.cuh>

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
  scaled_contraction scaled = {};  // in the place of t and `d_t`, where the forward pass scales its planes
};

inline constexpr int last_fused_stage = fused_stages - 1;

template <class T>
class fused_launcher {
  using gradient = tile::gradient_t<T>;
  using gradients = folded_gradients<float>;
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
      TILEWELD_TRY(scaled_.load(device_));
      return offer<scaled_storage<T>>(narrow_, through_scaled_stage<T, false>, through_scaled_stage<T, true>);
    } else if constexpr (std::is_same_v<T, float>) {
      TILEWELD_TRY(halves_.load(device_));
      return offer<split_storage>(split_, through_split_stage<false>, through_split_stage<true>);
    }
    return {};
  }

  void carve(arena& places) {
    scaled_.carve(places);
    halves_.carve(places);
  }

  /// After the layers are folded.
  status pack(cudaStream_t stream) const {
    if constexpr (in_floats) {
      TILEWELD_TRY(pack(scaled_, stream));
      TILEWELD_TRY(pack(halves_, stream));
    }
    return {};
  }

  bool exists() const { return static_cast<bool>(add_); }

  bool takes(const triangle_backward_args<T>& back) const {
    constexpr index_t longest = 1 << 14;  // which keeps a plane of floats under 4 GiB
    const view<const T, 4>& z = back.forward.z;
    return add_ && z.extent(1) <= longest && count_pieces(z) <= 1 << 30 && fits_tma(z) && fits_tma(back.d_out) &&
           (!back.d_z.present() || fits_tma(back.d_z)) &&
           has_vectors(back.forward.dropout, in_floats ? position_floats::run : 2);
  }

  /// For the sums of each block.
  float* take_room(arena& memory, const view<const T, 4>& z) const {
    return memory.take<float>(add_ ? greatest<index_t>(count_teams(z, 1), 2) * 2 * layer_sums : 0);
  }

  /// Takes the last stage, or both sides of the first. `totals` are those of the layers that read z, and of the one
  /// that reads t.
  template <int Count>
  status run(const fused_call<T> (&calls)[Count], const gradients (&totals)[2], float* room,
             cudaStream_t stream) const {
    constexpr int together = in_floats ? 1 : Count;
    const index_t teams = count_teams(calls[0].z, together);
    for (int first = 0; first < Count; first += together) {
      block_sums sums{view(room, teams, 2 * together, fused_width + 1, fused_width), {}};
      for (int i = 0; i < 2 * together; ++i) {
        const layer_rows own = rows_of(calls[first + i / 2].stage, i % 2 == 1);
        sums.totals[i] = {own.of(totals[own.group].weight), own.of(totals[own.group].bias)};
      }
      if constexpr (in_floats) {
        TILEWELD_TRY(start_in_floats(calls[first], room, teams, stream));
      } else {
        TILEWELD_TRY(start_in_bf16(calls, Count, room, teams, stream));
      }
      TILEWELD_TRY(add_.launch({fused_width + 1, 2 * together}, stream, sums));
    }
    return {};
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
    status load(const device_facts& device) {
      pack = {scale_weights<Weights>, tile::run_launch};
      return pack.load(device);
    }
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
  status pack(const operands<Weights>& form, cudaStream_t stream) const {
    packing<Weights> job{{}, form.stages};
    for (int i = 0; i < 2 * fused_stages; ++i) job.weights[i / 2][i % 2] = weight_of(rows_of(i / 2, i % 2));
    return form.pack ? form.pack.launch({fused_width * warp_size / tile::run_threads, 2, fused_stages}, stream, job)
                     : status();
  }

  template <class Element>
  status map_pieces(CUtensorMap& to, const view<Element, 4>& tensor, bool is_plane) const {
    constexpr int row_bytes = weight_layout::swizzle_bytes;
    return make_tensor_map(to, device_, tensor,
                           {1, is_plane ? fused_width : 1, is_plane ? 1 : fused_positions, row_bytes / sizeof(Element)},
                           row_bytes);
  }

  stage_job common_job(const fused_call<T>& call, float* room) const {
    const auto bias_of = [&](bool is_gate) {
      const layer_rows own = rows_of(call.stage, is_gate);
      return own.of(layers_[own.group]->folded.bias).data();
    };
    return {{call.z.extent(0), call.z.extent(1), call.z.extent(2)},
            static_cast<int>(call.z.extent(1)),
            problem_.width,
            static_cast<float>(problem_.epsilon),
            {bias_of(false), bias_of(true)},
            call.mask,
            room,
            call.is_raw,
            call.adds};
  }

  template <class Call>
  status start_in_floats(const Call& call, float* room, index_t blocks, cudaStream_t stream) const {
    const bool is_last = call.stage == last_fused_stage;
    float_stage<T> tensors{common_job(call, room), {}, {}, {}, call.d_z, call.d_out, call.dropout};
    TILEWELD_TRY(map_pieces(tensors.z_map, call.z, false));
    TILEWELD_TRY(is_last ? map_pieces(tensors.incoming_map, call.d_out, false)
                         : map_pieces(tensors.incoming_map, call.planes, true));
    if (!is_last) {
      TILEWELD_TRY(map_pieces(tensors.other_map, call.d_z.present() ? call.d_z : call.z, false));
    } else {
      TILEWELD_TRY(split_[1] ? map_pieces(tensors.other_map, call.planes, true)
                             : map_pieces(tensors.other_map, call.scaled.t, true));
    }
    if constexpr (std::is_same_v<T, float>) {
      if (split_[is_last])
        return split_[is_last].launch(blocks, stream,
                                      {tensors, halves_.stages + call.stage, call.z, call.d_t,
                                       basic_divisor<unsigned>(static_cast<int>(blocks))});
    }
    scaled_stage<T> job{tensors, {}, scaled_.stages + call.stage, call.scaled.t_units, call.scaled.d_t_units};
    if (is_last) TILEWELD_TRY(map_pieces(job.d_t_map, call.scaled.d_t, true));
    return narrow_[is_last].launch(blocks, stream, job);
  }

  template <class Call>
  status start_in_bf16(const Call* calls, int count, float* room, index_t teams, cudaStream_t stream) const {
    const auto job_of = [&](const Call& call) {
      return fused_stage{common_job(call, room), {}, {}, {}, {}, {}, {}, call.dropout, call.d_z.present()};
    };
    const bool is_last = calls[0].stage == last_fused_stage;
    fused_sides jobs{{job_of(calls[0]), job_of(calls[count - 1])}};
    for (int side = 0; side < count; ++side) {
      const Call& call = calls[side];
      fused_stage& job = jobs.each[side];
      TILEWELD_TRY(map_pieces(job.z, call.z, false));
      TILEWELD_TRY(map_pieces(job.incoming, is_last ? call.d_out : call.planes, !is_last));
      TILEWELD_TRY(map_pieces(job.d_z, call.d_z.present() ? call.d_z : call.z, false));
      if (is_last) TILEWELD_TRY(map_pieces(job.t, call.planes, true));
      if (is_last) TILEWELD_TRY(map_pieces(job.d_t, call.d_t, true));
      for (int i = 0; i < 2; ++i) {
        TILEWELD_TRY(make_tensor_map(job.weights[i], device_, weight_of(rows_of(call.stage, i == 1)),
                                     {fused_width, weight_layout::panel_columns}, weight_layout::swizzle_bytes));
      }
    }
    return narrow_[is_last].in_clusters_of(count).launch(teams * count, stream, jobs);
  }

  static index_t count_pieces(const view<const T, 4>& z) {
    return z.extent(0) * z.extent(1) * ceil_div(z.extent(2), fused_positions);
  }
  /// A team has a block for each stage that a launch takes.
  index_t count_teams(const view<const T, 4>& z, int together) const {
    return greatest<index_t>(least<index_t>(count_pieces(z), device_.multiprocessors) / together, 1);
  }

  const problem& problem_;
  const device_facts& device_;
  const folded_layers<gradient>* layers_[2];
  stage_kernels<std::conditional_t<in_floats, scaled_stage<T>, fused_sides>> narrow_;  // they multiply 16 bits
  stage_kernels<split_stage> split_;
  operands<scaled_weights<1>> scaled_;
  operands<scaled_weights<2>> halves_;
  kernel<void (*)(block_sums)> add_;
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
