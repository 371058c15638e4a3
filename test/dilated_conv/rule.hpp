// Holds a call to the accuracy rule, on every stretch of its output.
#pragma once

#include "dilated_conv/fixture.hpp"
#include "dilated_conv/plain.hpp"
#include "support/stretches.hpp"

namespace conv_test {

/// `errors` are PyTorch's. A NaN or an infinity must be where the reference has one, and nowhere else.
template <class T>
void check_rule(const tw::view<double, 3>& got, const tw::view<double, 3>& want, const tw::view<double, 3>& errors,
                tw::precision mode) {
  support::host_pool cpu;
  const tw::view<double, 3> plain = cpu.poisoned({want.extent(0), want.extent(1), want.extent(2)});
  index_t lost = 0;
  tw::reference::detail::for_each_element(want, [&](index_t b, index_t c, index_t t) {
    plain(b, c, t) = want(b, c, t) + errors(b, c, t);
    if (!std::isfinite(want(b, c, t)) && std::isfinite(got(b, c, t))) ++lost;
  });
  CHECK(lost == 0);
  // PyTorch's error includes its last rounding already.
  CHECK_STRETCHES(support::find_worst_stretch<double>(got, want, 2, support::tolerance<T>(mode), plain));
}

/// PyTorch's typical errors on the call that `made.expect()` has copied, each sample at its own length.
template <class T>
tw::view<double, 3> plain_errors(fixture<T>& made) {
  const tw::dilated_conv_args<double>& args = made.expected;
  tw::dilated_conv_weights weights = on_host(made.cpu, made.weights);
  tw::dilated_conv_layer layer = made.options;
  if (std::exchange(layer.batch_statistics, false)) {
    weights.norm.mean = made.statistics.select(0, 0);
    weights.norm.variance = made.statistics.select(0, 1);
  }
  const tw::view<double, 3> errors = made.cpu.normal({args.y.extent(0), args.y.extent(1), args.y.extent(2)}, 0);
  const std::vector<index_t> lengths =
      tw::reference::detail::sample_lengths(args.x, args.lengths, [](index_t length) { return length; });
  const tw::view<const double, 3> residual = tw::detail::dilated_conv::cropped(args.residual, args.y.extent(2));
  index_t sample = 0;
  for (const index_t length : lengths) {
    plain_layers plain(tw::element_type_of<T>, made.options.precision);
    const plain_tensor y = plain.block(plain.input(args.x.slice(0, sample, 1).slice(2, 0, length)), weights, layer,
                                       plain.input(residual.present() ? residual.slice(0, sample, 1) : residual));
    tw::reference::detail::for_each_element(
        y.error, [&](index_t /*b*/, index_t c, index_t t) { errors(sample, c, t) = y.error(0, c, t); });
    ++sample;
  }
  return errors;
}

/// Like `check_everywhere`, for inputs on which the whole tensor's norm says little. `wrap` may put something that
/// stands in for the operator around it.
template <class T, class Prepare, class Wrap>
void check_rule_everywhere(const scenario& given, const Prepare& prepare, const Wrap& wrap) {
  tw::view<double, 3> errors;
  for_each_variant<T>(given, prepare, [&](fixture<T>& made) {
    if (!made.options.force_portable) errors = plain_errors(made);  // each mode's first variant
    const auto conv = wrap(made.create());
    INFO(conv.describe(made.args).kernel);
    REQUIRE_OK(conv.run(made.args, made.gpu.workspace(conv.workspace_bytes(made.args))));
    check_rule<T>(made.cpu.copy(made.args.y), made.expected.y, errors, made.options.precision);
  });
}

template <class T, class Prepare>
void check_rule_everywhere(const scenario& given, const Prepare& prepare) {
  check_rule_everywhere<T>(given, prepare, [](tw::dilated_conv<T> conv) { return conv; });
}

/// Overwrites one element of a device tensor.
template <class T>
void set_element(const tw::view<T, 3>& x, index_t sample, index_t channel, index_t t, double value) {
  support::write(x.select(0, sample).select(0, channel).slice(0, t, 1), tw::view(&value, 1));
}

}  // namespace conv_test
