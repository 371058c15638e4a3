#include "support/stretches.hpp"

#include <algorithm>
#include <limits>
#include <sstream>

namespace support {
namespace {

constexpr index_t stretch_length = 32;
constexpr double allowance_over_plain = 8;

/// The same elements with `axis` last, so that their logical order runs along it.
footprint along(footprint tensor, int axis) {
  std::rotate(tensor.extents + axis, tensor.extents + axis + 1, tensor.extents + tensor.rank);
  std::rotate(tensor.strides + axis, tensor.strides + axis + 1, tensor.strides + tensor.rank);
  return tensor;
}

double largest_of(tw::element_type type) {
  constexpr double largest_half = 65504;
  constexpr double below_largest_bfloat16 = 3e38;
  return type == tw::element_type::float16 ? largest_half : below_largest_bfloat16;
}

}  // namespace

double rounded_to(tw::element_type type, double value) {
  alignas(double) unsigned char element[sizeof(double)] = {};
  tw::detail::store_element(element, type, 0, value);
  return tw::detail::load_element<double>(element, type, 0);
}

worst_stretch find_worst_stretch(const footprint& got, const footprint& want, const footprint& plain,
                                 tw::element_type type, int axis, double bound) {
  require_same_shape(got, want);
  require_same_shape(plain, want);
  const std::vector<double> ours = host_values(along(got, axis));
  const std::vector<double> exact = host_values(along(want, axis));
  const std::vector<double> theirs = host_values(along(plain, axis));
  const index_t count = element_count(want);
  const index_t line = want.extents[axis];
  const index_t unit = line >= stretch_length ? line : count;  // no stretch crosses a multiple of it

  worst_stretch worst;
  for (index_t first = 0, end = 0; first < count; first = end) {
    const index_t left = unit - first % unit;
    end = first + (left < 2 * stretch_length ? left : stretch_length);
    error_sum our_error;
    error_sum their_error;
    for (index_t i = first; i < end; ++i) {
      const double rounded = rounded_to(type, theirs[i]);
      if (!std::isfinite(rounded) || !std::isfinite(exact[i])) continue;
      our_error.add(ours[i], exact[i]);
      their_error.add(rounded, exact[i]);
    }
    if (our_error.absolute() == 0) continue;
    const double allowed = std::max(bound * our_error.reference(), allowance_over_plain * their_error.absolute());
    const double ratio = our_error.absolute() / allowed;
    const double excess = std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
    if (excess <= worst.excess) continue;
    std::ostringstream text;
    text << end - first << " elements from " << first % line << " of line " << first / line << " along axis " << axis
         << ", of norm " << our_error.reference() << ": the error is " << our_error.relative() << ", the plain one "
         << their_error.relative() << " and the bound " << bound;
    worst = {excess, text.str()};
  }
  return worst;
}

void make_awkward(const footprint& tensor, awkwardness kind, double factor, int axis, std::mt19937& random) {
  if (tensor.empty()) return;
  const footprint lines = along(tensor, axis);
  std::vector<double> values = device_values(lines);
  const auto line = static_cast<std::size_t>(tensor.extents[axis]);
  std::vector<double> scales(line, 1);
  std::uniform_real_distribution<double> fraction;
  switch (kind) {
    case awkwardness::outliers:
      for (unsigned left = 1 + random() % 3; left > 0; --left) values[random() % values.size()] = factor;
      break;
    case awkwardness::offset:
      for (double& value : values) value += factor;
      break;
    case awkwardness::quiet_stretch:
      std::fill_n(scales.begin() + static_cast<index_t>(random() % (line / 2 + 1)), (line + 1) / 2, 1 / factor);
      break;
    case awkwardness::uneven_scales:
      for (double& scale : scales) scale = std::pow(factor, -fraction(random));
      break;
  }
  const double largest = largest_of(tensor.type);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::clamp(values[i] * scales[i % line], -largest, largest);
  write_device(lines, values.data());
}

std::string make_awkward(const footprint& tensor, double largest_factor, int axis, std::mt19937& random) {
  constexpr const char* names[] = {"outliers", "an offset", "a quiet stretch", "uneven scales"};
  const auto kind = random() % std::size(names);
  const double factor = std::pow(10, std::uniform_real_distribution<double>(1, std::log10(largest_factor))(random));
  make_awkward(tensor, static_cast<awkwardness>(kind), factor, axis, random);
  std::ostringstream text;
  text << names[kind] << " of " << factor;
  return text.str();
}

}  // namespace support
