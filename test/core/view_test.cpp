#include <array>
#include <numeric>

#include <cuda/std/mdspan>

#include "support/testing.hpp"

TEST_CASE("a view is dense by default and reshapes without copying") {
  std::array<float, 24> data{};
  std::iota(data.begin(), data.end(), 0.0F);
  const auto x = tw::view(data.data(), 2, 3, 4);
  CHECK(x.size() == 24);
  CHECK(x(1, 2, 3) == 23);
  CHECK(x.transposed()(1, 3, 2) == 23);
  CHECK(x.transposed(0, 2)(3, 0, 1) == 15);
  CHECK(x.slice(2, 1, 2, 2)(0, 1, 1) == 7);
  CHECK(x.chunk(2, 1, 2)(1, 0, 0) == 14);
  CHECK(x.flipped(1)(0, 0, 1) == 9);
  CHECK(x.select(1, 2)(1, 1) == 21);
  CHECK(x.broadcast(1, 5)(1, 4, 0, 2) == 14);
}

TEST_CASE("a view typed at run time keeps its elements through reshaping") {
  std::array<__half, 6> data{};
  const tw::any_mutable_view<2> any = tw::view(data.data(), 2, 3);
  any.transposed().select(0, 2).store(1.5, 1);
  CHECK(any.type() == tw::element_type::float16);
  CHECK(__half2float(data[5]) == 1.5F);
  CHECK(tw::any_view<2>(any).flipped(0).load<double>(0, 2) == 1.5);
}

TEST_CASE("a reshaping out of range gives a negative extent") {
  std::array<float, 6> data{};
  const auto x = tw::view(data.data(), 2, 3);
  CHECK(x.slice(1, 2, 2).extent(0) == -1);
  CHECK(x.slice(2, 0, 1).extent(0) == -1);
  CHECK(x.chunk(1, 0, 2).extent(0) == -1);
  CHECK(x.select(0, 2).extent(0) == -1);
  CHECK(x.transposed(0, 2).extent(0) == -1);
}

TEST_CASE("an empty view is present and a default one is not") {
  CHECK(tw::view(static_cast<float*>(nullptr), 0, 64).present());
  CHECK_FALSE(tw::any_view<2>().present());
}

TEST_CASE("an mdspan converts to a view") {
  float data[6] = {0, 1, 2, 3, 4, 5};
  const cuda::std::mdspan<float, cuda::std::dextents<int, 2>, cuda::std::layout_left> span(data, 2, 3);
  const tw::view<const float, 2> typed = span;
  const tw::any_view<2> any = span;
  CHECK(typed(1, 2) == 5);
  CHECK(any.load<float>(0, 1) == 2);
}
