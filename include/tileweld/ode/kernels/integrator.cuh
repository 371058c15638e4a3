// The public device function that carries a state in registers along any field.
#pragma once

#include <tileweld/ode/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// One step. The length is kept apart because the difference of two rounded times is less accurate.
struct interval {
  float begin;
  float end;
  float length;
};

struct even_grid {
  float t0 = 0;
  float t1 = 0;
  float length = 0;
  int steps = 0;

  TILEWELD_HOST_DEVICE interval operator[](int step) const {
    const auto number = static_cast<float>(step);
    return {fmaf(number, length, t0), step + 1 == steps ? t1 : fmaf(number + 1, length, t0), length};
  }
};

struct integrator_access;

}  // namespace detail::ode

/// Where a thread keeps the slopes of a step's earlier stages: (stages - 1) * Count floats, `stride` apart, in any
/// memory. A method of one stage needs none.
struct ode_slopes {
  float* data = nullptr;
  int stride = 1;
};

/// An explicit Runge-Kutta method for device code. Make it on the host and pass it to the kernel by value.
///
/// Each thread integrates `Count` values. The field is called as `field(x, t, velocity)`, on two `float[Count]`, by all
/// threads the same number of times, so it may be a collective such as `block_mlp`.
class ode_integrator {
 public:
  static result<ode_integrator> create(const ode_tableau& method) {
    detail::field_list check;
    detail::ode::check_tableau(check, method);
    TILEWELD_TRY(check.verdict());
    ode_integrator made;
    made.stages_ = method.stages();
    for (int row = 1; row <= made.stages_; ++row) {
      made.offsets_[row - 1] = static_cast<float>(method.c[row - 1]);
      for (int column = 0; column < row; ++column) {
        made.weights_[row_start(row) + column] = static_cast<float>(detail::ode::slope_weight(method, row, column));
      }
    }
    return made;
  }

  TILEWELD_HOST_DEVICE int stages() const { return stages_; }

#if defined(__CUDACC__)
  /// One step from `begin` to `end`.
  template <int Count, class Field>
  TILEWELD_DEVICE void step(float (&x)[Count], float begin, float end, Field&& field, ode_slopes slopes = {}) const {
    advance(x, {begin, end, end - begin}, field, slopes);
  }

  /// `steps` equal steps from t0 to t1.
  template <int Count, class Field>
  TILEWELD_DEVICE void integrate(float (&x)[Count], float t0, float t1, int steps, Field&& field,
                                 ode_slopes slopes = {}) const {
    const detail::ode::even_grid grid{t0, t1, (t1 - t0) / static_cast<float>(steps), steps};
    for (int i = 0; i < steps; ++i) advance(x, grid[i], field, slopes);
  }
#endif

 private:
  friend struct detail::ode::integrator_access;
  static constexpr int max_stages = ode_tableau::max_stages;

  TILEWELD_HOST_DEVICE static constexpr int row_start(int row) { return row * (row - 1) / 2; }

#if defined(__CUDACC__)
  /// sum += scale * the first `count` slopes, weighted by a row of the tableau.
  template <int Count>
  TILEWELD_DEVICE void add_slopes(float (&sum)[Count], int row, int count, float scale, ode_slopes slopes,
                                  int used) const {
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const float weight = scale * weights_[row_start(row) + j];
      if (weight == 0) continue;
      const float* slope = slopes.data + static_cast<index_t>(j) * used * slopes.stride;
#pragma unroll
      for (int i = 0; i < Count; ++i)
        sum[i] = fmaf(weight, i < used ? slope[i * static_cast<index_t>(slopes.stride)] : 0, sum[i]);
    }
  }

  TILEWELD_DEVICE float time_of(int stage, detail::ode::interval span) const {
    return offsets_[stage] == 1 ? span.end : fmaf(offsets_[stage], span.length, span.begin);
  }

  /// Takes in a stage's velocity, and makes the next stage's point. After the last stage, that is the new x.
  /// Only the first `used` values have slopes in memory.
  template <int Count>
  TILEWELD_DEVICE void finish_stage(int stage, const float (&velocity)[Count], float length, float (&x)[Count],
                                    float (&point)[Count], ode_slopes slopes, int used = Count) const {
    const float weight = length * weights_[row_start(stage + 1) + stage];
#pragma unroll
    for (int i = 0; i < Count; ++i) point[i] = fmaf(weight, velocity[i], x[i]);
    const bool last = stage == stages_ - 1;
    float* slope = slopes.data + static_cast<index_t>(stage) * used * slopes.stride;
#pragma unroll
    for (int i = 0; i < Count && !last; ++i) {
      if (i < used) slope[i * static_cast<index_t>(slopes.stride)] = velocity[i];
    }
    add_slopes(point, stage + 1, stage, length, slopes, used);
#pragma unroll
    for (int i = 0; i < Count && last; ++i) x[i] = point[i];
  }

  /// The field is called from one place only, because it may be a whole network, inlined.
  template <int Count, class Field>
  TILEWELD_DEVICE void advance(float (&x)[Count], detail::ode::interval span, Field& field, ode_slopes slopes) const {
    float point[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) point[i] = x[i];
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      float velocity[Count];
      field(point, time_of(stage, span), velocity);
      finish_stage(stage, velocity, span.length, x, point, slopes);
    }
  }
#endif

  int stages_ = 1;
  float offsets_[max_stages] = {};
  float weights_[max_stages * (max_stages + 1) / 2] = {1};  // the rows of a under the diagonal, then b
};

TILEWELD_END_NAMESPACE
