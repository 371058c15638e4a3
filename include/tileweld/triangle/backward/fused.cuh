// Launches the fused stages, where a call suits them.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/triangle/backward/kernels/block_sums.cuh>
#include <tileweld/triangle/backward/kernels/fused_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// A layer as a stage multiplies by it, and where its gradients go.
template <class G>
struct stage_layer {
  static stage_layer of(const folded_layers<G>& layers, const folded_gradients<sum_t<G>>& sums, int first, int rows) {
    const auto own = [&](const auto& all) { return all.slice(0, first, rows); };
    return {own(layers.folded.weight), own(layers.folded.bias), {own(sums.weight), own(sums.bias)}};
  }

  view<G, 2> weight;
  view<sum_t<G>, 1> bias;
  folded_gradients<sum_t<G>> gradients;
};

/// The planes are [B, H, N, N].
template <class T>
struct fused_call {
  stage_layer<T> value;
  stage_layer<T> gate;
  view<const T, 4> z;
  view<const T, 4> incoming;
  view<T, 4> d_z;
  any_view<3> mask = {};
  // Of the last stage:
  view<const T, 4> t = {};
  view<T, 4> d_t = {};
  view<const T, 4> dropout = {};
  bool is_raw = false;
  bool adds = true;
};

template <class T>
class fused_launcher {
 public:
  fused_launcher(const widths& width, const device_facts& device) : width_(width), device_(device) {}

  status load(double epsilon) {
    constexpr launch_shape shape{fused_threads, sizeof(fused_storage), launch_mode::overlapped};
    const auto suits = [](int channels) { return channels <= fused_width && channels % 8 == 0; };
    if (!device_.hopper || device_.shared_bytes < shape.shared_bytes || !suits(width_.channels) ||
        !suits(width_.hidden))
      return {};
    epsilon_ = static_cast<float>(epsilon);
    first_ = {through_fused_stage<false>, shape};
    last_ = {through_fused_stage<true>, shape};
    add_ = {add_block_sums<fused_width>, tile::run_launch};
    return load_kernels(device_, first_, last_, add_);
  }

  bool takes(const triangle_backward_args<T>& back) const {
    const view<const T, 4>& dropout = back.forward.dropout;
    const bool is_in_pairs = dropout.stride(3) == 1 &&
                             (dropout.stride(0) | dropout.stride(1) | dropout.stride(2)) % 2 == 0 &&
                             is_aligned(dropout.data(), 2 * sizeof(T));
    return last_ && count_pieces(back.d_out) <= 1 << 30 && fits_tma(back.forward.z) && fits_tma(back.d_out) &&
           (!back.d_z.present() || fits_tma(back.d_z)) && (!dropout.present() || is_in_pairs);
  }

  /// For the sums of each block.
  float* take_room(arena& memory, const view<const T, 4>& z) const {
    return memory.take<float>(last_ ? count_blocks(z) * 2 * fused_width * (fused_width + 1) : 0);
  }

  status run(const fused_call<T>& call, float* room, cudaStream_t stream) const {
    const bool is_last = call.t.present();
    const index_t blocks = count_blocks(call.z);
    const auto length = static_cast<int>(call.z.extent(1));
    fused_stage job{};
    const auto map = [&](CUtensorMap& to, const view<const T, 4>& tensor, bool is_plane) {
      return make_tensor_map(to, device_, tensor,
                             {1, is_plane ? fused_width : 1, is_plane ? 1 : fused_positions, box_columns}, line_bytes);
    };
    TILEWELD_TRY(map(job.z, call.z, false));
    TILEWELD_TRY(map(job.incoming, call.incoming, !is_last));
    TILEWELD_TRY(map(job.d_z, call.d_z.present() ? call.d_z : call.z, false));
    if (is_last) TILEWELD_TRY(map(job.t, call.t, true));
    if (is_last) TILEWELD_TRY(map(job.d_t, call.d_t, true));
    job.mask = call.mask;
    job.dropout = call.dropout;
    job.sums = view(room, blocks, 2, fused_width + 1, fused_width);
    job.width = width_;
    job.length = basic_divisor<int>(length);
    job.row_pieces = basic_divisor<int>(ceil_div(length, fused_positions));
    job.pieces = static_cast<int>(count_pieces(call.z));
    job.epsilon = epsilon_;
    job.is_raw = call.is_raw;
    job.adds = call.adds;
    job.writes_d_z = call.d_z.present();
    for (int i = 0; i < 2; ++i) {
      const stage_layer<T>& layer = i == 0 ? call.value : call.gate;
      TILEWELD_TRY(make_tensor_map(job.weights[i], device_, layer.weight, {fused_width, box_columns}, line_bytes));
      job.biases[i] = layer.bias.data();
    }
    TILEWELD_TRY((is_last ? last_ : first_).launch(blocks, stream, job));
    return add_.launch({fused_width + 1, 2}, stream, {job.sums, {call.value.gradients, call.gate.gradients}});
  }

 private:
  static constexpr int line_bytes = 128;
  static constexpr int box_columns = line_bytes / sizeof(T);

  static index_t count_pieces(const view<const T, 4>& z) {
    return z.extent(0) * z.extent(1) * ceil_div(z.extent(2), fused_positions);
  }
  index_t count_blocks(const view<const T, 4>& z) const {
    return least<index_t>(count_pieces(z), device_.multiprocessors);
  }

  const widths& width_;
  const device_facts& device_;
  float epsilon_ = 0;
  kernel<void (*)(fused_stage)> first_;
  kernel<void (*)(fused_stage)> last_;
  kernel<void (*)(block_sums)> add_;
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
