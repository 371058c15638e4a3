#include <tileweld/core/kernel.cuh>
#include <tileweld/reference/common.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/swizzle.cuh>

#include <set>

#include "support/launch.hpp"
#include "support/testing.hpp"

namespace tile = tw::detail::tile;

namespace {

template <tile::accuracy Level, class Real>
__global__ void activate_kernel(tw::activation function, tw::view<const Real, 1> x, tw::view<Real, 1> y) {
  tw::detail::for_each_index(x.size(), [&](tw::index_t i) {
    Real value[] = {x(i)};
    tile::activate_each<Level>(function, value);
    y(i) = value[0];
  });
}

template <tile::accuracy Level, class Real>
double activation_error(const tw::activation& function) {
  constexpr tw::index_t count = 4096;
  support::device_pool gpu;
  support::host_pool cpu;
  const auto x = gpu.normal<Real>({count}, 3);
  const auto y = gpu.poisoned<Real>({count});
  support::launch(activate_kernel<Level, Real>, {4, 128}, function, x, y);
  const auto want = cpu.copy(x);
  for (tw::index_t i = 0; i < count; ++i) want(i) = tw::reference::detail::activate(function, want(i));
  return support::relative_error(cpu.copy(y), want);
}

template <int SwizzleBytes>
void check_swizzle() {
  using layout = tile::swizzled_tile<__half, 16, 128, SwizzleBytes>;
  std::set<unsigned> offsets;
  for (unsigned i = 0; i < 16 * 128; ++i) offsets.insert(layout::offset(i / 128, i % 128));
  CHECK(offsets.size() == 16 * 128);
  CHECK(*offsets.rbegin() == layout::bytes - 2);
  // One matrix of an ldmatrix: eight rows of 16 bytes, from any row on, must cover all 32 banks.
  for (unsigned first = 0; first < 8; ++first) {
    std::set<unsigned> bank_groups;
    for (unsigned row = first; row < first + 8; ++row) bank_groups.insert(layout::offset(row, 24) % 128 / 16);
    CHECK(bank_groups.size() == 8);
  }
}

}  // namespace

TEST_CASE("a swizzled tile is a permutation without bank conflicts") {
  check_swizzle<16>();
  check_swizzle<32>();
  check_swizzle<64>();
  check_swizzle<128>();
}

TEST_CASE("a warpgroup's sums cover its tile once") {
  std::set<std::pair<int, int>> covered;
  for (int i = 0; i < 128 * 16; ++i) covered.insert({tile::sum_row(i / 16, i % 16), tile::sum_column(i / 16, i % 16)});
  CHECK(covered.size() == 64 * 32);
  CHECK(*covered.rbegin() == std::pair{63, 31});
}

TEST_CASE("every activation meets its accuracy", "[gpu]") {
  REQUIRE_GPU();
  for (int kind = 0; kind <= static_cast<int>(tw::detail::last_activation_kind); ++kind) {
    CAPTURE(kind);
    const tw::activation function{static_cast<tw::activation_kind>(kind), 0.2F};
    CHECK(activation_error<tile::accuracy::fast, float>(function) < 5e-4);
    CHECK(activation_error<tile::accuracy::full, float>(function) < 3e-7);
    CHECK(activation_error<tile::accuracy::full, double>(function) < 1e-15);
  }
}
