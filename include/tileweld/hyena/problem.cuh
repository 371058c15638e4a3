// The sizes of the whole operator, and the checks of its weights and arguments, shared with the reference.
#pragma once

#include <tileweld/hyena/mixer/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

struct problem : mixer::problem {
  index_t inputs = 0;
  index_t outputs = 0;

  /// The projections set the widths.
  static result<problem> of(const hyena_weights& weights, const hyena_options& options) {
    const any_view<2>& out = weights.out_proj.weight;
    field_list check;
    check.size("the number of columns of in_proj.weight", weights.in_proj.weight.extent(1), 1, max_channels);
    check.size("the number of columns of out_proj.weight", out.extent(1), 1, max_channels);
    check.size("the number of rows of out_proj.weight", out.extent(0), 1, max_channels);
    TILEWELD_TRY(check.verdict());
    const result<mixer::problem> between = mixer::problem::of(weights.mixer, {options, out.extent(1)});
    TILEWELD_TRY(between);
    return problem{*between, weights.in_proj.weight.extent(1), out.extent(0)};
  }

  void fields(field_list& list, const hyena_weights& weights) const {
    list.linear("in_proj", weights.in_proj, streams() * channels, inputs);
    list.linear("out_proj", weights.out_proj, outputs, channels);
    mixer::problem::fields(list, weights.mixer);
  }

  template <class T>
  void fields(field_list& list, const hyena_args<T>& args) const {
    list.input("x", args.x, {any_extent, any_extent, inputs});
    fft_conv::check_rows(list, "x", args.x.extent(0), channels, args.x.extent(1), max_length);
    list.output("y", args.y, {args.x.extent(0), args.x.extent(1), outputs}, {"x"});
    state_fields(list, args, args.x.extent(0));
  }

  template <class T>
  static bool is_empty(const hyena_args<T>& args) {
    return args.x.size() == 0 && args.final_state.size() == 0;
  }
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
