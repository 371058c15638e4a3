// Runs of floats that lie off the 16-byte boundaries of a tile in shared memory, moved in the widest pieces that fit.
#pragma once

#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The floats that every layout keeps together, from a multiple of that many on.
inline constexpr int quad_floats = tile::vector_length<float>;

/// Calls f(piece, its first float's place in the run) for a run that starts `Offset` floats into `quads`.
template <int Width, int Offset, int First = 0, class F>
TILEWELD_DEVICE void for_each_piece(float* const (&quads)[Width / quad_floats + 1], const F& f) {
  if constexpr (First < Width) {
    constexpr int at = Offset + First;
    constexpr int size = at % 4 == 0 && First + 4 <= Width ? 4 : at % 2 == 0 && First + 2 <= Width ? 2 : 1;
    f(*reinterpret_cast<tile::vector<float, size>*>(quads[at / quad_floats] + at % quad_floats), First);
    for_each_piece<Width, Offset, First + size>(quads, f);
  }
}

/// The same for the run that starts `shift` floats before `index`, a multiple of Width. A single float is at `index`.
template <int Width, class Layout, class F>
TILEWELD_DEVICE void for_each_piece(const Layout& shared, int index, int shift, const F& f) {
  if constexpr (Width == 1) {
    f(*reinterpret_cast<tile::vector<float, 1>*>(shared.real(index)), 0);
  } else if (shift == 0) {
    f(*reinterpret_cast<tile::vector<float, Width>*>(shared.real(index)), 0);
  } else {
    const int offset = -shift & (quad_floats - 1);
    float* quads[Width / quad_floats + 1];
#pragma unroll
    for (int i = 0; i <= Width / quad_floats; ++i) quads[i] = shared.real(index - shift - offset + i * quad_floats);
    if (offset == 1) {
      for_each_piece<Width, 1>(quads, f);
    } else if (offset == 3) {
      for_each_piece<Width, 3>(quads, f);
    } else if (offset == 2 || Width == quad_floats) {
      for_each_piece<Width, 2>(quads, f);
    } else {
      for_each_piece<Width, 0>(quads, f);
    }
  }
}

template <int Width, class Layout>
TILEWELD_DEVICE void read_shifted(float (&run)[Width], const Layout& shared, int index, int shift) {
  for_each_piece<Width>(shared, index, shift, [&](const auto piece, int first) {
    constexpr int size = sizeof(piece) / sizeof(float);
#pragma unroll
    for (int i = 0; i < size; ++i) run[first + i] = piece.items[i];
  });
}

template <int Width, class Layout>
TILEWELD_DEVICE void write_shifted(const Layout& shared, int index, int shift, const float (&run)[Width]) {
  for_each_piece<Width>(shared, index, shift, [&](auto& piece, int first) {
    constexpr int size = sizeof(piece) / sizeof(float);
    tile::vector<float, size> whole;
#pragma unroll
    for (int i = 0; i < size; ++i) whole.items[i] = run[first + i];
    piece = whole;
  });
}

struct shifted_run {
  int index;
  int shift;
};

/// One of a thread's runs that lie whole lines apart. Float by float, it takes no branch and few addresses.
template <int Width>
struct scattered_run {
  float* const (&places)[Width];  // of another of those runs
  int offset;                     // from that
};

template <int Width, class Layout>
TILEWELD_DEVICE void read_run(float (&run)[Width], const Layout& shared, int index) {
  tile::load_vector(run, shared.real(index));
}

template <int Width, class Layout>
TILEWELD_DEVICE void read_run(float (&run)[Width], const Layout& /*shared*/, scattered_run<Width> at) {
#pragma unroll
  for (int i = 0; i < Width; ++i) run[i] = at.places[i][at.offset];
}

template <int Width, class Layout>
TILEWELD_DEVICE void read_run(float (&run)[Width], const Layout& shared, shifted_run at) {
  read_shifted(run, shared, at.index, at.shift);
}

template <int Width, class Layout>
TILEWELD_DEVICE void write_run(const Layout& shared, shifted_run at, const float (&run)[Width]) {
  write_shifted(shared, at.index, at.shift, run);
}

template <int Width, class Layout>
TILEWELD_DEVICE void write_run(const Layout& shared, int index, const float (&run)[Width]) {
  tile::store_vector(shared.real(index), run);
}

template <int Width, class Layout>
TILEWELD_DEVICE void write_run(const Layout& /*shared*/, scattered_run<Width> at, const float (&run)[Width]) {
#pragma unroll
  for (int i = 0; i < Width; ++i) at.places[i][at.offset] = run[i];
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
