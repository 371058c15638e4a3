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
  /// Finds the largest magnitude of some codes. Unsigned, a negative one wins; signed, a positive one.
  class peak {
   public:
    TILEWELD_DEVICE void add(std::uint32_t codes, std::uint32_t more) {
      negative_ = __vimax3_u16x2(negative_, codes, more);
      positive_ = __vimax3_s16x2(positive_, codes, more);
    }

    /// Over the four neighbouring lanes that share a position.
    TILEWELD_DEVICE int code() const {
      const std::uint32_t halves = __vmaxu2(negative_ & ~signs, positive_);
      // Codes up to infinity's sort as the floats that begin with them.
      const float own = __uint_as_float(greatest(halves << 16, halves & 0xffff0000));
      return static_cast<int>(__float_as_uint(tile::max_over_lanes<4>(own)) >> 16);
    }

   private:
    std::uint32_t negative_ = 0;
    std::uint32_t positive_ = 0;
  };

  /// `top` is the position's `peak`.
  TILEWELD_DEVICE reader(const taper& form, int top) {
    constexpr int half_bits = 10;
    constexpr int half_bias = 15;
    constexpr int top_exponent = 29;  // biased, as a __half
    constexpr int infinity = 0x7f80;
    const int start = form.code_of(first_fine);
    const int span = form.code_of(first_fine + form.binades_) - start;
    const int exponent = (coarse * (top - form.zero_) - (coarse - fine) * clamped(top - start, 0, span)) >> half_bits;
    const int lowest = greatest(exponent - top_exponent, 0);
    floor_ = both * form.code_of(lowest);
    minus_start_ = both * static_cast<std::uint16_t>(-start);
    span_ = both * span;
    origin_ = both * (coarse * form.zero_ + (lowest << half_bits));
    unit = top < infinity ? __uint_as_float((lowest + half_bias) << 23) : nanf("");
  }

  TILEWELD_DEVICE std::uint32_t operator()(std::uint32_t codes) const {
    const std::uint32_t magnitudes = __vmaxu2(codes & ~signs, floor_);
    const std::uint32_t fine_codes = __viaddmin_s16x2_relu(magnitudes, minus_start_, span_);
    return (coarse * magnitudes - origin_ - (coarse - fine) * fine_codes) | (codes & signs);
  }

  float unit = 0;  // what a 1 of those __half stands for

 private:
  static constexpr int coarse = 8;
  static constexpr int fine = coarse / (1 + gain);
  static constexpr std::uint32_t both = 0x10001;
  static constexpr std::uint32_t signs = 0x8000 * both;

  std::uint32_t floor_ = 0;  // the code that becomes 0
  std::uint32_t minus_start_ = 0;
  std::uint32_t span_ = 0;
  std::uint32_t origin_ = 0;
};

/// The GEMM's epilogue.
struct store_tapered : gemm::identity {
  template <class Body>
  TILEWELD_DEVICE void visit(float /*row_term*/, Body body) const {
    // Were these plain copies, the compiler would make them before the branch.
    if (!is_fine) return body([](float sum, const gemm::element<float>& /*at*/) { return sum + 0.0F; });
    body([](float sum, const gemm::element<float>& /*at*/) { return taper::stretched(sum); });
  }

  bool is_fine = false;
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
