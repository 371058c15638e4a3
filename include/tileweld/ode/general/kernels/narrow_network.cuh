// A warp's 16 rows through a narrow network, on Hopper. They are wgmma's rows, so a layer's sums lie in the lanes that
// need them as the next operand, and four lanes hold all that a norm adds up. No barrier lies between the layers.
//
//     lane 4 g + t    rows 2 g and 2 g + 1, which for a divergence are a sample and its tangent;
//                     of each chunk of 16 features, 4 t to 4 t + 3
//
// A warp runs nearly alone on its scheduler. So the stretches between two branches are long, which lets arithmetic hide
// loads and special functions.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/general/kernels/narrow_program.cuh>
#include <tileweld/ode/kernels/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

template <int Width, bool HasTangents>
class narrow_network {
  static constexpr int chunks = Width / slab_depth;
  static constexpr int chunk_sums = 8;
  static constexpr int group_warps = warpgroup_size / warp_size;
  static constexpr int group_barriers = solver_barrier + 1;
  static constexpr int turn_barriers = group_barriers + 2;
  using operands = std::uint32_t[chunks][2][4];  // by plane
  using sums_t = float[Width / 2];
  using run_t = float[4];
  using row_floats = float[2];
  using split_floats = arithmetic<float, precision::fp32>;

  /// A product's inputs, and what brings each row into the range of __half.
  struct scaled_rows {
    sums_t values;
    float2 scales;
  };

 public:
  using real = float;
  static constexpr int sample_lanes = HasTangents ? 4 : 2;

  TILEWELD_DEVICE narrow_network(const narrow_program& program, const layout& memory, slab_ring<Width>& ring)
      : program_(program), memory_(memory), ring_(ring) {}

  TILEWELD_DEVICE static constexpr bool has_tangents() { return HasTangents; }

  /// Makes a row's `width` values the input of the first layer, or of the time biases.
  TILEWELD_DEVICE void enter(int row, int width, bool is_time) const {
    const auto for_each_run = [&](const auto& body) {
#pragma unroll 1
      for (int chunk = 0; chunk * slab_depth < width; ++chunk) {
#pragma unroll
        for (int turn = 0; turn < row_lanes; turn += sample_lanes) {
          const int run = chunk * row_lanes + turn + static_cast<int>(threadIdx.x % sample_lanes);
          run_t x;
          tile::load_vector(x, row_values<float>(memory_, row) + 4 * run);
          body(run, x);
        }
      }
    };
    __syncwarp();
    float amax = 0;
    for_each_run([&](int run, run_t& x) {
      if (!is_time) {
        run_t factors;
        tile::load_vector(factors, program_.input_factors + 4 * run);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] *= factors[i];
        tile::store_vector(input(row, run), x);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) amax = fmaxf(amax, fabsf(x[i]));
    });
    const float scale = scale_for<float>(tile::max_over_lanes<sample_lanes>(amax));
    if (threadIdx.x % sample_lanes == 0) row_unscales<float>(memory_, is_time)[row] = inverse_of(scale);
    if (is_time) {
      const int slab_row = row / narrow_warp_rows * narrow_warp_rows + row % 2 * 8 + row % narrow_warp_rows / 2;
      for_each_run([&](int run, const run_t& x) {
        const uint4 encoded = encode(x, scale);
        const std::uint32_t words[] = {encoded.x, encoded.y, encoded.z, encoded.w};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          *shared<std::uint32_t>(memory_.time_operand + slab_word_offset(narrow_rows, slab_row, run, i)) = words[i];
      });
      arch::fence_async_shared();
    }
    __syncwarp();
  }

  /// By both warpgroups. It leaves the outputs in the rows' values.
  TILEWELD_DEVICE void run(int live, int evaluation) {
    const int rows = HasTangents ? 2 * live : live;
    const int group = warp_ / group_warps;
    if (group * warpgroup_samples >= rows) return pass_over();

    if (program_.has_time_biases) arch::sync_threads(group_barriers + group, warpgroup_size);  // for their operand
    const bool has_rows = warp_ * narrow_warp_rows < rows;
    // Left alone, the warpgroups would both multiply, and then both activate. So they take turns.
    const bool is_paired = rows > warpgroup_samples;
    scaled_rows inputs{};
#pragma unroll 1
    for (int index = first_pass_; index < program_.count; ++index) {
      const narrow_pass& pass = program_.passes[index];
      if (has_rows && pass.reads_inputs) fetch_inputs(inputs, pass.linear.chunks);
      if (is_paired && group + index > first_pass_) arch::sync_threads(turn_barriers + group, threads);
      sums_t sums;
      multiply(sums, inputs, pass.linear.chunks, [&] {
        if (is_paired) arch::arrive_threads(turn_barriers + 1 - group, threads);
      });
      row_floats unscales = {inverse_of(inputs.scales.x), inverse_of(inputs.scales.y)};
      const bool finishes = has_rows && pass.factors != nullptr;
      const float* feature_unscales = pass.linear.unscales;
      const float* biases = pass.linear.biases;
      if (has_rows && pass.part_unscales != nullptr) {
        const bool is_first = index == first_pass_ + 1;
        if (first_pass_ > 0) biases = program_.terms.row(evaluation, program_.terms.layers - 1, Width);
        if (is_first && finishes) {
          feature_unscales = pass.part_unscales;
        } else {
          add_part(sums, unscales, pass, is_first);
        }
      }
      if (finishes) {
        // They come from L2, so they are asked for before the activations.
        float time_biases[Width / 4] = {};
        const bool is_tabled = pass.tabled_time_bias >= 0;
        if (is_tabled) {
          for_each_sum([&](int i, float bias) { time_biases[feature_of(i)] = bias; },
                       program_.terms.row(evaluation, pass.tabled_time_bias, Width));
        }
        activate(sums, unscales, feature_unscales, biases, pass.skips);
        if (is_tabled) {
#pragma unroll
          for (int i = 0; i < Width / 2; ++i) sums[i] = is_tangent(i) ? sums[i] : sums[i] + time_biases[feature_of(i)];
        }
      }
      if (pass.time_bias.chunks > 0) add_time_bias(sums, pass.time_bias, has_rows);
      if (finishes) {
        if (pass.norm != nullptr) normalise(sums, pass);
        if (pass.keeps) keep(sums);
        for_each_sum([&](int i, float factor) { inputs.values[i] = sums[i] * factor; }, pass.factors);
        inputs.scales = scales_for(__bfloat1622float2(amaxes_over_lanes<1, row_lanes>(lane_amaxes(inputs.values))));
      } else {
#pragma unroll
        for (int i = 0; i < Width / 2; ++i) inputs.values[i] = sums[i];  // which frees the registers of the old ones
        arch::pin(inputs.values);
      }
    }
    write_outputs(inputs, has_rows);
    if (is_paired && group == 0) arch::sync_threads(turn_barriers, threads);
    __syncwarp();
  }

 private:
  /// The sum that holds feature `i` of the lane's run.
  TILEWELD_DEVICE static constexpr int place(int chunk, int row, int i) {
    return chunk * chunk_sums + i / 2 * 4 + row * 2 + i % 2;
  }

  TILEWELD_DEVICE static constexpr int row_of(int sum) { return sum / 2 % 2; }
  TILEWELD_DEVICE static constexpr int feature_of(int sum) { return sum / 4 * 2 + sum % 2; }  // among the lane's
  TILEWELD_DEVICE static constexpr bool is_tangent(int sum) { return HasTangents && row_of(sum) == 1; }
  TILEWELD_DEVICE static int first_row() { return arch::fresh_thread_index() / row_lanes * 2; }
  TILEWELD_DEVICE static int rank() { return static_cast<int>(threadIdx.x % row_lanes); }

  /// Calls `body(i, its feature's entry of each array)` for the first `Count` sums.
  template <int Count = Width / 2, class Body, class... Arrays>
  TILEWELD_DEVICE static void for_each_sum(const Body& body, Arrays... arrays) {
#pragma unroll
    for (int chunk = 0; chunk < Count / chunk_sums; ++chunk) {
      const auto with = [&](auto... runs) {
#pragma unroll
        for (int i = 0; i < chunk_sums; ++i)
          body(chunk * chunk_sums + i, (i < 4 ? (i % 2 == 0 ? runs.x : runs.y) : (i % 2 == 0 ? runs.z : runs.w))...);
      };
      with(arch::add_product(reinterpret_cast<const float4*>(arrays), sizeof(float4), rank())[chunk * row_lanes]...);
    }
  }

  /// Four of the lane's sums, in the place of its warp's values.
  TILEWELD_DEVICE float* kept(int first_sum) const {
    return arch::shared_pointer<float>(kept_) + first_sum * warp_size;
  }

  TILEWELD_DEVICE void keep(const sums_t& sums) const {
#pragma unroll
    for (int i = 0; i < Width / 2; i += 4)
      tile::store_vector(kept(i), {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  /// Gives the kept value of sum `i`, or without `reads`, 0. The sums must come in order.
  TILEWELD_DEVICE float recall(run_t& four, int i, bool reads) const {
    if (i % 4 == 0) {
      four[0] = four[1] = four[2] = four[3] = 0;
      if (reads) tile::load_vector(four, kept(i));
    }
    return four[i % 4];
  }

  /// Of the first layer.
  TILEWELD_DEVICE float* input(int row, int run) const {
    return shared<float>(memory_.operand + run / row_lanes * memory_.chunk_pitch() + row * tile::chunk_bytes) +
           run % row_lanes * 4;
  }

  TILEWELD_DEVICE void fetch_inputs(scaled_rows& to, int depth) const {
    const int first = first_row();
    const float* unscales = row_unscales<float>(memory_, false) + first;
    to.scales = {inverse_of(unscales[0]), inverse_of(unscales[1])};
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (chunk == depth) break;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        run_t x;
        tile::load_vector(x, input(first + row, chunk * row_lanes + rank()));
#pragma unroll
        for (int i = 0; i < 4; ++i) to.values[place(chunk, row, i)] = x[i];
      }
    }
  }

  /// Starts a chunk's three products. The rows' planes are registers or descriptors.
  template <int Count, class Plane>
  TILEWELD_DEVICE static void start(float (&sums)[Count], float (&cross)[Count], const Plane& high, const Plane& low,
                                    std::uint32_t slab, bool accumulate) {
    const std::uint64_t weights = slab_descriptor(slab);
    arch::wgmma_fence();
    arch::wgmma<__half>(cross, low, weights, accumulate);
    arch::wgmma<__half>(sums, high, weights, accumulate);
    arch::wgmma<__half>(cross, high, tile::advance(weights, 2 * Count * slab_row_bytes));
    arch::wgmma_commit();
  }

  /// Later chunks are rounded while the first are multiplied.
  template <class Body>
  TILEWELD_DEVICE void multiply(sums_t& sums, const scaled_rows& inputs, int depth, const Body& once_started) {
    sums_t cross;
    operands a;
    const auto round = [&](int chunk) {
      round_block<split_floats>(a[chunk], inputs.values, chunk, inputs.scales);
      arch::pin(a[chunk]);
    };
    constexpr int ahead = Width < 128 ? chunks / 2 : chunks;  // as the registers allow
#pragma unroll
    for (int chunk = 0; chunk < ahead; ++chunk) round(chunk);
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (chunk > 0 && chunk == depth) break;
      start(sums, cross, a[chunk][0], a[chunk][1], ring_.take(), chunk > 0);
      if (chunk > 0) ring_.template release<1>();
      if (chunk + ahead < chunks) round(chunk + ahead);
    }
    once_started();
    ring_.template release<0>();
    arch::pin(sums), arch::pin(cross);
    add_cross_terms(sums, cross);
  }

  /// A tangent has no bias.
  TILEWELD_DEVICE static float affine(float sum, int i, const row_floats& of_rows, float of_feature, float bias) {
    return fmaf(sum * of_rows[row_of(i)], of_feature, is_tangent(i) ? 0 : bias);
  }

  TILEWELD_DEVICE void add_part(sums_t& sums, row_floats& unscales, const narrow_pass& pass, bool is_first) const {
    run_t before;
    const auto add = [&](int i, float unscale) {
      sums[i] = fmaf(sums[i] * unscales[row_of(i)], unscale, recall(before, i, !is_first));
    };
    for_each_sum(add, pass.part_unscales);
    unscales[0] = unscales[1] = 1;
    if (pass.factors == nullptr) keep(sums);
  }

  /// With the biases before, and the skip after.
  TILEWELD_DEVICE void activate(sums_t& sums, const row_floats& unscales, const float* feature_unscales,
                                const float* biases, bool skips) const {
    constexpr tile::accuracy full = tile::accuracy::full;
    run_t skipped;
    row_floats slopes = {};
    const auto with_biases = [&](const auto& body) {
      for_each_sum(
          [&](int i, float unscale, float bias) { sums[i] = body(affine(sums[i], i, unscales, unscale, bias), i); },
          feature_unscales, biases);
    };
    // The fma is spelt out, since the compiler would fuse only some, and a sample's bits would depend on its row.
    const auto in_one_stretch = [&](auto function, const auto& gate) {
      with_biases([&](float x, int i) {
        if (HasTangents && !is_tangent(i)) slopes[i % 2] = function.slope(x);
        return fmaf(x, is_tangent(i) ? slopes[i % 2] : gate(x), recall(skipped, i, skips));
      });
    };
    if (program_.function.kind == activation_kind::silu)
      return in_one_stretch(plain_activation<activation_kind::silu, full>{},
                            [](float x) { return tile::sigmoid<full>(x); });
    if (program_.function.kind == activation_kind::gelu) {
      if constexpr (HasTangents) {
        return in_one_stretch(plain_activation<activation_kind::gelu, full>{},
                              [](float x) { return tile::normal_cdf(x); });
      } else {
        return with_biases([&](float x, int i) { return gelu<full>(x) + recall(skipped, i, skips); });
      }
    }

    // The rarer functions take a chunk at a time, as in `apply_each`.
    with_biases([](float x, int /*i*/) { return x; });
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      float results[chunk_sums];
      general_choice<full>{program_.function, {}}.visit([&](auto function) {
#pragma unroll
        for (int i = 0; i < chunk_sums; ++i)
          results[i] = is_tangent(i) ? function.slope(sums[i & ~2]) * sums[i] : function(sums[i]);
      });
#pragma unroll
      for (int i = 0; i < Width / 2; ++i)
        sums[i] = i + chunk_sums < Width / 2 ? sums[i + chunk_sums] : results[i % chunk_sums];
    }
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += recall(skipped, i, skips);
  }

  TILEWELD_DEVICE void add_time_bias(sums_t& sums, const narrow_product& product, bool has_rows) {
    sums_t time_sums;
    sums_t cross;
    std::uint64_t rows = slab_descriptor(arch::shared_address(shared<char>(memory_.time_operand)) +
                                         offset_in_slab(warp_ / group_warps * warpgroup_samples, 0));
    const auto start_chunk = [&](bool accumulate) {
      start(time_sums, cross, rows, tile::advance(rows, narrow_rows * slab_row_bytes), ring_.take(), accumulate);
      rows = tile::advance(rows, slab_bytes(narrow_rows));
    };
    start_chunk(false);
    const auto add_bias = [&](int i, float bias) {
      if (!is_tangent(i)) sums[i] += bias;
    };
    if (has_rows) for_each_sum(add_bias, product.biases);
#pragma unroll 1
    for (int chunk = 1; chunk < product.chunks; ++chunk) {
      start_chunk(true);
      ring_.template release<1>();
    }
    ring_.template release<0>();
    arch::pin(time_sums), arch::pin(cross);
    if (!has_rows) return;
    add_cross_terms(time_sums, cross);
    row_floats unscales;
    tile::load_vector(unscales, row_unscales<float>(memory_, true) + first_row());
    const auto add = [&](int i, float unscale) {
      if (!is_tangent(i)) sums[i] = fmaf(time_sums[i] * unscales[row_of(i)], unscale, sums[i]);
    };
    for_each_sum(add, product.unscales);
  }

  TILEWELD_DEVICE void normalise(sums_t& sums, const narrow_pass& pass) const {
    // Of a row, in four chains.
    const auto mean_of = [&](int row, const auto& add_term) {
      run_t totals = {};
#pragma unroll
      for (int i = 0; i < 4 * chunks; ++i) totals[i % 4] = add_term(place(i / 4, row, i % 4), totals[i % 4]);
      return tile::sum_over_lanes<row_lanes>(totals[0] + totals[1] + (totals[2] + totals[3])) * pass.share;
    };
    const auto add_value = [&](int i, float total) { return total + sums[i]; };
    const row_floats means = {mean_of(0, add_value), mean_of(1, add_value)};
    for_each_sum([&](int i, float exists) { sums[i] = fmaf(-means[row_of(i)], exists, sums[i]); },
                 pass.norm + 2 * Width);

    const auto sample_of = [&](int i) { return sums[is_tangent(i) ? i - 2 : i]; };
    const auto add_product = [&](int i, float total) { return fmaf(sums[i], sample_of(i), total); };
    const row_floats moments = {mean_of(0, add_product), mean_of(1, add_product)};
    const row_floats inverses = {rsqrtf(moments[0] + program_.epsilon),
                                 rsqrtf(moments[HasTangents ? 0 : 1] + program_.epsilon)};
    const float along = moments[1] * inverses[0] * inverses[0];
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] = is_tangent(i) ? fmaf(-along, sample_of(i), sums[i]) : sums[i];
    for_each_sum([&](int i, float weight, float bias) { sums[i] = affine(sums[i], i, inverses, weight, bias); },
                 pass.norm, pass.norm + Width);
  }

  TILEWELD_DEVICE void write_outputs(const scaled_rows& inputs, bool has_rows) {
    operands a;
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk)
      round_block<split_floats>(a[chunk], inputs.values, chunk, inputs.scales);
    const row_floats unscales = {inverse_of(inputs.scales.x), inverse_of(inputs.scales.y)};
    const packed_matrix<float>& last = program_.last;
    __syncwarp();  // the kept values have been read
#pragma unroll 1
    for (int first = 0; first < last.pitch(); first += tile_outputs) {
      float sums[chunk_sums];
      float cross[chunk_sums];
      const std::uint32_t slabs = ring_.take();
      arch::pin(a);
#pragma unroll
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (chunk > 0 && chunk == last.chunks) break;
        start(sums, cross, a[chunk][0], a[chunk][1], slabs + chunk * slab_bytes(tile_outputs), chunk > 0);
      }
      ring_.template release<0>();
      arch::pin(sums), arch::pin(cross);
      if (!has_rows) continue;
      add_cross_terms(sums, cross);
      for_each_sum<chunk_sums>(
          [&](int i, float unscale, float bias) { sums[i] = affine(sums[i], i, unscales, unscale, bias); },
          last.constant(output_constant::unscale) + first, last.constant(output_constant::bias) + first);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto at = [&](int i) { return sums[place(0, row, i)]; };
        tile::store_vector(row_values<float>(memory_, first_row() + row) + first + 4 * rank(),
                           {at(0), at(1), at(2), at(3)});
      }
    }
  }

  /// A warpgroup without rows only frees the stages.
  TILEWELD_DEVICE void pass_over() {
    int stages = program_.last.tiles;
#pragma unroll 1
    for (int i = first_pass_; i < program_.count; ++i)
      stages += program_.passes[i].linear.chunks + program_.passes[i].time_bias.chunks;
#pragma unroll 1
    for (; stages > 0; --stages) {
      ring_.take();
      ring_.template release<0>();
    }
  }

  const narrow_program& program_;
  const layout& memory_;
  slab_ring<Width>& ring_;
  int warp_ = arch::warp_index();
  int first_pass_ =
      __shfl_sync(all_lanes, program_.first_pass(Width), 0);  // which tells the compiler that it is uniform
  std::uint32_t kept_ =
      computed_here(arch::shared_address(row_values<float>(memory_, warp_* narrow_warp_rows) + 4 * arch::lane_index()));
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
