// `retrace` for batches that would leave most of the card idle: a cluster takes 16 samples of a plain network.
//
// Each block has its own outputs of every hidden product, so its weights are few enough for L1, and sends them to all.
// Those of the last it keeps, as its part of the depth of the product that leads back to the inputs.
//
//     d_outputs --W2--> own part, to all --W1--> own part --W0--> partial d_inputs, to all --add--> d_state
//
// A warp runs nearly alone, so its time is its instructions and its waits. It loads each job's weights and slopes
// during the job before. Two inboxes take turns: a block has all of one only after every block is done with the one
// before.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/ode/backward/kernels/walker.cuh>
#include <tileweld/ode/kernels/solve.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward::in_cluster {

inline constexpr int warps = walk_threads / warp_size;

/// A block's part of one layer's product. A job is half of `warp_outputs` of it, for all samples. Places count from the
/// first layer's, since a pointer out of shared memory would make loads generic.
struct alignas(16) product_share {
  int weights;  // of its first job, in vectors
  int pitch;    // in chunks
  int depth;    // likewise
  int jobs;
  index_t slopes;  // of its first sample and column
  int width;       // of their rows; the first layer's product has none
  int first_column;
};

struct header {
  arch::mbarrier arrivals[2];
  product_share shares[max_layers];
};

/// The products of one evaluation after another, from the last.
template <class G, gemm::math Math>
class products {
  using pair = tile::fetched_vector<G, 2>;  // of neighbouring outputs
  static constexpr int held_chunks = 8;
  static constexpr int chunk_vectors = sizeof(training::weight_chunk) / sizeof(uint4);
  static constexpr int part_chunks = warp_outputs / training::chunk_depth<G>;
  static constexpr int lane_samples = 2 * warp_groups;
  static_assert(sizeof(header) <= layout::header_bytes);

 public:
  /// The whole cluster calls it.
  TILEWELD_DEVICE products(const walk<G>& all, const adjoint<float>& back, const layout& places)
      : all_(all), places_(places), evaluation_(all.steps * all.method.stages - 1) {
    if (const auto layer = static_cast<int>(threadIdx.x); layer < all.layers) {
      const walked_layer<G>& own = all.layer[layer];
      const int pitch = own.width / training::chunk_depth<G>;
      const int parts = (layer == 0 ? own.width : own.input_width) / warp_outputs;
      const block_range range = part_of({0, parts}, rank(), places.blocks);
      const int first_column = range.first * warp_outputs;
      const auto from_chunk = [&](int chunk) {
        return static_cast<int>(own.transposed[chunk].fragments[0][0] - weights());
      };
      if (layer == 0) {
        shared().shares[0] = {from_chunk(back.inputs.first * pitch + range.first * part_chunks),
                              pitch,
                              range.count * part_chunks,
                              2 * back.inputs.count(),
                              0,
                              0,
                              0};
      } else {
        const index_t slopes = all.layer[layer - 1].gradients - all.layer[0].gradients;
        shared().shares[layer] = {from_chunk(range.first * pitch),
                                  pitch,
                                  pitch,
                                  2 * range.count,
                                  slopes + index_t{first} * own.input_width + first_column,
                                  own.input_width,
                                  first_column};
      }
    }
    if (threadIdx.x == 0) {
      shared().arrivals[0].init(1), shared().arrivals[1].init(1);
      arch::fence_barrier_init();
    }
    arch::sync_cluster();
    const product_share share = shared().shares[all.layers - 1];
    const batch start = batch_of(share, warp_);
#pragma unroll
    for (int i = 0; i < held_chunks; ++i) fetch_chunk(i, start);
    fetch_slopes(share, warp_, evaluation_);
  }

  TILEWELD_DEVICE static int rank() { return arch::cluster_rank(); }
  template <class Item>
  TILEWELD_DEVICE static Item* at(int bytes) {
    return reinterpret_cast<Item*>(arch::dynamic_shared() + bytes);
  }

  /// Where `retrace` takes the outputs' gradients from.
  TILEWELD_DEVICE training::chunked_rows<G> d_outputs() const { return {at<G>(places_.d_outputs), warp_samples}; }

  /// Gives the wanted inputs' gradients in parts, as [blocks, samples, places.inputs].
  TILEWELD_DEVICE const float* retrace() {
    int operand = places_.d_outputs;
    __syncthreads();
#pragma unroll 1
    for (int layer = all_.layers - 1; layer >= 0; --layer) {
      const product_share share = shared().shares[layer];
      const int next = (layer == 0 ? all_.layers : layer) - 1;
      const int target = layer == 1 ? places_.own : places_.inboxes + exchanges_ % 2 * places_.inbox_bytes;
      constexpr int column_bytes = warp_samples * sizeof(G);
      const int own_bytes =
          layer == 0 ? warp_samples * places_.inputs * 4 : share.jobs * (warp_outputs / 2) * column_bytes;
      const int own = target + (layer == 0 ? rank() * own_bytes : layer == 1 ? 0 : share.first_column * column_bytes);
      int job = warp_;
#pragma unroll 1
      do {
        const bool is_last = job + warps >= share.jobs;
        const product_share following = shared().shares[is_last ? next : layer];
        const int next_job = is_last ? warp_ : job + warps;
        float sums[warp_groups][4];
        multiply(sums, share, job, at<G>(operand), batch_of(following, next_job));
        if (job < share.jobs) layer == 0 ? store_parts(sums, job, own) : finish(sums, share, job, own);
        if (is_last && layer == 0) --evaluation_;
        fetch_slopes(following, next_job, evaluation_);
        job += warps;
      } while (job < share.jobs);
      arch::fence_async_shared();
      __syncthreads();
      if (layer != 1) exchange(own, own_bytes, layer == 0 ? places_.blocks * own_bytes : share.width * column_bytes);
      operand = target;
    }
    return at<float>(operand);
  }

  int first = static_cast<int>(blockIdx.y) * warp_samples;

 private:
  /// Up to `held_chunks` of a job.
  struct batch {
    const uint4* weights;
    int count;
  };

  TILEWELD_DEVICE static header& shared() { return *at<header>(0); }
  TILEWELD_DEVICE int sample(int i) const { return i / 2 * training::group_samples + lane_ % 4 * 2 + i % 2; }
  TILEWELD_DEVICE int column_of(unsigned job) const {
    return static_cast<int>(job / 2 * warp_outputs + job % 2 * 2) + lane_ / 4 * 4;
  }
  TILEWELD_DEVICE const uint4* weights() const { return all_.layer[0].transposed->fragments[0][0]; }

  /// Warp w copies the block's bytes from `own` on to block w. Then all wait for the others'.
  TILEWELD_DEVICE void exchange(int own, int own_bytes, int all_bytes) {
    arch::mbarrier& arrivals = shared().arrivals[exchanges_ % 2];
    if (warp_ < places_.blocks && arch::elect_one()) {
      if (warp_ == rank()) {
        arrivals.arrive_expecting(all_bytes - own_bytes);
      } else {
        arch::mirror_to_block(arch::shared_address(at<char>(own)), own_bytes, warp_,
                              arch::address_in_block(arrivals.address(), warp_));
      }
    }
    arrivals.wait(exchanges_++ / 2 % 2);
  }

  TILEWELD_DEVICE batch batch_of(const product_share& share, unsigned job, int done = 0) const {
    const unsigned chunk = job / 2 * share.pitch + done;
    return {weights() + static_cast<int>(share.weights + chunk * chunk_vectors + job % 2 * warp_size + lane_),
            static_cast<int>(job) < share.jobs ? share.depth - done : 0};
  }

  TILEWELD_DEVICE void fetch_chunk(int i, const batch& from) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (i < from.count) weights_[i][half] = from.weights[(2 * i + half) * chunk_vectors / 2];
    }
  }

  TILEWELD_DEVICE void fetch_slopes(const product_share& share, int job, int evaluation) {
    if (share.width == 0 || job >= share.jobs || evaluation < 0) return;
    const index_t rows = all_.batch * index_t{share.width};
    slopes_at_ = all_.layer[0].gradients + (share.slopes + evaluation * rows + column_of(job));
#pragma unroll
    for (int i = 0; i < lane_samples; ++i) {
      if (sample(i) < live_) slopes_[i] = pair::from(slopes_at_ + sample(i) * share.width);
    }
    const int row = lane_ % 4 * 4 + lane_ / 4 % 4;
    if (evaluation > 0 && row < live_) arch::prefetch_to_l2(slopes_at_ + (row * share.width - rows));
  }

  /// Leaves the weights of the batch `after` on their way.
  TILEWELD_DEVICE void multiply(float (&sums)[warp_groups][4], const product_share& share, int job, const G* operand,
                                const batch& after) {
    const uint4* rows = reinterpret_cast<const uint4*>(operand) + lane_;
    float chains[2][warp_groups][4] = {};
    int left = job < share.jobs ? share.depth : 0;
#pragma unroll 1
    do {
      // Straight code for each count lets the chunks' loads and products overlap.
      const auto add_first = [&](int count) {
        left -= count;
        const batch next = left > 0 ? batch_of(share, job, share.depth - left) : after;
#pragma unroll
        for (int i = 0; i < held_chunks; ++i) {
#pragma unroll
          for (int group = 0; group < warp_groups && i < count; ++group) {
            tile::multiply_chunk<G, Math == gemm::math::split>(chains[i % 2][group], weights_[i],
                                                               rows[(i * warp_groups + group) * warp_size]);
          }
          fetch_chunk(i, next);
        }
        rows += count * warp_groups * warp_size;
      };
      if (left >= held_chunks) {
        add_first(held_chunks);
      } else if (left >= held_chunks / 2) {
        add_first(held_chunks / 2);
      } else if (left >= 2) {
        add_first(2);
      } else {
        part_chunks == 1 && left == 1 ? add_first(1) : add_first(0);
      }
    } while (left > 0);
#pragma unroll
    for (int i = 0; i < 4 * warp_groups; ++i) sums[i / 4][i % 4] = chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4];
  }

  TILEWELD_DEVICE void store_parts(const float (&sums)[warp_groups][4], int job, int own) const {
    float* to = at<float>(own) + column_of(job);
#pragma unroll
    for (int i = 0; i < lane_samples; ++i)
      tile::store_vector(to + sample(i) * places_.inputs, {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]});
  }

  /// The slopes become gradients, in memory and as the block's part of the next operand.
  TILEWELD_DEVICE void finish(const float (&sums)[warp_groups][4], const product_share& share, int job, int own) const {
    G* operand = training::chunked_rows<G>{at<G>(own), warp_samples}.at(0, column_of(job));
#pragma unroll
    for (int i = 0; i < lane_samples; ++i) {
      float values[2];
      slopes_[i].widen(values);
      values[0] *= sums[i / 2][i % 2], values[1] *= sums[i / 2][i % 2 + 2];
      tile::store_vector(operand + sample(i) * training::chunk_depth<G>, values);
      if (sample(i) < live_) tile::store_vector(slopes_at_ + sample(i) * share.width, values);
    }
  }

  const walk<G>& all_;
  const layout& places_;
  int evaluation_;
  int live_ = all_.batch - first;
  int warp_ = arch::warp_index();
  int lane_ = static_cast<int>(computed_here(threadIdx.x) % warp_size);
  unsigned exchanges_ = 0;
  uint4 weights_[held_chunks][2] = {};
  pair slopes_[lane_samples] = {};
  G* slopes_at_ = nullptr;
};

/// Block (x, y) is block x of the cluster with the samples y. Between the products a thread has runs of one sample's
/// state; its floats are the gradient of that, and those of the later stages' inputs.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(cluster_bound(walk_threads), 1)
    retrace(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<float> back,
            const __grid_constant__ layout places) {
  if constexpr (arch::has_sm90) {
    constexpr int run = 4;
    constexpr int across = walk_threads / warp_samples;
    products<G, Math> network(all, back, places);
    const walked_layer<G>& last = all.layer[all.layers - 1];
    const int stages = all.method.stages;
    const int row = static_cast<int>(threadIdx.x) / across;
    const int sample = network.first + row;
    const bool writes = network.rank() == 0 && sample < all.batch;
    const auto for_each_run = [&](int width, const auto& body) {
#pragma unroll 1
      for (int column = static_cast<int>(threadIdx.x) % across * run; column < width; column += across * run)
        body(column);
    };
    const auto floats = [&](int stage, int column) {
      return network.template at<float>(places.floats) + ((stage * warp_samples + row) * places.state + column);
    };
    const auto add_floats = [&](float (&sums)[run], float weight, int stage, int column) {
      float terms[run];
      tile::load_vector(terms, floats(stage, column));
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
    };
    const auto add_row = [&](float (&sums)[run], const view<const float, 2>& from, int column) {
#pragma unroll
      for (int i = 0; i < run; ++i)
        sums[i] += sample < all.batch && column + i < from.extent(1) ? from(sample, column + i) : 0;
    };
    const auto store_row = [&](const view<float, 2>& to, int column, const float (&values)[run]) {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if (writes && column + i < to.extent(1)) to(sample, column + i) = values[i];
      }
    };

    for_each_run(places.state, [&](int column) {
      float d_state[run] = {};
      add_row(d_state, back.d_state, column);
      tile::store_vector(floats(0, column), d_state);
    });
    G* copy = last.gradients + (index_t{all.steps} * stages * all.batch + sample) * last.width;
#pragma unroll 1
    for (int index = all.steps - 1, stage = stages - 1; index >= 0;) {
      const walked_step<float> step = all.step[index];
      if (step.slot >= 0 && stage == stages - 1) {
        for_each_run(places.state, [&](int column) {
          float d_state[run];
          tile::load_vector(d_state, floats(0, column));
          add_row(d_state, back.d_trajectory.select(0, step.slot), column);
          tile::store_vector(floats(0, column), d_state);
        });
      }
      copy -= index_t{all.batch} * last.width;
      for_each_run(last.width, [&](int column) {
        float values[run] = {};
        if (back.d_outputs.data() != nullptr) {
          add_row(values, back.d_outputs, column);
        } else {
          add_floats(values, step.length * all.method.weight(stages, stage), 0, column);
#pragma unroll 1
          for (int later = stage + 1; later < stages; ++later)
            add_floats(values, step.length * all.method.weight(later, stage), later, column);
        }
        tile::store_vector(network.d_outputs().at(row, column), values);
        if (writes) tile::store_vector(copy + column, values);
      });

      const float* parts = network.retrace() + (row * places.inputs - back.inputs.first * warp_outputs);
      const auto add_parts = [&](float (&sums)[run], const column_range& range, int column) {
        const float* part = parts + static_cast<int>(range.first) + column;
#pragma unroll 2
        for (int block = 0; block < places.blocks; ++block, part += warp_samples * places.inputs) {
#pragma unroll
          for (int i = 0; i < run; ++i) sums[i] += column + i < static_cast<int>(range.count) ? part[i] : 0;
        }
      };
      for_each_run(places.state, [&](int column) {
        float sums[run] = {};
        if (stage == 0) tile::load_vector(sums, floats(0, column));
        add_parts(sums, all.columns.state, column);
#pragma unroll 1
        for (int later = 1; stage == 0 && later < stages; ++later) add_floats(sums, 1, later, column);
        tile::store_vector(floats(stage, column), sums);
      });
      for_each_run(
          back.d_conditioning.data() != nullptr && writes ? static_cast<int>(all.columns.conditioning.count) : 0,
          [&](int column) {
            float sums[run] = {};
            add_row(sums, back.d_conditioning, column);
            add_parts(sums, all.columns.conditioning, column);
            store_row(back.d_conditioning, column, sums);
          });
      if (--stage < 0) stage = stages - 1, --index;
    }
    for_each_run(places.state, [&](int column) {
      float d_state[run];
      tile::load_vector(d_state, floats(0, column));
      store_row(back.d_state, column, d_state);
    });
    arch::sync_cluster();  // the last copies have been read
  }
}

}  // namespace detail::ode::backward::in_cluster
TILEWELD_END_NAMESPACE
