// What every test file includes: Catch2, the tensor pools, and the checks that all operators must pass.
#pragma once

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <string>
#include <vector>

#include "common/safetensors.hpp"
#include "support/graph.hpp"
#include "support/pools.hpp"
#include "support/stretches.hpp"

/// Skips the test where there is no GPU, or fails it under TILEWELD_REQUIRE_GPU=1.
#define REQUIRE_GPU() ::support::require_gpu()

/// Requires success of a status or a result, and shows the message otherwise.
#define REQUIRE_OK(...) REQUIRE(std::string(::tileweld::detail::status_of(__VA_ARGS__).message()) == "")

/// Requires a failure whose message contains `part`.
#define REQUIRE_ERROR(outcome, part)                                                         \
  do {                                                                                       \
    const std::string error_message = ::tileweld::detail::status_of(outcome).message();      \
    INFO("the message is \"" << error_message << "\"; expected \"" << (part) << "\" in it"); \
    REQUIRE(error_message.find(part) != std::string::npos);                                  \
  } while (false)

namespace support {

void require_gpu();

int count_from_environment(const char* variable, int otherwise);

/// A file of TILEWELD_DATA, without its extension. The test skips where that variable is not set.
example::safetensors data_file(const std::string& name);

/// test/cases/<name>.safetensors.
example::safetensors case_file(const std::string& name);

/// Of the first card, for sizes that fill it.
int multiprocessors();

/// How many cases a property test draws: TILEWELD_PROPERTY_CASES, or else `quick_count`.
int property_cases(int quick_count);

// The next two checks also call the operator with someone else's CUDA error pending.

/// One call of an operator, with outputs and a workspace of its own.
struct call {
  enqueue_function run;
  std::vector<footprint> outputs;  // footprint::of(args.y), ...
};

/// Requires the same bits from the default stream, from a replayed graph, and from each of many runs by eight threads
/// on their own streams, which is what shows a race in a ring of stages: give it enough work for the rings to go round.
/// `make_call` allocates fresh outputs from the pool; the operator and the inputs stay the same.
void require_repeatable(const std::function<call(device_pool&)>& make_call);

/// Requires that `create` reports out of memory whichever of its allocations fails, and that nothing leaks.
/// `create_with` creates an operator with the allocator, drops it, and returns `result::error()`.
void require_clean_allocation(const std::function<tw::status(const tw::allocator&)>& create_with);

/// Requires that an otherwise valid call is refused while the runtime reports that another device is current.
void require_current_device_check(const std::function<tw::status()>& valid_call);

/// The same, and again while it reports that the tensors are on another.
void require_device_checks(const std::function<tw::status()>& valid_call);

}  // namespace support
