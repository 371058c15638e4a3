// How t of __nv_bfloat16 gains two bits in the same 16, with no scale to measure.
//
// A float's bits grow in equal steps for each binade. The taper makes those steps four times as long in the binades
// where a model's t lies, and pays with the top of float's range, which a norm cannot square anyway:
//
//     |t|                 0 ... 2^-6     2^-6 ... 2^15     2^15 ... 2^62     beyond
//     significant bits    8              10                8                 not finite
//
// The codes sort as the numbers do, and are rounded as __nv_bfloat16 is.
#pragma once

#include <tileweld/arch/math.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/tile/fragment.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

class taper {
 public:
  /// One that is not fine leaves t as plain __nv_bfloat16.
  TILEWELD_DEVICE explicit taper(bool is_fine)
      : binades_(is_fine ? fine_binades : 0), zero_(is_fine ? gain << code_bits : 0) {}

  /// The float that rounds to the code of `t`, in the fine taper.
  TILEWELD_DEVICE static float stretched(float t) {
    const float magnitude = fminf(fabsf(t), limit);  // NaN too becomes the limit
    // That held to the fine binades, and moved to the bottom of float's range: its bits count the steps that t gains.
    const float share = fminf(fmaxf(fmaf(magnitude, 1 / fine_end, -fine_start / fine_end), 0), 1);
    const float gained = fmaf(share, fine_end / fine_start * least_normal, least_normal);
    return __uint_as_float(__float_as_uint(copysignf(magnitude, t)) + gain * __float_as_uint(gained));
  }

  /// Turns the codes of one position into __half, at the scale that its largest calls for.
  class reader;

 private:
  static constexpr int gain = 3;  // each fine binade takes the codes of this many more
  static constexpr int first_fine = 127 - 6;
  static constexpr int fine_binades = 21;
  static constexpr float fine_start = 0x1p-6F;
  static constexpr float fine_end = fine_start * (1 << fine_binades);
  static constexpr float least_normal = 0x1p-126F;
  static constexpr float limit = 0x1p62F;  // whose code is infinity's
  static constexpr int code_bits = 7;      // of a mantissa

  /// Of the power of two with this biased exponent.
  TILEWELD_DEVICE int code_of(int exponent) const {
    return zero_ + ((exponent + gain * clamped(exponent - first_fine, 0, binades_)) << code_bits);
  }

  int binades_;
  int zero_;  // the code of 0
};

/// It works on both halves of a word at once. The bits of a __half grow by 8 for each coarse code, and by 2 for each
/// fine one.
class taper::reader {
 public:
  /// The larger magnitude in each half.
  TILEWELD_DEVICE static std::uint32_t larger(std::uint32_t magnitudes, std::uint32_t codes) {
    return __vmaxu2(magnitudes, codes & ~signs);
  }

  /// `largest` is `larger` over this lane's codes. Four neighbouring lanes share the position.
  TILEWELD_DEVICE reader(const taper& form, std::uint32_t largest) {
    constexpr int half_bits = 10;
    constexpr int half_bias = 15;
    constexpr int top_exponent = 29;  // biased, as a __half
    constexpr int infinity = 0x7f80;
    // Codes up to infinity's sort as the floats that begin with them.
    const float own = __uint_as_float(greatest(largest << 16, largest & 0xffff0000));
    const auto top = static_cast<int>(__float_as_uint(tile::max_over_lanes<4>(own)) >> 16);
    const int start = form.code_of(first_fine);
    const int end = form.code_of(first_fine + form.binades_);
    const int origin = coarse * form.zero_ - (coarse - fine) * start;
    const int exponent = (coarse * top - (coarse - fine) * clamped(top, start, end) - origin) >> half_bits;
    const int lowest = greatest(exponent - top_exponent, 0);
    floor_ = both * form.code_of(lowest);
    start_ = both * start;
    end_ = both * end;
    origin_ = both * (origin + (lowest << half_bits));
    unit = top < infinity ? __uint_as_float((lowest + half_bias) << 23) : nanf("");
  }

  TILEWELD_DEVICE std::uint32_t operator()(std::uint32_t codes) const {
    const std::uint32_t magnitudes = larger(floor_, codes);
    const std::uint32_t held = __vminu2(__vmaxu2(magnitudes, start_), end_);
    return (coarse * magnitudes - origin_ - (coarse - fine) * held) | (codes & signs);
  }

  float unit = 0;  // what a 1 of those __half stands for

 private:
  static constexpr int coarse = 8;
  static constexpr int fine = coarse / (1 + gain);
  static constexpr std::uint32_t both = 0x10001;
  static constexpr std::uint32_t signs = 0x8000 * both;

  std::uint32_t floor_ = 0;  // the code that becomes 0
  std::uint32_t start_ = 0;
  std::uint32_t end_ = 0;
  std::uint32_t origin_ = 0;
};

/// The GEMM's epilogue.
struct store_tapered : gemm::identity {
  template <class Body>
  TILEWELD_DEVICE void visit(float /*row_term*/, Body body) const {
    if (!is_fine) return body(gemm::identity());
    body([](float sum, const gemm::element<float>& /*at*/) { return taper::stretched(sum); });
  }

  bool is_fine = false;
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
