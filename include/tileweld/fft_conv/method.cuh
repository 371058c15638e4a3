// What all ways to convolve have in common.
#pragma once

#include <tileweld/fft_conv/kernel_plain.cuh>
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

/// An operator's sizes, device and skip connection, and the kernels that prepare its filters.
template <class T>
class shared_state {
  using real = real_t<T>;
  using point = basic_complex<real>;

 public:
  sizes size;
  device_facts device;
  real* skip = nullptr;

  status prepare() const {
    TILEWELD_TRY(prepare_kernel(wrap_filter_, device));
    TILEWELD_TRY(prepare_kernel(reverse_filter_, device));
    return prepare_kernel(plain_pass_, device);
  }

  template <class Kernel, class... Params>
  status launch_each(index_t count, Kernel kernel, cudaStream_t stream, const Params&... params) const {
    return launch(kernel, elementwise_shape(count, device), device, stream, params...);
  }

  /// Row g of `tables`, of `pitch` entries, is filter g backwards from tap `last` on.
  status reverse(real* tables, const any_view<2>& filter, index_t last, int pitch, cudaStream_t stream) const {
    return launch_each(filter.extent(0) * pitch, reverse_filter_, stream, tables, filter, last, pitch);
  }

  /// Transforms rows in place; the way back lacks a factor of their length. See `plain_pass` for `segment_lines`.
  status transform(point* rows, index_t count, const radix_list& radices, int segment_lines, direction way,
                   cudaStream_t stream) const {
    for (int i = 0; i < radix_list::size; ++i) {
      const int pass = way == forward ? i : radix_list::size - 1 - i;
      const int radix = radices.items[pass];
      if (radix == 1) continue;
      const plain_pass step{radices,       pass, radices.points(), radices.points() / radices.product(pass + 1),
                            segment_lines, way};
      const dim3 grid(static_cast<unsigned>(count * ceil_div(step.points / radix, warp_size)));
      TILEWELD_TRY(launch(plain_pass_, {grid, radix * warp_size}, device, stream, rows, step));
    }
    return {};
  }

  /// The filters' spectra, times `gain`, for inputs of up to `length`.
  status make_spectra(point* spectra, const any_view<2>& filter, int length, const radix_list& radices,
                      int segment_lines, real gain, cudaStream_t stream) const {
    TILEWELD_TRY(launch_each(filter.extent(0) * radices.points(), wrap_filter_, stream, spectra, filter, size.lead,
                             length, radices.points(), gain));
    return transform(spectra, filter.extent(0), radices, segment_lines, forward, stream);
  }

 private:
  decltype(&wrap_filter_kernel<real>) wrap_filter_ = wrap_filter_kernel<real>;
  decltype(&reverse_filter_kernel<real>) reverse_filter_ = reverse_filter_kernel<real>;
  decltype(&plain_pass_kernel<real>) plain_pass_ = plain_pass_kernel<real>;
};

/// Schedules a long transform, and carves its counters.
inline ticket_office open_office(int outer_tiles, int inner_tiles, index_t rows, int resident_blocks,
                                 arena& workspace) {
  ticket_office office;
  office.schedule = choose_schedule(outer_tiles, inner_tiles, rows, resident_blocks);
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
  virtual std::string name() const = 0;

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
    return {items, state_.skip, static_cast<unsigned>(pitch),
            divisor(static_cast<int>(size().channels / size().groups))};
  }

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
    return launch(kernel, blocks, device(), stream, launched(x, points() - x.length()), filters, work);
  }

 private:
  const shared_state<T>& state_;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
