// The way to convolve without a transform, which keeps each output to the inputs within the filter's reach.
#pragma once

#include <tileweld/fft_conv/kernel_direct.cuh>
#include <tileweld/fft_conv/method.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

template <class T>
class direct_method final : public method<T> {
  static constexpr bool is_plain = std::is_same_v<T, double>;

 public:
  direct_method(const shared_state<T>& state, const used_taps& taps)
      : method<T>(state), taps_(taps), reach_(direct_reach::of(taps.past, taps.future)) {}

  status prepare() override { return this->prepare_kernels(kernel_); }
  void carve(arena& memory) override { tables_ = memory.take<real_t<T>>(this->size().groups * direct_reach::table); }

  status pack(const any_view<2>& filter, cudaStream_t stream) const override {
    const index_t last = taps_.future + reach_.before + direct_reach::margin;
    return this->state().reverse(tables_, taps_.of(filter), last, direct_reach::table, stream);
  }

  status run(const call<T>& x, void* /*workspace*/, cudaStream_t stream) const override {
    const auto tables = this->bank_of(tables_, direct_reach::table);
    if constexpr (is_plain) {
      launch_shape blocks = elementwise_shape(x.rows() * round_up(x.length(), plain_direct_points), this->device());
      blocks.threads = plain_direct_points;
      return launch(kernel_, blocks, this->device(), stream, launched(x), tables, reach_);
    } else {
      // The product rounds the taps as conv1d does, but a transform does not, so a long filter's stay whole.
      const bool tries_product = taps_.count() > few_taps && this->size().taps <= max_direct_taps;
      const direct_work work{reach_, divisor(ceil_div(x.length(), warp_points)), tries_product};
      launch_shape blocks{{}, direct_warps * warp_size, direct_warps * sizeof(direct_storage)};
      blocks.grid.x = static_cast<unsigned>(ceil_div(x.rows() * work.tiles.value(), direct_warps));
      blocks.overlap_previous = this->device().hopper;
      return launch(kernel_, blocks, this->device(), stream, launched(x), tables, work);
    }
  }

  /// No transform's, so that only direct plans replace each other.
  int points() const override { return 2 * max_length; }
  std::string name(const call<T>& x) const override {
    return "direct, " + std::to_string(used_taps(this->size(), greatest(x.length(), 1)).count()) + " taps";
  }

 private:
  static auto kernel() {
    if constexpr (is_plain) {
      return plain_direct_kernel<T>;
    } else {
      return direct_kernel<T>;
    }
  }

  decltype(kernel()) kernel_ = kernel();
  used_taps taps_;
  direct_reach reach_;
  real_t<T>* tables_ = nullptr;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
