// What an operator holds, and the launches that make up a call.
#pragma once

#include <tileweld/product/product.cuh>
#include <tileweld/triangle/kernels_plain.cuh>
#include <tileweld/triangle/pack.cuh>
#include <tileweld/triangle/resident.cuh>

#include <memory>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

enum class arithmetic { native, split, plain };

/// The types of the weights and of a, b and t, and the product between those. Every plane but one of __half has float's
/// range, and needs no scale.
template <class T, arithmetic Math>
struct arithmetic_traits {
  using weight = std::conditional_t<Math == arithmetic::plain, sum_t<T>, operand_t<T>>;
  using plane = std::conditional_t<Math == arithmetic::native, operand_t<T>, sum_t<T>>;
  static constexpr int weight_parts = Math == arithmetic::split ? 2 : 1;
  static constexpr bool scaled = std::is_same_v<plane, __half>;
  static constexpr product_math math = std::is_same_v<plane, float> ? product_math::split : product_math::native;
  using epilogue = std::conditional_t<scaled, scale_by_rows, keep_sum>;
  using contraction = product<plane, plane, epilogue, product_layout<major::k, major::k>, math>;
};

template <class Params>
struct stage_kernel {
  void (*function)(Params) = nullptr;
  stage_tile tile;
};

template <class T>
struct stage_kernels {
  stage_kernel<first_params<T>> first;
  stage_kernel<last_params<T>> last;
  resident_stages<T> resident;  // preferred, for the calls that they take
};

/// The part of an operator that does not depend on its arithmetic.
template <class T>
class engine {
 public:
  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;
  virtual ~engine() = default;

  virtual status pack_weights(const triangle_weights& weights, cudaStream_t stream) = 0;
  /// For checked arguments that are not empty.
  virtual status run(const triangle_args<T>& args, const schedule& plan, void* workspace,
                     cudaStream_t stream) const = 0;
  virtual description describe(const triangle_args<T>& args, const schedule& plan) const = 0;

  result<schedule> plan_for(const triangle_args<T>& args) const {
    const auto length = static_cast<int>(args.z.extent(1));
    const result<schedule> plan = choose_schedule(args.z.extent(0), length, format, args.workspace_limit);
    TILEWELD_TRY(plan);
    // The resident kernels work on whole lines anyway; the others would work through the padding.
    return with_rows_on_lines(*plan, length / (has_resident_kernels ? 6 : 24), format, args.workspace_limit);
  }

  std::size_t workspace_bytes(const schedule& plan) const { return workspace_size(plan, format); }

  device_facts device;
  packed_weights<sum_t<T>> packed;
  buffer memory;
  arithmetic math = arithmetic::native;
  bool has_resident_kernels = false;
  plane_format format;

 protected:
  engine() = default;
};

template <class T, arithmetic Math>
class engine_for final : public engine<T> {
  using traits = arithmetic_traits<T, Math>;
  using plane = typename traits::plane;
  using contraction = typename traits::contraction;

 public:
  engine_for(const stage_kernels<T>& kernels, const contraction& product, triangle_direction direction)
      : kernels_(kernels), product_(product), incoming_(direction == triangle_direction::incoming) {}

  static result<std::unique_ptr<engine<T>>> create(widths width, const stage_kernels<T>& kernels,
                                                   const triangle_options& options, const device_facts& device,
                                                   cudaStream_t stream) {
    TILEWELD_TRY(prepare_kernel(kernels.first.function, device));
    TILEWELD_TRY(prepare_kernel(kernels.last.function, device));
    if constexpr (traits::scaled) TILEWELD_TRY(prepare_kernel(level_rows<plane>, device));
    const result<contraction> product = contraction::create(device);
    TILEWELD_TRY(product);
    std::unique_ptr<engine<T>> made = std::make_unique<engine_for>(kernels, *product, options.direction);
    made->device = device;
    made->math = Math;
    made->has_resident_kernels = kernels.resident.exist();
    made->format = {width.hidden, sizeof(plane), traits::scaled};
    made->packed.width = width;
    made->packed.epsilon = static_cast<sum_t<T>>(options.epsilon);
    made->packed.channel_share = 1 / static_cast<sum_t<T>>(width.channels);
    made->packed.gate_reads_raw = options.gate_reads_raw;

    constexpr int weight_bytes = traits::weight_parts * sizeof(typename traits::weight);
    arena counter;
    made->packed.carve(counter, weight_bytes);
    result<buffer> allocation = buffer::allocate(counter.bytes(), options.allocator, stream);
    TILEWELD_TRY(allocation);
    made->memory = *std::move(allocation);
    arena carver(made->memory.data());
    made->packed.carve(carver, weight_bytes);
    return made;
  }

  status pack_weights(const triangle_weights& weights, cudaStream_t stream) override {
    return pack<typename traits::weight, traits::scaled>(weights, this->packed, traits::weight_parts, this->device,
                                                         stream);
  }

  status run(const triangle_args<T>& args, const schedule& plan, void* workspace, cudaStream_t stream) const override {
    arena carver(workspace);
    const auto planes = workspace_planes::carve(carver, plan, this->format);
    for (index_t entry = 0; entry < args.z.extent(0); entry += plan.entries) {
      const index_t entries = least(plan.entries, args.z.extent(0) - entry);
      TILEWELD_TRY(
          run_pass(each_tensor(args, [&](auto all) { return all.slice(0, entry, entries); }), plan, planes, stream));
    }
    return {};
  }

  description describe(const triangle_args<T>& args, const schedule& plan) const override {
    const auto tile_text = [&](stage which, const stage_tile& tile) {
      if (kernels_.resident.takes(which, args)) return kernels_.resident.text();
      return std::to_string(tile.positions) + " positions x " + std::to_string(tile.warpgroups * warpgroup_size) +
             " threads";
    };
    const bool hopper = this->device.hopper && Math != arithmetic::plain;
    description told;
    told.path = hopper ? path::hopper : path::portable;
    told.kernel = Math == arithmetic::plain ? "plain" : hopper ? "wgmma" : "mma";
    told.kernel += Math == arithmetic::split ? " split stages: " : " stages: ";
    told.kernel +=
        tile_text(stage::first, kernels_.first.tile) + ", " + tile_text(stage::last, kernels_.last.tile) + "; ";
    told.kernel +=
        product_.plan(product_arguments(plan, plan.strip_rows, {}, 0, plan.group_planes(this->packed.width.hidden)))
            .text();
    if (plan.groups > 1) told.kernel += ", in " + std::to_string(plan.groups) + " groups";
    if (plan.has_strips()) told.kernel += "; strips of " + std::to_string(plan.strip_rows) + " rows";
    told.note = Math != arithmetic::plain   ? this->device.why_portable
                : std::is_same_v<T, double> ? "double has only the plain kernels"
                                            : "C + H is too wide for a tensor-core tile in shared memory";
    return told;
  }

 private:
  template <class Reshape>
  static triangle_args<T> each_tensor(triangle_args<T> args, const Reshape& reshape) {
    args.z = reshape(args.z);
    args.out = reshape(args.out);
    if (args.mask.present()) args.mask = reshape(args.mask);
    if (args.residual.present()) args.residual = reshape(args.residual);
    return args;
  }

  status run_pass(const triangle_args<T>& args, const schedule& plan, const workspace_planes& planes,
                  cudaStream_t stream) const {
    const triangle_args<T> oriented =
        incoming_ ? each_tensor(args, [](auto all) { return all.transposed(1, 2); }) : args;
    if (!plan.has_strips()) {
      TILEWELD_TRY(run_first(oriented, plan, planes.streamed, planes.held, stream));
      TILEWELD_TRY(run_product(plan, args, planes, stream));
      return run_last(args, plan, planes, stream);
    }
    // Incoming strips are columns of z, so they must be columns of the output too: b is streamed, and t transposed.
    const auto project_side = [&](const triangle_args<T>& part, bool is_a, const side_planes& to) {
      return run_first(part, plan, is_a ? to : side_planes(), is_a ? side_planes() : to, stream);
    };
    TILEWELD_TRY(project_side(oriented, incoming_, planes.held));
    for (int row = 0; row < plan.length; row += plan.strip_rows) {
      const int rows = least(plan.strip_rows, plan.length - row);
      const triangle_args<T> strip = each_tensor(oriented, [&](auto all) { return all.slice(1, row, rows); });
      TILEWELD_TRY(project_side(strip, !incoming_, planes.streamed));
      TILEWELD_TRY(run_product(plan, strip, planes, stream));
      TILEWELD_TRY(run_last(strip, plan, planes, stream));
    }
    return {};
  }

  static plane_shape shape_of(const triangle_args<T>& part, const schedule& plan) {
    return plan.plane(static_cast<int>(part.z.extent(1)));
  }

  static bool in_vectors(const view<const T, 4>& z) {
    return z.extent(3) <= max_vector_width && has_vectors(z, tile::vector_length<T>);
  }

  template <class Params>
  status launch_stage(const stage_kernel<Params>& kernel, bool resident, const Params& params,
                      cudaStream_t stream) const {
    if constexpr (Math == arithmetic::native) {
      const result<bool> takes = resident ? kernels_.resident.fit(stream, this->device) : false;
      TILEWELD_TRY(takes);
      if (*takes) return kernels_.resident.run(params, this->device, stream);
    }
    const dim3 grid(static_cast<unsigned>(ceil_div(params.shape.positions(), kernel.tile.positions)),
                    static_cast<unsigned>(params.z.extent(0)));
    launch_shape shape{grid, kernel.tile.warpgroups * warpgroup_size, kernel.tile.shared_bytes};
    shape.overlap_previous = this->device.hopper && Math != arithmetic::plain;
    return launch(kernel.function, shape, this->device, stream, params);
  }

  status run_first(const triangle_args<T>& part, const schedule& plan, const side_planes& a, const side_planes& b,
                   cudaStream_t stream) const {
    const plane_shape shape = shape_of(part, plan);
    TILEWELD_TRY(launch_stage(kernels_.first, kernels_.resident.takes(stage::first, part),
                              {this->packed, part.z, part.mask, shape, {a, b}, in_vectors(part.z)}, stream));
    if constexpr (traits::scaled) {
      const level_params params{{a, b}, shape, this->format.hidden, this->packed.side_unit};
      TILEWELD_TRY(run_levelling<plane>(params, part.z.extent(0), this->device, stream));
    }
    return {};
  }

  /// For `count` planes from `first` on.
  typename contraction::args_type product_arguments(const schedule& plan, int rows, const workspace_planes& planes,
                                                    index_t first, index_t count) const {
    const auto planes_of = [&](void* data, int height) {
      const view all(static_cast<plane*>(data), {first + count, index_t{height}, index_t{plan.length}},
                     {plan.plane(height).stride(), index_t{plan.pitch}, index_t{1}});
      return all.slice(0, first, count);
    };
    return {planes_of(planes.streamed.data, rows), planes_of(planes.held.data, plan.length),
            planes_of(planes.contracted, rows)};
  }

  status run_product(const schedule& plan, const triangle_args<T>& part, const workspace_planes& planes,
                     cudaStream_t stream) const {
    const int hidden = this->packed.width.hidden;
    const int rows = shape_of(part, plan).rows;
    const index_t count = part.z.extent(0) * hidden;
    const index_t group = plan.group_planes(hidden);
    for (index_t first = 0; first < count; first += group) {
      typename traits::epilogue epilogue;
      if constexpr (traits::scaled) {
        epilogue = {{},
                    {planes.streamed.row_factors, planes.held.row_factors, rows, plan.length},
                    static_cast<int>(first),
                    hidden};
      }
      TILEWELD_TRY(
          product_.run(product_arguments(plan, rows, planes, first, least(group, count - first)), epilogue, stream));
    }
    return {};
  }

  status run_last(const triangle_args<T>& part, const schedule& plan, const workspace_planes& planes,
                  cudaStream_t stream) const {
    const plane_shape shape = shape_of(part, plan);
    const outer_factors units{planes.streamed.row_units, planes.held.row_units, shape.rows, shape.columns};
    const bool in_pairs = has_vectors(part.out, 2) && has_vectors(part.residual, 2);
    return launch_stage(
        kernels_.last, kernels_.resident.takes(stage::last, part),
        {this->packed, part.z, part.residual, part.out, shape, planes.contracted, units, in_vectors(part.z), in_pairs},
        stream);
  }

  stage_kernels<T> kernels_;
  contraction product_;
  bool incoming_;
};

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
