#include "support/contract.hpp"

#include <tileweld/triangle.cuh>

#include "triangle/model.hpp"

namespace {

using contract::stretched;

template <class T>
struct update : contract::subject<tw::triangle<T>> {
  static auto weights(support::device_pool& gpu) { return triangle_support::random_weights<float>(gpu, 16, 8, true); }
  static tw::triangle_options options() { return {}; }

  static tw::triangle_args<T> args(support::device_pool& gpu) {
    return {gpu.normal<T>({1, 5, 5, 16}), gpu.uniform<float>({1, 5, 5}, 0, 1), gpu.normal<T>({1, 5, 5, 16}),
            gpu.poisoned<T>({1, 5, 5, 16})};
  }

  template <class Visit>
  static void each_tensor(tw::triangle_args<T>& call, const Visit& visit) {
    visit("z", call.z, 0), visit("mask", call.mask, 0), visit("residual", call.residual, 0), visit("out", call.out, 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::triangle_weights& given, const Change& change) {
    given.gate_out.weight = change(given.gate_out.weight);
    return "gate_out.weight";
  }

  static std::vector<tw::status> past_limits(const tw::triangle<T>& made, tw::triangle_args<T> call,
                                             tw::triangle_weights given) {
    call.z = stretched(stretched(call.z, 1, 32769), 2, 32769);
    given.proj_a.weight = stretched(given.proj_a.weight, 1, 1537);
    return {made.run(call), tw::triangle<T>::create(given).error()};
  }
};

using subjects = std::tuple<update<__half>>;

}  // namespace

CONTRACT_CASES(subjects)
