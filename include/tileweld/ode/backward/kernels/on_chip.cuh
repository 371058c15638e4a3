// The whole backward pass of a small network under a one-stage method, for large batches. Hopper.
//
// The kernels of walk.cuh write every layer's inputs and gradients for GEMMs to read, which is most of such a network's
// time. Here they stay in shared memory beside the weights, and a block sums the weights' gradients in its registers.
// In each step, each of two warpgroups takes 64 samples there and back. Then both multiply all 128, for half of each
// gradient. A tile serves as either operand, either way round, as it lies.
//
//     inputs 0 --W0--> inputs 1 --W1--> inputs 2
//                  slopes |         slopes |
//     d_inputs <--W0-- gradients 0 <--W1-- gradients 1 <--W2-- gradients 2 <-- d_inputs
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/backward/kernels/walker.cuh>
#include <tileweld/ode/kernels/activation.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward::on_chip {

/// Each block's part of the gradients.
struct partial_sums {
  view<float, 3> weights[layers];
  view<float, 2> biases[layers];
};

struct params {
  CUtensorMap weights[layers];  // in squares of `panel`
  partial_sums sums;
  activation_form function;
};

/// The tiles of all layers lie side by side, in panels of `samples` rows.
struct storage {
  static constexpr int panel_bytes = samples * panel * 2;

  unsigned char weights[4][panel_bytes];  // the last layer's has two panels of half the rows
  unsigned char inputs[5][panel_bytes];
  unsigned char gradients[5][panel_bytes];  // first the slopes
  std::uint32_t ones[64];                   // an operand of 8 by 16
  float biases[layers - 1][hidden];
  arch::mbarrier weights_have_come;
};

/// A thread's sums of 64 rows by a panel.
using panel_sums = float[panel / 2];

/// The gradients leave no registers to keep addresses in, so each is derived anew from this.
TILEWELD_DEVICE unsigned own_thread() { return static_cast<unsigned>(arch::fresh_thread_index()) % threads; }
TILEWELD_DEVICE int own_warpgroup() {
  return __shfl_sync(all_lanes, static_cast<int>(own_thread() / warpgroup_size), 0);
}

/// A thread's column of the first layer's inputs, in every other row of its warpgroup.
template <class G>
class held_column {
 public:
  /// Of the samples from `first` on, before step `number`. It waits for nothing.
  TILEWELD_DEVICE void fetch(const walk<G>& all, int number, int first) {
    const auto [row, column] = place();
    source::fetch(values_, all, number, 0, column, first + row, (all.batch - first - row + 1) / 2);
  }

  template <class Tile>
  TILEWELD_DEVICE void store(unsigned char* tile, const ode_columns& columns, int first_row) const {
    const auto [row, column] = place();
    const bool keeps_remainder = source::is_remainder(columns, column);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      *reinterpret_cast<G*>(tile + (first_row + i / 4 * 8) * Tile::swizzle_bytes +
                            Tile::offset(row + i % 4 * 2, column)) =
          convert<G>(keeps_remainder ? remainder_of<G>(values_[i]) : values_[i]);
    }
  }

 private:
  static constexpr int count = warpgroup_samples * panel / warpgroup_size;
  using source = input_column<G, count, 2>;

  TILEWELD_DEVICE static int2 place() {
    const auto thread = static_cast<int>(own_thread());
    return {thread / panel % 2, thread % panel};
  }

  float values_[count];
};

/// The network in both directions, on the block's tiles. The outputs take the state's columns.
template <class G>
class network {
  using tile_layout = tile::swizzled_tile<G, samples, hidden>;
  using last_weights = tile::swizzled_tile<G, panel, hidden>;
  using words = std::uint32_t[panel / 16][4];
  static constexpr auto along_k = arch::contiguous::k;
  static constexpr auto along_mn = arch::contiguous::mn;
  static constexpr int last = layers - 1;

 public:
  /// The whole block calls it.
  TILEWELD_DEVICE network(const walk<G>& all, const params& own) : all_(all), own_(own) {
    arch::mbarrier& arrived = shared().weights_have_come;
    if (threadIdx.x == 0) {
      arrived.init(1);
      arch::fence_barrier_init();
      arrived.arrive_expecting(sizeof(shared().weights));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int at = i * panel;
        arch::tma_load(weights(0) + tile_layout::offset(at, 0), own.weights[0], {at, 0}, arrived);
        arch::tma_load(weights(1) + tile_layout::offset(at, 0), own.weights[1], {at, 0}, arrived);
        arch::tma_load(weights(1) + tile_layout::offset(at, panel), own.weights[1], {at, panel}, arrived);
        arch::tma_load(weights(last) + last_weights::offset(0, at), own.weights[last], {-first_output(), at}, arrived);
      }
    }
    const walked_layer<G>& layer = all.layer[threadIdx.x / hidden];
    const auto column = static_cast<int>(threadIdx.x % hidden);
    shared().biases[threadIdx.x / hidden][column] = column < layer.width ? layer.bias[column] : 0;
    if (threadIdx.x < sizeof(shared().ones) / 4) shared().ones[threadIdx.x] = arch::pack<G>(1, 1);
    __syncthreads();
    arrived.wait(0);
  }

  TILEWELD_DEVICE int first_row() const { return own_warpgroup() * warpgroup_samples; }
  TILEWELD_DEVICE int first_output() const { return static_cast<int>(all_.columns.state.first); }

  /// The outputs' gradients are `factor` times their columns of `from`.
  TILEWELD_DEVICE void enter(const held_column<G>& column, const panel_sums& from, float factor) const {
    column.template store<tile_layout>(shared().inputs[0], all_.columns, first_row());
    const int output = tile::sum_column(static_cast<int>(own_thread()), 0) - first_output();
    const auto gradient = [&](int i) {
      const auto own = static_cast<unsigned>(output + tile::sum_column(0, i));
      return own < static_cast<unsigned>(all_.widths[last]) ? factor * from[i] : 0;
    };
    words packed;
#pragma unroll
    for (int i = 0; i < panel / 4; ++i) packed[i / 4][i % 4] = arch::pack<G>(gradient(2 * i), gradient(2 * i + 1));
    store(gradients(last), 0, packed);
    publish();
  }

  TILEWELD_DEVICE void recompute() const {
#pragma unroll 1
    for (int layer = 0; layer < last; ++layer) {
#pragma unroll 1
      for (int column = 0; column < hidden; column += panel) {
        panel_sums sums;
        const auto rows = [&](int k) { return tile_layout::k_major(weights(layer), column, k); };
        layer == 0 ? start<along_k, panel>(sums, inputs(0), rows) : start<along_k, hidden>(sums, inputs(1), rows);
        arch::wgmma_wait<0>(sums);
        const float* biases = shared().biases[layer] + column + tile::sum_column(static_cast<int>(own_thread()), 0);
#pragma unroll
        for (int i = 0; i < panel / 2; i += 4) {
          const float2 pair = *reinterpret_cast<const float2*>(biases + tile::sum_column(0, i));
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[i + j] += j % 2 == 0 ? pair.x : pair.y;
        }
        const auto differentiate = [&](auto function) {
#pragma unroll
          for (int block = 0; block < panel / 16; ++block) {
            std::uint32_t values[4];
            std::uint32_t slopes[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const float* pair = sums + 8 * block + 2 * i;
              values[i] = arch::pack<G>(function(pair[0]), function(pair[1]));
              slopes[i] = arch::pack<G>(function.slope(pair[0]), function.slope(pair[1]));
            }
            arch::store_matrices(row_of(inputs(layer + 1), column, block), values);
            arch::store_matrices(row_of(gradients(layer), column, block), slopes);
          }
        };
        if (own_.function.kind == activation_kind::silu) {
          differentiate(plain_activation<activation_kind::silu, tile::accuracy::full>{});
        } else {
          general_choice<tile::accuracy::full>{own_.function, {}}.visit(differentiate);
        }
      }
      publish();
    }
  }

  TILEWELD_DEVICE void retrace() const {
    retrace<last_weights>(last);
    publish();
    retrace<tile_layout>(1);
    arch::fence_async_shared();
    __syncthreads();
  }

  /// Adds this step to `d_inputs` and to the weights' gradients.
  template <class Meanwhile>
  TILEWELD_DEVICE void add_gradients(panel_sums& d_inputs, const Meanwhile& meanwhile) {
    start<along_mn, hidden>(d_inputs, gradients(0), [&](int k) { return tile_layout::mn_major(weights(0), k); }, true);
    const int half = own_warpgroup() * panel;
    const std::uint64_t ones = tile::descriptor<16>(arch::shared_address(shared().ones), 128, 256);
    const auto add = [&](auto& sums, int layer, int first_gradient, int first_input) {
#pragma unroll
      for (int k = 0; k < samples; k += 16) {
        const std::uint64_t a = tile_layout::mn_major(gradients(layer), k, first_gradient);
        arch::wgmma<G, along_mn, along_mn>(sums, a, tile_layout::mn_major(inputs(layer), k, first_input));
        arch::wgmma<G, along_mn>(d_biases_[layer], a, ones);
      }
    };
    arch::wgmma_fence(d_first_, d_middle_, d_last_, d_biases_);
    add(d_first_, 0, half, 0);
    add(d_middle_, 1, half, 0);
    add(d_last_, last, 0, half);
    arch::wgmma_commit();
    meanwhile();
    arch::wgmma_wait<0>(d_inputs, d_first_, d_middle_, d_last_, d_biases_);
    __syncthreads();
  }

  TILEWELD_DEVICE void store_gradients() const {
    const int half = own_warpgroup() * panel;
    store_gradient(d_first_, 0, half, 0);
    store_gradient(d_middle_, 1, half, 0);
    store_gradient(d_last_, last, -first_output(), half);
  }

 private:
  TILEWELD_DEVICE static storage& shared() { return *arch::dynamic_shared<storage>(); }
  TILEWELD_DEVICE static int panels_before(int layer) { return greatest(2 * layer - 1, 0); }
  TILEWELD_DEVICE static std::uint32_t weights(int layer) {
    return arch::shared_address(shared().weights[panels_before(layer)]);
  }
  TILEWELD_DEVICE static std::uint32_t inputs(int layer) {
    return arch::shared_address(shared().inputs[panels_before(layer)]);
  }
  TILEWELD_DEVICE static std::uint32_t gradients(int layer) {
    return arch::shared_address(shared().gradients[2 * layer]);
  }

  /// The lane's address for the warp's matrices of 16 columns, in the panel from `column` on.
  TILEWELD_DEVICE static std::uint32_t row_of(std::uint32_t tile, int column, int block) {
    const unsigned thread = own_thread();
    return tile + tile_layout::plain_offset(0, column) +
           tile_layout::offset(thread / warp_size * 16 + thread % 16, 16 * block + thread / 16 % 2 * 8);
  }

  TILEWELD_DEVICE static void store(std::uint32_t tile, int column, const words& from) {
#pragma unroll
    for (int block = 0; block < panel / 16; ++block) arch::store_matrices(row_of(tile, column, block), from[block]);
  }

  /// Hands what the warpgroup has written to its products.
  TILEWELD_DEVICE void publish() const {
    arch::fence_async_shared();
    arch::sync_threads(1 + own_warpgroup(), warpgroup_size);
  }

  /// Starts the product of the warpgroup's rows of `operand` with `weights_from(k)`.
  template <arch::contiguous Weights, int Depth, class WeightsFrom>
  TILEWELD_DEVICE void start(panel_sums& sums, std::uint32_t operand, const WeightsFrom& weights_from,
                             bool accumulates = false) const {
    const std::uint64_t rows = tile_layout::k_major(operand, first_row());
    arch::wgmma_fence(sums);
#pragma unroll
    for (int k = 0; k < Depth; k += 16) {
      arch::wgmma<G, along_k, Weights>(sums, tile::advance(rows, tile_layout::plain_offset(0, k)), weights_from(k),
                                       accumulates || k > 0);
    }
    arch::wgmma_commit();
  }

  /// Turns the slopes before `layer` into gradients.
  template <class Weights>
  TILEWELD_DEVICE void retrace(int layer) const {
#pragma unroll 1
    for (int column = 0; column < hidden; column += panel) {
      panel_sums sums;
      start<along_mn, Weights::rows>(sums, gradients(layer),
                                     [&](int k) { return Weights::mn_major(weights(layer), k, column); });
      words packed;
#pragma unroll
      for (int block = 0; block < panel / 16; ++block)
        arch::load_matrices(packed[block], row_of(gradients(layer - 1), column, block));
      arch::wgmma_wait<0>(sums);
#pragma unroll
      for (int i = 0; i < panel / 4; ++i) {
        const float2 slopes = arch::unpack<G>(packed[i / 4][i % 4]);
        packed[i / 4][i % 4] = arch::pack<G>(slopes.x * sums[2 * i], slopes.y * sums[2 * i + 1]);
      }
      store(gradients(layer - 1), column, packed);
    }
  }

  template <int Count>
  TILEWELD_DEVICE void store_gradient(const float (&sums)[Count], int layer, int first_row, int first_column) const {
    const view<float, 3>& to = own_.sums.weights[layer];
    const auto thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const int column = first_column + tile::sum_column(thread, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + tile::sum_row(thread, 2 * half);
      if (row < 0 || row >= to.extent(1)) continue;
      if (column == 0) own_.sums.biases[layer](blockIdx.x, row) = d_biases_[layer][2 * half];
      float* pairs = &to(blockIdx.x, row, 0) + column;
#pragma unroll
      for (int i = 2 * half; i < Count; i += 4) {
        if (column + tile::sum_column(0, i) < static_cast<int>(to.extent(2)))
          *reinterpret_cast<float2*>(pairs + tile::sum_column(0, i)) = {sums[i], sums[i + 1]};
      }
    }
  }

  const walk<G>& all_;
  const params& own_;
  panel_sums d_first_ = {};
  float d_middle_[hidden / 2] = {};
  panel_sums d_last_ = {};
  float d_biases_[layers][4] = {};
};

/// The gradients of the first layer's inputs add up over the steps. In the state's columns they start from `d_state`,
/// and so are the state's gradient all along.
template <class G>
__global__ void __launch_bounds__(hopper_bound(threads), 1)
    kernel(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<float> back,
           const __grid_constant__ params own) {
  if constexpr (arch::has_sm90a) {
    static_assert(sizeof(storage) <= hopper_shared_bytes);
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    network<G> layers(all, own);
    const bool has_conditioning = back.d_conditioning.data() != nullptr;
    const bool is_step = back.d_outputs.data() == nullptr;
#pragma unroll 1
    for (int first = static_cast<int>(blockIdx.x) * samples + layers.first_row();
         first - layers.first_row() < all.batch; first += static_cast<int>(gridDim.x) * samples) {
      panel_sums d_inputs = {};
      // Calls `body(i, element)` for the rows of `matrix`, laid over the columns from `first_column` on.
      const auto for_each_held = [&](const auto& matrix, index_t first_column, const auto& body) {
        const auto thread = static_cast<int>(own_thread() % warpgroup_size);
        const int row = first + tile::sum_row(thread, 0);
        const int column = tile::sum_column(thread, 0) - static_cast<int>(first_column);
        const auto columns = static_cast<unsigned>(matrix.extent(1));
        index_t at = row * matrix.stride(0) + column * matrix.stride(1);
#pragma unroll
        for (int i = 0; i < panel / 2; ++i) {
          if (row + tile::sum_row(0, i) < all.batch && static_cast<unsigned>(column + tile::sum_column(0, i)) < columns)
            body(i, matrix.data()[at]);
          at += (tile::sum_row(0, i + 1) - tile::sum_row(0, i)) * matrix.stride(0) +
                (tile::sum_column(0, i + 1) - tile::sum_column(0, i)) * matrix.stride(1);
        }
      };
      const auto add = [&](const view<const float, 2>& gradient, index_t first_column) {
        panel_sums terms = {};
        for_each_held(gradient, first_column, [&](int i, const float& element) { terms[i] = element; });
#pragma unroll
        for (int i = 0; i < panel / 2; ++i) d_inputs[i] += terms[i];
      };
      const auto store = [&](const view<float, 2>& gradient, index_t first_column) {
        for_each_held(gradient, first_column, [&](int i, float& element) { element = d_inputs[i]; });
      };
      held_column<G> inputs;
      add(is_step ? back.d_state : back.d_outputs, layers.first_output());
      if (is_step && has_conditioning) add(back.d_conditioning, all.columns.conditioning.first);
      inputs.fetch(all, all.steps - 1, first);
#pragma unroll 1
      for (int number = all.steps - 1; number >= 0; --number) {
        const walked_step<float> step = all.step[number];
        if (step.slot >= 0) add(back.d_trajectory.select(0, step.slot), layers.first_output());
        layers.enter(inputs, d_inputs, is_step ? step.length * all.method.weight(1, 0) : 1);
#pragma unroll
        for (int i = 0; i < panel / 2; ++i) d_inputs[i] = is_step ? d_inputs[i] : 0;
        layers.recompute();
        layers.retrace();
        layers.add_gradients(d_inputs, [&] { inputs.fetch(all, greatest(number - 1, 0), first); });
      }
      store(back.d_state, layers.first_output());
      if (has_conditioning) store(back.d_conditioning, all.columns.conditioning.first);
    }
    layers.store_gradients();
  }
}

}  // namespace detail::ode::backward::on_chip
TILEWELD_END_NAMESPACE
