#include <tileweld/core/inspect.cuh>
#include <tileweld/gemm/engine.cuh>
#include <tileweld/reference/common.cuh>

#include <set>
#include <tuple>

#include "support/testing.hpp"

namespace gemm_test {

using namespace tw::detail;  // NOLINT(google-build-using-namespace): the GEMM is internal.
using tw::index_t;

/// Its result depends on every term and coordinate, so a mix-up of any two shows.
template <class Sum>
struct mark_lines : gemm::identity {
  __host__ __device__ static Sum row_term(int batch, int row) { return static_cast<Sum>((batch + row) & 7) / 4; }
  __host__ __device__ static Sum column_term(int batch, int column) {
    return static_cast<Sum>((batch + column) % 11) / -8;
  }

  __host__ __device__ Sum operator()(Sum sum, const gemm::element<Sum>& at) const {
    return (at.batch + at.row + at.column == 100 ? -sum : sum) + at.row_term + at.column_term + at.element_term;
  }
};

/// The same through `visit`, with a term for each element.
template <class Sum>
struct mark_elements : mark_lines<Sum> {
  __host__ __device__ static Sum element_term(int batch, int row, int column) {
    return static_cast<Sum>((batch + row + 3 * column) & 15) / 16;
  }

  template <class Body>
  __device__ void visit(Sum /*row_term*/, Body body) const {
    body(mark_lines<Sum>{});
  }
  __device__ Sum operator()(Sum /*sum*/, const gemm::element<Sum>& /*at*/) const { return 0; }
};

struct shape {
  index_t batch;
  index_t m;
  index_t n;
  index_t k;
};

template <class In, class Out, gemm::major A, gemm::major B, gemm::math Math = gemm::math::native>
struct variant {
  using sum = sum_t<In>;
  using epilogue = std::conditional_t<std::is_same_v<In, __half>, mark_elements<sum>, mark_lines<sum>>;
  using kernels = gemm::engine<In, Out, epilogue, gemm::layout<A, B>, Math>;
  using traits = gemm::traits<In, Out, epilogue, gemm::layout<A, B>, Math>;

  static double tolerance() {
    const bool is_tf32 = std::is_same_v<In, float> && Math == gemm::math::native;
    return is_tf32                                       ? 5e-4
           : is_16_bit<In> && Math == gemm::math::native ? greatest(1e-5, support::tolerance<Out>())
                                                         : support::tolerance<Out>() / 10;
  }

  /// Contiguous along `inner`, in rows that are padded to 16 bytes, and by `skew` elements more.
  static support::placement place(int inner, index_t length, index_t skew) {
    return {{0, 3 - inner, inner}, round_up(length, 8) - length + skew};
  }

  /// Runs the portable kernel, and every Hopper plan where the arguments allow them.
  static void check(const shape& size, index_t skew, bool shared_b) {
    CAPTURE(size.batch, size.m, size.n, size.k, skew, shared_b);
    support::device_pool gpu;
    support::host_pool cpu;
    const auto operand = [&](gemm::major order, index_t batch, index_t rows, double scale) -> tw::view<const In, 3> {
      const auto made = gpu.normal<In>({batch, rows, size.k}, scale, 0,
                                       order == gemm::major::k ? place(2, size.k, skew) : place(1, rows, skew));
      return batch == size.batch ? made : made.select(0, 0).broadcast(0, size.batch);
    };
    gemm::arguments<In, Out> args{
        operand(A, size.batch, size.m, 0.5), operand(B, shared_b ? 1 : size.batch, size.n, 0.5), {}};
    const auto want = expected(cpu.copy(args.a), cpu.copy(args.b), cpu);

    const device_facts device = example::unwrap(inspect_device<kernels>({}));
    kernels multiply;
    REQUIRE_OK(multiply.load(device));
    const auto run = [&](const gemm::plan& plan) {
      INFO(plan.text());
      const index_t written = plan.hopper ? round_up(size.n, tile::vector_length<Out>) : size.n;
      args.c = gpu.poisoned<Out>({size.batch, size.m, written}, place(2, written, skew)).slice(2, 0, size.n);
      REQUIRE_OK(multiply.run(args, plan, {}, nullptr));
      CHECK(support::relative_error(support::host_pool().copy(args.c), want) < tolerance());
    };
    run({});
    const bool hopper = multiply.plan_for(args).hopper;
    CHECK(hopper == (device.hopper && traits::has_hopper_kernel && skew == 0));
    for (int width = 64; hopper && width <= gemm::all_widths::widest(traits::split); width *= 2) {
      run({true, width, false});
      if (width > 64) run({true, width, true});
    }
    CHECK(gpu.guards_intact());
    args.keeps_padding = true;
    CHECK(multiply.plan_for(args).hopper == (hopper && size.n % tile::vector_length<Out> == 0));
  }

  static tw::view<double, 3> expected(const tw::view<double, 3>& a, const tw::view<double, 3>& b,
                                      support::host_pool& cpu) {
    const auto want = cpu.poisoned({a.extent(0), a.extent(1), b.extent(1)});
    const mark_elements<double> marks;
    tw::reference::detail::parallel_for(a.extent(0) * a.extent(1), [&](index_t row) {
      const auto p = static_cast<int>(row / a.extent(1));
      const auto i = static_cast<int>(row % a.extent(1));
      for (int j = 0; j < b.extent(1); ++j) {
        want(p, i, j) = mark_lines<double>()(tw::reference::detail::dot(&a(p, i, 0), &b(p, j, 0), a.extent(2)),
                                             {p, i, j, true, marks.row_term(p, i), marks.column_term(p, j),
                                              gemm::has_element_terms<epilogue> ? marks.element_term(p, i, j) : 0});
      }
    });
    return want;
  }
};

using variants = std::tuple<
    variant<__nv_bfloat16, __nv_bfloat16, gemm::major::k, gemm::major::mn>,
    variant<__half, float, gemm::major::mn, gemm::major::k>, variant<float, __half, gemm::major::k, gemm::major::k>,
    variant<float, float, gemm::major::mn, gemm::major::k>, variant<__half, float, gemm::major::mn, gemm::major::mn>,
    variant<float, float, gemm::major::k, gemm::major::k, gemm::math::split>,
    variant<float, float, gemm::major::mn, gemm::major::k, gemm::math::split>,
    variant<float, float, gemm::major::k, gemm::major::mn, gemm::math::split>,
    variant<float, float, gemm::major::mn, gemm::major::mn>, variant<double, double, gemm::major::mn, gemm::major::k>>;

TEMPLATE_LIST_TEST_CASE("the GEMM is right on ragged edges", "[gpu][sanitize]", variants) {
  REQUIRE_GPU();
  TestType::check({2, 133, 267, 77}, GENERATE(0, 1, 2), false);
}

TEMPLATE_LIST_TEST_CASE("the GEMM is right on thin, deep and many tiles", "[gpu]", variants) {
  REQUIRE_GPU();
  TestType::check({3, 2, 5, 3}, 0, false);
  TestType::check({1, 70, 90, 5000}, 0, false);
  TestType::check({150, 130, 9, 24}, 0, true);
  TestType::check({70, 300, 400, 100}, 0, false);
  TestType::check({3, 1100, 300, 200}, 0, true);
}

TEST_CASE("a schedule visits every tile once") {
  const gemm::plan plan{true, 128, GENERATE(false, true), "", GENERATE(0, 20)};
  constexpr int down = 19;
  constexpr int across = 5;
  constexpr int batch = 9;
  const gemm::schedule order(batch, down * 128 - 1, across * 128 - 127, plan);
  std::multiset<std::tuple<int, int, int>> seen;
  for (index_t block = 0; block < order.units * plan.cluster(); ++block) {
    const gemm::tile_place place = order.locate(block / plan.cluster(), static_cast<int>(block % plan.cluster()));
    seen.emplace(place.batch, place.row, place.column);
  }
  for (int i = 0; i < batch * down * across; ++i)
    CHECK(seen.count({i / (down * across), i / across % down * 128, i % across * 128}) == 1);
}

TEST_CASE("every block of a GEMM meets the light tiles at a ragged edge") {
  constexpr int blocks = 132;
  const gemm::schedule order(132, 384, 384, {true, 256, false, "", blocks});
  for (int block = 0; block < blocks; ++block) {
    int light = 0;
    for (index_t unit = block; unit < order.units; unit += blocks) light += order.locate(unit, 0).column / 256;
    CHECK(light == 3);
  }
}

TEST_CASE("large GEMMs take wide tiles in pairs, and small ones fill the card") {
  constexpr int multiprocessors = 132;
  const gemm::plan large = gemm::fastest_hopper_plan({100, 2000, 2000, 32}, multiprocessors);
  CHECK((large.tile_n == 256 && large.cluster() == 2));
  CHECK(gemm::fastest_hopper_plan({1, 2048, 256, 16}, multiprocessors).tile_n == 64);
  CHECK(gemm::fastest_hopper_plan({100, 1000, 1000, 16, true}, multiprocessors).tile_n == 128);
  CHECK(gemm::fastest_hopper_plan<gemm::widths<64>>({100, 1000, 1000, 16}, multiprocessors).tile_n == 64);
}

}  // namespace gemm_test
