// The triangle update's packed weights, and the launches that make up a call.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/gemm/engine.cuh>
#include <tileweld/triangle/launchers/stages.cuh>
#include <tileweld/triangle/pack.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Native stages multiply `operand` once, and leave a, b and t in 16 bits. The others leave them in `sum_t`.
enum class arithmetic { native, split, plain };

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const triangle_options& options, cudaStream_t /*stream*/) {
    packed_.width = problem.width;
    packed_.epsilon = static_cast<real>(options.epsilon);
    packed_.channel_share = 1 / static_cast<real>(problem.width.channels);
    packed_.gate_reads_raw = options.gate_reads_raw;
    if constexpr (std::is_same_v<T, double>) {
      static_assert(automatic, "double has no tensor-core tiles to fix");
      return load_for<arithmetic::plain>();
    } else {
      const bool split = std::is_same_v<T, float> && options.precision == precision::fp32;
      if constexpr (automatic) {
        if (!fits(problem.width, narrow_positions(false, split), split, device)) return load_for<arithmetic::plain>();
      }
      if constexpr (std::is_same_v<T, float>) {
        if (split) return load_for<arithmetic::split>();
      }
      return load_for<arithmetic::native>();
    }
  }

  void carve(arena& places) { packed_.carve(places, packer_.weight_bytes()); }
  status pack(const triangle_weights& weights, cudaStream_t stream) { return packer_.pack(weights, packed_, stream); }

  result<std::size_t> workspace_bytes(const triangle_args<T>& args) const {
    const result<schedule> plan = plan_for(args);
    TILEWELD_TRY(plan);
    return workspace_size(*plan, format_);
  }

  status run(const triangle_args<T>& args, void* workspace, cudaStream_t stream) const {
    const result<schedule> plan = plan_for(args);
    TILEWELD_TRY(plan);
    arena places(workspace);
    const auto planes = workspace_planes::carve(places, *plan, format_);
    for (index_t entry = 0; entry < args.z.extent(0); entry += plan->entries) {
      const index_t entries = least(plan->entries, args.z.extent(0) - entry);
      TILEWELD_TRY(
          run_pass(each_tensor(args, [&](auto all) { return all.slice(0, entry, entries); }), *plan, planes, stream));
    }
    return {};
  }

  result<description> describe(const triangle_args<T>& args) const {
    const result<schedule> plan = plan_for(args);
    TILEWELD_TRY(plan);
    const bool plain = math_ == arithmetic::plain;
    const bool hopper = device.hopper && !plain && stages_.have_hopper_tiles();
    const index_t count = plan->group_planes(format_.hidden);
    const gemm::plan contraction =
        math_ == arithmetic::native
            ? narrow_gemm_.plan_for(gemm_arguments<narrow>(*plan, plan->strip_rows, {}, 0, count))
            : wide_gemm_.plan_for(gemm_arguments<real>(*plan, plan->strip_rows, {}, 0, count));
    description account{hopper ? path::hopper : path::portable,
                        plain    ? "plain"
                        : hopper ? "wgmma"
                                 : "mma",
                        device.why_portable};
    account.kernel +=
        (math_ == arithmetic::split ? " split stages: " : " stages: ") + stages_.text(args) + "; " + contraction.text();
    if (plan->groups > 1) account.kernel += ", in " + std::to_string(plan->groups) + " groups";
    if (plan->has_strips()) account.kernel += "; strips of " + std::to_string(plan->strip_rows) + " rows";
    if (plain) {
      account.note = std::is_same_v<T, double> ? "double has only the plain kernels"
                                               : "C + H is too wide for a tensor-core tile in shared memory";
    } else if (device.hopper && !hopper) {
      account.note = "C + H is too wide for wgmma's tile in shared memory";
    }
    return account;
  }

  result<schedule> plan_for(const triangle_args<T>& args) const {
    const auto length = static_cast<int>(args.z.extent(1));
    const result<schedule> plan = choose_schedule(args.z.extent(0), length, format_, args.workspace_limit);
    TILEWELD_TRY(plan);
    // The resident kernels work on whole lines anyway; the others would work through the padding.
    return with_rows_on_lines(*plan, length / (stages_.has_resident_kernels() ? 6 : 24), format_, args.workspace_limit);
  }

  /// For a backward pass, which reads t from the workspace.
  void leave_t_plain() { packed_.tapers_t = false; }

  const plane_format& format() const { return format_; }
  arithmetic math() const { return math_; }
  const packed_weights<sum_t<T>>& packed() const { return packed_; }

 private:
  using real = sum_t<T>;
  using narrow = narrow_plane<T>;
  static constexpr bool automatic = std::is_same_v<Tiles, automatic_tiles>;
  /// Every type of plane but __half has float's range, and needs no scale.
  static constexpr bool scales_narrow = std::is_same_v<narrow, __half>;
  using narrow_epilogue = std::conditional_t<scales_narrow, scale_by_rows, store_tapered>;

  template <arithmetic Math>
  status load_for() {
    constexpr bool scaled = Math == arithmetic::native && scales_narrow;
    using weight = std::conditional_t<Math == arithmetic::plain, real, operand>;
    math_ = Math;
    format_ = {problem.width.hidden, Math == arithmetic::native ? sizeof(narrow) : sizeof(real), scaled};
    TILEWELD_TRY(packer_.template load<weight, scaled>(Math == arithmetic::split ? 2 : 1, device));
    if constexpr (scaled) level_ = {level_rows<narrow>, {level_threads, 0, launch_mode::overlapped}};
    TILEWELD_TRY(level_.load(device));
    if constexpr (Math == arithmetic::native) {
      TILEWELD_TRY(narrow_gemm_.load(device));
    } else {
      TILEWELD_TRY(wide_gemm_.load(device));
    }
    if constexpr (Math == arithmetic::plain) {
      return stages_.load_plain(problem.width, device);
    } else {
      return stages_.template load<Tiles, Math == arithmetic::split>(problem.width, device);
    }
  }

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
    const bool incoming = problem.direction == triangle_direction::incoming;
    const triangle_args<T> oriented =
        incoming ? each_tensor(args, [](auto all) { return all.transposed(1, 2); }) : args;
    if (!plan.has_strips()) {
      TILEWELD_TRY(run_first(oriented, plan, planes.streamed, planes.held, stream));
      TILEWELD_TRY(run_gemm(plan, args, planes, stream));
      return run_last(args, plan, planes, stream);
    }
    // Incoming strips are columns of z, so they must be columns of the output too: b is streamed, and t transposed.
    const auto project_side = [&](const triangle_args<T>& part, bool is_a, const side_planes& to) {
      return run_first(part, plan, is_a ? to : side_planes(), is_a ? side_planes() : to, stream);
    };
    TILEWELD_TRY(project_side(oriented, incoming, planes.held));
    for (int row = 0; row < plan.length; row += plan.strip_rows) {
      const int rows = least(plan.strip_rows, plan.length - row);
      const triangle_args<T> strip = each_tensor(oriented, [&](auto all) { return all.slice(1, row, rows); });
      TILEWELD_TRY(project_side(strip, !incoming, planes.streamed));
      TILEWELD_TRY(run_gemm(plan, strip, planes, stream));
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

  status run_first(const triangle_args<T>& part, const schedule& plan, const side_planes& a, const side_planes& b,
                   cudaStream_t stream) const {
    const plane_shape shape = shape_of(part, plan);
    TILEWELD_TRY(stages_.run(part, first_params<T>{packed_, part.z, part.mask, shape, {a, b}, in_vectors(part.z)},
                             device, stream));
    if constexpr (!std::is_same_v<T, double>) {
      if (level_)
        return level_.launch({shape.rows, part.z.extent(0), 2}, stream,
                             {{a, b}, shape, format_.hidden, packed_.side_unit});
    }
    return {};
  }

  /// For `count` planes from `first` on.
  template <class Plane>
  static gemm::arguments<Plane, Plane> gemm_arguments(const schedule& plan, int rows, const workspace_planes& planes,
                                                      index_t first, index_t count) {
    const auto planes_of = [&](void* data, int height) {
      const view all(static_cast<Plane*>(data), {first + count, index_t{height}, index_t{plan.length}},
                     {plan.plane(height).stride(), index_t{plan.pitch}, index_t{1}});
      return all.slice(0, first, count);
    };
    return {planes_of(planes.streamed.data, rows), planes_of(planes.held.data, plan.length),
            planes_of(planes.contracted, rows)};
  }

  status run_gemm(const schedule& plan, const triangle_args<T>& part, const workspace_planes& planes,
                  cudaStream_t stream) const {
    const int rows = shape_of(part, plan).rows;
    const index_t all = part.z.extent(0) * format_.hidden;
    for (index_t first = 0, count = 0; first < all; first += count) {
      count = least(plan.group_planes(format_.hidden), all - first);
      narrow_epilogue epilogue;
      if constexpr (scales_narrow) {
        epilogue = {{},
                    {planes.streamed.row_factors, planes.held.row_factors, rows, plan.length},
                    static_cast<int>(first),
                    format_.hidden};
      } else {
        epilogue.is_fine = packed_.tapers_t;
      }
      TILEWELD_TRY(math_ == arithmetic::native
                       ? narrow_gemm_.run(gemm_arguments<narrow>(plan, rows, planes, first, count), epilogue, stream)
                       : wide_gemm_.run(gemm_arguments<real>(plan, rows, planes, first, count), {}, stream));
    }
    return {};
  }

  status run_last(const triangle_args<T>& part, const schedule& plan, const workspace_planes& planes,
                  cudaStream_t stream) const {
    const plane_shape shape = shape_of(part, plan);
    const outer_factors units{planes.streamed.row_units, planes.held.row_units, shape.rows, shape.columns};
    const bool in_pairs = has_vectors(part.out, 2) && has_vectors(part.residual, 2);
    const last_params<T> params{packed_,           part.z, part.residual,      part.out, shape,
                                planes.contracted, units,  in_vectors(part.z), in_pairs};
    return stages_.run(part, params, device, stream);
  }

  arithmetic math_ = arithmetic::native;
  plane_format format_;
  packed_weights<real> packed_;
  packer<real> packer_;
  stage_launcher<T> stages_;
  kernel<void (*)(level_params)> level_;
  gemm::engine<narrow, narrow, narrow_epilogue> narrow_gemm_;
  gemm::engine<real, real, gemm::identity, gemm::k_major, gemm::exact_math<real>> wide_gemm_;
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
