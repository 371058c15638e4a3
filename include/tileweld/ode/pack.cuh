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
__global__ void copy_padded(any_view<2> from, view<To, 2> to) {
  for_each_index(to.size(), [&](index_t i) {
    const index_t row = i / to.extent(1);
    const index_t column = i % to.extent(1);
    to(row, column) = element_or_zero<To>(from, row, column);
  });
}

/// From a dense matrix of whole units, to both packed forms.
template <class T>
__global__ void pack_weights(view<const T, 2> dense, layer_scales scales, std::uint32_t* units, std::uint32_t* slabs) {
  if constexpr (arch::has_sm80) {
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
        slabs[(input / slab_depth * stored_planes<T> + plane) * slab_words +
              offset_in_slab(output, input % slab_depth) / 4] = pair;
      };
      const T* pair = &dense(output, input);
      if constexpr (is_16_bit<T>) {
        write(0, *reinterpret_cast<const std::uint32_t*>(pair));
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
    if constexpr (packable) {
      columns_ = {survey_columns<weight_traits>};
      rows_ = {survey_rows<real>};
      pack_ = {pack_weights<T>};
    }
    return load_kernels(device, copy_operands_, copy_reals_, balance_, columns_, rows_, pack_);
  }

  void carve(arena& memory, const network_shape& shape, activation_kind function) {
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
      packed.traits = traits = memory.take<weight_traits>(1);
      open_units_ = memory.take<bool>(packed.first_bias[shape.layers]);
      if (!has_packed_form(shape)) return;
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

  status pack(const ode_weights& weights, const network_shape& shape, cudaStream_t stream) const {
    const auto copy = [&](const any_view<2>& from, const view<real, 2>& to) {
      return copy_reals_.for_each(to.size(), stream, from, to);
    };
    const auto first_layer = [&](column_range range) {
      return weights.layers[0].linear.weight.slice(1, range.first, range.count);
    };
    TILEWELD_TRY(copy(first_layer(shape.columns.time), time));
    TILEWELD_TRY(copy(first_layer(shape.columns.conditioning), conditioning));
    TILEWELD_TRY(copy({}, zeros));
    if (units != nullptr) {
      uint4* zero_unit = units + static_cast<index_t>(packed.zero_unit()) * unit_vectors<T>;
      TILEWELD_TRY(
          from_cuda(cudaMemsetAsync(zero_unit, 0, sizeof(uint4) * unit_vectors<T>, stream), "cudaMemsetAsync"));
    }
    if (packable) TILEWELD_TRY(from_cuda(cudaMemsetAsync(traits, 0, sizeof(weight_traits), stream), "cudaMemsetAsync"));
    for (int i = 0; i < shape.layers; ++i) {
      const linear_weights& layer = weights.layers[i].linear;
      TILEWELD_TRY(copy_operands_.for_each(dense[i].size(), stream,
                                           i == 0 ? first_layer(shape.columns.state) : layer.weight, dense[i]));
      TILEWELD_TRY(copy(layer.bias.broadcast(0),
                        view(biases + packed.first_bias[i], 1, packed.first_bias[i + 1] - packed.first_bias[i])));
      TILEWELD_TRY(survey_tails(i, i + 1 < shape.layers, layer.weight, stream));
      if (units != nullptr) TILEWELD_TRY(pack_layer(i, shape.widths[i], stream));
    }
    return {};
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
  /// `given` is the caller's matrix. The layer's biases have been copied.
  status survey_tails(int layer, bool is_hidden, const any_view<2>& given, cudaStream_t stream) const {
    if (!packable) return {};
    if (is_hidden) TILEWELD_TRY(columns_.for_each(given.extent(1) * warp_size, stream, given, traits));
    return rows_.for_each(given.extent(0) * warp_size, stream, given, biases + packed.first_bias[layer],
                          packed.function.shut_input(),
                          layer == 0 ? nullptr : open_units_ + packed.first_bias[layer - 1],
                          open_units_ + packed.first_bias[layer], traits);
  }

  status pack_layer(int layer, int inputs, cudaStream_t stream) const {
    layer_scales scales{};
    if (balance_) {
      scales = {unscales + layer, const_cast<float*>(packed.row_factors(layer)),
                const_cast<float*>(packed.column_factors(layer))};
      TILEWELD_TRY(balance_.launch(1, stream, dense[layer], inputs, scales, traits));
    }
    const index_t first = index_t{packed.first_unit[layer]} * unit_vectors<T>;
    return pack_.for_each(dense[layer].size() / 2, stream, dense[layer], scales, &units[first].x, &slabs[first].x);
  }

  kernel<decltype(&copy_padded<T>)> copy_operands_{copy_padded<T>};
  kernel<decltype(&copy_padded<real>)> copy_reals_{copy_padded<real>};
  kernel<void (*)(view<const T, 2>, int, layer_scales, weight_traits*)> balance_;
  kernel<void (*)(any_view<2>, weight_traits*)> columns_;
  kernel<void (*)(any_view<2>, const real*, float, const bool*, bool*, weight_traits*)> rows_;
  kernel<void (*)(view<const T, 2>, layer_scales, std::uint32_t*, std::uint32_t*)> pack_;
  bool* open_units_ = nullptr;  // laid out as the biases are
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
