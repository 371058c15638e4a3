// From a row's number to its place in the tensors, its filter, and the way that it can be moved.
#pragma once

#include <tileweld/fft_conv/kernels/geometry.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// A call as the kernels take it. Rows are numbered with the sample fastest, so that neighbours share a filter.
template <class T>
struct launched_call : call<T> {
  unsigned row_count;
  divisor batch;
  bool vectors;       // rows move 16 bytes at a time, or else element by element
  bool plain_inputs;  // dense, and without short filters
  bool plain_gates;   // likewise, and at most one, with a dense y
};

/// Whether each row of `tensor` is dense, and as far off a 16-byte boundary as that row of `other`.
template <class T>
bool is_aligned_like(const view<const T, 3>& tensor, const view<const T, 3>& other) {
  const auto gap = reinterpret_cast<std::uintptr_t>(tensor.data()) - reinterpret_cast<std::uintptr_t>(other.data());
  const auto in_step = [&](int axis) {
    return tensor.extent(axis) == 1 || (tensor.stride(axis) - other.stride(axis)) % tile::vector_length<T> == 0;
  };
  return gap % tile::vector_bytes == 0 && tensor.stride(2) == 1 && in_step(0) && in_step(1);
}

/// Rows may start off a 16-byte boundary, if they do so by the same amount in all tensors.
template <class T>
bool moves_as_vectors(const call<T>& x) {
  bool vectors = x.y.stride(2) == 1;
  for (const operand<T>* each : {&x.value, &x.pre_gate, &x.post_gate, &x.second_post_gate}) {
    vectors = vectors && (!each->present() || is_aligned_like<T>(each->data, x.y));
  }
  return vectors;
}

template <class T>
launched_call<T> launched(const call<T>& x) {
  const auto is_plain = [](const operand<T>& each) {
    return !each.present() || (each.data.stride(2) == 1 && each.filter.taps == nullptr);
  };
  return {x,
          static_cast<unsigned>(x.rows()),
          divisor(static_cast<int>(x.y.extent(0))),
          moves_as_vectors(x),
          is_plain(x.value) && is_plain(x.pre_gate),
          is_plain(x.post_gate) && !x.second_post_gate.present() && x.y.stride(2) == 1};
}

struct row_place {
  unsigned sample = 0;
  unsigned channel = 0;
  int length = 0;  // what is read
  int extent = 0;  // what is written

  /// A row past the last is empty.
  template <class T>
  TILEWELD_DEVICE row_place(const launched_call<T>& x, unsigned row) {
    extent = row < x.row_count ? x.length() : 0;
    row = least(row, x.row_count - 1);
    channel = x.batch.quotient(row);
    sample = x.batch.remainder(row);
    length = x.lengths.data() == nullptr ? extent : clamped(x.lengths(sample), 0, extent);
  }

  template <class T>
  TILEWELD_DEVICE T* start(const view<T, 3>& tensor) const {
    return tensor.data() + tensor.offset(sample, channel, 0);
  }
};

/// How many elements before position `t` of a row an aligned run starts.
template <class T>
TILEWELD_DEVICE int shift_at(const launched_call<T>& x, const row_place& row, int t) {
  const auto element = reinterpret_cast<std::uintptr_t>(row.start(x.y)) / sizeof(T) + t;
  return x.vectors ? static_cast<int>(element % tile::vector_length<T>) : 0;
}

/// The filters as a kernel sees them: a spectrum or a table of taps for each group.
template <class Item, class Real = float>
struct filter_bank {
  const Item* items;
  const Real* skip;
  unsigned pitch;
  divisor group_channels;

  TILEWELD_DEVICE unsigned group_of(const row_place& row) const { return group_channels.quotient(row.channel); }
  TILEWELD_DEVICE const Item* of(const row_place& row) const { return items + std::size_t{pitch} * group_of(row); }
  TILEWELD_DEVICE Real skip_of(const row_place& row) const { return skip == nullptr ? 0 : skip[row.channel]; }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
