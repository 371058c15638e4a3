// The launcher of the shared matrix product.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/product/kernel_sm80.cuh>
#include <tileweld/product/kernel_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// c[p, i, j] = epilogue(sum over k of a[p, i, k] b[p, j, k]). It checks no argument and needs no workspace.
///
/// On Hopper it overlaps the end of the previous kernel, and lets the next one start at once: a kernel launched after
/// it with `overlap_previous` must wait as usual.
template <class In, class Out, class Epilogue = keep_sum, class Layout = product_layout<major::k, major::k>,
          product_math Math = product_math::native, class Widths = all_product_widths>
class product {
  using traits = product_traits<In, Out, Epilogue, Layout, Math>;
  using hopper_params = products::hopper_params<traits>;

 public:
  using args_type = product_args<In, Out>;

  static result<product> create(const device_facts& device) {
    product made;
    made.device_ = device;
    made.portable_ = products::product_sm80<traits>;
    TILEWELD_TRY(prepare_kernel(made.portable_, device));
    if constexpr (traits::has_hopper_kernel) {
      TILEWELD_TRY(made.template prepare_hopper<64>());
      TILEWELD_TRY(made.template prepare_hopper<128>());
      TILEWELD_TRY(made.template prepare_hopper<256>());
    }
    return made;
  }

  product_plan plan(const args_type& args) const { return products::choose_plan<traits, Widths>(args, device_); }

  status run(const args_type& args, const Epilogue& epilogue, cudaStream_t stream) const {
    return args.c.size() == 0 ? status() : run(args, plan(args), epilogue, stream);
  }

  /// With a plan that suits the arguments: `plan`'s own, or that with another tile or pairing.
  status run(const args_type& args, const product_plan& chosen, const Epilogue& epilogue, cudaStream_t stream) const {
    const products::schedule order(args.c.extent(0), args.c.extent(1), args.c.extent(2), chosen, args.backwards);
    if constexpr (traits::has_hopper_kernel) {
      if (chosen.hopper) return run_hopper(args, chosen, order, epilogue, stream);
    }
    launch_shape shape{dim3(static_cast<unsigned>(least<index_t>(order.units, (std::numeric_limits<int>::max)()))),
                       products::portable_threads,
                       products::portable_ring_size<traits> * sizeof(products::portable_stage<traits>)};
    shape.overlap_previous = device_.hopper;
    return launch(portable_, shape, device_, stream, args, order, epilogue);
  }

 private:
  struct hopper_kernel {
    void (*function)(hopper_params) = nullptr;
    int shared_bytes = 0;
  };

  static constexpr int kernel_index(int width) { return width / 128; }

  template <int Width>
  status prepare_hopper() {
    if constexpr (Widths::has(Width, traits::split)) {
      if (!device_.hopper) return {};
      constexpr int bytes = sizeof(products::hopper_storage<traits, Width>);
      static_assert(bytes <= hopper_shared_bytes);
      hopper_kernel& kernel = hopper_[kernel_index(Width)];
      kernel = {products::product_sm90<traits, Width>, bytes};
      TILEWELD_TRY(prepare_kernel(kernel.function, device_));
      // Every width takes a whole multiprocessor, so one count serves all.
      const result<int> blocks = resident_blocks(kernel.function, {{}, products::hopper_threads, bytes, 2}, device_);
      TILEWELD_TRY(blocks);
      pairs_ = greatest(*blocks / 2, 1);
    }
    return {};
  }

  template <major Major>
  status map_operand(CUtensorMap (&maps)[traits::planes], const view<const In, 3>& operand, const In* low) const {
    using boxes = products::operand_boxes<In, Major>;
    for (int plane = 0; plane < traits::planes; ++plane) {
      TILEWELD_TRY(make_tensor_map(maps[plane], device_, as_stored<Major>(operand, plane == 0 ? operand.data() : low),
                                   {1, boxes::rows, boxes::depth}, products::line_bytes,
                                   std::is_same_v<In, float> && !traits::split, CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
    }
    return {};
  }

  status run_hopper(const args_type& args, const product_plan& chosen, const products::schedule& order,
                    const Epilogue& epilogue, cudaStream_t stream) const {
    hopper_params params{{},
                         {},
                         {},
                         order,
                         static_cast<int>(args.c.extent(1)),
                         static_cast<int>(args.c.extent(2)),
                         static_cast<int>(products::count_stages(args.a)),
                         args.a.stride(0) != 0,
                         args.b.stride(0) != 0,
                         epilogue};
    TILEWELD_TRY(map_operand<Layout::a>(params.a, args.a, args.a_low));
    TILEWELD_TRY(map_operand<Layout::b>(params.b, args.b, args.b_low));
    TILEWELD_TRY(make_tensor_map(params.c, device_, args.c,
                                 {1, products::piece_rows, products::piece_writer<Out>::columns},
                                 products::line_bytes));
    const hopper_kernel& kernel = hopper_[kernel_index(chosen.tile_n)];
    const index_t clusters = least<index_t>(order.units, chosen.cluster() == 1 ? device_.multiprocessors : pairs_);
    launch_shape shape{dim3(static_cast<unsigned>(clusters * chosen.cluster())), products::hopper_threads,
                       kernel.shared_bytes, chosen.cluster()};
    shape.overlap_previous = true;
    return launch(kernel.function, shape, device_, stream, params);
  }

  device_facts device_;
  void (*portable_)(args_type, products::schedule, Epilogue) = nullptr;
  hopper_kernel hopper_[3];  // 64, 128 and 256 columns
  int pairs_ = 0;            // of blocks, resident at once
};

}  // namespace detail
TILEWELD_END_NAMESPACE
