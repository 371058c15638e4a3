// The weights, options, arguments and tiles of `ode`.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/options.cuh>

#include <limits>
#include <optional>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

/// The type of the state, the time and the conditioning: float, or double for `ode<double>`.
template <class T>
using ode_state_t = detail::sum_t<T>;

/// A hidden layer takes h to norm(activation(linear(h)) + time_bias(the time's features) + h), with those of the last
/// three parts that it has. The output layer has none of them.
struct ode_layer {
  linear_weights linear;
  linear_weights time_bias = {};  ///< [outputs, features]; optional
  bool skip = false;              ///< From the second layer on, where the widths agree.
  std::optional<layer_norm_weights> norm = {};
};

struct ode_weights {
  /// One to eight hidden layers, each followed by the activation, and then the output layer.
  std::vector<ode_layer> layers;
  /// Optional. The time's features 2 i and 2 i + 1 are then the sine and the cosine of t time_frequencies[i].
  any_view<1> time_frequencies = {};
  /// Each optional: the network reads (x - shift(t)) / sqrt(variance(t)). Row k holds the coefficients of t^k.
  any_view<2> input_shift = {};     ///< [2, state]
  any_view<2> input_variance = {};  ///< [3, state]
};

struct column_range {
  index_t first = 0;
  index_t count = 0;
};

/// What the first layer's columns read. The three ranges cover them all, in any order; only `state` cannot be empty.
struct ode_columns {
  column_range state;
  column_range time;  ///< One column for the time itself, or any number for its features.
  column_range conditioning;
};

/// Later releases may append kernels.
enum class ode_kernel {
  automatic,   ///< Whichever should be the fastest for the call.
  throughput,  ///< Weights in shared memory, and 16 samples in the registers of each warp.
  block,       ///< A block shares a few samples.
  cluster,     ///< A cluster shares a few samples, and divides the weights. From sm_90 on.
  wide,        ///< One GEMM for each layer: any network.
  streaming,   ///< A cluster shares 64 samples, and streams the weights from L2. Hopper.
  spread,      ///< The whole card divides the weights, and a few hundred samples pass from layer to layer.
  general,     ///< A block shares up to 128 samples. It alone has the layers' further parts, divergences and adaptive
               ///< steps.
};

struct ode_options : common_options {
  /// silu, gelu, gelu_tanh, gelu_sigmoid, elu, selu, tanh or relu.
  tileweld::activation activation = activation_kind::silu;
  /// Left empty, the first layer reads [x, t]: its last column is the time, or its last ones the sinusoids.
  std::optional<ode_columns> columns;
  /// Keeps to one family of kernels; `create` fails if that cannot hold the network. A sample's result then does not
  /// jump between families as the batch changes.
  ode_kernel kernel = ode_kernel::automatic;
  double epsilon = 1e-5;  ///< Of the layers' norms.
};

/// Later releases may append methods.
enum class ode_method {
  centred_euler,  ///< Euler, with the time taken at the step's centre.
  euler,
  midpoint,
  heun,               ///< What torchdiffeq calls `heun2`.
  rk4,                ///< The classical method.
  rk4_three_eighths,  ///< What torchdiffeq calls `rk4`.
};

/// Stage i evaluates k_i = f(x + dt sum_j a[i][j] k_j, t + c[i] dt), and the step adds dt sum_i b[i] k_i to x.
struct ode_tableau {
  static constexpr int max_stages = 16;

  /// A named method. A value that names none gives a tableau without stages, which no call accepts.
  ode_tableau(ode_method method = ode_method::centred_euler) {
    switch (method) {
      case ode_method::centred_euler:
        a = {{}}, b = {1}, c = {0.5};
        break;
      case ode_method::euler:
        a = {{}}, b = {1}, c = {0};
        break;
      case ode_method::midpoint:
        a = {{}, {0.5}}, b = {0, 1}, c = {0, 0.5};
        break;
      case ode_method::heun:
        a = {{}, {1}}, b = {0.5, 0.5}, c = {0, 1};
        break;
      case ode_method::rk4:
        a = {{}, {0.5}, {0, 0.5}, {0, 0, 1}}, b = {1.0 / 6, 1.0 / 3, 1.0 / 3, 1.0 / 6}, c = {0, 0.5, 0.5, 1};
        break;
      case ode_method::rk4_three_eighths:
        a = {{}, {1.0 / 3}, {-1.0 / 3, 1}, {1, -1, 1}}, b = {0.125, 0.375, 0.375, 0.125}, c = {0, 1.0 / 3, 2.0 / 3, 1};
        break;
    }
  }

  int stages() const { return static_cast<int>(b.size()); }

  std::vector<std::vector<double>> a;  ///< A row for each stage. What a short row leaves out is zero.
  std::vector<double> b;
  std::vector<double> c;
};

/// Dormand-Prince steps of order 5, as torchdiffeq's `dopri5` sizes them, but for each sample by itself.
struct ode_adaptive {
  double rtol = 1e-5;
  double atol = 1e-6;
  index_t max_steps = 1000;  ///< Rejected ones included. A sample that needs more gives NaN.
};

/// One solve: y = x carried along dx/dt = mlp(x, t). Vectors are on the host, and are read before `run` returns.
template <class T>
struct ode_args {
  view<const ode_state_t<T>, 2> x;  ///< [batch, state]
  view<ode_state_t<T>, 2> y;        ///< [batch, state]; may be x
  ode_tableau method;

  /// Either this many equal steps from t0 to t1...
  std::optional<index_t> steps;
  double t0 = 0;
  double t1 = 1;
  /// ...or a step between each two neighbours here.
  std::vector<double> times;

  /// [steps * stages, time columns]: what the time columns read, in place of the time, at each stage of each step.
  view<const ode_state_t<T>, 2> time_features;
  /// [batch, conditioning columns], or one row for all samples.
  view<const ode_state_t<T>, 2> conditioning;

  /// Bounds for y, applied once at the end.
  double clamp_low = -std::numeric_limits<double>::infinity();
  double clamp_high = std::numeric_limits<double>::infinity();

  /// Increasing step counts, from 0 to the number of steps, after which the state is written to `trajectory`.
  std::vector<index_t> trajectory_steps;
  view<ode_state_t<T>, 3> trajectory;  ///< [trajectory_steps.size(), batch, state]

  /// In the place of `method` and `steps`: from t0 to t1, or landing on each of `times`.
  std::optional<ode_adaptive> adaptive = {};
  view<int, 1> step_counts = {};  ///< [batch]; optional, with `adaptive`
  view<bool, 1> arrived = {};     ///< Likewise.

  /// [batch]; optional. The integral of the field's divergence along each path, so log p(y) = log p(x) - divergence.
  view<ode_state_t<T>, 1> divergence = {};
  /// [batch, state]; needed for a divergence above a state of 16. That is then Hutchinson's estimate, e^T (dv/dx) e.
  view<const ode_state_t<T>, 2> noise = {};
};

/// One call of the network by itself: y = mlp(x, t).
template <class T>
struct ode_field_args {
  view<const ode_state_t<T>, 2> x;  ///< [batch, state]
  view<ode_state_t<T>, 2> y;        ///< [batch, outputs]; may be x
  double t = 0;
  view<const ode_state_t<T>, 2> time_features;  ///< [1, time columns]
  view<const ode_state_t<T>, 2> conditioning;   ///< [batch or 1, conditioning columns]
  view<const ode_state_t<T>, 1> times = {};     ///< [batch]; optional. A time for each sample, in the place of `t`.
  view<ode_state_t<T>, 1> divergence = {};      ///< [batch]; optional. The trace of dy/dx.
  view<const ode_state_t<T>, 2> noise = {};     ///< As in `ode_args`.
};

/// Tiles of the throughput kernel. Derive from it and hide the fields to change.
struct ode_throughput_tiles {
  static constexpr int state = 32;      ///< The widest state and output: 8, 16, 32, 48, 64, 96 or 128.
  static constexpr int hidden = 128;    ///< The widest hidden layer: 64, 128, 192 or 256.
  static constexpr int warpgroups = 2;  ///< In a block; each takes 64 samples at a time.
};

/// Tiles of the block and cluster kernel, and of `block_mlp`.
struct ode_block_tiles {
  static constexpr int samples = 8;   ///< In a block: 8, 16 or 32.
  static constexpr int hidden = 256;  ///< The widest hidden layer that `block_mlp::storage` has room for.
};

TILEWELD_END_NAMESPACE
