// Launches the kernels that read the forward pass's scaled planes.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/triangle/backward/kernels/rescale.cuh>
#include <tileweld/triangle/backward/strips.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Both operands lie in the floats of `d_t`.
inline rescaling take_rescaling(arena& memory, const schedule& plan, const workspace_planes& planes,
                                const view<float, 3>& d_t, const packed_weights<float>& weights) {
  const index_t length = plan.length;
  const auto as_view = [&](void* data) {
    return view<__half, 3>(static_cast<__half*>(data), plan.entries, d_t.extent(1), d_t.extent(2));
  };
  rescaling at{};
  for (int i = 0; i < 2; ++i) {
    at.operands[i] = as_view(d_t.present() ? d_t.data() + i * d_t.size() / 2 : nullptr);
    at.sides[i] = {i == 0 ? planes.streamed : planes.held, plan.length,
                   weights.plane_units + index_t{i} * side_channels(weights.width), weights.side_unit};
  }
  at.contraction = {by_row(as_view(planes.contracted), plan),
                    {planes.streamed.row_units, planes.held.row_units, plan.length, plan.length},
                    by_row(at.operands[0], plan),
                    {memory.take<float>(plan.entries * length * length), plan.entries, length, length}};
  at.shape = plan.plane(plan.length);
  at.pitch = basic_divisor<int>(plan.pitch);
  at.line_units = {memory.take<float>(2 * plan.entries * length), 2, plan.entries, length};
  return at;
}

template <class Plane>
class scaled_planes {
 public:
  explicit scaled_planes(const device_facts& device) : device_(device) {}

  status load(bool has_fused_stages) {
    widen_ = {widen_planes<Plane>, tile::run_launch};
    if (has_fused_stages) {
      measure_ = {measure_lines<rescaling>, tile::run_launch};
      rescale_ = {rescale_lines<Plane>, tile::run_launch};
      TILEWELD_TRY(for_a_.load(device_));
      TILEWELD_TRY(for_b_.load(device_));
    }
    return load_kernels(device_, widen_, measure_, rescale_);
  }

  status widen(const rescaling& at, const schedule& plan, const call_tensors<float>& call, cudaStream_t stream) const {
    constexpr int block_positions = 16 * tile::run_threads;
    constexpr int most_blocks = 1024;  // in one plane
    return widen_.launch(
        {plan.entries * call.a.extent(1), least(ceil_div(at.shape.positions(), block_positions), most_blocks), 3},
        stream, at, {{call.a, call.b, call.t}});
  }

  /// From the d_t that the fused last stage has left, to d_a and d_b.
  status through_contraction(const rescaling& at, const schedule& plan, const call_tensors<float>& call,
                             cudaStream_t stream) const {
    const auto hidden = static_cast<int>(call.d_a.extent(1));
    TILEWELD_TRY(
        measure_.launch({ceil_div(at.shape.rows, tile::run_threads / warp_size), plan.entries, 2}, stream, at));
    TILEWELD_TRY(rescale_.launch({ceil_div(at.shape.positions(), tile::run_threads * tile::vector_length<Plane>),
                                  plan.entries, hidden / rescaled_channels},
                                 stream, at));
    const auto multiply = [&](const auto& gemm, int which, const view<Plane, 3>& d_t, const view<float, 3>& to) {
      const side_units& other = at.sides[1 - which];
      const view<Plane, 3> side(static_cast<Plane*>(other.side.data), plan.entries, hidden, at.shape.stride());
      return gemm.run({d_t, squares(side, plan).transposed(), squares(to, plan)},
                      {{}, at.line_units.select(0, which), other, basic_divisor<int>(hidden)}, stream);
    };
    TILEWELD_TRY(multiply(for_a_, 0, squares(at.operands[0], plan), call.d_a));
    return multiply(for_b_, 1, squares(at.operands[1], plan).transposed(), call.d_b);
  }

 private:
  template <gemm::major A>
  using product = gemm::engine<Plane, float, restore_units, gemm::layout<A, gemm::major::mn>, gemm::math::native,
                               gemm::widths<training::tile_side>>;

  const device_facts& device_;
  kernel<void (*)(rescaling, widened_planes)> widen_;
  kernel<void (*)(rescaling)> measure_;
  kernel<void (*)(rescaling)> rescale_;
  product<gemm::major::k> for_a_;
  product<gemm::major::mn> for_b_;
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
