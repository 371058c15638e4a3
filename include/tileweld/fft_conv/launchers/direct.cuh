// The way to convolve without a transform, which keeps each output to the inputs within the filter's reach.
#pragma once

#include <tileweld/fft_conv/kernels/bundle.cuh>
#include <tileweld/fft_conv/kernels/direct.cuh>
#include <tileweld/fft_conv/launchers/method.cuh>
#include <tileweld/tile/run_column.cuh>

#include <climits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

template <class T>
class direct_method final : public method<T> {
  static constexpr bool is_plain = std::is_same_v<T, double>;

 public:
  direct_method(const shared_state<T>& state, const used_taps& taps)
      : method<T>(state), taps_(taps), reach_(direct_reach::of(taps.past, taps.future)) {}

  status load() override {
    if constexpr (!is_plain) bundles_ = {bundle_kernel<T>};
    return load_kernels(this->device(), kernel_, bundles_);
  }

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
      if (takes_bundles(x)) return run_bundles(x, tables, stream);
      const int tiles = ceil_div(x.length(), warp_points);
      const bool starts_early = !tries_product() && !tile::has_whole_runs<tile::vector_length<T>>(x.y);
      const index_t rows = starts_early ? round_up(x.rows(), direct_warps) : x.rows();
      const direct_work work{reach_, divisor(starts_early ? static_cast<int>(rows) : tiles), tries_product(),
                             starts_early};
      return kernel_.launch(ceil_div(rows * tiles, direct_warps), stream, launched(x), tables, work);
    }
  }

  bool wants_vectors(const call<T>& x) const override { return !is_plain && tries_product() && !is_short(x); }

  int points() const override { return 0; }
  bool suits_any_length() const override { return true; }
  std::string name(const call<T>& x) const override {
    return "direct, " + std::to_string(used_taps(this->size(), greatest(x.length(), 1)).count()) +
           (takes_bundles(x) ? " taps, in bundles" : " taps");
  }

 private:
  /// The product rounds the taps as conv1d does, but a transform does not, so a long filter's stay whole.
  bool tries_product() const {
    return is_16_bit<T> && taps_.count() > few_taps && this->size().taps <= max_direct_taps;
  }

  bool is_short(const call<T>& x) const { return x.length() <= warp_points / (tries_product() ? 4 : 2); }
  bool takes_bundles(const call<T>& x) const {
    constexpr index_t longest_stride = INT_MAX / sizeof(T);
    const auto is_near = [](const auto&... tensors) {
      return ((std::llabs(tensors.stride(2)) <= longest_stride) && ...);
    };
    return !is_plain && (is_short(x) || (!moves_as_vectors(x) && !tries_product())) &&
           is_near(x.value.data, x.pre_gate.data, x.post_gate.data, x.second_post_gate.data, x.y);
  }

  status run_bundles(const call<T>& x, const filter_bank<float>& tables, cudaStream_t stream) const {
    const view<const T, 3>& value = x.value.data;
    const bool is_across = value.extent(1) > 1 && std::llabs(value.stride(1)) < std::llabs(value.stride(2));
    const auto bundles = static_cast<int>(ceil_div(x.rows(), warp_size));
    const int tiles = ceil_div(x.length(), bundle_points);
    // A row of one tile ends with a full line: its last meets the most taps.
    const int early =
        tiles > 1 ? 0 : (bundle_points - x.length()) % line_points / direct_reach::step * direct_reach::step;
    const bundle_work work{reach_, divisor(static_cast<int>(value.extent(1))), divisor(is_across ? bundles : tiles),
                           is_across, early};
    return bundles_.reshaped({bundle_warps * warp_size, work.shared_bytes(), launch_mode::overlapped})
        .launch(index_t{bundles} * tiles, stream, launched(x), tables, work);
  }

  static auto make_kernel() {
    if constexpr (is_plain) {
      return kernel<decltype(&plain_direct_kernel<T>)>(plain_direct_kernel<T>, {plain_direct_points});
    } else {
      return kernel<decltype(&direct_kernel<T>)>(
          direct_kernel<T>, {direct_warps * warp_size, direct_warps * sizeof(direct_storage), launch_mode::overlapped});
    }
  }

  decltype(make_kernel()) kernel_ = make_kernel();
  kernel<void (*)(launched_call<T>, filter_bank<float>, bundle_work)> bundles_;
  used_taps taps_;
  direct_reach reach_;
  sum_t<T>* tables_ = nullptr;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
