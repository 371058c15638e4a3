// What the transforms do with each row's spectrum in training: besides a filter's, it meets one that is kept for it.
//
// The roots of x^N - i lie on the unit circle, so a conjugate spectrum is that of the reversed row. It turns a
// convolution into a correlation, whose lags from 0 on come back as the real parts.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/fft_conv/backward/kernels/sweeps.cuh>
#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// Between a row's spectrum v and the kept one. Those that are `reversed` take the conjugate.
enum class exchange {
  none,
  store,         // kept = scale v
  add_reversed,  // kept += scale v
  correlate,     // kept = v times the partner, reversed
  hold,          // the same, but v waits in shared memory while the partner is made from the outputs' gates
  load,          // v = scale times the sum of some kept ones, in the place of an input
  load_reversed,
};

template <class To, class From>
TILEWELD_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// Where a thread of the block kernel holds its points: behind the tile, a warp's worth of runs apart.
template <class Run>
TILEWELD_DEVICE Run* held_runs() {
  constexpr int runs = line_points * sizeof(complex) / sizeof(Run);
  const int thread = arch::fresh_thread_index();
  return arch::dynamic_shared<Run>() + blockDim.x * (line_bytes / sizeof(Run)) +
         (thread / warp_size * runs * warp_size + thread % warp_size);
}

/// The `Filters` of the fused kernels, as `float_filters` is: the exchange, and then a filter if there is one.
template <class T>
struct pass {
  using real = sum_t<T>;
  using point = basic_complex<real>;

  TILEWELD_HOST_DEVICE static constexpr int short_segment_threads(int lines) {
    return lines == short_segment_lines ? 512 : 384;
  }
  static constexpr bool crowds_l2 = true;
  static constexpr bool has_overhang = false;

  exchange what = exchange::none;
  real scale = 1;
  point* kept = nullptr;
  index_t kept_pitch = 0;           // from one row's spectrum to the next
  const point* partners = nullptr;  // of `correlate`, laid out as the kept spectra
  int summed_rows = 1;              // of `correlate`: so many neighbours add their products into the first one's place
  int terms = 1;                    // of `load`
  index_t term_pitch = 0;
  int batch = 1;
  filter_bank<point, real> spectra{};  // without skips; empty for no filter
  real filter_sign = 1;                // of its imaginary parts: -1 reverses it
  const real* late_skips = nullptr;
  bool has_output = false;
  launched_call<T> second{};  // takes the result too, if it has rows
  // For even rows:
  gated_output<T> on_the_way{};  // takes the value as it is loaded
  bool stores_both = false;
  gated_output<T> both[2] = {};  // then take the result, in the place of the call and `second`

  TILEWELD_HOST_DEVICE bool splits() const { return what < exchange::load; }
  TILEWELD_HOST_DEVICE bool merges() const { return has_output; }

  TILEWELD_HOST_DEVICE int turns() const { return summed_rows; }
  TILEWELD_HOST_DEVICE bool refills() const { return what == exchange::hold; }

  /// It finds its spectra only when it needs them, which keeps their addresses out of the transforms' registers.
  /// Kept spectra are streams, which displace neither sums nor scratch from L2. So is a `Streaming` filter.
  template <bool Streaming>
  struct step {
    const pass& all;
    row_place row;
    int turn;
    bool is_refill;

    TILEWELD_DEVICE bool splits() const { return all.splits(); }
    TILEWELD_DEVICE bool merges() const { return all.merges() && !is_refill; }

    /// Points k to k + Width - 1 have their places from `first + k Lines` on.
    template <int Lines, int Width = 2, int Count>
    TILEWELD_DEVICE void apply(point (&v)[Count], int first) const {
      using run = tile::vector<point, Width>;
      // In batches whose loads come first: an update may store where a later load reads, for all the compiler knows.
      const auto for_each = [&](const point* spectrum, bool is_stream, const auto& update) {
        constexpr int batch_points = least(Count, line_points / 2);
#pragma unroll
        for (int start = 0; start < Count; start += batch_points) {
          run others[batch_points / Width];
#pragma unroll
          for (int k = 0; k < batch_points; k += Width) {
            const auto* from = reinterpret_cast<const uint4*>(spectrum + first + (start + k) * Lines);
            others[k / Width] = same_bits<run>(is_stream ? __ldcs(from) : *from);
          }
#pragma unroll
          for (int k = 0; k < batch_points; k += Width) update(others[k / Width], start + k);
        }
      };
      const auto times = [](point z, real re, real im) { return point{z.re * re, z.im * im}; };
      if (!splits()) {
        const real im = all.what == exchange::load ? all.scale : -all.scale;
#pragma unroll
        for (int k = 0; k < Count; ++k) v[k] = {};
#pragma unroll 1
        for (int term = 0; term < all.terms; ++term) {
          for_each(all.kept_of(row) + term * all.term_pitch, true, [&](const run& other, int k) {
#pragma unroll
            for (int i = 0; i < Width; ++i) v[k + i] = v[k + i] + times(other.items[i], all.scale, im);
          });
        }
        return;
      }
      // One thread makes all of a sum's additions, in order, so its bits are the same on every run.
      const auto sum = [&] { return all.kept_of(row) - turn * all.kept_pitch + first; };
      const auto add = [&](point* to, const run& term) {
        turn > 0 ? arch::add_to_global(to, same_bits<float4>(term))
                 : arch::store_global<Streaming>(to, same_bits<uint4>(term));
      };
      // Past the last row there is nothing to keep. The long kernel, whose filters are streams, holds nothing.
      if (!Streaming && all.refills()) {
        run* const waiting = held_runs<run>();
        if (is_refill) {
          if (row.extent == 0) return;
          point* const to = sum();
#pragma unroll
          for (int k = 0; k < Count; k += Width) {
            run term = waiting[k / Width * warp_size];
#pragma unroll
            for (int i = 0; i < Width; ++i) term.items[i] = term.items[i] * times(v[k + i], 1, -1);
            add(to + k * Lines, term);
          }
          return;
        }
#pragma unroll
        for (int k = 0; k < Count; k += Width) {
          run own;
#pragma unroll
          for (int i = 0; i < Width; ++i) own.items[i] = v[k + i];
          waiting[k / Width * warp_size] = own;
        }
      } else if (all.what != exchange::none && row.extent > 0) {
        point* const to = sum();
        if (all.what == exchange::store) {
#pragma unroll
          for (int k = 0; k < Count; k += Width) {
            run own;
#pragma unroll
            for (int i = 0; i < Width; ++i) own.items[i] = v[k + i] * all.scale;
            arch::store_global<true>(to + k * Lines, same_bits<uint4>(own));
          }
        } else {
          const bool correlates = all.what == exchange::correlate;
          for_each((correlates ? all.partners : all.kept) + (all.kept_of(row) - all.kept), true, [&](run other, int k) {
#pragma unroll
            for (int i = 0; i < Width; ++i) {
              other.items[i] = correlates ? v[k + i] * times(other.items[i], 1, -1)
                                          : other.items[i] + times(v[k + i], all.scale, -all.scale);
            }
            add(to + k * Lines, other);
          });
        }
      }
      if (all.spectra.items == nullptr) return;
      for_each(all.spectra.of(row), Streaming, [&](const run& other, int k) {
#pragma unroll
        for (int i = 0; i < Width; ++i) v[k + i] = v[k + i] * times(other.items[i], 1, all.filter_sign);
      });
    }
  };

  template <bool Streaming>
  TILEWELD_DEVICE step<Streaming> step_of(const row_place& row, int turn = 0, bool is_refill = false) const {
    return {*this, row, turn, is_refill};
  }

  TILEWELD_DEVICE point* kept_of(const row_place& row) const {
    return kept + (index_t{batch} * row.channel + row.sample) * kept_pitch;
  }

  template <class Prefetch>
  TILEWELD_DEVICE void for_new_spectrum(const row_place& row, const Prefetch& prefetch) const {
    if (spectra.items != nullptr && row.sample == 0) prefetch(spectra.of(row));
  }

  template <class MoverOf>
  TILEWELD_DEVICE void load(const launched_call<T>& x, const MoverOf& mover_of) const {
    if (on_the_way.to.data() != nullptr) return load_and_gate(mover_of(x), x, on_the_way);
    mover_of(x).load();
  }

  template <bool Streaming, class MoverOf>
  TILEWELD_DEVICE void store(const launched_call<T>& x, const MoverOf& mover_of) const {
    if (stores_both) return store_both(mover_of(x), both, refills());
#pragma unroll 1
    for (int i = 0; i < (second.row_count > 0 ? 2 : 1); ++i) mover_of(i == 0 ? x : second).template store<Streaming>();
  }
};

/// The step of a pass in double, a point for each thread, between the plain transforms of some rows.
template <class Real>
__global__ void plain_exchange_kernel(const launched_call<Real> x, const pass<Real> work, basic_complex<Real>* scratch,
                                      index_t first_row, index_t rows, int points) {
  for_each_index(rows * points, [&](index_t i) {
    const row_place row(x, static_cast<unsigned>(first_row + i / points));
    basic_complex<Real> v[] = {work.splits() ? scratch[i] : basic_complex<Real>{}};
    work.template step_of<false>(row).template apply<1, 1>(v, static_cast<int>(i % points));
    scratch[i] = v[0];
  });
}

/// The spectra that one launch of `sum_spectra_kernel` adds up.
inline constexpr int summed_spectra = 64;

/// Each filter has `rows` neighbouring spectra, of which every `step`-th still counts. Each run of those is added into
/// its first.
template <class Real>
__global__ void sum_spectra_kernel(basic_complex<Real>* spectra, index_t filters, index_t rows, index_t step,
                                   int points) {
  const index_t runs = ceil_div(rows, step * summed_spectra);
  for_each_index(filters * runs * points, [&](index_t i) {
    const index_t run = i / points;
    const index_t first = run % runs * step * summed_spectra;
    basic_complex<Real>* to = spectra + (run / runs * rows + first) * points + (i - run * points);
    const auto count = static_cast<int>(least<index_t>(ceil_div(rows - first, step), summed_spectra));
    basic_complex<Real> sum{};
#pragma unroll 8
    for (int term = 0; term < count; ++term) sum = sum + to[term * step * points];
    *to = sum;
  });
}

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
