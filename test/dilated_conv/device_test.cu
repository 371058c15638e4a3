// The device function inside a kernel of the user's, and an operator with fixed tiles.
#include "dilated_conv/rule.hpp"
#include "support/launch.hpp"

extern template class tileweld::dilated_conv<float>;
extern template class tileweld::dilated_conv<__half>;

using namespace conv_test;

namespace {

template <class T>
__global__ void valid_convolution(tw::dilated_conv_filter<T> filter, tw::view<const T, 3> x, tw::view<T, 3> y) {
  using block = tw::block_dilated_conv<T>;
  __shared__ typename block::storage storage;
  const int first = static_cast<int>(blockIdx.x) * block::steps;
  block(storage, filter)
      .run(
          static_cast<int>(blockIdx.y) * block::channels,
          [&](int channel, int offset) {
            return first + offset < x.extent(2) ? x.template load<float>(0, channel, first + offset) : 0.0F;
          },
          [&](int channel, int step, float result) {
            if (first + step < y.extent(2)) y.store(result, 0, channel, first + step);
          });
}

/// Stands in for an operator, so that the fixture checks the kernel above.
template <class T>
struct through_device_function {
  tw::dilated_conv<T> conv;

  tw::description describe(const tw::dilated_conv_args<T>& /*args*/) const { return {}; }
  std::size_t workspace_bytes(const tw::dilated_conv_args<T>& /*args*/) const { return 0; }
  tw::status run(const tw::dilated_conv_args<T>& args, tw::device_span /*workspace*/) const {
    using block = tw::block_dilated_conv<T>;
    const dim3 grid(static_cast<unsigned>(tw::detail::ceil_div(args.y.extent(2), block::steps)),
                    static_cast<unsigned>(tw::detail::ceil_div(args.y.extent(1), block::channels)));
    support::launch(valid_convolution<T>, {grid, block::threads}, conv.filter(), args.x, args.y);
    return {};
  }
};

struct medium_tiles : tw::dilated_conv_tiles {
  static constexpr int channels = 64;
};

}  // namespace

TEMPLATE_TEST_CASE("the device function convolves between the user's hooks", "[gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  for (scenario each :
       {scenario(1, 4, 32, 400, 11, 1), scenario(1, 40, 250, 700, 9, 50), scenario(1, 8, 3, 900, 3, 300)}) {
    each.options.padding = tw::conv_padding::valid;
    each.options.before = tw::activation_kind::none;
    each.has_norm = false;
    each.has_norm_after = true;
    each.residual = residual_from::nothing;
    for_each_variant<TestType>(
        each, [](const fixture<TestType>& /*made*/) {},
        [](fixture<TestType>& made) { made.compare(through_device_function<TestType>{made.create()}); });

    // A norm whose scale is far outside the range of __half, and a NaN.
    check_rule_everywhere<TestType>(
        each,
        [&](fixture<TestType>& made) {
          made.args.x = made.x = made.gpu.template normal<TestType>({1, each.inputs, each.length}, 3000);
          set_element(made.x, 0, 1, 200, std::nan(""));
          made.weights.norm_after = {made.gpu.template normal<float>({each.outputs}, 1e-6), {}, {}, {}};
        },
        [](tw::dilated_conv<TestType> conv) { return through_device_function<TestType>{std::move(conv)}; });
  }
}

TEST_CASE("fixed tiles serve any channels", "[gpu]") {
  REQUIRE_GPU();
  for (scenario each : {scenario(2, 8, 8, 300, 5, 3), scenario(2, 24, 256, 300, 3, 3)}) {
    for (const bool portable : {false, true}) {
      each.options.force_portable = portable;
      fixture<__half> made(each);
      const auto conv = tw::dilated_conv<__half, medium_tiles>::create(made.weights, made.options);
      REQUIRE_OK(conv);
      CHECK(conv->describe(made.args).kernel.find("128x64") != std::string::npos);
      made.check(*conv);
    }
  }
}
