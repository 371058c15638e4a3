// The way to convolve without a transform, which keeps each output to the inputs within the filter's reach.
#pragma once

#include <tileweld/fft_conv/kernels/direct.cuh>
#include <tileweld/fft_conv/launchers/method.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

template <class T>
class direct_method final : public method<T> {
  static constexpr bool is_plain = std::is_same_v<T, double>;

 public:
  direct_method(const shared_state<T>& state, const used_taps& taps)
      : method<T>(state), taps_(taps), reach_(direct_reach::of(taps.past, taps.future)) {}

  status load() override { return kernel_.load(this->device()); }
  void carve(arena& memory) override { tables_ = memory.take<sum_t<T>>(this->size().groups * direct_reach::table); }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    const index_t last = taps_.future + reach_.before + direct_reach::margin;
    return this->state().reverse(tables_, taps_.of(filter), last, direct_reach::table, stream);
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const auto tables = this->bank_of(tables_, direct_reach::table);
    if constexpr (is_plain) {
      return kernel_.for_each(x.rows() * round_up(x.length(), plain_direct_points), stream, launched(x), tables,
                              reach_);
    } else {
      // The product rounds the taps as conv1d does, but a transform does not, so a long filter's stay whole.
      const bool tries_product = taps_.count() > few_taps && this->size().taps <= max_direct_taps;
      const direct_work work{reach_, divisor(ceil_div(x.length(), warp_points)), tries_product};
      return kernel_.launch(ceil_div(x.rows() * work.tiles.value(), direct_warps), stream, launched(x), tables, work);
    }
  }

  /// No transform's, so that only direct plans replace each other.
  int points() const override { return 2 * max_length; }
  std::string name(const call<T>& x) const override {
    return "direct, " + std::to_string(used_taps(this->size(), greatest(x.length(), 1)).count()) + " taps";
  }

 private:
  static auto make_kernel() {
    if constexpr (is_plain) {
      return kernel<decltype(&plain_direct_kernel<T>)>(plain_direct_kernel<T>, {plain_direct_points});
    } else {
      return kernel<decltype(&direct_kernel<T>)>(
          direct_kernel<T>, {direct_warps * warp_size, direct_warps * sizeof(direct_storage), launch_mode::overlapped});
    }
  }

  decltype(make_kernel()) kernel_ = make_kernel();
  used_taps taps_;
  direct_reach reach_;
  sum_t<T>* tables_ = nullptr;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
