// The GEMM's kernels, beside other work on the card.
#include <tileweld/core/inspect.cuh>
#include <tileweld/gemm/engine.cuh>

#include "support/busy_card.hpp"

namespace gemm_test {
namespace {

using namespace tw::detail;  // NOLINT(google-build-using-namespace): the GEMM is internal.

/// One for each way that a consumer reads a stage: by wgmma alone, into its registers, and after the splitters.
template <class In, gemm::major A, gemm::math Math>
struct reading {
  using element = In;
  using kernels =
      gemm::engine<In, In, gemm::add_column_bias<float>, gemm::layout<A, gemm::major::k>, Math, gemm::widths<128>>;
  static constexpr gemm::major a_major = A;
};

using readings =
    std::tuple<reading<__half, gemm::major::k, gemm::math::native>, reading<float, gemm::major::mn, gemm::math::native>,
               reading<float, gemm::major::k, gemm::math::split>>;

TEMPLATE_LIST_TEST_CASE("the GEMM is steady on a busy card", "[gpu][busy]", readings) {
  REQUIRE_GPU();
  using T = typename TestType::element;
  constexpr tw::index_t rows = 256;
  constexpr tw::index_t columns = 128;
  constexpr tw::index_t depth = 14 * gemm::line_bytes / sizeof(T);  // twice round the longest ring
  support::device_pool gpu;
  const auto a = gpu.normal<T>({1, rows, depth}, 1, 0,
                               {TestType::a_major == gemm::major::k ? std::vector{0, 1, 2} : std::vector{0, 2, 1}});
  const gemm::arguments<T, T> args{a, gpu.normal<T>({1, columns, depth}), gpu.poisoned<T>({1, rows, columns})};
  const tw::view<float, 1> bias = gpu.normal<float>({columns});
  const device_facts device = example::unwrap(inspect_device<typename TestType::kernels>({}));
  typename TestType::kernels multiply;
  REQUIRE_OK(multiply.load(device));

  const gemm::plan plan = GENERATE(gemm::plan{}, gemm::plan{true, columns, false}, gemm::plan{true, columns, true});
  if (plan.hopper && !device.hopper) return;
  INFO(plan.text());
  support::require_steady_on_busy_card(
      {[&](cudaStream_t stream) { return multiply.run(args, plan, gemm::add_column_bias<float>(bias.data()), stream); },
       {footprint::of(args.a), footprint::of(args.b), footprint::of(bias)},
       {footprint::of(args.c)}});
}

}  // namespace
}  // namespace gemm_test
