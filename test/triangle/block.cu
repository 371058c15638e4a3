// Fixed tiles, and the device functions: a whole update built from them and a naive sum over k.
#include <tileweld/triangle/block.cuh>

#include "triangle/fixture.hpp"

extern template class tileweld::triangle<float>;

namespace triangle_support {

struct small_tiles : tw::triangle_tiles {
  static constexpr int positions = 32;
  static constexpr int warpgroups = 2;
};

namespace {

/// z and mask have their positions flattened; sides is [a or b, N N, H].
template <class Block>
__global__ void project(typename Block::weights weights, tw::view<const float, 2> z, const bool* mask,
                        tw::view<float, 3> sides) {
  __shared__ typename Block::storage shared;
  const int first = static_cast<int>(blockIdx.x) * Block::positions;
  Block(shared, weights)
      .first_stage(
          min(Block::positions, static_cast<int>(z.extent(0)) - first), [&](int p, int c) { return z(first + p, c); },
          [&](int p) { return mask[first + p] ? 1.0F : 0.0F; },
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

}  // namespace

TEMPLATE_TEST_CASE("block_triangle makes up a whole update", "[gpu][sanitize]", fp32, tf32) {
  REQUIRE_GPU();
  constexpr int length = 11;
  constexpr int count = length * length;
  constexpr int channels = 50;
  constexpr int hidden = 40;
  using block = tw::block_triangle<float, channels, hidden, TestType::mode>;
  fixture<TestType> call({1, length, channels, hidden});
  call.options.gate_reads_raw = GENERATE(false, true);
  const auto update = call.create();
  const auto weights = block::weights_of(update);
  REQUIRE_OK(weights);

  const auto sides = call.gpu.template poisoned<float>({2, count, hidden});
  const tw::view z(call.z.data(), count, channels);
  const int blocks = tw::detail::ceil_div(count, block::positions);
  project<block><<<blocks, block::threads>>>(*weights, z, static_cast<const bool*>(call.args.mask.data()), sides);
  finish<block>
      <<<blocks, block::threads>>>(*weights, z, sides, length, tw::view(call.args.out.data(), count, channels));
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(support::relative_error(call.cpu.copy(call.args.out), call.expected()) <= call.tolerance);
  CHECK(call.gpu.guards_intact());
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
