// Fixed tiles, and the device functions: a whole update built from them and a naive sum over k.
#include <tileweld/triangle/block.cuh>

#include <catch2/generators/catch_generators_range.hpp>

#include "support/launch.hpp"
#include "triangle/fixture.hpp"

extern template class tileweld::triangle<float>;

namespace triangle_support {

struct small_tiles : tw::triangle_tiles {
  static constexpr int positions = 32;
  static constexpr int warpgroups = 2;
};

namespace {

/// z has its positions flattened; sides is [a or b, N N, H].
template <class Block>
__global__ void project(typename Block::weights weights, tw::view<const float, 2> z, tw::any_view<3> mask,
                        tw::view<float, 3> sides) {
  __shared__ typename Block::storage shared;
  const int first = static_cast<int>(blockIdx.x) * Block::positions;
  Block(shared, weights)
      .first_stage(
          min(Block::positions, static_cast<int>(z.extent(0)) - first), [&](int p, int c) { return z(first + p, c); },
          [&](int p) { return mask.load<float>(0, (first + p) / mask.extent(2), (first + p) % mask.extent(2)); },
          [&](tw::triangle_side side, int p, int h, float value) {
            sides(static_cast<int>(side), first + p, h) = value;
          });
}

template <class Block>
__global__ void finish(typename Block::weights weights, tw::view<const float, 2> z, tw::view<const float, 3> sides,
                       int length, tw::view<float, 2> out) {
  __shared__ typename Block::storage shared;
  const int first = static_cast<int>(blockIdx.x) * Block::positions;
  const auto contract = [&](int p, int h) {
    float sum = 0;
    for (int k = 0; k < length; ++k) {
      sum += sides(0, (first + p) / length * length + k, h) * sides(1, (first + p) % length * length + k, h);
    }
    return sum;
  };
  Block(shared, weights)
      .last_stage(
          min(Block::positions, length * length - first), [&](int p, int c) { return z(first + p, c); }, contract,
          [&](int p, int c, float update) { out(first + p, c) = update; });
}

constexpr sizes block_case{1, 11, 50, 40};

/// Returns the update that the two kernels make of the call.
template <class Form>
tw::view<double, 4> run_in_blocks(fixture<Form>& call) {
  constexpr int length = block_case.length;
  constexpr int count = length * length;
  using block = tw::block_triangle<float, block_case.channels, block_case.hidden, Form::mode>;
  const auto update = call.create();
  const auto weights = block::weights_of(update);
  REQUIRE_OK(weights);

  const auto sides = call.gpu.template poisoned<float>({2, count, block_case.hidden});
  const tw::view z(call.z.data(), count, block_case.channels);
  constexpr unsigned blocks = tw::detail::ceil_div(count, block::positions);
  support::launch(project<block>, {blocks, block::threads}, *weights, z, call.args.mask, sides);
  support::launch(finish<block>, {blocks, block::threads}, *weights, z, sides, length,
                  tw::view(call.args.out.data(), count, block_case.channels));
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(call.gpu.guards_intact());
  return call.cpu.copy(call.args.out);
}

}  // namespace

TEMPLATE_TEST_CASE("block_triangle makes up a whole update", "[gpu][sanitize]", fp32, tf32) {
  REQUIRE_GPU();
  fixture<TestType> call(block_case);
  call.options.gate_reads_raw = GENERATE(false, true);
  CHECK(support::relative_error(run_in_blocks(call), call.expected()) <= call.tolerance);
}

TEMPLATE_TEST_CASE("block_triangle keeps the accuracy rule under each twist", "[gpu]", fp32, tf32) {
  REQUIRE_GPU();
  const twist chosen = GENERATE(from_range(twists()));
  const double size = GENERATE(316.0, 1e10);
  CAPTURE(chosen.name, size);
  fixture<TestType> call(block_case);
  call.apply(chosen, size, 1);
  call.accuracy_rule()(run_in_blocks(call));
}

TEST_CASE("block_triangle refuses an operator that it does not match", "[gpu]") {
  REQUIRE_GPU();
  const auto update = fixture<tf32>({1, 1, 96, 32}).create();
  using narrow = tw::block_triangle<float, 64, 32, tw::precision::tf32>;
  using exact = tw::block_triangle<float, 96, 32>;
  REQUIRE_ERROR(narrow::weights_of(update), "C = 96 and H = 32; expected at most 64 and 32");
  REQUIRE_ERROR(exact::weights_of(update), "another precision");
}

TEST_CASE("triangle with fixed tiles", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp16, small_tiles> call({2, 23, 96, 72});
  CHECK(call.check().find("32 positions x 256 threads") != std::string::npos);
}

}  // namespace triangle_support
