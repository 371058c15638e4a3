// The GEMM of split weights, at sizes that its callers would leave to the plain one.
#include <tileweld/core/inspect.cuh>
#include <tileweld/gemm/split_weights.cuh>
#include <tileweld/reference/common.cuh>

#include "support/busy_card.hpp"

namespace gemm_test {
namespace {

using namespace tw::detail;  // NOLINT(google-build-using-namespace): the GEMM is internal.
using tw::index_t;

template <gemm::major A>
struct packed_layer {
  using epilogue = gemm::add_column_bias<float>;
  using kernels = gemm::engine<float, float, epilogue, gemm::layout<A, gemm::major::k, A == gemm::major::k>,
                               gemm::math::packed, gemm::widths<128>>;
  static constexpr int a_inner = A == gemm::major::k ? 2 : 1;

  support::device_pool gpu;
  device_facts device = example::unwrap(inspect_device<kernels>({}));
  kernels engine;
  gemm::split_weights<> layer;
  tw::view<float, 3> a;
  tw::view<float, 2> weight;
  tw::view<float, 1> bias;
  tw::view<float, 3> c;

  /// Rows are padded to 16 bytes, and those of c may be written that far.
  void make(index_t batch, index_t m, index_t n, index_t k) {
    const index_t m_padded = round_up(m, 4);
    const index_t k_padded = round_up(k, 4);
    a = gpu.normal<float>({batch, m_padded, k_padded}, 1, 0, {{0, 3 - a_inner, a_inner}}).slice(1, 0, m).slice(2, 0, k);
    weight = gpu.normal<float>({n, k});
    bias = gpu.normal<float>({n});
    c = gpu.poisoned<float>({batch, m_padded, round_up(n, 4)}, {{0, a_inner, 3 - a_inner}})
            .slice(1, 0, m)
            .slice(2, 0, n);
    REQUIRE_OK(engine.load(device));
    REQUIRE_OK(layer.load(n, k, device));
    arena counter;
    layer.carve(counter);
    arena places(gpu.workspace(counter.bytes()).data);
    layer.carve(places);
  }

  tw::status run(cudaStream_t stream) const {
    TILEWELD_TRY(layer.pack(weight, stream));
    return engine.run({a, layer.parts(), c}, epilogue(bias.data()), stream);
  }

  double error() const {
    support::host_pool cpu;
    const auto x = cpu.copy(a);
    const auto w = cpu.copy(weight);
    const auto b = cpu.copy(bias);
    const auto want = cpu.poisoned({c.extent(0), c.extent(1), c.extent(2)});
    tw::reference::detail::parallel_for(c.extent(0) * c.extent(1), [&](index_t row) {
      const index_t p = row / c.extent(1);
      const index_t i = row % c.extent(1);
      for (index_t j = 0; j < c.extent(2); ++j)
        want(p, i, j) = b(j) + tw::reference::detail::dot(&x(p, i, 0), &w(j, 0), x.extent(2));
    });
    return support::relative_error(cpu.copy(c), want);
  }
};

using packed_layers = std::tuple<packed_layer<gemm::major::k>, packed_layer<gemm::major::mn>>;

TEMPLATE_LIST_TEST_CASE("the GEMM of split weights is right on ragged edges", "[gpu][sanitize]", packed_layers) {
  REQUIRE_GPU();
  TestType test;
  if (!test.device.hopper) return;
  const auto [batch, rows] = GENERATE(std::pair{2, 37}, std::pair{1, 131}, std::pair{1, 801});  // the last two in pairs
  test.make(batch, rows, 133, 259);
  REQUIRE_OK(test.run(nullptr));
  CHECK(test.error() < support::tolerance<float>() / 10);
  CHECK(test.gpu.guards_intact());
}

TEMPLATE_LIST_TEST_CASE("the GEMM of split weights is steady on a busy card", "[gpu][busy]", packed_layers) {
  REQUIRE_GPU();
  TestType test;
  if (!test.device.hopper) return;
  test.make(1, GENERATE(128, 256), 128, 288);
  support::require_steady_on_busy_card({[&](cudaStream_t stream) { return test.run(stream); },
                                        {footprint::of(test.a), footprint::of(test.weight), footprint::of(test.bias)},
                                        {footprint::of(test.c)}});
}

}  // namespace
}  // namespace gemm_test
