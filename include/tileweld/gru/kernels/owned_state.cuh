// The part of a GRU's state that one thread keeps in float from the first step of a pass to the last.
#pragma once

#include <tileweld/gru/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// `Units` neighbouring units of one sample.
template <class T, int Parts, int Units>
class owned_state {
 public:
  owned_state() = default;

  /// Where `owned` is false the thread shadows the sample: it never advances and writes nothing. In a chain, the cell
  /// has some `above` it.
  TILEWELD_DEVICE owned_state(const pass<T>& work, int cell, int sample, int unit, bool owned, int above = 0)
      : scale_(work.state_scales[work.row_of(cell, sample)]),
        unscale_(exact_inverse(scale_)),
        word_(step_word::ending_at(owned ? work.end_of(cell, sample) : 0)) {
    tile::load_vector(h_, work.state(cell, sample) + unit);
    const sweep<T>& walk = work.sweep_of(cell);
    const bool writes = owned && (above == 0 || work.layer_stride != 0);
    output_ = walk.y.data() + (walk.y.offset(work.time_of(cell, 0), sample, unit) - above * work.layer_stride);
    step_stride_ = walk.reverse ? -walk.y.stride(0) : walk.y.stride(0);
    unit_stride_ = walk.y.stride(2);
    singles_ = writes ? clamped(static_cast<int>(walk.y.extent(2)) - unit, 0, Units) : 0;
    if (Units > 1 && singles_ == Units && unit_stride_ == 1 && step_stride_ % Units == 0 &&
        is_aligned(output_, alignof(tile::vector<T, Units>))) {
      singles_ = as_vector;
    }
  }

  /// Before each `advance`, and early enough to hide a load. `find_row()` gives the state's `row_of`: seldom, so
  /// that no register need hold it.
  template <class FindRow>
  TILEWELD_DEVICE void fetch_reset(const pass<T>& work, int step, const FindRow& find_row) {
    if (work.words != nullptr && step % step_word::steps == 0 && word_.bits != 0)
      word_ = work.word_of(find_row(), step);
  }

  /// In the place of `fetch_reset`, where each step comes with a bit for each sample.
  TILEWELD_DEVICE void listen_to(int bit) { word_.bits |= 1U << bit; }

  /// `resets` is the step's `bit_of`, or those samples' bits. `terms_of(u)` returns a unit's `unit_terms`, but for the
  /// state's scale.
  template <class Terms>
  TILEWELD_DEVICE void advance(unsigned resets, int time, const Terms& terms_of) {
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      unit_terms<Parts> terms = terms_of(u);
      terms.unscale = unscale_;
      const float next = terms.next_state(terms.start_from(h_[u], (word_.bits & resets) != 0));
      h_[u] = word_.is_live(time) ? next : h_[u];
    }
  }

  /// Writes the state as operands of the next product. The parts lie `part_bytes` apart.
  TILEWELD_DEVICE void store_operands(unsigned char* to, int part_bytes) const {
    gru::store_operands<Parts>(to, part_bytes, h_, scale_);
  }

  /// Once after each `advance`. Each store has a condition of its own, which compiles to predicates, not branches.
  TILEWELD_DEVICE void write_output(int time) {
    float values[Units];
#pragma unroll
    for (int u = 0; u < Units; ++u) values[u] = word_.is_live(time) ? h_[u] : 0;
    if (Units > 1 && singles_ == as_vector) tile::store_vector(output_, values);
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      if (u < singles_) output_[u * unit_stride_] = convert<T>(values[u]);
    }
    output_ += step_stride_;
  }

  TILEWELD_DEVICE void finish(const pass<T>& work, int cell, int sample, int unit) const {
#pragma unroll
    for (int u = 0; u < Units; ++u) work.finish(h_[u], cell, sample, unit + u);
  }

  TILEWELD_DEVICE float scale() const { return scale_; }

 private:
  static constexpr int as_vector = -1;

  float h_[Units];
  float scale_;
  float unscale_;
  step_word word_;  // 0 for a sample that never advances
  int singles_;     // how many outputs are written one by one, or `as_vector`
  T* output_;
  index_t step_stride_;
  index_t unit_stride_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
