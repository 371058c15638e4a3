// What every operator promises around its result. An operator's contract_test.cpp lists its subjects in
// CONTRACT_CASES. A subject derives from `contract::subject<Operator>`, and has:
//
//     weights(gpu), options(), args(gpu)   a small valid call, with new random values each time
//     each_tensor(args, visit)             visit(name, view&, batch axis) for each of them; the first input comes first
//     spoil_weight(weights, change)        changes one weight, and returns its name
//     past_limits(op, args, weights)       the outcomes of calls that pass a stated limit
#pragma once

#include <catch2/catch_template_test_macros.hpp>
#include <string>
#include <vector>

#include "support/green_context.hpp"
#include "support/heap.hpp"
#include "support/testing.hpp"

namespace contract {

using support::footprint;
using tw::errc;
using tw::index_t;

template <class Operator>
struct subject {
  using op = Operator;

  template <class Args>
  static tw::status run(const op& made, const Args& args, tw::device_span workspace, cudaStream_t stream) {
    return made.run(args, workspace, stream);
  }
};

template <class T, int Rank>
constexpr bool is_output(const tw::view<T, Rank>& /*tensor*/) {
  return !std::is_const_v<T>;
}

/// The same shape and type, at another address.
template <class T, int Rank>
tw::view<T, Rank> moved_to(const void* data, const tw::view<T, Rank>& tensor) {
  index_t extents[Rank];
  index_t strides[Rank];
  for (int axis = 0; axis < Rank; ++axis) extents[axis] = tensor.extent(axis), strides[axis] = tensor.stride(axis);
  if constexpr (std::is_void_v<T>) {
    return {const_cast<void*>(data), tensor.type(), extents, strides};
  } else {
    return {static_cast<T*>(const_cast<void*>(data)), extents, strides};
  }
}

/// An axis of any length that takes no memory.
template <class View>
View stretched(const View& tensor, int axis, index_t extent) {
  return tensor.slice(axis, 0, extent, 0);
}

inline void require_refusal(const tw::status& outcome, errc code, const std::string& part) {
  REQUIRE_ERROR(outcome, part);
  REQUIRE(outcome.code() == code);
}

template <class Subject>
class trial {
  using op = typename Subject::op;
  using args_type = decltype(Subject::args(std::declval<support::device_pool&>()));

 public:
  void refuses_bad_calls() {
    for (const std::string& name : names()) {
      CAPTURE(name);
      const auto refuses = [&](const std::string& cause, const auto& change) {
        const args_type bad = changed(name, change);
        require_refusal(run(bad), errc::invalid_argument, cause);
        return made_.describe(bad);
      };
      refuses(name + " is a null pointer", [](auto tensor, int) { return moved_to(nullptr, tensor); });
      refuses(name + " points to host memory", [&](auto tensor, int) { return moved_to(host_.data(), tensor); });
      bool can_be_misaligned = true;
      changed(name,
              [&](auto tensor, int) { return can_be_misaligned = tensor.type() != tw::element_type::boolean, tensor; });
      if (can_be_misaligned)
        refuses(name + " is at", [&](auto tensor, int) { return moved_to(host_bytes() + 1, tensor); });
      const tw::description told =
          refuses("an extent is negative", [](auto tensor, int) { return tensor.flipped(-1); });
      CHECK(told.kernel.empty());
      CHECK(told.note.find(name + " is [-1") == 0);
      const auto longer = [](auto tensor, int axis) { return stretched(tensor, axis, tensor.extent(axis) + 1); };
      refuses("; expected [", longer);
      CHECK(made_.workspace_bytes(changed(name, longer)) == 0);
    }
    require_refusal(run({}), errc::invalid_argument, "");
    support::require_device_checks([&] { return run(args_); });
    require_untouched_and_usable();
  }

  void refuses_bad_workspaces() {
    const std::size_t needed = made_.workspace_bytes(args_);
    REQUIRE(needed > 0);
    const auto refuses = [&](const args_type& args, tw::device_span workspace, const std::string& cause) {
      require_refusal(Subject::run(made_, args, workspace, nullptr), errc::invalid_argument, cause);
    };
    refuses(args_, {}, "workspace is 0 bytes; this call needs " + std::to_string(needed));
    refuses(args_, {workspace_.data, needed - 1}, "this call needs");
    refuses(args_, {static_cast<char*>(workspace_.data) + 16, needed}, "expected a multiple of 256 bytes");
    for (const std::string& name : names()) {
      refuses(changed(name, [&](auto tensor, int) { return moved_to(workspace_.data, tensor); }), workspace_,
              "overlaps");
    }
    require_untouched_and_usable();
  }

  void refuses_bad_weights() {
    const auto refuses = [&](const std::string& cause, const auto& change) {
      auto bad = Subject::weights(gpu_);
      const std::string name = Subject::spoil_weight(bad, change);
      require_refusal(made_.set_weights(bad), errc::invalid_argument, name + cause);
      return op::create(bad, Subject::options()).error();
    };
    require_refusal(refuses(" is a null pointer", [](auto weight) { return moved_to(nullptr, weight); }),
                    errc::invalid_argument, "null pointer");
    require_refusal(refuses(" points to host memory", [&](auto weight) { return moved_to(host_.data(), weight); }),
                    errc::invalid_argument, "host memory");
    static_cast<void>(refuses(" is [", [](auto weight) { return stretched(weight, 0, weight.extent(0) + 1); }));
    support::require_device_checks([&] { return made_.set_weights(weights_); });
    require_untouched_and_usable();
  }

  void names_its_limits() {
    const auto huge = [](auto tensor, int axis) { return stretched(tensor, axis, index_t{1} << 41); };
    require_refusal(run(changed(names().front(), huge)), errc::unsupported, "at most 2^40 elements");
    const std::vector<tw::status> outcomes = Subject::past_limits(made_, args_, weights_);
    REQUIRE_FALSE(outcomes.empty());
    for (const tw::status& outcome : outcomes) require_refusal(outcome, errc::unsupported, "the limit is");
  }

  void sizes_its_workspace_from_shapes() {
    const std::size_t needed = made_.workspace_bytes(args_);
    CHECK(made_.workspace_bytes(all_changed([](auto tensor, int) { return moved_to(nullptr, tensor); })) == needed);
    CHECK(made_.workspace_bytes(
              all_changed([](auto tensor, int) { return is_output(tensor) ? decltype(tensor)() : tensor; })) == needed);
    CHECK(made_.workspace_bytes(args_type{}) == 0);
    CHECK_FALSE(made_.describe(args_).kernel.empty());
    CHECK(made_.describe(args_).held_bytes > 0);
    CHECK(made_.describe(args_type{}).held_bytes == made_.describe(args_).held_bytes);
  }

  void takes_empty_calls() {
    const args_type empty = all_changed([](auto tensor, int axis) { return tensor.slice(axis, 0, 0); });
    CHECK(made_.workspace_bytes(empty) == 0);
    CHECK(made_.describe(empty).kernel == "none: the call is empty");
    REQUIRE_OK(Subject::run(made_, empty, {}, nullptr));
    support::require_current_device_check([&] { return Subject::run(made_, empty, {}, nullptr); });
    require_untouched_and_usable();
  }

  void frees_what_it_allocates() {
    support::require_clean_allocation([&](const tw::allocator& source) {
      auto options = Subject::options();
      options.allocator = source;
      return op::create(weights_, options).error();
    });
  }

  void leaves_the_heap_alone() {
    const support::green_context part(8);
    for (cudaStream_t stream : {cudaStream_t{}, part.stream()}) {
      REQUIRE_OK(Subject::run(made_, args_, workspace_, stream));  // the runtime may set itself up
      const int before = support::heap_allocations();
      const tw::status outcome = Subject::run(made_, args_, workspace_, stream);
      const int by_run = support::heap_allocations() - before;
      static_cast<void>(made_.describe(args_type{}));
      const int by_a_message = support::heap_allocations() - before - by_run;
      REQUIRE_OK(outcome);
      CHECK(by_run == 0);
      CHECK(by_a_message > 0);
      support::check_cuda(cudaStreamSynchronize(stream));
    }
  }

  /// The workspace comes from the capture itself.
  void follows_new_weights_in_a_graph() {
    const support::unique_stream stream = support::make_stream();
    const support::unique_graph graph = support::capture(
        [&](cudaStream_t on) {
          tw::device_span workspace{nullptr, workspace_.bytes};
          support::check_cuda(cudaMallocAsync(&workspace.data, workspace.bytes, on));
          const args_type on_host =
              changed(names().front(), [&](auto tensor, int) { return moved_to(host_.data(), tensor); });
          REQUIRE_ERROR(Subject::run(made_, on_host, workspace, on), "points to host memory");
          const tw::status outcome = Subject::run(made_, args_, workspace, on);
          support::check_cuda(cudaFreeAsync(workspace.data, on));
          return outcome;
        },
        stream.get());
    weights_ = Subject::weights(gpu_);
    support::check_cuda(cudaDeviceSynchronize());
    REQUIRE_OK(made_.set_weights(weights_, stream.get()));
    support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
    support::check_cuda(cudaStreamSynchronize(stream.get()));
    require_bits_of_a_new_operator();
  }

  /// Two layers share the operator, and the first one's packed weights are moved.
  void uses_the_callers_memory() {
    const std::size_t bytes = made_.describe(args_).held_bytes;
    const tw::device_span first = gpu_.workspace(bytes);
    const tw::device_span moved = gpu_.workspace(bytes);
    require_refusal(made_.use_memory({first.data, bytes - 1}), errc::invalid_argument, "packed is");
    weights_ = Subject::weights(gpu_);
    REQUIRE_OK(made_.use_memory(first));
    REQUIRE_OK(made_.set_weights(weights_));
    support::check_cuda(cudaMemcpy(moved.data, first.data, bytes, cudaMemcpyDeviceToDevice));
    REQUIRE_OK(made_.set_weights(Subject::weights(gpu_)));
    REQUIRE_OK(made_.use_memory(moved));
    require_untouched_and_usable();
  }

  /// The operator is moved first, since its packed weights must not mind.
  void repeats_its_bits() {
    const op moved = std::move(made_);
    support::require_repeatable([&](support::device_pool& pool) {
      const args_type args = with_new_outputs(pool);
      const tw::device_span workspace = pool.workspace(workspace_.bytes);
      return support::call{
          [&moved, args, workspace](cudaStream_t on) { return Subject::run(moved, args, workspace, on); },
          outputs_of(args)};
    });
  }

 private:
  op create() const { return example::unwrap(op::create(weights_, Subject::options())); }
  tw::status run(const args_type& args) const { return Subject::run(made_, args, workspace_, nullptr); }
  const char* host_bytes() const { return reinterpret_cast<const char*>(host_.data()); }

  std::vector<std::string> names() {
    std::vector<std::string> all;
    Subject::each_tensor(args_, [&](const char* name, auto& /*tensor*/, int /*axis*/) { all.emplace_back(name); });
    return all;
  }

  /// With `change(tensor, batch axis)` in the place of one tensor, or of all if `name` is empty.
  template <class Change>
  args_type changed(const std::string& name, const Change& change) const {
    args_type args = args_;
    Subject::each_tensor(args, [&](const char* own, auto& tensor, int axis) {
      if (name.empty() || name == own) tensor = change(tensor, axis);
    });
    return args;
  }

  template <class Change>
  args_type all_changed(const Change& change) const {
    return changed("", change);
  }

  args_type with_new_outputs(support::device_pool& pool) const {
    return all_changed([&](auto tensor, int) {
      return is_output(tensor) ? moved_to(pool.allocate(footprint::of(tensor)).data, tensor) : tensor;
    });
  }

  static std::vector<footprint> outputs_of(args_type args) {
    std::vector<footprint> outputs;
    Subject::each_tensor(args, [&](const char* /*name*/, auto& tensor, int /*axis*/) {
      if (is_output(tensor)) outputs.push_back(footprint::of(tensor));
    });
    return outputs;
  }

  void require_bits_of_a_new_operator() {
    const args_type fresh = with_new_outputs(gpu_);
    REQUIRE_OK(Subject::run(create(), fresh, workspace_, nullptr));
    const std::vector<footprint> got = outputs_of(args_);
    const std::vector<footprint> want = outputs_of(fresh);
    for (std::size_t i = 0; i < got.size(); ++i) {
      CHECK(support::written_bytes(got[i]) > 0);
      CHECK(support::same_bits(got[i], want[i]));
    }
    CHECK(gpu_.guards_intact());
  }

  void require_untouched_and_usable() {
    for (const footprint& output : outputs_of(args_)) CHECK(support::written_bytes(output) == 0);
    REQUIRE_OK(run(args_));
    require_bits_of_a_new_operator();
  }

  support::device_pool gpu_;
  std::vector<double> host_ = std::vector<double>(1 << 16);
  decltype(Subject::weights(gpu_)) weights_ = Subject::weights(gpu_);
  args_type args_ = Subject::args(gpu_);
  op made_ = create();
  tw::device_span workspace_ = gpu_.workspace(made_.workspace_bytes(args_) + tw::memory_alignment);
};

}  // namespace contract

#define CONTRACT_CASE(promise, subjects)                                        \
  TEMPLATE_LIST_TEST_CASE("contract: " #promise, "[gpu][contract]", subjects) { \
    REQUIRE_GPU();                                                              \
    contract::trial<TestType>().promise();                                      \
  }

#define CONTRACT_CASES(subjects)                           \
  CONTRACT_CASE(refuses_bad_calls, subjects)               \
  CONTRACT_CASE(refuses_bad_workspaces, subjects)          \
  CONTRACT_CASE(refuses_bad_weights, subjects)             \
  CONTRACT_CASE(names_its_limits, subjects)                \
  CONTRACT_CASE(sizes_its_workspace_from_shapes, subjects) \
  CONTRACT_CASE(takes_empty_calls, subjects)               \
  CONTRACT_CASE(frees_what_it_allocates, subjects)         \
  CONTRACT_CASE(leaves_the_heap_alone, subjects)           \
  CONTRACT_CASE(follows_new_weights_in_a_graph, subjects)  \
  CONTRACT_CASE(uses_the_callers_memory, subjects)         \
  CONTRACT_CASE(repeats_its_bits, subjects)
