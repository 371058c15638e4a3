// The product's kernels, beside other work on the card.
#include <tileweld/core/inspect.cuh>
#include <tileweld/product/product.cuh>

#include "support/busy_card.hpp"

namespace product_test {
namespace {

using namespace tw::detail;  // NOLINT(google-build-using-namespace): the product is internal.

/// One for each way that a consumer reads a stage: by wgmma alone, into its registers, and after the splitters.
template <class In, major A, product_math Math>
struct reading {
  using element = In;
  using kernels = product<In, In, add_column_bias<float>, product_layout<A, major::k>, Math, product_widths<128>>;
  static constexpr major a_major = A;
};

using readings =
    std::tuple<reading<__half, major::k, product_math::native>, reading<float, major::mn, product_math::native>,
               reading<float, major::k, product_math::split>>;

TEMPLATE_LIST_TEST_CASE("the product is steady on a busy card", "[gpu][busy]", readings) {
  REQUIRE_GPU();
  using T = typename TestType::element;
  constexpr tw::index_t rows = 256;
  constexpr tw::index_t columns = 128;
  constexpr tw::index_t depth = 14 * products::line_bytes / sizeof(T);  // twice round the longest ring
  support::device_pool gpu;
  const auto a = gpu.normal<T>({1, rows, depth}, 1, 0,
                               {TestType::a_major == major::k ? std::vector{0, 1, 2} : std::vector{0, 2, 1}});
  const product_args<T, T> args{a, gpu.normal<T>({1, columns, depth}), gpu.poisoned<T>({1, rows, columns})};
  const tw::view<float, 1> bias = gpu.normal<float>({columns});
  const device_facts device = example::unwrap(inspect_device<typename TestType::kernels>({}));
  const auto multiply = example::unwrap(TestType::kernels::create(device));

  const product_plan plan =
      GENERATE(product_plan{}, product_plan{true, columns, false}, product_plan{true, columns, true});
  if (plan.hopper && !device.hopper) return;
  INFO(plan.text());
  support::require_steady_on_busy_card(
      {[&](cudaStream_t stream) { return multiply.run(args, plan, add_column_bias<float>(bias.data()), stream); },
       {footprint::of(args.a), footprint::of(args.b), footprint::of(bias)},
       {footprint::of(args.c)}});
}

}  // namespace
}  // namespace product_test
