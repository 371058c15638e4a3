// The parts of the resident kernel: who owns which units, how their sums are added up, and how inputs arrive.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/barrier.cuh>

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/cell.cuh>
#include <tileweld/gru/tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A thread's own place in dynamic shared memory. It is opaque to the compiler, which would otherwise save the register
/// by deriving it from the thread's index again in every step, on the path that all the warps wait for.
class shared_place {
 public:
  TILEWELD_DEVICE explicit shared_place(int offset) : offset_{offset} { arch::pin(offset_); }

  template <class T = unsigned char>
  TILEWELD_DEVICE T* at(int bytes = 0) const {
    return reinterpret_cast<T*>(arch::dynamic_shared() + offset_[0] + bytes);
  }

  TILEWELD_DEVICE std::uint32_t address(int bytes = 0) const { return arch::shared_address(at(bytes)); }

 private:
  int offset_[1];
};

/// A thread's place among the `Splits` warps that share a tile. It owns `units` neighbouring units of `samples`
/// samples, which lie four apart.
template <int Splits>
struct tile_member {
  static constexpr int threads = Splits * warp_size;
  static constexpr int units = Splits == 4 ? 1 : 2;
  static constexpr int samples = Splits == 1 ? 2 : 1;
  static constexpr int warp_samples = group_samples / Splits;

  int tile;  // in the block
  int split;

  TILEWELD_DEVICE int thread() const { return split * warp_size + arch::lane_index(); }
  TILEWELD_DEVICE int unit() const { return Splits == 1 ? thread() / 4 * 2 : thread() * units % tile_units; }
  TILEWELD_DEVICE int sample(int i = 0) const {
    return Splits == 1 ? thread() % 4 + i * half_group : thread() * units / tile_units;
  }

  /// Whether any lane's `i`-th sample is among the first `count`.
  TILEWELD_DEVICE bool warp_has(int i, int count) const {
    return Splits == 1 ? i == 0 || count > half_group : split * warp_samples < count;
  }

  TILEWELD_DEVICE void sync() const {
    if constexpr (Splits == 1) {
      __syncwarp();
    } else {
      arch::sync_threads(1 + tile, threads);
    }
  }
};

/// `Warps` warps' partial sums of one tile in shared memory, as [warp][gate][Samples][unit].
template <int Warps, int Samples>
class partial_sums {
 public:
  static constexpr int bytes = Warps * Samples * tile_rows * sizeof(float);

  /// For a thread of warp `warp` that owns the totals from `unit` on of `sample`.
  TILEWELD_DEVICE partial_sums(int start, int warp, int sample, int unit)
      : written_(start + offset(warp, 0, arch::lane_index() % 4, arch::lane_index() / 4 * 2)),
        read_(start + offset(0, 0, sample, unit)) {}

  /// Writes the sums of the group that starts at sample `first`; its second half only if `both_halves`.
  template <int Parts>
  TILEWELD_DEVICE void store(int gate, const tile_sums<Parts>& sums, int first, bool both_halves, int copy = 0) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i == 1 && !both_halves) continue;
      tile::store_vector(written_.at<float>(copy * bytes + offset(0, gate, first + i * half_group, 0)),
                         {sums.total(gate, i, 0), sums.total(gate, i, 1)});
    }
  }

  /// Adds them in a fixed order, so that every run gives the same bits.
  template <int Units>
  TILEWELD_DEVICE void add_up(float (&totals)[Units], int gate, int copy = 0) const {
    float terms[Warps][Units];
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) {
      tile::load_vector(terms[warp], read_.at<float>(copy * bytes + offset(warp, gate, 0, 0)));
    }
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      totals[u] = terms[0][u] + terms[1][u];
#pragma unroll
      for (int warp = 2; warp < Warps; warp += 2) totals[u] += terms[warp][u] + terms[warp + 1][u];
    }
  }

 private:
  /// The exchange of half rows keeps a warp's stores and loads off each other's banks.
  TILEWELD_DEVICE static int offset(int warp, int gate, int sample, int unit) {
    return (((warp * gates + gate) * Samples + sample) * tile_units + (unit ^ (sample & 2) << 2)) *
           static_cast<int>(sizeof(float));
  }

  shared_place written_;
  shared_place read_;
};

/// Brings the totals of a tile's product to the threads that own them. Products that follow each other closely use
/// different copies.
template <int Parts, int Splits>
class tile_reducer {
  using member = tile_member<Splits>;

 public:
  TILEWELD_DEVICE tile_reducer(const member& self, int start)
      : partials_(start, self.split, self.sample(), self.unit()) {}

  /// All of the tile's threads call it.
  TILEWELD_DEVICE void put(const tile_sums<Parts>& sums, const member& self, int count, int copy) {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) partials_.store(gate, sums, 0, count > half_group, copy);
    self.sync();
  }

  TILEWELD_DEVICE void get(float (&totals)[member::units], int gate, int /*sample*/, int copy) const {
    partials_.add_up(totals, gate, copy);
  }

 private:
  partial_sums<Splits, group_samples> partials_;
};

/// One warp's sums are where they belong.
template <int Parts>
class tile_reducer<Parts, 1> {
 public:
  TILEWELD_DEVICE tile_reducer(const tile_member<1>& /*self*/, int /*start*/) {}

  TILEWELD_DEVICE void put(const tile_sums<Parts>& sums, const tile_member<1>& self, int /*count*/, int /*copy*/) {
    sums_ = sums;
    self.sync();
  }

  TILEWELD_DEVICE void get(float (&totals)[2], int gate, int sample, int /*copy*/) const {
    totals[0] = sums_.total(gate, sample, 0);
    totals[1] = sums_.total(gate, sample, 1);
  }

 private:
  tile_sums<Parts> sums_;
};

/// A tile's input projections, copied `Steps` steps ahead into shared memory as [step][sample][gate][unit].
///
/// Step t is requested after step t - `Steps` has been read, and has landed two requests before its turn. The barrier
/// inside the step between publishes it.
template <class T, int Splits, int Steps>
class projection_ring {
  using member = tile_member<Splits>;
  static constexpr int element_bytes = sizeof(T);
  static constexpr int sample_bytes = tile_rows * element_bytes;
  static constexpr int step_bytes = group_samples * sample_bytes;
  /// The threads of a sample copy it in one, two or three rounds.
  static constexpr int copiers = member::threads / group_samples;
  static constexpr int round_bytes = copiers * tile::vector_bytes;

 public:
  /// `first` is the tile's projection for the team's first sample and step, and `count` the number of samples.
  TILEWELD_DEVICE projection_ring(const member& self, int start, const T* first, int sample_stride, int count)
      : written_(start + self.thread() / copiers * sample_bytes + self.thread() % copiers * tile::vector_bytes),
        read_(start + self.sample() * sample_bytes + self.unit() * element_bytes),
        source_(first + self.thread() / copiers * sample_stride + self.thread() % copiers * tile::vector_length<T>),
        wanted_{self.thread() / copiers < count ? sample_bytes - self.thread() % copiers * tile::vector_bytes : 0} {
    arch::pin(wanted_);
  }

  /// Asks for the next step, if there is one, into the slot that was read last. `stride` leads to the step after it.
  TILEWELD_DEVICE void request(bool exists, index_t stride) {
#pragma unroll
    for (int done = 0; done < sample_bytes; done += round_bytes) {
      if (exists && done < wanted_[0]) arch::copy_async(written_.address(slot_ + done), source_ + done / element_bytes);
    }
    arch::commit_copies();
    source_ += stride;
    slot_ = slot_ == (Steps - 1) * step_bytes ? 0 : slot_ + step_bytes;
  }

  TILEWELD_DEVICE void settle() const { arch::wait_for_copies<Steps - 2>(); }

  TILEWELD_DEVICE void read(float (&values)[member::units], int gate, int i) const {
    tile::load_vector(values, read_.at<T>(slot_ + i * half_group * sample_bytes + gate * tile_units * element_bytes));
  }

 private:
  shared_place written_;
  shared_place read_;
  const T* source_;
  int wanted_[1];  // the bytes from this thread's first piece to the end of its sample
  int slot_ = 0;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
