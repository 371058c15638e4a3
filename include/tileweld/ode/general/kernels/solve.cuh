// The general kernel: a block takes a tile of samples through the whole solve, by fixed or by adaptive steps.
//
// All samples are at the same stage of a step, but each has its own time and step size. After each step, those that are
// still on their way move up to the first rows. A few lanes share the elements of a sample's state and slopes,
// which lie in the workspace. The divergence is one more element.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/dopri5.cuh>
#include <tileweld/ode/general/kernels/narrow_network.cuh>
#include <tileweld/ode/general/kernels/network.cuh>
#include <tileweld/ode/kernels/inputs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

/// A time that the solve lands on, and where the state there goes in the trajectory, or -1.
struct mark {
  double time;
  int slot;
};

template <class Real>
struct solve_call {
  TILEWELD_DEVICE mark mark_at(int number) const {
    if (marks != nullptr) return marks[number];
    return {number == intervals ? t1 : t0 + interval * number, -1};
  }

  input_form inputs;
  ode_columns columns;
  int all_columns;
  int time_features;  // that the time biases read, unless they are in a table
  int outputs;
  layout memory;
  packed_tableau<Real> method;
  goal wanted;
  bool is_adaptive;
  Real rtol;
  Real atol;
  int max_steps;
  int intervals;
  double t0;
  double t1;
  double interval;
  const mark* marks;  // in the place of equal steps from t0 to t1
  Real clamp_low;
  Real clamp_high;
  view<const Real, 2> x;
  view<const Real, 1> sample_times;
  view<const Real, 2> given_features;
  view<const Real, 2> conditioning;  // a row for each sample
  view<const Real, 2> noise;
  view<Real, 2> y;
  view<Real, 3> trajectory;
  view<Real, 1> divergence;
  view<int, 1> step_counts;
  view<bool, 1> arrived;
  Real* scratch;  // [blocks, samples, 1 + stages, pitch]: the state and the slopes
  int pitch;
};

template <class Network, class Real = typename Network::real>
class block_solver {
  static constexpr int lanes = Network::sample_lanes;

  struct sample {
    index_t number;
    progress* own;
    Real* x;
    bool exists;  // or its lanes only keep the others company in shuffles
  };

 public:
  TILEWELD_DEVICE block_solver(const solve_call<Real>& call, Network& network) : call_(call), network_(network) {}

  TILEWELD_DEVICE void solve_tiles() {
    const index_t samples = tile_samples();
    for (first_ = blockIdx.x * samples; first_ < call_.x.extent(0); first_ += gridDim.x * samples) solve();
  }

 private:
  TILEWELD_DEVICE int tile_samples() const { return has_tangents() ? call_.memory.rows / 2 : call_.memory.rows; }

  TILEWELD_DEVICE void solve() {
    const auto count = static_cast<int>(least<index_t>(tile_samples(), call_.x.extent(0) - first_));
    for (auto i = static_cast<int>(threadIdx.x); i < tile_samples(); i += threads) {
      order()[i] = i;
      progress_of(i)->is_live = false;
    }
    sync();
    for_each_sample(count, [&](const sample& own, int /*slot*/) { begin(own); });
    int live = gather_live();
#pragma unroll 1
    for (int stage = 0, evaluation = 0; live > 0; ++evaluation) {
#pragma unroll 1
      for (int pass = 0; pass < (has_tangents() && call_.noise.data() == nullptr ? state() : 1); ++pass) {
        for_each_sample(live, [&](const sample& own, int slot) { enter(own, slot, stage, evaluation, pass); });
        network_.run(live, evaluation);
        for_each_sample(live, [&](const sample& own, int slot) { keep_slope(own, slot, stage, pass); });
      }
      const bool ends =
          call_.is_adaptive ? stage == 0 || stage >= dopri5::last_stage : stage + 1 == call_.method.stages;
      if (ends) {
        for_each_sample(live,
                        [&](const sample& own, int /*slot*/) { call_.is_adaptive ? adapt(own, stage) : advance(own); });
        if (call_.is_adaptive || evaluation + 1 == call_.intervals * call_.method.stages) live = gather_live();
      }
      stage = !ends ? stage + 1 : !call_.is_adaptive ? 0 : stage == 0 ? dopri5::probe : 1;
    }
  }

  TILEWELD_DEVICE static void sync() { arch::sync_threads(solver_barrier, threads); }
  TILEWELD_DEVICE static Real total(Real own) { return tile::sum_over_lanes<lanes>(own); }
  TILEWELD_DEVICE bool has_tangents() const { return network_.has_tangents(); }
  TILEWELD_DEVICE int row_of(int slot) const { return has_tangents() ? 2 * slot : slot; }
  TILEWELD_DEVICE int state() const { return static_cast<int>(call_.columns.state.count); }
  TILEWELD_DEVICE int* order() const { return shared<int>(call_.memory.order) + 1; }
  TILEWELD_DEVICE progress* progress_of(int i) const { return shared<progress>(call_.memory.samples) + i; }
  TILEWELD_DEVICE static int rank() { return static_cast<int>(threadIdx.x % lanes); }
  TILEWELD_DEVICE Real* slope(const sample& own, int stage) const { return own.x + (1 + stage) * call_.pitch; }
  /// The integrated elements.
  TILEWELD_DEVICE int elements() const { return call_.outputs + (has_tangents() ? 1 : 0); }

  template <class Body>
  TILEWELD_DEVICE void for_each_sample(int live, const Body& body) const {
    for_each_slot<lanes>(live, [&](int slot) {
      const int i = order()[least(slot, live - 1)];
      const index_t place = (index_t{blockIdx.x} * tile_samples() + i) * (1 + call_.method.stages) * call_.pitch;
      body(sample{first_ + i, progress_of(i), call_.scratch + place, slot < live}, slot);
    });
  }

  /// Calls `body(i)` for the lane's share of the elements below `count`.
  template <int Unroll = 1, class Body>
  TILEWELD_DEVICE static void for_each_element(const sample& own, int count, const Body& body) {
#pragma unroll Unroll
    for (int i = rank(); i < (own.exists ? count : 0); i += lanes) body(i);
  }

  /// By the whole block. It keeps the samples' order.
  TILEWELD_DEVICE int gather_live() const {
    const int count = tile_samples();
    sync();
    int live = 0;
    for (int i = arch::lane_index(); threadIdx.x < warp_size && i - arch::lane_index() < count; i += warp_size) {
      const bool is_live = i < count && progress_of(i)->is_live;
      const unsigned votes = __ballot_sync(all_lanes, is_live);
      if (is_live) order()[live + __popc(votes & ((1U << arch::lane_index()) - 1))] = i;
      live += __popc(votes);
    }
    if (threadIdx.x == 0) order()[-1] = live;
    sync();
    return order()[-1];
  }

  /// The slopes under a row of the tableau, times the step's length.
  TILEWELD_DEVICE Real increment(const sample& own, int row, int i, double length) const {
    Real sum = 0;
#pragma unroll 4
    for (int earlier = 0; earlier < row; ++earlier) {
      const Real weight = call_.method.weight(row, earlier);
      const Real term = weight * slope(own, earlier)[i];
      sum += weight == 0 ? 0 : term;
    }
    return row == 0 ? 0 : static_cast<Real>(length) * sum;
  }

  TILEWELD_DEVICE void begin(const sample& own) const {
    for_each_element(own, greatest(state(), elements()),
                     [&](int i) { own.x[i] = i < state() ? call_.x(own.number, i) : 0; });
    progress now{call_.sample_times.data() == nullptr ? call_.mark_at(0).time : call_.sample_times(own.number),
                 0,
                 0,
                 0,
                 0,
                 true,
                 true};
    if (call_.wanted == goal::solution) land(own, now);
    update(own, now);
  }

  /// Once all lanes have read the old one.
  TILEWELD_DEVICE static void update(const sample& own, const progress& now) {
    __syncwarp();
    if (own.exists && rank() == 0) *own.own = now;
    __syncwarp();
  }

  /// The sample is at its next mark. Adaptive steps pass at once over those that repeat it.
  TILEWELD_DEVICE void land(const sample& own, progress& now) const {
    do {
      const mark here = call_.mark_at(now.mark);
      now.t = here.time;
      if (here.slot >= 0)
        for_each_element(own, state(), [&](int i) { call_.trajectory(here.slot, own.number, i) = own.x[i]; });
      if (now.mark++ == call_.intervals) return finish(own, now, own.x, true);
      now.length = call_.mark_at(now.mark).time - now.t;
    } while (call_.is_adaptive && now.length == 0);
  }

  /// A sample that has not arrived leaves NaN wherever it had yet to write.
  TILEWELD_DEVICE void finish(const sample& own, progress& now, const Real* result, bool has_arrived) const {
    const auto missing = static_cast<Real>(NAN);
    now.is_live = false;
    for_each_element(own, elements(), [&](int i) {
      const Real value = has_arrived ? result[i] : missing;
      if (i == call_.outputs) return void(call_.divergence(own.number) = value);
      call_.y(own.number, i) = clamped(value, call_.clamp_low, call_.clamp_high);
      for (int later = now.mark; !has_arrived && later <= call_.intervals; ++later) {
        if (const int slot = call_.mark_at(later).slot; slot >= 0) call_.trajectory(slot, own.number, i) = missing;
      }
    });
    if (!own.exists || rank() != 0) return;
    if (call_.step_counts.data() != nullptr) call_.step_counts(own.number) = now.steps;
    if (call_.arrived.data() != nullptr) call_.arrived(own.number) = has_arrived;
  }

  TILEWELD_DEVICE void enter(const sample& own, int slot, int stage, int evaluation, int pass) const {
    const ode_columns& columns = call_.columns;
    const double length = own.own->length;
    const double t = own.own->t + call_.method.offsets[stage] * length;
    __syncwarp();  // the sample's other lanes have read the last slope from its rows
    // The rows share this loop, so that it is compiled once: the time's features, the inputs, and their tangent.
#pragma unroll 1
    for (int turn = call_.time_features > 0 ? -1 : 0; turn < (has_tangents() ? 2 : 1); ++turn) {
      const int row = row_of(slot) + greatest(turn, 0);
      const int width = turn < 0 ? call_.time_features : call_.all_columns;
      Real* values = row_values<Real>(call_.memory, row);
      for_each_element(own, round_up(width, tile_outputs) / run_of<Real>,
                       [&](int i) { reinterpret_cast<uint4*>(values)[i] = {}; });
      __syncwarp();
      const int features = turn < 0 ? width : turn == 0 ? static_cast<int>(columns.time.count) : 0;
      write_features(own, values + (turn < 0 ? 0 : columns.time.first), features, t, evaluation);
      for_each_element(own, turn == 0 ? static_cast<int>(columns.conditioning.count) : 0,
                       [&](int i) { values[columns.conditioning.first + i] = call_.conditioning(own.number, i); });
      for_each_element(own, turn < 0 ? 0 : state(), [&](int i) {
        values[columns.state.first + i] =
            turn == 0 ? call_.inputs.standardised(own.x[i] + increment(own, stage, i, length), t, i)
                      : direction(own, pass, i) * call_.inputs.template factor<Real>(t, i);
      });
      network_.enter(row, width, turn < 0);
    }
  }

  TILEWELD_DEVICE void write_features(const sample& own, Real* to, int count, double t, int evaluation) const {
    if (call_.inputs.frequencies != nullptr) {
      constexpr int unroll = std::is_same_v<Real, double> ? 1 : 4;
      return for_each_element<unroll>(own, count / 2,
                                      [&](int i) { call_.inputs.sinusoids(t, i, to[2 * i], to[2 * i + 1]); });
    }
    for_each_element(own, count, [&](int i) {
      to[i] = call_.given_features.data() == nullptr ? static_cast<Real>(t) : call_.given_features(evaluation, i);
    });
  }

  /// Of the tangent: the noise, or for the exact divergence each axis in turn.
  TILEWELD_DEVICE Real direction(const sample& own, int pass, int i) const {
    return call_.noise.data() != nullptr ? call_.noise(own.number, i) : i == pass ? 1 : 0;
  }

  TILEWELD_DEVICE void keep_slope(const sample& own, int slot, int stage, int pass) const {
    const Real* values = row_values<Real>(call_.memory, row_of(slot));
    Real* kept = slope(own, stage);
    Real trace = 0;
    for_each_element(own, call_.outputs, [&](int i) {
      kept[i] = values[i];
      if (has_tangents()) trace += direction(own, pass, i) * values[call_.memory.pitch + i];
    });
    trace = total(trace);
    if (has_tangents() && own.exists && rank() == state() % lanes)
      kept[state()] = pass == 0 ? trace : kept[state()] + trace;
  }

  TILEWELD_DEVICE void advance(const sample& own) const {
    progress now = *own.own;
    if (call_.wanted == goal::field) {
      finish(own, now, slope(own, 0), true);
    } else {
      for_each_element(own, elements(), [&](int i) { own.x[i] += increment(own, call_.method.stages, i, now.length); });
      land(own, now);
    }
    update(own, now);
  }

  /// The root mean square of `value(i)` over the state, or the divergence's magnitude if that is larger. NaN wins.
  template <class Value>
  TILEWELD_DEVICE Real norm(const sample& own, const Value& value) const {
    Real squares[2] = {};
    for_each_element(own, elements(), [&](int i) {
      const Real each = value(i);
      squares[0] += i < state() ? each * each / static_cast<Real>(state()) : 0;
      squares[1] += i < state() ? 0 : each * each;
    });
    const Real of_state = total(squares[0]);
    const Real of_divergence = total(squares[1]);
    return ::sqrt(of_divergence <= of_state || isnan(of_state) ? of_state : of_divergence);
  }

  /// After stage 0, sizes the probe; after the probe, the first step; and after a step, takes or drops it and sizes the
  /// next.
  TILEWELD_DEVICE void adapt(const sample& own, int stage) const {
    progress now = *own.own;
    const bool is_step = stage == dopri5::last_stage;
    const auto next = [&](int i) { return own.x[i] + increment(own, dopri5::last_stage, i, now.length); };
    const auto tolerance = [&](int i) {
      return call_.atol + call_.rtol * ::fmax(::fabs(own.x[i]), is_step ? ::fabs(next(i)) : 0);
    };
    const Real first = norm(own, [&](int i) {
      const Real change = is_step      ? increment(own, call_.method.stages, i, now.length)
                          : stage == 0 ? own.x[i]
                                       : slope(own, stage)[i] - slope(own, 0)[i];
      return change / tolerance(i);
    });
    const Real speed = is_step ? 0 : norm(own, [&](int i) { return slope(own, 0)[i] / tolerance(i); });
    if (stage == 0) {
      now.length = ::copysign(dopri5::probe_size(first, speed), now.length);
      return update(own, now);
    }

    if (!is_step) {
      now.proposal = dopri5::first_size(::fabs(now.length), speed, first);
    } else {
      const double proposal = ::fabs(now.length) * dopri5::growth(first);
      now.proposal = now.is_clipped && first <= 1 ? ::fmax(proposal, now.proposal) : proposal;
      ++now.steps;
    }
    if (is_step && first <= 1) {
      for_each_element(own, elements(), [&](int i) {
        own.x[i] = next(i);
        slope(own, 0)[i] = slope(own, dopri5::last_stage)[i];
      });
      now.t += now.length;
      if (now.is_clipped) land(own, now);
    }
    if (now.is_live) {
      const double left = call_.mark_at(now.mark).time - now.t;
      now.is_clipped = now.proposal >= ::fabs(left);
      now.length = now.is_clipped ? left : ::copysign(now.proposal, left);
      if (now.steps == call_.max_steps || !dopri5::can_step(now.t, now.proposal, left)) finish(own, now, own.x, false);
    }
    update(own, now);
  }

  const solve_call<Real>& call_;
  Network& network_;
  index_t first_ = 0;
};

template <class Real>
__global__ void __launch_bounds__(threads, std::is_same_v<Real, double> ? 1 : resident_blocks)
    general_kernel(const __grid_constant__ solve_call<Real> call,
                   const __grid_constant__ packed_network<Real> weights) {
  if constexpr (arch::has_sm80) {
    block_network<Real> network(weights, call.memory, call.divergence.data() != nullptr);
    block_solver<block_network<Real>>(call, network).solve_tiles();
  }
}

/// One thread of a third warpgroup feeds the ring. It is in the last warp, whose scheduler has the fewest rows.
template <int Width, bool HasTangents>
__global__ void __launch_bounds__(hopper_bound(narrow_threads), 1)
    narrow_kernel(const __grid_constant__ solve_call<float> call, const __grid_constant__ narrow_program program) {
  if constexpr (arch::has_sm90a) {
    constexpr int feeder_registers = 24;
    constexpr int solver_registers = 240;
    slab_ring<Width> ring(call.memory);
    if (arch::warp_index() >= threads / warp_size) {
      arch::release_registers<feeder_registers>();
      if (threadIdx.x == narrow_threads - warp_size) ring.feed(program);
    } else {
      arch::claim_registers<solver_registers>();
      narrow_network<Width, HasTangents> network(program, call.memory, ring);
      block_solver<narrow_network<Width, HasTangents>>(call, network).solve_tiles();
      ring.close();
    }
  }
}

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
