// Where the fields of a list lie in memory, and the checks that an operator shares with its reference.
//
// Each operator describes itself to them by a `problem`, the sizes that `create` fixes:
//
//     static result<problem> of(weights, options)   reads the sizes, and checks them and the options
//     void fields(field_list&, weights) const       lists the weights of a problem of these sizes
//     void fields(field_list&, args) const          lists the tensors of a call
//     static bool is_empty(args)                    whether a valid call writes nothing
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/core/fields.cuh>

#include <cstring>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

inline status check_address(const field& each) {
  constexpr errc invalid = errc::invalid_argument;
  const footprint& tensor = each.tensor;
  if (tensor.data == nullptr) {
    return fail(invalid, "%s is a null pointer; expected memory for its elements", each.text().c_str());
  }
  if (!is_aligned(tensor.data, static_cast<std::size_t>(size_of(tensor.type)))) {
    return fail(invalid, "%s is at %p; expected a multiple of its element size", each.text().c_str(), tensor.data);
  }
  if (!each.is_output || tensor.elements_are_distinct()) return {};
  return fail(invalid, "%s is %s with strides %s; an output's elements must not overlap", each.text().c_str(),
              shape_text(tensor.extents, tensor.rank).c_str(), shape_text(tensor.strides, tensor.rank).c_str());
}

inline status check_apart(const field& written, const field& other) {
  if (other.position == written.position || !may_overlap(written.tensor, other.tensor)) return {};
  for (const char* name : written.in_place) {
    if (name != nullptr && std::strcmp(name, other.name.word()) == 0 && coincide(written.tensor, other.tensor))
      return {};
  }
  return fail(errc::invalid_argument, "%s overlaps %s; expected separate memory", written.text().c_str(),
              other.text().c_str());
}

/// All that can be checked without a GPU: shapes, addresses and overlaps.
template <class Fields>
status check_tensors(const Fields& fields) {
  TILEWELD_TRY(for_each_field(fields, [](const field& each) { return check_address(each); }));
  return for_each_field(fields, [&](const field& written) {
    if (!written.is_output) return status();
    return for_each_field(fields, [&](const field& other) { return check_apart(written, other); });
  });
}

/// What `cudaMallocAsync` returns in a capture has no attributes until its graph first runs, just like host memory.
/// But only the former can be the target of a memset node.
inline bool is_graph_memory(const void* data) {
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

/// That `device` is current and holds every tensor.
template <class Fields>
status check_device(const Fields& fields, const device_facts& device) {
  TILEWELD_TRY(check_current_device(device));
  return for_each_field(fields, [&](const field& each) -> status {
    cudaPointerAttributes where{};
    TILEWELD_TRY(from_cuda(cudaPointerGetAttributes(&where, each.tensor.data), each.name.word()));
    if (where.type == cudaMemoryTypeManaged) return {};
    if (where.type == cudaMemoryTypeUnregistered && is_graph_memory(each.tensor.data)) return {};
    if (where.type != cudaMemoryTypeDevice) {
      return fail(errc::invalid_argument, "%s points to host memory; expected device memory", each.text().c_str());
    }
    if (where.device == device.ordinal) return {};
    return fail(errc::wrong_device, "%s is on device %d; the operator is on device %d", each.text().c_str(),
                where.device, device.ordinal);
  });
}

inline void list_buffer(field_list& list, const char* name, device_span given, std::size_t needed) {
  if (needed == 0) return;
  list.require(given.bytes >= needed, "%s is %zu bytes; this call needs %zu", name, given.bytes, needed);
  list.require(is_aligned(given.data, memory_alignment), "%s is at %p; expected a multiple of %zu bytes", name,
               given.data, memory_alignment);
  list.output(name, view(static_cast<std::uint8_t*>(given.data), needed), {any_extent});
}

/// The fields of some weights and arguments, as one list.
template <class Problem, class... Structs>
auto fields_of(const Problem& problem, const Structs&... structs) {
  return [&](field_list& list) { (problem.fields(list, structs), ...); };
}

/// The problem of these weights and options, if they and any arguments pass `check_tensors`.
template <class Problem, class Weights, class Options, class... Args>
result<Problem> checked_problem(const Weights& weights, const Options& options, const Args&... args) {
  TILEWELD_TRY(check_options(options));
  result<Problem> problem = Problem::of(weights, options);
  TILEWELD_TRY(problem);
  TILEWELD_TRY(check_tensors(fields_of(*problem, weights, args...)));
  return problem;
}

}  // namespace detail
TILEWELD_END_NAMESPACE
