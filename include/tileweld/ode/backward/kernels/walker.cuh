// A chunk of steps as the backward kernels take it, and a block's products and passes over its samples.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/ode/backward/plan.cuh>
#include <tileweld/ode/kernels/inputs.cuh>
#include <tileweld/tile/fetched.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// Padded matrices. Those of the chunk have a row for each sample of each evaluation, and all but `gradients` are
/// dense.
template <class G>
struct walked_layer {
  int input_width;
  int width;
  training::weight_chunk* weight;
  training::weight_chunk* transposed;
  sum_t<G>* bias;
  G* inputs;
  G* gradients;  // before the activation. All layers' lie side by side, so one launch sums their columns
  layer_parts parts = {};
  G* sums = nullptr;  // with any of those: the time biases, and later the gradients before the norm
  // With a norm:
  sum_t<G>* norm = nullptr;                // its weights, and then its biases
  G* standard = nullptr;                   // the rows before those, and later times the gradients after it
  G* d_normed = nullptr;                   // those gradients
  sum_t<G>* inverse_deviations = nullptr;  // of each row
};

template <class Real>
struct walked_step {
  Real begin;
  Real length;
  int slot;  // of the state after it in the trajectory, or -1
};

template <class G>
struct walk {
  using real = sum_t<G>;

  int layers;
  walked_layer<G> layer[max_layers];
  int gradient_pitch;
  activation function;
  real epsilon;
  int widths[max_layers];  // without padding
  input_form inputs;
  ode_columns columns;
  int batch;
  walk_shape shape;
  char* scratch;  // unless it is shared memory
  int steps;
  walked_step<real> step[max_chunk_steps];
  packed_tableau<real> method;

  view<const real, 3> states;         // [steps, batch, state]: before each
  view<const real, 1> times;          // [batch]; optional, in the place of a single evaluation's
  view<const real, 3> time_features;  // [evaluations, batch, columns]; optional
  view<const real, 2> conditioning;   // [batch, columns]
  view<real, 3> outputs;              // [evaluations, batch, outputs]
  int output_stages;                  // the first stages, whose outputs are needed

  TILEWELD_DEVICE real time_of(int index, int stage, int sample) const {
    return times.data() == nullptr ? step[index].begin + method.offsets[stage] * step[index].length : times(sample);
  }

  TILEWELD_DEVICE real time_feature(int index, int stage, int sample, int feature) const {
    if (time_features.data() != nullptr) return time_features(index * method.stages + stage, sample, feature);
    return inputs.time_feature<real>(time_of(index, stage, sample), feature);
  }
};

/// What rounding to a G leaves.
template <class G>
TILEWELD_DEVICE sum_t<G> remainder_of(sum_t<G> time) {
  return time - convert<sum_t<G>>(convert<G>(time));
}

/// One of the first layer's inputs in an evaluation, as the caller gave it, for `Count` samples that lie `Step` apart.
template <class G, int Count, int Step>
struct input_column {
  using real = sum_t<G>;

  /// Waits for nothing.
  TILEWELD_DEVICE static void fetch(real (&values)[Count], const walk<G>& all, int number, int stage, int column,
                                    int sample, int count) {
    const ode_columns& columns = all.columns;
    const real* source = nullptr;
    index_t stride = 0;
    real otherwise = 0;
    const auto take = [&](const view<const real, 2>& from, index_t i) {
      source = from.data() + (sample * from.stride(0) + i * from.stride(1));
      stride = Step * from.stride(0);
    };
    if (is_among(columns.state, column)) {
      take(all.states.select(0, number), column - columns.state.first);
    } else if (is_among(columns.conditioning, column)) {
      take(all.conditioning, column - columns.conditioning.first);
    } else if (is_among(columns.time, column) || is_remainder(columns, column)) {
      if (all.time_features.data() != nullptr) {
        take(all.time_features.select(0, number * all.method.stages + stage),
             is_remainder(columns, column) ? 0 : column - columns.time.first);
      } else if (all.times.data() != nullptr) {
        take(all.times.broadcast(1), 0);
      } else {
        otherwise = all.time_of(number, stage, 0);
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = source != nullptr && i < count ? source[i * stride] : otherwise;
  }

  /// Such a column is fetched as the time, and then takes `remainder_of` that.
  TILEWELD_DEVICE static bool is_remainder(const ode_columns& columns, int column) {
    return columns.time.count == 1 && column == columns.state.count + 1 + columns.conditioning.count;
  }
};

/// What only `retrace` takes.
template <class Real>
struct adjoint {
  view<const Real, 2> d_outputs;  // of a single evaluation, which is no step
  view<const Real, 3> d_trajectory;
  view<Real, 2> d_state;  // from after the chunk to before it
  view<Real, 2> d_conditioning;
  output_parts inputs = {};  // of the first layer, whose gradients those need
};

/// Samples count from the block's first.
///
/// The blocks of a cluster have the same samples. They divide the hidden layers, so each one's weights are few enough
/// for L1, and send their parts of the next operand to all. Two such operands take turns: a block has all of one only
/// after every block is done with the one before.
template <class G, gemm::math Math, bool InCluster = false, int Groups = InCluster ? 1 : warp_groups>
class block_walker {
  using real = sum_t<G>;
  static constexpr int product_samples = Groups * training::group_samples;
  static constexpr bool is_always_shared = InCluster || product_samples > warp_samples;  // the scratch
  static constexpr int own_operand = 2;  // in a cluster, the one that is not exchanged
  using product = training::warp_product<G, Math, Groups>;

 public:
  static constexpr int run = product::lane_outputs;
  static constexpr int warps = walk_threads / warp_size;
  static constexpr int across = walk_threads / warp_samples;  // the lanes of a row

  TILEWELD_DEVICE explicit block_walker(const walk<G>& all)
      : first(static_cast<int>(InCluster ? blockIdx.x / all.shape.cluster : blockIdx.x) * all.shape.samples),
        all_(all),
        count_(least(all.shape.samples, all.batch - first)),
        scratch_(is_always_shared || all.shape.is_shared
                     ? arch::dynamic_shared<G>() + (InCluster ? cluster_barrier_bytes / sizeof(G) : 0)
                     : reinterpret_cast<G*>(all.scratch +
                                            (index_t{blockIdx.y} * gridDim.x + blockIdx.x) * all.shape.block_bytes)) {
    if constexpr (InCluster) {
      if (threadIdx.x == 0) {
        arrivals(0).init(1), arrivals(1).init(1);
        arch::fence_barrier_init();
      }
      arch::sync_cluster();
    }
  }

  /// Whether this block writes what all of its cluster compute.
  TILEWELD_DEVICE bool leads() const { return rank() == 0; }

  TILEWELD_DEVICE real* floats_of(int sample) const {
    return reinterpret_cast<real*>(operand(InCluster ? 3 : 2).data) + sample * all_.shape.floats;
  }

  /// Calls `body(sample, first column)` for runs of columns. A thread gets the same ones for the same width.
  template <class Body>
  TILEWELD_DEVICE void for_each_run(int width, const Body& body) const {
    for (int sample = static_cast<int>(threadIdx.x) / across; sample < count_; sample += warp_samples) {
      for (int column = static_cast<int>(threadIdx.x) % across * run; column < width; column += across * run)
        body(sample, column);
    }
  }

  /// Calls `body(sample, for_runs)` in whole warps, so that the lanes of a row can add up. `for_runs(f)` calls
  /// `f(first column)` for the lane's runs, of which a sample past the last has none.
  template <class Body>
  TILEWELD_DEVICE void for_each_row(int width, const Body& body) const {
    __syncthreads();
    for (int sample = static_cast<int>(threadIdx.x) / across; sample < round_up(count_, warp_samples);
         sample += warp_samples) {
      body(least(sample, count_ - 1), [&](const auto& each) {
        for (int column = static_cast<int>(threadIdx.x) % across * run; sample < count_ && column < width;
             column += across * run)
          each(column);
      });
    }
  }

  TILEWELD_DEVICE static real row_total(real own) { return tile::sum_over_lanes<across>(own); }

  /// An evaluation's rows of one of the chunk's matrices, from the block's first on.
  struct rows {
    G* data;
    int width;

    TILEWELD_DEVICE G* at(int sample, int column) const { return data + (sample * width + column); }
  };

  TILEWELD_DEVICE rows rows_of(G* matrix, int evaluation, int width) const {
    return {matrix + (index_t{evaluation} * all_.batch + first) * width, width};
  }

  TILEWELD_DEVICE rows gradients_of(const walked_layer<G>& layer, int evaluation) const {
    return rows_of(layer.gradients, evaluation, all_.gradient_pitch);
  }

  /// Writes part of the next product's operand, and of its copy in memory.
  TILEWELD_DEVICE void pass_on(const rows& copy, int sample, int column, const real (&values)[run]) const {
    tile::store_vector(operand(InCluster ? own_operand : turn_).at(sample, column), values);
    if (leads()) tile::store_vector(copy.at(sample, column), values);
  }

  /// The same for all of `copy`. `fill(values, column, first sample, count)` gives a column of every `warps`-th sample.
  template <class Fill>
  TILEWELD_DEVICE void pass_on_columns(const rows& copy, const Fill& fill) const {
    const int warp = arch::warp_index();
    const int count = ceil_div(count_ - warp, warps);
#pragma unroll 1
    for (int column = arch::fresh_thread_index() % warp_size; column < copy.width && count > 0; column += warp_size) {
      real values[most_block_samples / warps];
      fill(values, column, first + warp, count);
      G* to[] = {operand(turn_).at(warp, column), copy.at(warp, column)};
#pragma unroll
      for (int i = 0; i < most_block_samples / warps; ++i) {
        if (i < count)
          to[0][i * warps * training::chunk_depth<G>] = to[1][i * warps * copy.width] = convert<G>(values[i]);
      }
    }
  }

  /// `pass_on` for the results of a divided product.
  TILEWELD_DEVICE void share(const rows& copy, int sample, int column, const real (&values)[run]) const {
    if constexpr (InCluster) {
      std::conditional_t<is_16_bit<G>, uint2, uint4> words;
      if constexpr (is_16_bit<G>) {
        words = {arch::pack<G>(values[0], values[1]), arch::pack<G>(values[2], values[3])};
      } else {
        memcpy(&words, values, sizeof words);
      }
      const std::uint32_t to = arch::shared_address(operand(turn_ % 2).at(sample, column));
#pragma unroll 2
      for (int block = 0; block < all_.shape.cluster; ++block) {
        arch::store_async(arch::address_in_block(to, block), words,
                          arch::address_in_block(arrivals(turn_ % 2).address(), block));
      }
      tile::store_vector(copy.at(sample, column), values);
    } else {
      pass_on(copy, sample, column, values);
    }
  }

  /// After a barrier, multiplies what was passed on or `was_shared` by `matrix`, and calls `finish(sample, first
  /// column, sums, fetched)`. That last is what `fetch(sample, first column)` gave, before the product.
  template <class Fetch, class Finish>
  TILEWELD_DEVICE void multiply(const training::weight_chunk* matrix, output_parts parts, int depth, bool was_shared,
                                const Fetch& fetch, const Finish& finish) {
    constexpr int chunks_in_flight = (is_16_bit<G> ? 4 : 2) * warp_groups / Groups;
    const int warp = arch::warp_index();
    const int chunks = depth / training::chunk_depth<G>;
    const bool arrives = InCluster && was_shared;
    const int turn = turn_;
    const training::chunked_rows<G> inputs = operand(InCluster && !was_shared ? own_operand : turn % 2);
    const int down = InCluster ? warp_groups : all_.shape.samples / product_samples;  // a power of two, like the warps
    const int sample = (warp & (down - 1)) * product_samples;
    const int shift = down / 2;  // its logarithm
    const int blocks = InCluster && parts.is_divided ? all_.shape.cluster : 1;
    turn_ = InCluster ? turn + (was_shared ? 1 : 0) : turn ^ 1;
    __syncthreads();
    if constexpr (InCluster) {
      if (arrives && threadIdx.x == 0)
        arrivals(turn % 2).arrive_expecting(count_ * depth * static_cast<int>(sizeof(G)));
    }
    for (int part = parts.first + (warp >> shift) * blocks + (blocks > 1 ? rank() : 0);
         part < parts.end && sample < count_; part += (warps >> shift) * blocks) {
      const int column = part * warp_outputs + product::first_output();
      decltype(fetch(0, 0)) fetched[product::lane_samples];
#pragma unroll
      for (int i = 0; i < product::lane_samples; ++i)
        fetched[i] = fetch(sample + product::sample(i) < count_ ? sample + product::sample(i) : sample, column);
      if constexpr (InCluster) {
        if (arrives) arrivals(turn % 2).wait(turn / 2 % 2);
      }
      product sums;
      sums.template add<chunks_in_flight>(matrix + part * chunks, chunks, inputs, sample);
#pragma unroll
      for (int i = 0; i < product::lane_samples; ++i) {
        real own[] = {sums.at(i, 0), sums.at(i, 1), sums.at(i, 2), sums.at(i, 3)};
        if (sample + product::sample(i) < count_) finish(sample + product::sample(i), column, own, fetched[i]);
      }
    }
  }

  int first;

 private:
  TILEWELD_DEVICE static int rank() {
    if constexpr (InCluster) return arch::cluster_rank();
    return 0;
  }

  TILEWELD_DEVICE static arch::mbarrier& arrivals(int which) { return arch::dynamic_shared<arch::mbarrier>()[which]; }

  TILEWELD_DEVICE training::chunked_rows<G> operand(int which) const {
    const int samples = InCluster ? warp_samples : all_.shape.samples;
    return {scratch_ + which * samples * all_.shape.widest, samples};
  }

  const walk<G>& all_;
  int count_;
  G* scratch_;
  int turn_ = 0;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
