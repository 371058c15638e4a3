// What all ways to convolve have in common.
#pragma once

#include <tileweld/fft_conv/launchers/plain_transform.cuh>
#include <tileweld/fft_conv/pack.cuh>
#include <tileweld/fft_conv/plan.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline std::string name_of(const radix_list& radices) {
  std::string name;
  for (const int radix : radices.items) {
    if (radix > 1) name += (name.empty() ? "" : "x") + std::to_string(radix);
  }
  return name;
}

/// What all of an engine's methods share.
template <class T>
struct shared_state {
  sizes size;
  device_facts device;
  bool use_cufft = false;
  sum_t<T>* skip = nullptr;
  kernel<decltype(&reverse_filter_kernel<sum_t<T>>)> reverse_filter{reverse_filter_kernel<sum_t<T>>};

  /// Row g of `tables`, of `pitch` entries, is filter g backwards from tap `last` on.
  status reverse(sum_t<T>* tables, const any_view<2>& filter, index_t last, int pitch, cudaStream_t stream) const {
    return reverse_filter.for_each(filter.extent(0) * pitch, stream, tables, filter, last, pitch);
  }
};

/// One way to convolve rows of up to some length, with its kernels and its form of the filters.
/// `create` calls `load`, `carve` and `pack`, in that order.
template <class T>
class method {
 public:
  explicit method(const shared_state<T>& state) : state_(state) {}
  method(const method&) = delete;
  method& operator=(const method&) = delete;
  virtual ~method() = default;

  /// Loads the kernels that the other members launch.
  virtual status load() = 0;
  virtual void carve(arena& memory) = 0;
  /// What only `pack` uses, so that the methods can share its room.
  virtual void carve_scratch(arena& /*memory*/) {}
  virtual status pack(const any_view<2>& filter, cudaStream_t stream) const = 0;
  virtual std::size_t workspace_bytes(index_t /*rows*/) const { return 0; }
  virtual status run(const call<T>& x, void* workspace, cudaStream_t stream) const = 0;
  /// Whether it is worth a copy to make the call's rows move as vectors.
  virtual bool wants_vectors(const call<T>& /*x*/) const { return true; }
  /// Of its transform; 0 without one.
  virtual int points() const = 0;
  /// Whether its cost follows each call's length, rather than the one that it was made for.
  virtual bool suits_any_length() const { return false; }
  virtual std::string name(const call<T>& x) const = 0;

 protected:
  const shared_state<T>& state() const { return state_; }
  const sizes& size() const { return state_.size; }
  const device_facts& device() const { return state_.device; }

  template <class Item>
  filter_bank<Item, sum_t<T>> bank_of(const Item* items, int pitch) const {
    return {items, state_.skip, static_cast<unsigned>(pitch), divisor(group_channels())};
  }
  int group_channels() const { return static_cast<int>(size().channels / size().groups); }

 private:
  const shared_state<T>& state_;
};

/// A method that multiplies spectra. It makes those of the filters a few at a time, in scratch that it keeps.
template <class T>
class spectral_method : public method<T> {
  using real = sum_t<T>;

 public:
  spectral_method(const shared_state<T>& state, int length, const radix_list& radices)
      : method<T>(state), length_(length), radices_(radices) {}

  status load() override {
    TILEWELD_TRY(wrap_filter_.load(this->device()));
    return transform_.load(radices_, this->size().groups, this->state().use_cufft, this->device());
  }

  void carve_scratch(arena& memory) override { scratch_ = transform_.carve(memory, this->size().groups); }
  int points() const override { return radices_.points(); }

 protected:
  transform_form form() const { return transform_.form(); }
  int length() const { return length_; }
  used_taps taps() const { return {this->size(), length_}; }

  /// Calls keep(first filter, count, their spectra) for each batch, which lasts for the work that `keep` enqueues.
  template <class Keep>
  status for_each_batch_of_spectra(const any_view<2>& filter, cudaStream_t stream, const Keep& keep) const {
    for (index_t first = 0, count = 0; first < filter.extent(0); first += count) {
      const index_t left = filter.extent(0) - first;
      count = least(left, transform_.batch(left));
      TILEWELD_TRY(wrap_filter_.for_each(count * points(), stream, scratch_.rows, filter.slice(0, first, count),
                                         this->size().lead, length_, form()));
      TILEWELD_TRY(transform_.run(scratch_, count, forward, stream));
      TILEWELD_TRY(keep(first, count, scratch_.rows));
    }
    return {};
  }

 private:
  kernel<decltype(&wrap_filter_kernel<real>)> wrap_filter_{wrap_filter_kernel<real>};
  int length_;  // of the longest input
  radix_list radices_;
  plain_transform<real> transform_;
  typename plain_transform<real>::scratch scratch_;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
