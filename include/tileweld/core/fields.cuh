// The tensors of a struct as a list of fields, each with its name and its expected shape.
//
// A list is a function, so it can be walked as often as a check needs, and nothing is stored:
//
//     const auto fields = [&](field_list& list) {
//       list.input("x", args.x, {any_extent, channels});
//       list.output("y", args.y, {args.x.extent(0), channels}, {"x"});  // may be the same view as x
//     };
#pragma once

#include <tileweld/core/footprint.cuh>
#include <tileweld/core/layers.cuh>
#include <tileweld/core/status.cuh>

#include <array>
#include <cmath>
#include <functional>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// In an expected shape, an axis of any length.
inline constexpr index_t any_extent = -1;

/// The element types that a view typed at run time may have.
enum class element_class { floating, mask };

/// "x", "gates[1]" or "proj_a.weight", spelt out only for a message. It refers to its owner.
class field_name {
 public:
  field_name(const char* word, index_t index = -1) : word_(word), index_(index) {}

  field_name operator/(const char* word) const {
    field_name member(word);
    member.owner_ = this;
    return member;
  }

  const char* word() const { return word_; }

  std::string text() const {
    const std::string owner = owner_ == nullptr ? "" : owner_->text();
    return owner + (owner.empty() ? "" : ".") + word_ + (index_ < 0 ? "" : '[' + std::to_string(index_) + ']');
  }

 private:
  const char* word_;
  index_t index_;
  const field_name* owner_ = nullptr;
};

/// "layer 1", say, where a struct has several parts with the same fields.
struct field_part {
  const char* word = nullptr;
  index_t number = 0;

  std::string prefix() const { return word == nullptr ? "" : word + (' ' + std::to_string(number)) + ": "; }
};

/// The inputs that an output may be the very same view as.
using in_place_names = std::array<const char*, 2>;

/// A tensor of the right shape and type, with at least one element.
struct field {
  int position;  // in its list
  field_part part;
  field_name name;
  footprint tensor;
  bool is_output;
  in_place_names in_place;

  std::string text() const { return part.prefix() + name.text(); }
};

inline std::string shape_text(const index_t* extents, int rank, bool is_pattern = false) {
  std::string text = "[";
  for (int axis = 0; axis < rank; ++axis) {
    if (axis > 0) text += ", ";
    text += is_pattern && extents[axis] == any_extent ? "any" : std::to_string(extents[axis]);
  }
  return text + ']';
}

/// One walk over a list. It checks shapes, types and sizes, shows each field to a visitor, and keeps the first fault.
class field_list {
 public:
  using visitor = std::function<status(const field&)>;

  field_list() = default;
  explicit field_list(visitor visit) : visit_(std::move(visit)) {}

  /// A walk for `workspace_bytes`, whose caller may not have made the outputs yet.
  static field_list for_sizing() {
    field_list list;
    list.sizing_ = true;
    return list;
  }

  /// Lists a call's inputs alone, as a backward pass takes them.
  template <class Problem, class Args>
  void inputs_of(const Problem& problem, const Args& args) {
    skips_outputs_ = true;
    problem.fields(*this, args);
    skips_outputs_ = false;
  }

  /// From here on no output may be the same view as an input, which a backward pass would read again.
  void forbid_in_place() { allows_in_place_ = false; }

  /// Opens the messages of what follows with "layer 1: ", say.
  void enter(const char* part, index_t number) { part_ = {part, number}; }
  void leave() { part_ = {}; }

  template <class T, int Rank>
  void input(const field_name& name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
             element_class types = element_class::floating) {
    if (std::is_void_v<T>) check_type(name, tensor.type(), types);
    add({count_++, part_, name, footprint::of(tensor), false, {}}, expected);
  }

  template <class T, int Rank>
  void optional_input(const field_name& name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
                      element_class types = element_class::floating) {
    if (tensor.present()) input(name, tensor, expected, types);
  }

  template <class T, int Rank>
  void output(const field_name& name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
              const in_place_names& in_place = {}) {
    if (skips_outputs_ || (sizing_ && !tensor.present())) return;
    if (std::is_void_v<T>) check_type(name, tensor.type(), element_class::floating);
    add({count_++, part_, name, footprint::of(tensor), true, allows_in_place_ ? in_place : in_place_names{}}, expected);
  }

  template <class T, int Rank>
  void optional_output(const field_name& name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
                       const in_place_names& in_place = {}) {
    if (tensor.present()) output(name, tensor, expected, in_place);
  }

  void linear(const field_name& name, const linear_weights& layer, index_t outputs, index_t inputs) {
    input(name / "weight", layer.weight, {outputs, inputs});
    optional_input(name / "bias", layer.bias, {layer.weight.extent(0)});
  }

  /// An optional weight that `set_weights` must give if, and only if, `create` did.
  template <int Rank>
  void fixed_optional_input(const char* name, const any_view<Rank>& tensor, const index_t (&expected)[Rank],
                            bool was_given) {
    optional_input(name, tensor, expected);
    require(tensor.present() == was_given, "%s is %s; the operator was created %s one", name,
            was_given ? "missing" : "given", was_given ? "with" : "without");
  }

  void entries(const char* name, std::size_t given, std::size_t expected) {
    require(given == expected || (sizing_ && given == 0), "%s has %zu entries; expected %zu", name, given, expected);
  }

  /// A vector of outputs, which a walk of the inputs passes over. Returns how many entries there are to list.
  std::size_t output_entries(const char* name, std::size_t given, std::size_t expected) {
    if (skips_outputs_) return 0;
    entries(name, given, expected);
    return given;
  }

  void function(const char* name, const activation& chosen) {
    require(chosen.kind >= activation_kind::none && chosen.kind <= last_activation_kind,
            "%s is %d; expected an activation_kind", name, static_cast<int>(chosen.kind));
    require(std::isfinite(chosen.negative_slope), "%s.negative_slope is %g; expected a finite number", name,
            static_cast<double>(chosen.negative_slope));
  }

  /// A size under `fewest` means nothing, and one over `limit` is `unsupported`.
  void size(const char* name, index_t value, index_t fewest, index_t limit) {
    require(value >= fewest, "%s is %lld; expected at least %lld", name, value, fewest);
    if (value > limit) refuse(errc::unsupported, "%s is %lld; the limit is %lld", name, value, limit);
  }

  /// Records an `invalid_argument` unless the condition holds.
  TILEWELD_PRINTF(3, 4) void require(bool condition, const char* format, ...) {
    if (condition || failed()) return;
    std::va_list arguments;
    va_start(arguments, format);
    fault_ = vfail(errc::invalid_argument, part_.prefix().c_str(), format, arguments);
    va_end(arguments);
  }

  TILEWELD_PRINTF(3, 4) void refuse(errc code, const char* format, ...) {
    if (failed()) return;
    std::va_list arguments;
    va_start(arguments, format);
    fault_ = vfail(code, part_.prefix().c_str(), format, arguments);
    va_end(arguments);
  }

  /// Until then, the extents and sizes listed so far are safe to compute with.
  bool failed() const { return !fault_; }
  const status& verdict() const { return fault_; }

 private:
  void check_type(const field_name& name, element_type type, element_class types) {
    const bool is_mask = types == element_class::mask;
    if (type >= element_type::float32 && type <= element_type::float64) return;
    if (is_mask && (type == element_type::boolean || type == element_type::uint8)) return;
    require(false, "%s holds %s; expected %sa floating type", name.text().c_str(), name_of(type),
            is_mask ? "bool, uint8 or " : "");
  }

  void add(const field& next, const index_t* expected) {
    if (failed()) return;
    const footprint& tensor = next.tensor;
    const auto shape = [&] { return next.name.text() + " is " + shape_text(tensor.extents, tensor.rank); };
    bool matches = true;
    bool given = tensor.data != nullptr;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.extents[axis] < 0) return require(false, "%s; an extent is negative", shape().c_str());
      matches = matches && (expected[axis] == any_extent || expected[axis] == tensor.extents[axis]);
      given = given || tensor.extents[axis] != 0;
    }
    if (!matches) {
      require(false, "%s; expected %s", (given ? shape() : next.name.text() + " is missing").c_str(),
              shape_text(expected, tensor.rank, true).c_str());
    } else if (!tensor.within_limits()) {
      refuse(errc::unsupported, "%s with strides %s; a tensor may span at most 2^40 elements", shape().c_str(),
             shape_text(tensor.strides, tensor.rank).c_str());
    } else if (visit_ && !tensor.empty()) {
      if (const status seen = visit_(next); !seen) fault_ = seen;  // a status is too large to copy for every field
    }
  }

  visitor visit_;
  bool sizing_ = false;
  bool skips_outputs_ = false;
  bool allows_in_place_ = true;
  int count_ = 0;
  field_part part_;
  status fault_;
};

/// The first fault of the list, or of `visit` on one of its fields.
template <class Fields, class Visit>
status for_each_field(const Fields& fields, const Visit& visit) {
  field_list list(std::cref(visit));  // std::function never allocates for a reference
  fields(list);
  return list.verdict();
}

}  // namespace detail
TILEWELD_END_NAMESPACE
