// Some units of one sample, backwards in time.
//
// Both products of every step are known, from the forward pass or from a GEMM. What stays sequential is
//
//     d_h = d_y + the part that the update gate let through + the next step's gate gradients times W_hh
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/backward/kernels/narrowing.cuh>
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// Some steps of one cell. Each tensor has a row for each position, which is a step of a sample, from the start of the
/// whole sequence on. H is padded with zeros.
template <class T>
struct cell_walk {
  using gradient = tile::gradient_t<T>;

  const T* of_x;           // W_ih x, by `projection_column`
  const T* of_h;           // W_hh h, in the weights' order of gates
  const T* previous;       // that state before the step
  const gradient* handed;  // from the layer above, if there is one
  const T* factor;         // the dropout on that, or else the caller's d_y; may be null
  gradient* d_gates;       // by `gradient_place`
  sum_t<T>* carried;       // [batch][carried_kinds][padded H]
  T* narrowed;             // `d_gates` again, where `narrows_gradients`
  gradient_range* range;   // of the layer's
  packed_cells<sum_t<T>> packed;
  const uint4* fragments;                // W_hh, for the team kernel
  const training::weight_chunk* chunks;  // and for the grid kernel
  int first_time;
  int direction;  // of the walk
  int steps;
};

/// The work of one launch.
template <class T>
struct recurrence {
  cell_walk<T> walks[most_cells];  // none is longer than the first
  int cells;
  int batch;
  int padded;
  const step_mark* marks;  // of each position
  unsigned* counters;      // of the grid kernel, for each cell and group: the tasks that are done
  gru_gate_order order;
  bool reset_before;

  /// In bytes. The rows of `handed`, `factor` and the gates' gradients hold each of the layer's directions.
  struct {
    unsigned of_x;
    unsigned of_h;
    unsigned previous;
    unsigned handed;
    unsigned factor;
    unsigned d_gates;
    unsigned narrowed;
  } pitches;
  // In bytes too, from the start of a cell's row:
  unsigned of_h_offsets[gates];
  unsigned d_gate_offsets[gradient_kinds];
  unsigned narrowed_offsets[gradient_kinds];
};

template <class T>
TILEWELD_DEVICE T* after(T* start, unsigned bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<std::conditional_t<std::is_const_v<T>, const char, char>*>(start) +
                              bytes);
}

/// What one unit's step starts from.
template <class Real>
struct cell_terms {
  Real logits[gates];  // the new gate's lacks `recurrent`
  Real recurrent;      // W_hn h + b_hn
  Real previous;
  Real d_y;
  bool is_live;
  bool is_cut;  // by a reset, from the step before it
};

/// A step's gradients, over d_h.
template <class Real>
struct cell_slopes {
  Real of_kind[gradient_kinds];  // with `reset_before`, the reset gate's is over the gradient of its product
  Real reset;
  Real kept;  // the state before the step
  bool is_live;

  template <tile::accuracy Level>
  TILEWELD_DEVICE static cell_slopes of(const cell_terms<Real>& step, bool reset_before) {
    const tile::value_and_slope<Real> open = tile::sigmoid_and_slope(step.logits[reset_gate]);
    const tile::value_and_slope<Real> replaced = tile::sigmoid_and_slope(-step.logits[update_gate]);
    const Real share = reset_before ? 1 : open.value;
    const Real new_logit = step.logits[new_gate] + share * step.recurrent;
    const Real of_new = replaced.value * 4 * tile::sigmoid_and_slope(2 * new_logit).slope;
    return {{open.slope * (reset_before ? step.previous : of_new * step.recurrent),
             (step.previous - tile::tanh<Level>(new_logit)) * replaced.slope, of_new, of_new * share},
            open.value,
            step.is_live ? tile::sigmoid_and_slope(step.logits[update_gate]).value : 1,
            step.is_live};
  }

  TILEWELD_DEVICE Real gradient(int kind, Real d_h) const { return is_live ? d_h * of_kind[kind] : 0; }
};

/// Neighbouring elements as they were loaded: nothing waits for whole words.
template <class T, int Units>
class fetched_units {
 public:
  fetched_units() = default;

  TILEWELD_DEVICE explicit fetched_units(float value) {
    if constexpr (is_16_bit<T>) {
      held_ = arch::pack<T>(value, value);
    } else {
#pragma unroll
      for (int u = 0; u < Units; ++u) held_.items[u] = value;
    }
  }

  TILEWELD_DEVICE void fetch(const T* from) {
    if constexpr (is_16_bit<T>) {
      std::uint32_t word[] = {
          *reinterpret_cast<const std::conditional_t<Units == 1, std::uint16_t, std::uint32_t>*>(from)};
      arch::pin(word);  // or two halves would be put into one register
      held_ = word[0];
    } else {
      held_ = *reinterpret_cast<const tile::vector<T, Units>*>(from);
    }
  }

  TILEWELD_DEVICE sum_t<T> operator[](int u) const {
    if constexpr (is_16_bit<T>) {
      return u == 0 ? arch::unpack<T>(held_).x : arch::unpack<T>(held_).y;
    } else {
      return held_.items[u];
    }
  }

 private:
  std::conditional_t<is_16_bit<T>, std::uint32_t, tile::vector<T, Units>> held_;
};

/// `Units` neighbouring units. Its warp runs nearly alone, so each address is one instruction from a held pointer.
template <class T, int Units>
class unit_walk {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;

 public:
  /// Where `owned` is false the thread shadows the sample, and is never live.
  TILEWELD_DEVICE unit_walk(const recurrence<T>& all, const cell_walk<T>& cell, int sample, int unit, bool owned)
      : all_(all),
        of_x_(cell.of_x + projection_column(0, unit)),
        of_h_(cell.of_h + unit),
        previous_(cell.previous + unit),
        handed_(cell.handed + (cell.handed == nullptr ? 0 : unit)),
        factor_(cell.factor + (cell.factor == nullptr ? 0 : unit)),
        d_gates_(cell.d_gates + unit),
        narrowed_(narrows_gradients<T> ? cell.narrowed + unit : nullptr),
        scale_(narrows_gradients<T> ? cell.range->guessed_scale() : 1),
        first_(cell.first_time * all.batch + sample),
        stride_(cell.direction * all.batch),
        owned_(owned),
        has_handed_(cell.handed != nullptr),
        has_factor_(cell.factor != nullptr),
        coming_handed_(cell.factor == nullptr ? 0 : 1) {
#pragma unroll
    for (int kind = 0; kind < gradient_kinds; ++kind)
      tile::load_vector(biases_[kind], &cell.packed.constant(kind, unit));
  }

  TILEWELD_DEVICE int position_after(int walked) const { return first_ + walked * stride_; }

  /// Nothing waits for it until `terms`.
  TILEWELD_DEVICE void fetch(int walked) {
    const int position = position_after(walked);
    const T* of_x = arch::add_product(of_x_, all_.pitches.of_x, position);
    const T* of_h = arch::add_product(of_h_, all_.pitches.of_h, position);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      coming_of_x_[gate].fetch(of_x + gate * tile_units);
      coming_of_h_[gate].fetch(after(of_h, all_.of_h_offsets[gate]));
    }
    coming_previous_.fetch(arch::add_product(previous_, all_.pitches.previous, position));
    if (has_handed_) coming_handed_.fetch(arch::add_product(handed_, all_.pitches.handed, position));
    if (has_factor_) coming_factor_.fetch(arch::add_product(factor_, all_.pitches.factor, position));
    std::uint32_t mark[] = {padding_step};
    if (owned_) mark[0] = *mark_after(walked);
    arch::pin(mark);
    coming_mark_ = mark[0];
  }

  /// Of the step that was fetched last. The next can then be fetched into the same registers.
  TILEWELD_DEVICE cell_terms<real> terms(int u) const {
    const auto of_input = [&](int gate) { return coming_of_x_[gate][u] + biases_[gate][u]; };
    const bool is_live = coming_mark_ != padding_step;
    return {{of_input(reset_gate) + coming_of_h_[reset_gate][u], of_input(update_gate) + coming_of_h_[update_gate][u],
             of_input(new_gate)},
            coming_of_h_[new_gate][u] + biases_[recurrent_bias][u],
            coming_previous_[u],
            is_live ? coming_factor_[u] * coming_handed_[u] : 0,
            is_live,
            coming_mark_ == reset_step};
  }

  TILEWELD_DEVICE void store(int walked, int kind, const real (&gradients)[Units]) const {
    const int position = position_after(walked);
    gradient* to = after(arch::add_product(d_gates_, all_.pitches.d_gates, position), all_.d_gate_offsets[kind]);
    if (owned_) tile::store_vector(to, gradients);
    if constexpr (narrows_gradients<T>) {
      real scaled[Units];
#pragma unroll
      for (int u = 0; u < Units; ++u) scaled[u] = gradients[u] * scale_;
      T* row = arch::add_product(narrowed_, all_.pitches.narrowed, position);
      if (owned_) tile::store_vector(after(row, all_.narrowed_offsets[kind]), scaled);
    }
  }

  TILEWELD_DEVICE const step_mark* mark_after(int walked) const { return all_.marks + position_after(walked); }

  struct column {
    const void* start;
    unsigned pitch;
  };

  /// Of what `fetch` reads, what this lane brings to L2. Eight neighbours share their sectors, and take a tensor each.
  TILEWELD_DEVICE column sectors() const {
    const int which = arch::lane_index() % 8;
    if (which < gates) return {of_x_ + which * tile_units, all_.pitches.of_x};
    if (which < 2 * gates) return {of_h_ + (which - gates) * all_.padded, all_.pitches.of_h};
    if (which == 2 * gates) return {previous_, all_.pitches.previous};
    if (has_handed_) return {handed_, all_.pitches.handed};
    if (has_factor_) return {factor_, all_.pitches.factor};
    return {of_h_, all_.pitches.of_h};
  }

 private:
  const recurrence<T>& all_;
  const T* of_x_;
  const T* of_h_;
  const T* previous_;
  const gradient* handed_;
  const T* factor_;
  gradient* d_gates_;
  T* narrowed_;
  float scale_;
  int first_;  // position
  int stride_;
  bool owned_;
  bool has_handed_;
  bool has_factor_;
  real biases_[gradient_kinds][Units];
  fetched_units<T, Units> coming_of_x_[gates];
  fetched_units<T, Units> coming_of_h_[gates];
  fetched_units<T, Units> coming_previous_;
  fetched_units<gradient, Units> coming_handed_;
  fetched_units<T, Units> coming_factor_{1};
  std::uint32_t coming_mark_ = padding_step;
};

/// A unit's value of one kind, between launches.
template <class T>
TILEWELD_DEVICE sum_t<T>* carried_by(const recurrence<T>& all, const cell_walk<T>& cell, int sample, int unit,
                                     int kind) {
  const int place = kind < gradient_kinds ? gradient_place(all.order, kind) : kind;
  return cell.carried + (index_t{sample} * carried_kinds + place) * all.padded + unit;
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
