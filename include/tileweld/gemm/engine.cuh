// The GEMM's kernels, loaded for one device, and the launch of a plan.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gemm/kernels/sm80.cuh>
#include <tileweld/gemm/kernels/sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

template <major Major, class In>
status map_operand(CUtensorMap& map, const device_facts& device, const view<const In, 3>& operand, bool round_to_tf32) {
  using boxes = operand_boxes<In, Major>;
  return make_tensor_map(map, device, as_stored<Major>(operand), {1, boxes::rows, boxes::depth}, line_bytes,
                         round_to_tf32, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

/// c[p, i, j] = epilogue(sum over k of a[p, i, k] b[p, j, k]). It checks no argument and needs no workspace.
///
/// On Hopper it overlaps the end of the previous kernel, and lets the next one start at once: a kernel that is
/// overlapped with it must wait as usual. Its kernels are compiled only where `load` is called. `math::packed` has
/// no portable one, so its caller must know that the plan is Hopper's.
template <class In, class Out, class Epilogue = identity, class Layout = k_major, math Math = math::native,
          class Widths = all_widths>
class engine {
  using form = traits<In, Out, Epilogue, Layout, Math>;

 public:
  status load(const device_facts& device) {
    device_ = device;
    if constexpr (!form::packed) {
      portable_ = {gemm_sm80<form>,
                   {portable_threads, portable_ring_size * sizeof(portable_stage<form>), launch_mode::overlapped}};
    }
    TILEWELD_TRY(portable_.load(device));
    TILEWELD_TRY(load_hopper<64>());
    TILEWELD_TRY(load_hopper<128>());
    return load_hopper<256>();
  }

  plan plan_for(const arguments<In, Out>& args) const { return choose_plan<form, Widths>(args, device_); }

  status run(const arguments<In, Out>& args, const Epilogue& epilogue, cudaStream_t stream) const {
    return args.c.size() == 0 ? status() : run(args, plan_for(args), epilogue, stream);
  }

  /// With a plan that suits the arguments: `plan_for`'s own, or that with another tile or pairing.
  status run(const arguments<In, Out>& args, const plan& chosen, const Epilogue& epilogue, cudaStream_t stream) const {
    const schedule order(args.c.extent(0), args.c.extent(1), args.c.extent(2), chosen);
    if constexpr (form::has_hopper_kernel) {
      if (chosen.hopper) return run_hopper(args, chosen, order, epilogue, stream);
    }
    return portable_.launch(least<index_t>(order.units, (std::numeric_limits<int>::max)()), stream, args, order,
                            epilogue);
  }

 private:
  static constexpr int kernel_index(int width) { return width / 128; }

  template <int Width>
  status load_hopper() {
    if constexpr (form::has_hopper_kernel && Widths::has(Width, form::split)) {
      if (!device_.hopper) return {};
      constexpr int bytes = sizeof(hopper_storage<form, Width>);
      static_assert(bytes <= hopper_shared_bytes);
      auto& paired = hopper_[kernel_index(Width)];
      paired = {gemm_sm90<form, Width>, {hopper_threads, bytes, launch_mode::overlapped, 2}};
      TILEWELD_TRY(paired.load(device_));
      // Every width takes a whole multiprocessor, so one count serves all.
      const result<int> blocks = paired.resident_blocks(device_);
      TILEWELD_TRY(blocks);
      pairs_ = greatest(*blocks / 2, 1);
    }
    return {};
  }

  status run_hopper(const arguments<In, Out>& args, const plan& chosen, const schedule& order, const Epilogue& epilogue,
                    cudaStream_t stream) const {
    hopper_params<form> params{{},
                               {},
                               {},
                               order,
                               static_cast<int>(args.c.extent(1)),
                               static_cast<int>(args.c.extent(2)),
                               static_cast<int>(count_stages(args.a)),
                               args.a.stride(0) != 0,
                               args.b.stride(0) != 0,
                               epilogue};
    constexpr bool rounds = std::is_same_v<In, float> && !form::split;
    TILEWELD_TRY(map_operand<Layout::a>(params.a, device_, args.a, rounds));
    TILEWELD_TRY(map_operand<Layout::b>(params.b, device_, args.b, rounds));
    using box = typename piece_writer<Out, form::turned>::layout;
    TILEWELD_TRY(make_tensor_map(params.c, device_, form::stored_result(args), {1, box::rows, box::columns},
                                 box::swizzle_bytes));
    const index_t clusters = least<index_t>(order.units, chosen.paired ? pairs_ : device_.multiprocessors);
    return hopper_[kernel_index(chosen.tile_n)]
        .in_clusters_of(chosen.cluster())
        .launch(clusters * chosen.cluster(), stream, params);
  }

  device_facts device_;
  kernel<void (*)(arguments<In, Out>, schedule, Epilogue)> portable_;
  kernel<void (*)(hopper_params<form>)> hopper_[3];  // 64, 128 and 256 columns
  int pairs_ = 0;                                    // of blocks, resident at once
};

/// The arithmetic that keeps all of T's accuracy.
template <class T>
inline constexpr math exact_math = std::is_same_v<T, float> ? math::split : math::native;

/// A GEMM of T in the arithmetic that a `precision` asks for. Without `Reduces`, float compiles only the exact one.
template <class T, class Epilogue = identity, class Layout = k_major, class Widths = all_widths, bool Reduces = true>
class by_precision {
 public:
  status load(precision mode, const device_facts& device) {
    is_exact_ = mode == precision::fp32;
    return is_exact_ ? exact_.load(device) : reduced_.load(device);
  }

  plan plan_for(const arguments<T, T>& args) const {
    return is_exact_ ? exact_.plan_for(args) : reduced_.plan_for(args);
  }

  status run(const arguments<T, T>& args, const Epilogue& epilogue, cudaStream_t stream) const {
    return is_exact_ ? exact_.run(args, epilogue, stream) : reduced_.run(args, epilogue, stream);
  }

 private:
  engine<T, T, Epilogue, Layout, exact_math<T>, Widths> exact_;
  engine<T, T, Epilogue, Layout, Reduces ? math::native : exact_math<T>, Widths> reduced_;
  bool is_exact_ = false;
};

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
