// The transform in fp16, on a tile in shared memory: every pass is a product on the tensor cores, in place.
//
// All passes are unitary and no spectrum exceeds 1, so no point ever exceeds the 2-norm of the row. A power of two
// brings a bound on that norm just under fp16's largest value, which rules out overflow and leaves the most room below.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/square.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int norm_exponent = 14;

/// The power of two that brings a magnitude into [1/2, 1).
TILEWELD_DEVICE float scale_below_one(float magnitude) { return tile::scale_to_exponent(magnitude, -1); }

TILEWELD_DEVICE float inverse_of_scale(float power_of_two) {
  return __int_as_float(2 * __float_as_int(1.0F) - __float_as_int(power_of_two));
}

TILEWELD_DEVICE int block_warps() { return static_cast<int>(blockDim.x / warp_size); }

/// How one pass splits one polynomial, and merges it again.
struct pass_matrices {
  stored_square split;
  stored_square merge;
};

/// The line of a unit that row `row` of the last merge yields. Neighbouring rows then store to different banks.
TILEWELD_HOST_DEVICE constexpr int merged_line(int row) { return row / 8 * 8 + row % 8 / 2 + row % 2 * 4; }

/// What depends on the transform's shape alone.
struct half_tables {
  pass_matrices* passes[half_passes] = {};  // for each polynomial that the pass splits
  stored_square* roots = nullptr;           // cis(j k / 16) / 4, and again with its quarters transposed
  stored_square* twiddles = nullptr;        // cis(j k / 256)
  float* steps = nullptr;                   // for each square, its angle over 256, in radians
};

/// A row's spectrum with its skip connection, which is an impulse and so adds a constant. Both are scaled to below 1.
class half_spectrum {
 public:
  /// The squares are scaled by `scale_below_one(amax)`.
  TILEWELD_DEVICE half_spectrum(const stored_square* squares, float amax, float skip)
      : squares_(squares), amax_(amax), skip_(skip) {}

  TILEWELD_DEVICE float unscale() const { return inverse_of_scale(scale()); }

  TILEWELD_DEVICE square load(unsigned index, int lane) const {
    const __half2 ratio = __float2half2_rn(scale() * inverse_of_scale(scale_below_one(amax_)));
    const __half2 offset = __float2half2_rn(scale() * skip_);
    square h = squares_[index].load(lane);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      h.re.words[i] = as_word(__hfma2(as_halves(h.re.words[i]), ratio, offset));
      h.im.words[i] = as_word(__hmul2(as_halves(h.im.words[i]), ratio));
    }
    return h;
  }

 private:
  TILEWELD_DEVICE float scale() const { return scale_below_one(amax_ + fabsf(skip_)); }

  const stored_square* squares_;
  float amax_;
  float skip_;
};

/// Multiplies a square, a polynomial modulo x^256 - cis(angle), by a filter's, without leaving a warp's registers.
/// With x[j][k] its coefficient 16 j + k, F the roots, T the twiddles and U[j][k] = cis((16 j + k) angle / 256):
///
///   X = ((F (x . U)) . T) F        y = (F* (((X . spectrum) F*) . T*)) . U*
///
/// A product from the left transposes its square, so x, U and y are all held transposed.
class square_convolver {
 public:
  /// A and B operands need the same words in different registers, and two loads are cheaper than moves in a loop.
  TILEWELD_DEVICE square_convolver(const half_tables& tables, int lane)
      : left_(tables.roots[0].load(lane)),
        right_(tables.roots[1].load(lane).with_quarters_transposed()),
        twiddles_(tables.twiddles->load(lane)) {}

  /// The power of x at a lane's first entry.
  TILEWELD_DEVICE static float lane_power(int lane) { return power_at(plane::row(lane, 0), plane::column(lane, 0, 0)); }

  /// U, from a square's entry in `half_tables::steps`.
  TILEWELD_DEVICE static square twist(float lane_power, float step) {
    return square::of(0, [&](int k, int j) {
      const float radians = k + j == 0 ? step * lane_power : fmaf(step, power_at(k, j), step * lane_power);
      return complex{__cosf(radians), __sinf(radians)};
    });
  }

  TILEWELD_DEVICE square convolve(square x, const square& twist, const square& spectrum) const {
    x = product_from_left<forward>(left_, x.times<forward>(twist)).times<forward>(twiddles_);
    x = product_from_right<forward>(x, right_).times<forward>(spectrum);
    x = product_from_left<inverse>(left_, x).times<inverse>(twiddles_);
    return product_from_right<inverse>(x, right_).times<inverse>(twist);
  }

 private:
  TILEWELD_DEVICE static float power_at(int k, int j) {
    return static_cast<float>(index_at(k) + square_side * index_at(j));
  }

  square left_;
  square right_;
  square twiddles_;
};

/// The whole block calls each member, with a barrier between any two. Its warps share out the units or the squares.
class half_tile {
  struct unweighted {};

 public:
  static constexpr bool is_linear = false;

  TILEWELD_DEVICE half_tile(unsigned char* shared, const half_tile_shape& shape) : shared_(shared), shape_(shape) {}

  TILEWELD_DEVICE unsigned char* byte(unsigned line, unsigned offset) const {
    return shared_ + shape_.line_offset(line) + offset_in_line(offset);
  }
  TILEWELD_DEVICE float* real(unsigned point) const {
    return reinterpret_cast<float*>(byte(point / half_line_points, point % half_line_points * sizeof(float)));
  }

  /// The coarse pass, from floats times `scale`.
  TILEWELD_DEVICE void split_reals(const pass_matrices& matrices, float scale) const {
    const int lane = fresh_lane();
    const half_pass& pass = shape_.coarse;
    const square f = matrices.split.load(lane);
    const std::uint32_t operand = operand_address(pass, lane);
    for_each_unit(pass, [&](int start, int /*unit*/) {
      // Rows 0 to 7 of x are the even points of 16 neighbours, and rows 8 to 15 the odd ones.
      plane x[line_rows];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const unsigned char* from = shared_ + start + lane / 4 * sizeof(float2);
        const unsigned char* lines[] = {from + pass.line_offset(plane::column(lane, 2 * j, 0)),
                                        from + pass.line_offset(plane::column(lane, 2 * j, 1))};
#pragma unroll
        for (int row = 0; row < line_rows; ++row) {
          const float2 low = *reinterpret_cast<const float2*>(lines[0] + row_offset(row));
          const float2 high = *reinterpret_cast<const float2*>(lines[1] + row_offset(row));
          x[row].words[2 * j] = arch::pack<__half>(low.x * scale, high.x * scale);
          x[row].words[2 * j + 1] = arch::pack<__half>(low.y * scale, high.y * scale);
        }
      }
      __syncwarp();
#pragma unroll
      for (int row = 0; row < line_rows; ++row) {
        const square y{interleaved(plane_sums().add(f.re, x[row])), interleaved(plane_sums().add(f.im, x[row]))};
        y.store<false>(operand + start + row_offset(row));
      }
    });
  }

  /// Undoes `split_reals`, and leaves floats times `unscale`.
  TILEWELD_DEVICE void merge_reals(const pass_matrices& matrices, float unscale) const {
    const int lane = fresh_lane();
    const half_pass& pass = shape_.coarse;
    const square f = matrices.merge.load(lane);
    const plane minus_im = -f.im;
    const std::uint32_t operand = operand_address(pass, lane);
    for_each_unit(pass, [&](int start, int /*unit*/) {
      for_each_square(operand + start, [&](const square& x, int offset) {
        const auto sums = plane_sums().add(f.re, x.re).add(minus_im, x.im);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int line = merged_line(plane::row(lane, i));
          const auto sum = [&](int k) { return sums.columns[k / 2][2 * i + k % 2] * unscale; };
          auto* to = reinterpret_cast<float4*>(shared_ + start + pass.line_offset(line) + offset) + lane % 4;
          if (line >> pass.group_bits < pass.radix) *to = {sum(0), sum(1), sum(2), sum(3)};
        }
      });
    });
  }

  /// The coarse pass on complex points, of the one polynomial that the tile holds. Each line of the tile may first be
  /// multiplied by `weight(line)`.
  template <direction Way, class Weight = unweighted>
  TILEWELD_DEVICE void coarse_pass(const pass_matrices* matrices, const Weight& weight = {}) const {
    complex_pass<Way>(shape_.coarse, matrices, 0, weight);
  }

  /// The fine pass, with matrices for each of the tile's coarse pieces.
  template <direction Way, class Weight = unweighted>
  TILEWELD_DEVICE void fine_pass(const pass_matrices* matrices, const Weight& weight = {}) const {
    complex_pass<Way>(shape_.fine, matrices, 1, weight);
  }

  /// Multiplies each square by the filter's. The tile's squares are the row's from `first` on.
  TILEWELD_DEVICE void convolve(const half_tables& tables, const half_spectrum& spectrum, unsigned first) const {
    const int lane = fresh_lane();
    const square_convolver convolver(tables, lane);
    const int row = index_at(lane % square_side);
    const std::uint32_t operand = kept(arch::shared_address(shared_) + row / line_rows * half_line_bytes +
                                       row_offset(row % line_rows) + lane / square_side * bank_group_bytes);
    const float lane_power = kept(square_convolver::lane_power(lane));
    float step = tables.steps[first + least(arch::warp_index(), squares() - 1)];
#pragma unroll 1
    for (int index = arch::warp_index(); index < squares(); index += block_warps()) {
      const std::uint32_t address = operand + shape_.line_offset(index << square_line_bits);
      const square h = spectrum.load(first + index, lane);
      const square twist = square_convolver::twist(lane_power, step);
      step = tables.steps[first + least(index + block_warps(), squares() - 1)];
      const square y = convolver.convolve(square::load<true>(address), twist, h);
      __syncwarp();
      y.store<true>(address);
    }
  }

 private:
  static constexpr int line_rows = half_line_points / square_side;

  TILEWELD_DEVICE static int fresh_lane() { return arch::fresh_thread_index() % warp_size; }
  /// A shuffle to the same lane, after which the compiler keeps the value in a register instead of redoing its sums.
  template <class Value>
  TILEWELD_DEVICE static Value kept(Value value) {
    return __shfl_xor_sync(all_lanes, value, 0);
  }
  TILEWELD_DEVICE int squares() const { return static_cast<int>(static_cast<unsigned>(shape_.points) / square_points); }
  TILEWELD_DEVICE static int row_offset(int row) { return offset_in_line(row * square_side * half_point_bytes); }

  TILEWELD_DEVICE std::uint32_t operand_address(const half_pass& pass, int lane) const {
    return kept(arch::shared_address(shared_) + pass.line_offset(lane % square_side) +
                lane / square_side * bank_group_bytes);
  }

  /// Calls f(offset, unit) for each of the warp's units.
  template <class F>
  TILEWELD_DEVICE static void for_each_unit(const half_pass& pass, const F& f) {
#pragma unroll 1
    for (int unit = arch::warp_index(); unit < pass.units; unit += block_warps()) {
      f(pass.unit_offset(unit), unit);
    }
  }

  /// Calls f(x, offset) with the transposes of a unit's four squares, which f may overwrite. It holds two at a time.
  template <class F>
  TILEWELD_DEVICE static void for_each_square(std::uint32_t address, const F& f) {
#pragma unroll
    for (int row = 0; row < line_rows; row += 2) {
      const square x[] = {square::load<true>(address + row_offset(row)),
                          square::load<true>(address + row_offset(row + 1))};
      __syncwarp();
      f(x[0], row_offset(row));
      f(x[1], row_offset(row + 1));
    }
  }

  /// Rounds sums whose left half holds the even points and whose right half the odd ones, into the order of `index_at`.
  TILEWELD_DEVICE static plane interleaved(const plane_sums& sums) {
    plane result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.words[i] = arch::pack<__half>(sums.columns[0][i % 2 * 2 + i / 2], sums.columns[1][i % 2 * 2 + i / 2]);
    return result;
  }

  template <direction Way, class Weight>
  TILEWELD_DEVICE void complex_pass(const half_pass& pass, const pass_matrices* matrices, int matrix_step,
                                    const Weight& weight) const {
    const int lane = fresh_lane();
    const std::uint32_t operand = operand_address(pass, lane);
    for_each_unit(pass, [&](int start, int unit) {
      const pass_matrices& both = matrices[(unit >> pass.unit_bits) * matrix_step];
      square f = (Way == forward ? both.split : both.merge).load(lane);
      if constexpr (!std::is_same_v<Weight, unweighted>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto weight_of = [&](int half) { return weight(pass.tile_line(unit, plane::column(lane, i, half))); };
          const __half2 weights = __floats2half2_rn(weight_of(0), weight_of(1));
          f.re.words[i] = as_word(__hmul2(as_halves(f.re.words[i]), weights));
          f.im.words[i] = as_word(__hmul2(as_halves(f.im.words[i]), weights));
        }
      }
      for_each_square(operand + start, [&](const square& x, int offset) {
        product_from_left<forward>(f, x).store<false>(operand + start + offset);
      });
    });
  }

  unsigned char* shared_;
  const half_tile_shape& shape_;
};

/// The scale for a tile of `points`, from each thread's largest magnitude. It holds a barrier, and thread 0
/// keeps the inverse in `shared`.
TILEWELD_DEVICE float scale_for_tile(half_scalars& shared, float amax, float root_of_points) {
  const int lane = arch::lane_index();
  amax = arch::warp_amax(amax);
  if (lane == 0) shared.warp_amaxes[threadIdx.x / warp_size] = amax;
  __syncthreads();
  amax = arch::warp_amax(lane < block_warps() ? shared.warp_amaxes[lane] : 0.0F);
  const float scale = tile::scale_to_exponent(amax * root_of_points, norm_exponent);
  if (threadIdx.x == 0) shared.unscale = inverse_of_scale(scale);
  return scale;
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
