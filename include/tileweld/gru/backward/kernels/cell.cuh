// One unit of one sample, backwards in time.
//
// GEMMs have computed every step's gates again, from the saved states. What stays sequential is
//
//     d_h = d_y + the part that the update gate let through + the next step's gate gradients times W_hh
//
// The gates become their gradients in place, which is where the weights' gradients read them later.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// The last axis of each tensor is padded to `gate_pitch`, for each gate.
template <class G>
struct recurrence {
  view<G, 4> of_x;            // [steps, batch, directions, gates]: W_ih x + b_ih, in the weights' order of gates
  view<G, 4> of_h;            // likewise
  view<const G, 4> previous;  // [steps, batch, directions, units]: the state before each step
  view<const G, 4> d_y;
  view<sum_t<G>, 3> d_state;  // [directions, batch, units]: from that of the final state to that of the initial one
  const training::weight_chunk* weights[2];  // for each direction: W_hh transposed
  view<const int, 1> lengths;
  view<const bool, 2> resets;
  unsigned* counters;  // for each direction and group: the tasks that are done
  gru_gate_order order;
  bool first_is_reverse;
  bool reset_before;

  TILEWELD_DEVICE int steps() const { return static_cast<int>(of_x.extent(0)); }
  TILEWELD_DEVICE int batch() const { return static_cast<int>(of_x.extent(1)); }
  TILEWELD_DEVICE int units() const { return static_cast<int>(d_y.extent(3)); }
  TILEWELD_DEVICE int step_after(int walked, int direction) const {
    return first_is_reverse || direction == 1 ? walked : steps() - 1 - walked;
  }
};

/// A step's gradients, over d_h.
template <class Real>
struct cell_slopes {
  Real of_gates[gates];  // of the logits. With `reset_before`, the reset gate's is over the gradient of its product
  Real reset;
  Real kept;  // the state before the step
  Real d_y;
  bool is_live;
};

template <class G>
class unit_walk {
  using real = sum_t<G>;

 public:
  /// Nothing waits for it until `slopes_of`.
  struct fetched {
    G of_x[gates];
    G of_h[gates];
    G previous;
    G d_y;
    bool is_live;
  };

  TILEWELD_DEVICE unit_walk(const recurrence<G>& all, int direction, int sample, int unit)
      : d_state(all.d_state(direction, sample, unit)),
        all_(all),
        gates_at_(all.of_x.offset(0, sample, direction, unit)),
        units_at_(all.d_y.offset(0, sample, direction, unit)),
        sample_(sample),
        length_(all.lengths.data() == nullptr ? all.steps() : clamped(all.lengths(sample), 0, all.steps())) {}

  TILEWELD_DEVICE fetched fetch(int step) const {
    fetched own;
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      own.of_x[gate] = all_.of_x.data()[place_of(step, gate)];
      own.of_h[gate] = all_.of_h.data()[place_of(step, gate)];
    }
    own.previous = all_.previous.data()[units_at_ + step * all_.d_y.stride(0)];
    own.d_y = all_.d_y.data()[units_at_ + step * all_.d_y.stride(0)];
    own.is_live = step < length_;
    return own;
  }

  /// Whether the step started from zero, so that nothing passes to the one before it.
  TILEWELD_DEVICE bool is_reset(int step) const {
    return all_.resets.data() != nullptr && step < length_ && all_.resets(step, sample_);
  }

  /// Into L2. Eight neighbouring units share their sectors, so each lane takes one of the eight values.
  TILEWELD_DEVICE void prefetch(int step) const {
    const int which = arch::lane_index() % 8;
    const G* tensor = which < gates        ? all_.of_x.data()
                      : which < 2 * gates  ? all_.of_h.data()
                      : which == 2 * gates ? all_.previous.data()
                                           : all_.d_y.data();
    arch::prefetch_to_l2(tensor +
                         (which < 2 * gates ? place_of(step, which % gates) : units_at_ + step * all_.d_y.stride(0)));
  }

  TILEWELD_DEVICE cell_slopes<real> slopes_of(const fetched& own) const {
    const auto logit = [&](int gate, real share = 1) {
      return convert<real>(own.of_x[gate]) + share * convert<real>(own.of_h[gate]);
    };
    const auto previous = convert<real>(own.previous);
    const tile::value_and_slope<real> reset = tile::sigmoid_and_slope(logit(reset_gate));
    const tile::value_and_slope<real> replaced = tile::sigmoid_and_slope(-logit(update_gate));
    const real new_logit = logit(new_gate, all_.reset_before ? 1 : reset.value);
    cell_slopes<real> slopes{
        {}, reset.value, tile::sigmoid<tile::accuracy::full>(logit(update_gate)), convert<real>(own.d_y), own.is_live};
    slopes.of_gates[update_gate] = (previous - ::tanh(new_logit)) * replaced.slope;
    slopes.of_gates[new_gate] = replaced.value * 4 * tile::sigmoid_and_slope(2 * new_logit).slope;
    slopes.of_gates[reset_gate] =
        reset.slope * (all_.reset_before ? previous : slopes.of_gates[new_gate] * convert<real>(own.of_h[new_gate]));
    return slopes;
  }

  /// The gradient of one gate's W_hh h, or of its W_ih x.
  TILEWELD_DEVICE G gradient(const cell_slopes<real>& slopes, int gate, real d_h, bool of_h = true) const {
    const real share = of_h && gate == new_gate && !all_.reset_before ? slopes.reset : 1;
    return convert<G>(slopes.is_live ? d_h * slopes.of_gates[gate] * share : 0);
  }

  TILEWELD_DEVICE void store(int step, const cell_slopes<real>& slopes, int gate, real d_h) const {
    all_.of_x.data()[place_of(step, gate)] = gradient(slopes, gate, d_h, false);
    all_.of_h.data()[place_of(step, gate)] = gradient(slopes, gate, d_h);
  }

  real& d_state;

 private:
  TILEWELD_DEVICE index_t place_of(int step, int gate) const {
    return gates_at_ + step * all_.of_x.stride(0) + stored_gate(all_.order, gate) * all_.units();
  }

  const recurrence<G>& all_;
  index_t gates_at_;  // the tensors of each kind have the same strides
  index_t units_at_;
  int sample_;
  int length_;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
