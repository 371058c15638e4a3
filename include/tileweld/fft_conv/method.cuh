// What all ways to convolve have in common.
#pragma once

#include <tileweld/fft_conv/plain_transform.cuh>
#include <tileweld/fft_conv/tickets.cuh>

#include <climits>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

inline std::string name_of(const radix_list& radices) {
  std::string name;
  for (const int radix : radices.items) {
    if (radix > 1) name += (name.empty() ? "" : "x") + std::to_string(radix);
  }
  return name;
}

/// An operator's sizes, device and skip connection.
template <class T>
class shared_state {
  using real = real_t<T>;

 public:
  sizes size;
  device_facts device;
  bool use_cufft = false;
  real* skip = nullptr;

  status prepare() const { return prepare_kernel(reverse_filter_, device); }

  template <class Kernel, class... Params>
  status launch_each(index_t count, Kernel kernel, cudaStream_t stream, const Params&... params) const {
    return launch(kernel, elementwise_shape(count, device), device, stream, params...);
  }

  /// Row g of `tables`, of `pitch` entries, is filter g backwards from tap `last` on.
  status reverse(real* tables, const any_view<2>& filter, index_t last, int pitch, cudaStream_t stream) const {
    return launch_each(filter.extent(0) * pitch, reverse_filter_, stream, tables, filter, last, pitch);
  }

 private:
  decltype(&reverse_filter_kernel<real>) reverse_filter_ = reverse_filter_kernel<real>;
};

/// Schedules a long transform, and carves its counters.
inline ticket_office open_office(int outer_tiles, int inner_tiles, index_t rows, int resident_blocks, int slots_in_l2,
                                 arena& workspace) {
  ticket_office office;
  office.schedule = choose_schedule(outer_tiles, inner_tiles, rows, resident_blocks, slots_in_l2);
  office.tiles_per_step = divisor(office.schedule.tiles_per_step());
  office.slots = divisor(office.schedule.slots);
  office.rows = static_cast<unsigned>(rows);
  office.tickets = static_cast<unsigned>(least<index_t>(office.schedule.tickets(rows), INT_MAX));
  office.counters = workspace.take<unsigned>(index_t{1 + office.schedule.slots} * counter_pitch);
  return office;
}

/// One way to convolve rows of up to some length, with its kernels and its form of the filters.
/// `create` calls `prepare`, `carve` and `pack`, in that order.
template <class T>
class method {
 public:
  explicit method(const shared_state<T>& state) : state_(state) {}
  method(const method&) = delete;
  method& operator=(const method&) = delete;
  virtual ~method() = default;

  /// Loads the kernels that the other members launch.
  virtual status prepare() = 0;
  virtual void carve(arena& memory) = 0;
  virtual status pack(const any_view<2>& filter, cudaStream_t stream) const = 0;
  virtual std::size_t workspace_bytes(index_t /*rows*/) const { return 0; }
  virtual status run(const call<T>& x, void* workspace, cudaStream_t stream) const = 0;
  /// The positions that a row has room for.
  virtual int points() const = 0;
  virtual std::string name(const call<T>& x) const = 0;

 protected:
  const shared_state<T>& state() const { return state_; }
  const sizes& size() const { return state_.size; }
  const device_facts& device() const { return state_.device; }

  template <class... Kernels>
  status prepare_kernels(Kernels... kernels) const {
    for (const status& prepared : {prepare_kernel(kernels, device())...}) TILEWELD_TRY(prepared);
    return {};
  }

  template <class Kernel>
  status prepare_resident(Kernel kernel, const launch_shape& blocks, int& resident) const {
    TILEWELD_TRY(prepare_kernel(kernel, device()));
    const result<int> count = resident_blocks(kernel, blocks, device());
    TILEWELD_TRY(count);
    resident = *count;
    return {};
  }

  template <class Item>
  filter_bank<Item, real_t<T>> bank_of(const Item* items, int pitch) const {
    return {items, state_.skip, static_cast<unsigned>(pitch), divisor(group_channels())};
  }
  int group_channels() const { return static_cast<int>(size().channels / size().groups); }

  template <class Kernel, class Filters, class Work>
  status launch_tickets(Kernel kernel, launch_shape blocks, int resident, const call<T>& x, const Filters& filters,
                        const Work& work, cudaStream_t stream) const {
    const long_schedule& schedule = work.office.schedule;
    if (schedule.tickets(x.rows()) > INT_MAX) {
      return fail(errc::unsupported,
                  "%lld rows are too many for a transform of %d points; name their length, %d, in options.lengths",
                  x.rows(), points(), x.length());
    }
    blocks.grid.x = static_cast<unsigned>(least<index_t>(resident, x.rows() * schedule.tiles_per_step()));
    const std::size_t counter_bytes = sizeof(unsigned) * counter_pitch * (1 + schedule.slots);
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(work.office.counters, 0, counter_bytes, stream), "clearing the counters"));
    return launch(kernel, blocks, device(), stream, launched(x), filters, work);
  }

 private:
  const shared_state<T>& state_;
};

/// A method that multiplies spectra. It makes those of the filters a few at a time, in scratch that it keeps.
template <class T>
class spectral_method : public method<T> {
  using real = real_t<T>;

 public:
  spectral_method(const shared_state<T>& state, int length, const radix_list& radices)
      : method<T>(state), length_(length), radices_(radices) {}

  status prepare() override {
    TILEWELD_TRY(this->prepare_kernels(wrap_filter_));
    return transform_.prepare(radices_, this->size().groups, this->state().use_cufft, this->device());
  }

  void carve(arena& memory) override { scratch_ = transform_.carve(memory, this->size().groups); }
  int points() const override { return radices_.points(); }

 protected:
  transform_form form() const { return transform_.form(); }
  used_taps taps() const { return {this->size(), length_}; }

  /// Calls keep(first filter, count, their spectra) for each batch, which lasts for the work that `keep` enqueues.
  template <class Keep>
  status for_each_batch_of_spectra(const any_view<2>& filter, cudaStream_t stream, const Keep& keep) const {
    for (index_t first = 0, count = 0; first < filter.extent(0); first += count) {
      const index_t left = filter.extent(0) - first;
      count = least(left, transform_.batch(left));
      TILEWELD_TRY(this->state().launch_each(count * points(), wrap_filter_, stream, scratch_.rows,
                                             filter.slice(0, first, count), this->size().lead, length_, form()));
      TILEWELD_TRY(transform_.run(scratch_, count, forward, this->device(), stream));
      TILEWELD_TRY(keep(first, count, scratch_.rows));
    }
    return {};
  }

 private:
  decltype(&wrap_filter_kernel<real>) wrap_filter_ = wrap_filter_kernel<real>;
  int length_;  // of the longest input
  radix_list radices_;
  plain_transform<real> transform_;
  typename plain_transform<real>::scratch scratch_;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
