// The operator's own copy of the weights, and the kernels that fill it.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/ode/kernels/survey.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class To>
TILEWELD_DEVICE To element_or_zero(const any_view<2>& matrix, index_t row, index_t column) {
  return row < matrix.extent(0) && column < matrix.extent(1) ? matrix.load<To>(row, column) : convert<To>(0.F);
}

template <class To>
struct padded_copies {
  static constexpr int capacity = max_layers + 4;

  void add(const any_view<2>& from, const view<To, 2>& to) {
    items[count++] = {from, to};
    largest = greatest(largest, to.size());
  }

  struct item {
    any_view<2> from;
    view<To, 2> to;
  } items[capacity];
  int count = 0;
  index_t largest = 0;
};

/// Block (x, y) takes copy y.
template <class To>
__global__ void copy_padded(const __grid_constant__ padded_copies<To> all) {
  const any_view<2>& from = all.items[blockIdx.y].from;
  const view<To, 2>& to = all.items[blockIdx.y].to;
  for_each_index(to.size(), [&](index_t i) {
    const index_t row = i / to.extent(1);
    const index_t column = i % to.extent(1);
    to(row, column) = element_or_zero<To>(from, row, column);
  });
}

/// For `jobs` grid-stride loops in one launch, of which the longest has `count` items.
inline grid_size side_by_side(int jobs, index_t count) {
  constexpr index_t most_blocks = 512;
  return {least(ceil_div(count, launch_shape{}.threads), most_blocks), jobs};
}

/// From matrices of whole units, to both packed forms, unless `slabs` is null. Block (x, y) takes layer y.
template <class T>
__global__ void pack_weights(const __grid_constant__ dense_layers<T> all) {
  if constexpr (arch::has_sm80) {
    const view<const T, 2>& dense = all.layer[blockIdx.y].weight;
    const layer_scales& scales = all.layer[blockIdx.y].scales;
    std::uint32_t* units = all.layer[blockIdx.y].units;
    std::uint32_t* slabs = all.layer[blockIdx.y].slabs;
    constexpr int plane_words = unit_width * unit_width / 2;
    const auto across = static_cast<int>(dense.extent(1)) / unit_width;
    const auto slab_words = static_cast<int>(dense.extent(0)) * slab_row_bytes / 4;
    for_each_index(dense.size() / 2, [&](index_t i) {
      const auto unit = static_cast<int>(i / plane_words);
      const auto word = static_cast<int>(i % plane_words);
      const unit_position at = position_in_unit(word / 4 / warp_size, word / 4 % warp_size, word % 4);
      const int output = unit / across * unit_width + at.output;
      const int input = unit % across * unit_width + at.input;
      const auto write = [&](int plane, std::uint32_t pair) {
        units[(unit * stored_planes<T> + plane) * plane_words + word] = pair;
        if (slabs == nullptr) return;
        slabs[(input / slab_depth * stored_planes<T> + plane) * slab_words +
              offset_in_slab(output, input % slab_depth) / 4] = pair;
      };
      const T pair[] = {dense(output, input), dense(output, input + 1)};
      if constexpr (is_16_bit<T>) {
        std::uint32_t both;
        memcpy(&both, pair, sizeof both);
        write(0, both);
      } else {
        const auto scaled = [&](int k) {
          return pair[k] == 0 ? 0 : pair[k] / scales.rows[output] / scales.columns[input + k] / *scales.unscale;
        };
        const tile::halves both = tile::split_pair(scaled(0), scaled(1), low_plane_scale);
        write(0, both.high);
        write(1, both.low);
      }
    });
  }
}

/// Views into the operator's one allocation. Every matrix is padded with zeros to whole units.
template <class T>
struct stored_weights {
  using real = sum_t<T>;
  static constexpr bool packable = !std::is_same_v<T, double>;

  status load(const device_facts& device) {
    if constexpr (std::is_same_v<T, float>) balance_ = {balance_layer<T>, {balance_threads}};
    if constexpr (packable) pack_ = {pack_weights<T>};
    return load_kernels(device, copy_operands_, copy_reals_, balance_, pack_);
  }

  /// A network that is too wide for a block has its packed forms only if it `is_streamed`.
  void carve(arena& memory, const network_shape& shape, activation_kind function, bool is_streamed) {
    packed = lay_out(shape);
    packed.function = activation_form(function);
    const auto matrix = [&](auto element, index_t rows, index_t columns) {
      return view(memory.take<decltype(element)>(rows * columns), rows, columns);
    };
    for (int i = 0; i < shape.layers; ++i) {
      dense[i] = matrix(T{}, packed.blocks[i + 1] * unit_width, packed.blocks[i] * unit_width);
    }
    biases = memory.take<real>(packed.first_bias[shape.layers]);
    time = matrix(real{}, pitch(), greatest<index_t>(shape.columns.time.count, 1));
    conditioning = matrix(real{}, pitch(), shape.columns.conditioning.count);
    zeros = matrix(real{}, 1, pitch());
    if constexpr (packable) {
      static_assert(sizeof(weight_traits) <= sizeof(real));  // which `pack` clears
      packed.traits = traits = reinterpret_cast<weight_traits*>(memory.take<real>(1));
      if (!fits_block(shape) && !is_streamed) return;
      packed.units = units = memory.take<uint4>((packed.zero_unit() + index_t{1}) * unit_vectors<T>);
      packed.slabs = slabs = memory.take<uint4>(index_t{packed.zero_unit()} * unit_vectors<T>);
      if constexpr (std::is_same_v<T, float>) {
        packed.unscales = unscales = memory.take<float>(shape.layers);
        packed.factors = memory.take<float>(index_t{2} * shape.layers * widest_packed);
      }
      packed.biases = biases;
      packed.time_weights = time.data();
    }
  }

  /// The padded width of the first layer.
  int pitch() const { return packed.blocks[1] * unit_width; }

  /// Only floats have any.
  layer_scales scales_of(int layer) const {
    if (unscales == nullptr) return {};
    return {unscales + layer, const_cast<float*>(packed.row_factors(layer)),
            const_cast<float*>(packed.column_factors(layer))};
  }

  status pack(const ode_weights& weights, const network_shape& shape, cudaStream_t stream) const {
    const auto first_layer = [&](column_range range) {
      return weights.layers[0].linear.weight.slice(1, range.first, range.count);
    };
    padded_copies<T> operands;
    padded_copies<real> reals;
    reals.add(first_layer(shape.columns.time), time);
    reals.add(first_layer(shape.columns.conditioning), conditioning);
    reals.add({}, zeros);
    if (packable) reals.add({}, view(reinterpret_cast<real*>(traits), 1, 1));
    if (units != nullptr) {
      uint4* zero_unit = units + static_cast<index_t>(packed.zero_unit()) * unit_vectors<T>;
      operands.add({}, view(reinterpret_cast<T*>(zero_unit), unit_vectors<T>, sizeof(uint4) / sizeof(T)));
    }
    for (int i = 0; i < shape.layers; ++i) {
      const linear_weights& layer = weights.layers[i].linear;
      operands.add(i == 0 ? first_layer(shape.columns.state) : layer.weight, dense[i]);
      reals.add(layer.bias.broadcast(0),
                view(biases + packed.first_bias[i], 1, packed.first_bias[i + 1] - packed.first_bias[i]));
    }
    TILEWELD_TRY(copy_operands_.launch(side_by_side(operands.count, operands.largest), stream, operands));
    TILEWELD_TRY(copy_reals_.launch(side_by_side(reals.count, reals.largest), stream, reals));
    return units == nullptr ? status() : pack_layers(shape, operands.largest, stream);
  }

  packed_network packed;
  view<T, 2> dense[max_layers];  // the first layer's holds its state columns alone
  real* biases = nullptr;
  view<real, 2> time;  // a column of zeros where there is no time
  view<real, 2> conditioning;
  view<real, 2> zeros;
  uint4* units = nullptr;
  uint4* slabs = nullptr;
  float* unscales = nullptr;
  weight_traits* traits = nullptr;

 private:
  status pack_layers(const network_shape& shape, index_t largest, cudaStream_t stream) const {
    dense_layers<T> all{};
    for (int i = 0; i < shape.layers; ++i) {
      const index_t first = index_t{packed.first_unit[i]} * unit_vectors<T>;
      all.layer[i] = {dense[i], shape.widths[i], scales_of(i), &units[first].x, &slabs[first].x};
    }
    if (balance_) TILEWELD_TRY(balance_.launch(shape.layers, stream, all, traits));
    return pack_.launch(side_by_side(shape.layers, largest / 2), stream, all);
  }

  kernel<decltype(&copy_padded<T>)> copy_operands_{copy_padded<T>};
  kernel<decltype(&copy_padded<real>)> copy_reals_{copy_padded<real>};
  kernel<void (*)(dense_layers<T>, weight_traits*)> balance_;
  kernel<void (*)(dense_layers<T>)> pack_;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
