// Argument checks: one place that words the errors of every operator.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/core/footprint.cuh>
#include <tileweld/core/layers.cuh>

#include <cmath>
#include <string>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// In an expected shape, an axis of any length.
inline constexpr index_t any_extent = -1;

/// The element types that a view typed at run time may have.
enum class element_class { floating, mask, integer };

/// Collects the tensors of one call and keeps the first fault. Everything but `verdict_on` runs without a GPU.
///
///     checker check;
///     check.input("x", args.x, {any_extent, channels});
///     check.output("y", args.y, {args.x.extent(0), channels});
///     check.allow_in_place("y", "x");
///     TILEWELD_TRY(check.verdict());  // extents are now safe to compute with
///     check.workspace(workspace, needed);
///     TILEWELD_TRY(check.verdict_on(device));
class checker {
 public:
  /// Opens the messages of what follows with "layer 1: ", say.
  void enter(const char* part, index_t number) { context_ = std::string(part) + ' ' + std::to_string(number) + ": "; }
  void leave() { context_.clear(); }

  template <class T, int Rank>
  void input(const char* name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
             element_class types = element_class::floating) {
    if (std::is_void_v<T>) check_type(name, tensor.type(), types);
    add(name, footprint::of(tensor), expected, false);
  }

  template <class T, int Rank>
  void optional_input(const char* name, const view<T, Rank>& tensor, const index_t (&expected)[Rank],
                      element_class types = element_class::floating) {
    if (tensor.present()) input(name, tensor, expected, types);
  }

  template <class T, int Rank>
  void output(const char* name, const view<T, Rank>& tensor, const index_t (&expected)[Rank]) {
    if (std::is_void_v<T>) check_type(name, tensor.type(), element_class::floating);
    add(name, footprint::of(tensor), expected, true);
  }

  template <class T, int Rank>
  void optional_output(const char* name, const view<T, Rank>& tensor, const index_t (&expected)[Rank]) {
    if (tensor.present()) output(name, tensor, expected);
  }

  void linear(const std::string& name, const linear_weights& layer, index_t outputs, index_t inputs) {
    input((name + ".weight").c_str(), layer.weight, {outputs, inputs});
    optional_input((name + ".bias").c_str(), layer.bias, {layer.weight.extent(0)});
  }

  void function(const char* name, const activation& chosen) {
    require(chosen.kind >= activation_kind::none && chosen.kind <= last_activation_kind,
            "%s is %d; expected an activation_kind", name, static_cast<int>(chosen.kind));
    require(std::isfinite(chosen.negative_slope), "%s.negative_slope is %g; expected a finite number", name,
            static_cast<double>(chosen.negative_slope));
  }

  /// Lets an output be the very same view as an input. A partial overlap stays an error.
  void allow_in_place(const char* output_name, const char* input_name) {
    in_place_.emplace_back(context_ + output_name, context_ + input_name);
  }

  void workspace(device_span given, std::size_t needed) {
    if (needed == 0) return;
    require(given.bytes >= needed, "workspace is %zu bytes; this call needs %zu", given.bytes, needed);
    require(is_aligned(given.data, memory_alignment), "workspace is at %p; expected a multiple of %zu bytes",
            given.data, memory_alignment);
    output("workspace", view(static_cast<std::uint8_t*>(given.data), needed), {any_extent});
  }

  /// Records an `invalid_argument` unless the condition holds.
  TILEWELD_PRINTF(3, 4) void require(bool condition, const char* format, ...) {
    if (condition || !fault_) return;
    std::va_list arguments;
    va_start(arguments, format);
    fault_ = vfail(errc::invalid_argument, context_.c_str(), format, arguments);
    va_end(arguments);
  }

  /// The first fault so far, overlaps included.
  status verdict() const {
    TILEWELD_TRY(fault_);
    for (const entry& written : entries_) {
      if (!written.is_output) continue;
      for (const entry& other : entries_) {
        if (&other == &written || !may_overlap(written.tensor, other.tensor) || is_in_place(written, other)) continue;
        return fail(errc::invalid_argument, "%s overlaps %s; expected separate memory", written.name.c_str(),
                    other.name.c_str());
      }
    }
    return {};
  }

  /// `verdict`, and that `device` is current and holds every tensor.
  status verdict_on(const device_facts& device) const {
    TILEWELD_TRY(verdict());
    TILEWELD_TRY(check_current_device(device));
    for (const entry& each : entries_) {
      cudaPointerAttributes where{};
      TILEWELD_TRY(from_cuda(cudaPointerGetAttributes(&where, each.tensor.data), each.name.c_str()));
      if (where.type == cudaMemoryTypeManaged) continue;
      if (where.type == cudaMemoryTypeUnregistered && is_graph_memory(each.tensor.data)) continue;
      if (where.type != cudaMemoryTypeDevice) {
        return fail(errc::invalid_argument, "%s points to host memory; expected device memory", each.name.c_str());
      }
      if (where.device != device.ordinal) {
        return fail(errc::wrong_device, "%s is on device %d; the operator is on device %d", each.name.c_str(),
                    where.device, device.ordinal);
      }
    }
    return {};
  }

 private:
  struct entry {
    std::string name;
    footprint tensor;
    bool is_output;
  };

  /// What `cudaMallocAsync` returns in a capture has no attributes until its graph first runs, just like host memory.
  /// But only the former can be the target of a memset node.
  static bool is_graph_memory(const void* data) {
    cudaGraph_t graph = nullptr;
    if (!from_cuda(cudaGraphCreate(&graph, 0), "cudaGraphCreate")) return false;
    cudaMemsetParams one_byte{};
    one_byte.dst = const_cast<void*>(data);
    one_byte.elementSize = 1;
    one_byte.width = one_byte.height = 1;
    cudaGraphNode_t node = nullptr;
    const status added = from_cuda(cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &one_byte), "adding a memset");
    return from_cuda(cudaGraphDestroy(graph), "cudaGraphDestroy") && added;
  }

  static std::string shape_text(const index_t* extents, int rank, bool is_pattern = false) {
    std::string text = "[";
    for (int axis = 0; axis < rank; ++axis) {
      if (axis > 0) text += ", ";
      text += is_pattern && extents[axis] == any_extent ? "any" : std::to_string(extents[axis]);
    }
    return text + ']';
  }

  void check_type(const char* name, element_type type, element_class types) {
    const bool floating = type >= element_type::float32 && type <= element_type::float64;
    if (types == element_class::integer) {
      require(type == element_type::int32 || type == element_type::int64, "%s holds %s; expected int32 or int64", name,
              name_of(type));
    } else if (types == element_class::mask) {
      require(floating || type == element_type::boolean || type == element_type::uint8,
              "%s holds %s; expected bool, uint8 or a floating type", name, name_of(type));
    } else {
      require(floating, "%s holds %s; expected a floating type", name, name_of(type));
    }
  }

  void add(const char* name, const footprint& tensor, const index_t* expected, bool is_output) {
    if (!fault_) return;
    const auto shape = [&] { return shape_text(tensor.extents, tensor.rank); };
    const auto strides = [&] { return shape_text(tensor.strides, tensor.rank); };
    bool matches = true;
    bool given = tensor.data != nullptr;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.extents[axis] < 0) return require(false, "%s is %s; an extent is negative", name, shape().c_str());
      matches = matches && (expected[axis] == any_extent || expected[axis] == tensor.extents[axis]);
      given = given || tensor.extents[axis] != 0;
    }
    if (!matches) {
      return require(false, "%s is %s; expected %s", name, given ? shape().c_str() : "missing",
                     shape_text(expected, tensor.rank, true).c_str());
    }
    if (!tensor.within_limits()) {
      return require(false, "%s is %s with strides %s; a tensor may span at most 2^40 elements", name, shape().c_str(),
                     strides().c_str());
    }
    if (tensor.empty()) return;
    require(tensor.data != nullptr, "%s is a null pointer; expected memory for its elements", name);
    require(is_aligned(tensor.data, static_cast<std::size_t>(size_of(tensor.type))),
            "%s is at %p; expected a multiple of its element size", name, tensor.data);
    if (is_output && !tensor.elements_are_distinct()) {
      return require(false, "%s is %s with strides %s; an output's elements must not overlap", name, shape().c_str(),
                     strides().c_str());
    }
    entries_.push_back({context_ + name, tensor, is_output});
  }

  bool is_in_place(const entry& written, const entry& other) const {
    for (const auto& [output_name, input_name] : in_place_) {
      if (written.name == output_name && other.name == input_name) return coincide(written.tensor, other.tensor);
    }
    return false;
  }

  status fault_;
  std::string context_;
  std::vector<entry> entries_;
  std::vector<std::pair<std::string, std::string>> in_place_;
};

}  // namespace detail
TILEWELD_END_NAMESPACE
