#include <tileweld/core/check.cuh>

#include <array>
#include <set>

#include "support/second_device.hpp"
#include "support/testing.hpp"

using tw::detail::any_extent;
using tw::detail::check_device;
using tw::detail::check_tensors;
using tw::detail::field_list;
using tw::detail::footprint;

namespace {

std::set<tw::index_t> addresses(const tw::view<float, 3>& tensor, const float* origin) {
  std::set<tw::index_t> found;
  for (tw::index_t i = 0; i < tensor.size(); ++i) {
    found.insert(&tensor(i / tensor.extent(2) / tensor.extent(1), i / tensor.extent(2) % tensor.extent(1),
                         i % tensor.extent(2)) -
                 origin);
  }
  return found;
}

}  // namespace

TEST_CASE("a fault names the argument, what it was and what was expected") {
  std::array<float, 64> data{};
  const auto says = [](const char* message, const auto& fields, tw::errc code = tw::errc::invalid_argument) {
    CHECK(check_tensors(fields).code() == code);
    REQUIRE_ERROR(check_tensors(fields), message);
  };
  says("layer 1: w is [4, 5]; expected [any, 6]", [&](field_list& list) {
    list.enter("layer", 1);
    list.input("w", tw::view(data.data(), 4, 5), {any_extent, 6});
    list.input("later", tw::view(data.data(), 4), {5});
  });
  says("layers[2].weight is missing; expected [3, 3]", [](field_list& list) {
    list.optional_input("bias", tw::any_view<1>(), {3});
    list.linear({"layers", 2}, {}, 3, 3);
  });
  says("x is [-2, 4]; an extent is negative",
       [&](field_list& list) { list.input("x", tw::view(data.data(), -2, 4), {any_extent, 4}); });
  says(
      "at most 2^40 elements",
      [&](field_list& list) {
        list.input("x", tw::view(data.data(), 1LL << 40, 1LL << 40, 4), {any_extent, any_extent, 4});
      },
      tw::errc::unsupported);
  says("n is 0; expected at least 1", [](field_list& list) { list.size("n", 0, 1, 8); });
  says("n is 9; the limit is 8", [](field_list& list) { list.size("n", 9, 1, 8); }, tw::errc::unsupported);
  says("x is a null pointer", [](field_list& list) {
    list.input("empty", tw::view(static_cast<float*>(nullptr), 0, 4), {0, 4});
    list.input("x", tw::view(static_cast<float*>(nullptr), 4), {4});
  });
  says("w holds int32; expected a floating type", [&](field_list& list) {
    list.input("w", tw::any_view<1>(data.data(), tw::element_type::int32, {4}, {1}), {4});
  });
  says("an output's elements must not overlap",
       [&](field_list& list) { list.output("y", tw::view(data.data(), 4).broadcast(0, 2), {2, 4}); });
}

TEST_CASE("an output may share memory with an input only in place") {
  std::array<float, 64> data{};
  const auto verdict = [](const tw::view<float, 2>& x, const tw::view<float, 2>& y, bool in_place) {
    return check_tensors([&](field_list& list) {
      list.input("x", x, {any_extent, any_extent});
      list.output("y", y, {any_extent, any_extent}, {in_place ? "x" : "another"});
    });
  };
  const auto whole = tw::view(data.data(), 8, 8);
  REQUIRE_ERROR(verdict(whole, whole, false), "y overlaps x");
  REQUIRE_OK(verdict(whole, whole, true));
  REQUIRE_ERROR(verdict(whole, whole.transposed(), true), "y overlaps x");
  REQUIRE_OK(verdict(whole.chunk(0, 0, 2), whole.chunk(0, 1, 2).flipped(0), false));
  REQUIRE_OK(verdict(whole.chunk(1, 0, 2), whole.chunk(1, 1, 2), false));
  REQUIRE_OK(verdict(whole.slice(1, 0, 4, 2), whole.slice(1, 1, 4, 2), false));
}

TEST_CASE("no overlap of random strided tensors goes unnoticed") {
  std::array<float, 1024> data{};
  std::mt19937 random(1);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution<tw::index_t>(low, high)(random); };
  const auto draw = [&] {
    return tw::view(data.data() + between(480, 540), {between(1, 3), between(1, 3), between(1, 4)},
                    {8 * between(-6, 6), 2 * between(-6, 6), between(-3, 3)});
  };
  int overlapping = 0;
  int missed = 0;
  for (int i = 0; i < 20000; ++i) {
    const auto a = draw();
    const auto b = draw();
    std::set<tw::index_t> both = addresses(a, data.data());
    const std::set<tw::index_t> of_b = addresses(b, data.data());
    const std::size_t apart = both.size() + of_b.size();
    if (static_cast<tw::index_t>(both.size()) < a.size() && footprint::of(a).elements_are_distinct()) ++missed;
    both.insert(of_b.begin(), of_b.end());
    if (both.size() == apart) continue;
    ++overlapping;
    if (!may_overlap(footprint::of(a), footprint::of(b))) ++missed;
  }
  CHECK(overlapping > 1000);
  CHECK(missed == 0);
}

TEST_CASE("an arena sizes what it carves") {
  alignas(tw::memory_alignment) std::array<char, 1024> memory{};
  tw::detail::arena counting;
  tw::detail::arena carving(memory.data());
  CHECK(counting.take<float>(65) == nullptr);
  CHECK(static_cast<void*>(carving.take<float>(65)) == memory.data());
  CHECK(counting.bytes() == 512);
  CHECK(static_cast<void*>(carving.take<char>(1)) == memory.data() + 512);
}

TEST_CASE("a tensor on another card is an error", "[gpu]") {
  REQUIRE_GPU();
  const int other = support::other_device().value_or(-1);
  if (other < 0) SKIP("there is one GPU");
  tw::detail::device_facts device;
  support::check_cuda(cudaGetDevice(&device.ordinal));
  support::check_cuda(cudaSetDevice(other));
  const tw::buffer elsewhere(4 * sizeof(float));
  support::check_cuda(cudaSetDevice(device.ordinal));
  const auto fields = [&](field_list& list) {
    list.input("x", tw::view(static_cast<const float*>(elsewhere.data()), 4), {4});
  };
  REQUIRE_ERROR(check_device(fields, device), "x is on device " + std::to_string(other));
  CHECK(check_device(fields, device).code() == tw::errc::wrong_device);
}

TEST_CASE("running out of memory leaves no error behind", "[gpu]") {
  REQUIRE_GPU();
  CHECK(tw::buffer::allocate(std::size_t{1} << 50).error().code() == tw::errc::out_of_memory);
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("the guard bands notice a stray write", "[gpu]") {
  REQUIRE_GPU();
  support::device_pool gpu;
  const auto [padding, stray] = GENERATE(std::pair{0, -1}, std::pair{0, 12}, std::pair{2, 4});
  const auto y = gpu.normal<float>({3, 4}, 1, 0, {{}, padding});
  REQUIRE(gpu.guards_intact());
  REQUIRE_FALSE(support::is_poisoned(y));
  support::check_cuda(cudaMemset(y.data() + stray, 0, 1));
  CHECK_FALSE(gpu.guards_intact());
}
