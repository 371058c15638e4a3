// mma.sync and wgmma. arch/mma.cuh has the layouts, with g = lane / 4 and t = lane % 4.
// One instruction's products are summed in double, and the result is truncated to float.
#include <immintrin.h>

#include "emulator/tensor_map.hpp"

namespace emulator {
namespace {

constexpr int rows = 16;    // of one warp's sums
constexpr int columns = 8;  // that are computed at a time
constexpr int max_depth = 16;
constexpr u64 multiply_units = 350;

using doubles = double __attribute__((vector_size(32)));
using a_matrix = doubles[max_depth][rows / 4];  // [k][row]
using lines = double[columns][max_depth];       // [m or n][k]
using warp_parts = const product* [warp_size];

int per_piece(format type) { return type == format::tf32 ? 4 : 8; }

/// The elements in 16 bytes of an operand.
void decode(format type, const void* piece, double* to) {
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(piece));
  if (type == format::tf32) {
    constexpr int kept_bits = -(1 << 13);
    return _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm_castsi128_ps(bits & _mm_set1_epi32(kept_bits))));
  }
  const __m256 all = type == format::f16 ? _mm256_cvtph_ps(bits)
                                         : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
  _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm256_castps256_ps128(all)));
  _mm256_storeu_pd(to + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(all, 1)));
}

/// Eight rows of an operand in registers. `word(lane, half)` gives a lane's part of the first or second 16 bytes.
template <class Word>
void read_registers(format type, const Word& word, lines& to) {
  for (int g = 0; g < columns; ++g) {
    for (int half = 0; half < 2; ++half) {
      const u32 piece[] = {word(4 * g, half), word(4 * g + 1, half), word(4 * g + 2, half), word(4 * g + 3, half)};
      decode(type, piece, to[g] + half * per_piece(type));
    }
  }
}

/// Eight rows of m or n, from `first` on, of the operand that a descriptor names.
void read_shared(format type, u64 descriptor, bool is_mn_major, int first, lines& to) {
  const auto field = [&](int shift) { return static_cast<u32>(descriptor >> shift & 0x3fff) * piece_bytes; };
  const u32 start = field(0);
  const u32 leading = field(16);
  const u32 stride = field(32);
  const u32 width = descriptor >> 62 == 0 ? piece_bytes : 256 >> (descriptor >> 62);  // of a swizzled row
  const auto piece = [&](u32 plain) {
    const shared_place place = locate_described(swizzled(plain, width), piece_bytes);
    check_fenced("a wgmma", place, piece_bytes, access::read);
    return place.data;
  };
  if (!is_mn_major) {
    for (int i = 0; i < columns; ++i) {
      const u32 row = start + first / columns * stride + i * width;
      decode(type, piece(row), to[i]);
      decode(type, piece(row + (width == piece_bytes ? leading : piece_bytes)), to[i] + per_piece(type));
    }
    return;
  }
  if (width == piece_bytes) fault("an MN-major operand without a swizzle is not emulated");
  const u32 column = start + 2 * first / width * leading + 2 * first % width;
  for (int k = 0; k < max_depth; ++k) {
    double line[columns];
    decode(type, piece(column + k / 8 * stride + k % 8 * width), line);
    for (int i = 0; i < columns; ++i) to[i][k] = line[i];
  }
}

/// The warp's 16 rows of A.
void read_a(const warp_parts& parts, a_matrix& a) {
  const product& shape = *parts[0];
  for (int first = 0; first < rows; first += columns) {
    lines eight;
    if (shape.a == 0) {
      const auto word = [&](int lane, int half) { return parts[lane]->a_registers[first / columns + 2 * half]; };
      read_registers(shape.type, word, eight);
    } else {
      read_shared(shape.type, shape.a, shape.a_is_mn_major, running->in_warp->number % 4 * rows + first, eight);
    }
    for (int row = first; row < first + columns; ++row) {
      for (int k = 0; k < 2 * per_piece(shape.type); ++k) a[k][row / 4][row % 4] = eight[row - first][k];
    }
  }
}

/// Truncates to float. Every NaN becomes the card's.
__m128 truncated(doubles exact) {
  const __m256d kept_bits = _mm256_castsi256_pd(_mm256_set1_epi64x(-(1LL << 29)));
  const __m128 sums = _mm256_cvtpd_ps(_mm256_and_pd(exact, kept_bits));
  return _mm_blendv_ps(sums, _mm_castsi128_ps(_mm_set1_epi32(0x7fffffff)), _mm_cmpunord_ps(sums, sums));
}

/// Adds a b to the lanes' sums for the eight columns from `first` on.
void multiply(const warp_parts& parts, const a_matrix& a, const lines& b, int first) {
  const int depth = 2 * per_piece(parts[0]->type);
  charge(multiply_units);
  for (int t = 0; t < 4; ++t) {
    doubles sums[2][rows / 4] = {};  // [column - 2 t][row]
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += a[k][i % 4] * b[2 * t + i / 4][k];
    }
    for (int g = 0; g < 8; ++g) {
      float* mine = parts[4 * g + t]->sums + first / 2;
      const int near = g / 4;
      const int far = 2 + g / 4;
      doubles total{sums[0][near][g % 4], sums[1][near][g % 4], sums[0][far][g % 4], sums[1][far][g % 4]};
      if (parts[0]->accumulate) total += _mm256_cvtps_pd(_mm_loadu_ps(mine));
      _mm_storeu_ps(mine, truncated(total));
    }
  }
}

void run_mma(void* const* lanes) {
  warp_parts parts;
  for (int lane = 0; lane < warp_size; ++lane) parts[lane] = &operands_of<product>(lanes, lane);
  a_matrix a;
  lines b;
  read_a(parts, a);
  read_registers(parts[0]->type, [&](int lane, int half) { return static_cast<u32>(parts[lane]->b >> 32 * half); }, b);
  multiply(parts, a, b, 0);
}

void run_wgmma(const warp_parts& parts) {
  const product& shape = *parts[0];
  for (const product* part : parts) {
    if (part->a != shape.a || part->b != shape.b) fault("the lanes of a wgmma differ in a descriptor");
  }
  a_matrix a;
  read_a(parts, a);
  for (int first = 0; first < shape.columns; first += columns) {
    lines b;
    read_shared(shape.type, shape.b, shape.b_is_mn_major, first, b);
    multiply(parts, a, b, first);
  }
}

/// Runs the warp's products that are not in the last `pending` groups.
void finish_products(int pending) {
  auto& lanes = running->in_warp->lanes;
  const group_queue<product>& first = lanes[0].products;
  const std::size_t count = first.left(first.due(pending));
  for (const thread& each : lanes) {
    if (each.products.issued() != first.issued()) fault("lane %d has missed a wgmma", each.lane);
  }
  for (std::size_t i = 0; i < count; ++i) {
    warp_parts parts;
    for (const thread& each : lanes) parts[each.lane] = &each.products[i];
    run_wgmma(parts);
  }
  for (thread& each : lanes) each.products.drop(count);
}

}  // namespace

void mma(format type, float* sums, const u32* a, u32 b0, u32 b1) {
  product mine{type, columns, sums, true, b0 | u64{b1} << 32, false, 0, false, {a[0], a[1], a[2], a[3]}};
  converge("mma.sync", run_mma, &mine);
}

void mma(double& even, double& odd, double a, double b) {
  struct part {
    double* sums[2];
    double a;
    double b;
  } mine{{&even, &odd}, a, b};
  const auto run = [](void* const* lanes) {
    const auto of = [&](int lane) -> part& { return operands_of<part>(lanes, lane); };
    for (int at = 0; at < 64; ++at) {
      for (int k = 0; k < 4; ++k) *of(at / 2).sums[at % 2] += of(at / 8 * 4 + k).a * of(at % 8 * 4 + k).b;
    }
    charge(multiply_units);
  };
  converge("mma.sync in double", run, &mine);
}

// Each warp of a warpgroup does its own 16 rows in its own time: at the commit, or else at the wait.
void wgmma(const product& part) {
  require_hopper("wgmma");
  running->products.push(part);
}

void wgmma_commit() {
  running->products.commit();
  const auto commit = [](void* const* /*lanes*/) {
    if (!is_late(async_work::products)) finish_products(0);
  };
  converge("wgmma.commit_group", commit, nullptr);
}

void wgmma_wait(int pending) {
  // A producer that has been handed a stage too early gets its chance to overwrite it.
  if (running->products.left(running->products.due(pending)) > 0) give_way("its wgmma");
  const auto wait = [](void* const* lanes) { finish_products(operands_of<int>(lanes, 0)); };
  converge("wgmma.wait_group", wait, &pending);
  note_progress();
}

}  // namespace emulator
