// One consumer's products in the streaming kernel: all of a layer's inputs times its slice of the weights. Hopper.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/kernels/slab_stream.cuh>
#include <tileweld/ode/kernels/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// A block's inputs are a run of these: for each slab of columns, one for each plane.
using input_slab = tile::swizzled_tile<__half, warpgroup_samples, slab_depth, 16>;

struct streaming_barriers {
  slab_ring weights;
  arch::mbarrier inputs_are_free;   // the whole cluster has multiplied them
  arch::mbarrier copies_have_come;  // from all other blocks
};
static_assert(sizeof(streaming_barriers) <= stream_layout::barrier_bytes);

TILEWELD_DEVICE streaming_barriers& stream_barriers() { return *arch::dynamic_shared<streaming_barriers>(); }
TILEWELD_DEVICE std::uint32_t stream_address(int bytes) { return arch::shared_address(arch::dynamic_shared()) + bytes; }

/// The inputs have been written in whole runs of `Written` columns, as far as the layer reaches.
template <class Arithmetic, int Slice, int Written>
class slice_product {
  using operand = typename Arithmetic::operand;
  static constexpr int planes = Arithmetic::planes;
  static constexpr int input_bytes = planes * input_slab::bytes;
  static constexpr int slab_bytes = streaming_consumers * Slice * slab_row_bytes;  // this block's part of one
  static constexpr int depth = 1 << stage_bits(Slice, planes);
  static constexpr int unit_slabs = unit_width / slab_depth;
  static constexpr int head = least(Slice, 256);  // the columns that one instruction holds
  static constexpr bool has_more = Arithmetic::split || head < Slice;

 public:
  TILEWELD_DEVICE slice_product(const stream_layout& layout, int slabs, int consumer)
      : layout_(layout),
        slabs_(slabs),
        inputs_(input_slab::k_major(stream_address(layout.inputs))),
        weights_(slab_descriptor(stream_address(layout.ring) + consumer * Slice * slab_row_bytes)) {}

  /// Starts the products of these stages, which the ring brings from `at` on. The last is still in flight afterwards.
  TILEWELD_DEVICE void add_stages(int first, int end, tile::ring_position& at) {
    slab_ring& ring = stream_barriers().weights;
#pragma unroll 1
    for (int stage = first; stage < end; ++stage) {
      const std::uint64_t a = inputs_ + stage * (depth * input_bytes / 16);
      const std::uint64_t b = weights_ + at.stage * (layout_.stage_bytes / 16U);
      const int left = slabs_ - stage * depth;
      ring.wait(at);
      if (Written % (depth * slab_depth) == 0 || __builtin_expect(left >= depth, true)) {
        add_slabs<depth>(a, b);
      } else {  // the further columns of the inputs may hold anything
        int k = 0;
#pragma unroll 1
        do {
          add_slabs<unit_slabs>(tile::advance(a, k * input_bytes), tile::advance(b, k * planes * slab_bytes));
          k += unit_slabs;
        } while (k < left);
      }
      if (previous_ >= 0) ring.release_after_wgmma<1>({previous_});
      previous_ = at.stage;
      at.advance(layout_.stages);
    }
  }

  TILEWELD_DEVICE void wait() const { stream_barriers().weights.release_after_wgmma<0>({previous_}); }

  /// After `wait`. Zeros follow the slice's sums.
  template <int Count>
  TILEWELD_DEVICE void gather(float (&all)[Count]) {
    arch::pin(sums_);
    if constexpr (has_more) arch::pin(more_);
    if constexpr (Arithmetic::split) add_cross_terms(sums_, more_);
#pragma unroll
    for (int i = 0; i < Count; ++i) all[i] = i < head / 2 ? sums_[i] : 0;
#pragma unroll
    for (int i = head / 2; i < Slice / 2; ++i) all[i] = more_[i - head / 2];
  }

 private:
  template <int Slabs>
  TILEWELD_DEVICE void add_slabs(std::uint64_t inputs, std::uint64_t weights) {
    if constexpr (has_more) arch::pin(more_);
    arch::wgmma_fence(sums_);
#pragma unroll
    for (int k = 0; k < Slabs; ++k) {
      const std::uint64_t a = tile::advance(inputs, k * input_bytes);
      const std::uint64_t b = tile::advance(weights, k * planes * slab_bytes);
      arch::wgmma<operand>(sums_, a, b);
      if constexpr (Arithmetic::split) {
        arch::wgmma<operand>(more_, tile::advance(a, input_slab::bytes), b);
        arch::wgmma<operand>(more_, a, tile::advance(b, slab_bytes));
      } else if constexpr (has_more) {
        arch::wgmma<operand>(more_, a, tile::advance(b, head * slab_row_bytes));
      }
    }
    arch::wgmma_commit();
  }

  const stream_layout& layout_;
  int slabs_;
  std::uint64_t inputs_;
  std::uint64_t weights_;
  int previous_ = -1;  // the stage of the ring that is still being read
  float sums_[head / 2] = {};
  float more_[Arithmetic::split ? Slice / 2 : greatest((Slice - head) / 2, 1)] = {};  // cross terms, or further columns
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
