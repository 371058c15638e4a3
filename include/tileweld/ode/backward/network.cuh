// The network's weights in both directions, and the launches that take a chunk of steps backwards.
#pragma once

#include <tileweld/ode/backward/kernels/on_chip.cuh>
#include <tileweld/ode/backward/kernels/walk.cuh>
#include <tileweld/ode/backward/problem.cuh>
#include <tileweld/ode/backward/resident.cuh>
#include <tileweld/ode/launchers/inputs.cuh>
#include <tileweld/training/kernels/runs.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

template <class G>
class network {
  using real = sum_t<G>;
  static constexpr bool has_resident = !std::is_same_v<G, double>;

 public:
  network(const network_shape& shape, const device_facts& device, const training::transfer_kernel& transfer)
      : shape_(shape), device_(device), transfer_(transfer) {}

  status load(precision mode, const activation& function) {
    constexpr gemm::math exact = gemm::exact_math<G>;
    function_ = function;
    mode == precision::fp32 ? choose_kernels<exact>() : choose_kernels<gemm::math::native>();
    TILEWELD_TRY(packer_.load(mode == precision::fp32, device_));
    TILEWELD_TRY(products_.load(mode, device_));
    if constexpr (is_16_bit<G>) {
      if (on_chip::holds(shape_, device_))
        on_chip_ = {on_chip::kernel<G>, {on_chip::threads, sizeof(on_chip::storage), launch_mode::overlapped}};
    }
    TILEWELD_TRY(load_kernels(device_, recompute_, recompute_many_, retrace_, retrace_in_cluster_, on_chip_, summer_,
                              list_features_, inputs_));
    for (int size = 2; retrace_in_cluster_ && size <= largest_cluster; ++size) {
      // So much shared memory counts one block on each multiprocessor.
      const launch_shape block{walk_threads, device_.shared_bytes / 4 * 3, {}, size};
      const result<int> blocks = retrace_in_cluster_.reshaped(block).resident_blocks(device_);
      TILEWELD_TRY(blocks);
      clustered_blocks_[size] = *blocks;
    }
    return {};
  }

  /// For a solve whose forward pass stores its weights as G. Those are carved and packed first.
  status load_resident(precision mode, const stored_weights<G>& forward) {
    if constexpr (has_resident)
      return resident_.load(shape_, forward, std::is_same_v<G, float> && mode == precision::fp32, device_);
    return {};
  }

  void carve(arena& places) {
    if constexpr (has_resident) resident_.carve(places, shape_);
    for (int i = 0; i < shape_.layers; ++i) {
      packed_[i] = {width(i),
                    width(i + 1),
                    packer_.take(places, width(i + 1), width(i)),
                    packer_.take(places, width(i), width(i + 1)),
                    places.take<real>(width(i + 1)),
                    nullptr,
                    nullptr,
                    shape_.parts[i]};
      if (shape_.parts[i].norm) packed_[i].norm = places.take<real>(2 * width(i + 1));
      if (shape_.parts[i].time_bias)
        time_biases_[i] = {training::take_matrix<G>(places, width(i + 1), time_columns()),
                           training::take_vector<real>(places, width(i + 1))};
      const index_t columns = i == 0 ? first_inputs(shape_) : inputs(i);
      if (on_chip_ || columns > inputs(i)) dense_[i] = training::take_matrix<G>(places, shape_.widths[i + 1], columns);
    }
    inputs_.carve(places, shape_);
  }

  status pack(const ode_weights& weights, cudaStream_t stream) const {
    training::transfers copies(transfer_, stream);
    training::chunk_packings<2 * max_layers> matrices{};
    for (int i = 0; i < shape_.layers; ++i) {
      const linear_weights& given = weights.layers[i].linear;
      const index_t outputs = given.weight.extent(0);
      any_view<2> weight = given.weight;
      if (dense_[i].present()) copies.copy(dense_[i].slice(1, 0, inputs(i)), weight);
      if (dense_[i].extent(1) > inputs(i)) {
        copies.copy(dense_[i].select(1, inputs(i)), weight.select(1, shape_.columns.time.first));
        weight = dense_[i];
      }
      matrices.items[2 * i] = {weight.broadcast(1), packed_[i].weight, width(i)};
      matrices.items[2 * i + 1] = {weight.transposed().broadcast(1), packed_[i].transposed, width(i + 1)};
      const auto copy_padded = [&](const auto& to, const auto& from, float otherwise = 0) {
        copies.copy(to.slice(0, 0, outputs), from, otherwise);
        copies.copy(to.slice(0, outputs, width(i + 1) - outputs), std::decay_t<decltype(from)>());
      };
      copy_padded(view(packed_[i].bias, width(i + 1)), given.bias);
      if (const auto& norm = weights.layers[i].norm) {
        copy_padded(view(packed_[i].norm, width(i + 1)), norm->weight, 1);
        copy_padded(view(packed_[i].norm + width(i + 1), width(i + 1)), norm->bias);
      }
      if (!shape_.parts[i].time_bias) continue;
      copy_padded(time_biases_[i].weight,
                  weights.layers[i].time_bias.weight.slice(1, 0, time_columns(), time_remainders(shape_) > 0 ? 0 : 1));
      copy_padded(time_biases_[i].bias, weights.layers[i].time_bias.bias);
    }
    TILEWELD_TRY(inputs_.pack(weights, stream));
    if constexpr (has_resident) TILEWELD_TRY(resident_.pack(copies, stream));
    TILEWELD_TRY(copies.launch());
    return packer_.pack(matrices, 2 * shape_.layers, stream);
  }

  /// The room for a chunk's part of a gradient, and the sum of all chunks so far.
  struct summed_matrix {
    real* partials;
    view<real, 2> total;
  };

  struct summed_vector {
    view<real, 3> partials;
    view<real, 1> total;
  };

  /// Those after the first two are empty without their part: see `walked_layer`.
  struct layer_room {
    view<G, 2> inputs;
    view<G, 2> gradients;
    view<G, 2> sums;
    view<G, 2> standard;
    view<G, 2> d_normed;
    real* inverse_deviations;
    summed_matrix d_weight;
    view<real, 1> d_bias;
    summed_matrix d_time_weight;
    summed_vector d_time_bias;
    summed_vector d_norm_weight;
    summed_vector d_norm_bias;
  };

  struct room {
    int steps;          // of a chunk
    bool is_one_chunk;  // whose sums then go straight to the caller
    layer_room layers[max_layers];
    view<G, 2> gradients;  // of all layers
    view<real, 3> bias_partials;
    index_t blocks_on_chip;
    on_chip::partial_sums on_chip;
    view<G, 2> time_features;
    view<real, 3> outputs;
    char* scratch;
    view<real, 2> d_state;
    view<real, 2> d_conditioning;
  };

  /// Only a caller that `evaluates` needs the chunk's matrices in any case.
  room take_room(arena& memory, index_t steps, int stages, index_t batch, bool evaluates) const {
    using training::take_matrix;
    room at{};
    at.blocks_on_chip = on_chip_ ? on_chip::blocks_for(shape_, steps, stages, batch, device_) : 0;
    at.steps = at.blocks_on_chip > 0 ? max_chunk_steps : chunk_steps(shape_, steps, stages, batch, sizeof(G));
    const index_t rows = at.blocks_on_chip == 0 ? index_t{at.steps} * stages * batch : evaluates ? batch : 0;
    const index_t rows_ahead = rows > 0 && resident_.suits(batch) ? batch : 0;
    const int columns_of_all = first_gradient(shape_.layers);
    at.is_one_chunk = steps <= at.steps;
    at.gradients = take_matrix<G>(memory, rows_ahead + rows, columns_of_all).slice(0, rows_ahead, rows);
    at.bias_partials = training::take_column_sums<real>(memory, 1, columns_of_all, device_);
    for (int i = 0; i < shape_.layers; ++i) {
      const layer_parts& parts = shape_.parts[i];
      const index_t outputs = shape_.widths[i + 1];
      const auto take_rows = [&](bool wanted) { return take_matrix<G>(memory, wanted ? rows : 0, width(i + 1)); };
      const auto matrix = [&](bool wanted, index_t columns) {
        return !wanted ? summed_matrix{}
                       : summed_matrix{memory.take<real>(products_.count_partials(outputs, columns, rows)),
                                       take_matrix<real>(memory, outputs, columns)};
      };
      const auto vector = [&](bool wanted) {
        return !wanted ? summed_vector{}
                       : summed_vector{training::take_column_sums<real>(memory, 1, outputs, device_),
                                       training::take_vector<real>(memory, outputs)};
      };
      at.layers[i] = {take_matrix<G>(memory, rows, width(i)),
                      at.gradients.slice(1, first_gradient(i), width(i + 1)),
                      take_rows(parts.any()),
                      take_rows(parts.norm),
                      take_rows(parts.norm),
                      memory.take<real>(parts.norm ? rows : 0),
                      matrix(true, inputs(i)),
                      training::take_vector<real>(memory, outputs),
                      matrix(parts.time_bias, shape_.time_features),
                      vector(parts.time_bias),
                      vector(parts.norm),
                      vector(parts.norm)};
      if (at.blocks_on_chip == 0) continue;
      at.on_chip.weights[i] = training::split_axis(take_matrix<float>(memory, at.blocks_on_chip * outputs, inputs(i)),
                                                   0, at.blocks_on_chip);
      at.on_chip.biases[i] = take_matrix<float>(memory, at.blocks_on_chip, outputs);
    }
    at.time_features = take_matrix<G>(memory, shape_.has_time_biases() ? rows : 0, time_columns());
    at.outputs =
        training::split_axis(take_matrix<real>(memory, stages > 1 ? rows : 0, shape_.outputs()), 0, rows / batch);
    const walk_shape blocks(shape_, stages, batch, sizeof(G), device_);
    at.scratch =
        memory.take<char>(blocks.is_shared ? 0 : at.steps * ceil_div(batch, blocks.samples) * blocks.block_bytes);
    at.d_state = take_matrix<real>(memory, batch, shape_.state());
    at.d_conditioning = take_matrix<real>(memory, batch, shape_.columns.conditioning.count);
    return at;
  }

  /// All of a walk but its steps, states and times.
  template <class T>
  walk<G> walk_for(const call<T>& args, const room& at) const {
    walk<G> all{};
    all.layers = shape_.layers;
    for (int i = 0; i < shape_.layers; ++i) {
      all.layer[i] = packed_[i];
      all.layer[i].inputs = at.layers[i].inputs.data();
      all.layer[i].gradients = at.layers[i].gradients.data();
      all.layer[i].sums = at.layers[i].sums.data();
      all.layer[i].standard = at.layers[i].standard.data();
      all.layer[i].d_normed = at.layers[i].d_normed.data();
      all.layer[i].inverse_deviations = at.layers[i].inverse_deviations;
      all.widths[i] = shape_.widths[i + 1];
    }
    all.gradient_pitch = first_gradient(shape_.layers);
    all.scratch = at.scratch;
    all.function = function_;
    all.epsilon = static_cast<real>(shape_.epsilon);
    all.inputs = inputs_.form();
    all.columns = shape_.columns;
    all.batch = static_cast<int>(args.x.extent(0));
    all.method = packed_tableau<real>(args.method);
    all.conditioning = conditioning_of_each(args);
    all.outputs = at.outputs;
    all.output_stages = all.method.stages - 1;
    return all;
  }

  status evaluate(const walk<G>& all, const room& at, cudaStream_t stream) const {
    const index_t rows = index_t{all.steps} * all.method.stages * all.batch;
    const view<G, 2> features = at.time_features.slice(0, 0, shape_.has_time_biases() ? rows : 0);
    TILEWELD_TRY(list_features_.for_each(features.size(), stream, all, features, shape_.time_features));
    for (int i = 0; i < shape_.layers && rows > 0; ++i) {
      if (!shape_.parts[i].time_bias) continue;
      TILEWELD_TRY(products_.multiply(at.layers[i].sums.slice(0, 0, rows), features, time_biases_[i].weight, stream,
                                      training::biases<real>::of_columns(time_biases_[i].bias)));
    }
    const walk_shape tiles(shape_, 0, index_t{all.batch} * all.steps, sizeof(G), device_);
    return launch(tiles.samples > warp_samples && recompute_many_ ? recompute_many_ : recompute_, all, tiles, all.steps,
                  stream);
  }

  /// `back` needs only the caller's gradients. The first chunk starts the weights' sums. Those of an only chunk stay in
  /// `sums`, for `report` to launch.
  template <class Back>
  status retrace_chunk(const walk<G>& all, adjoint<real> back, const Back& wanted, bool is_first, const room& at,
                       training::transfers& sums, cudaStream_t stream) const {
    back.d_state = at.d_state;
    if (wanted.d_conditioning.present()) back.d_conditioning = at.d_conditioning;
    back.inputs = parts_of(shape_.columns, wanted.d_conditioning.present());
    if (is_first) sums.copy(back.d_conditioning, any_view<2>());
    TILEWELD_TRY(sums.launch());
    const auto add = [&](const auto& to, const auto& total, const auto& terms) {
      if (to.present()) at.is_one_chunk ? sums.sum(to, terms, wanted.accumulate) : sums.sum(total, terms, !is_first);
    };
    const std::vector<ode_layer_gradients>& layers = wanted.d_weights.layers;
    if (at.blocks_on_chip > 0) {
      TILEWELD_TRY(retrace_on_chip(all, back, at, stream));
      for (std::size_t i = 0; i < layers.size(); ++i) {
        add(layers[i].linear.weight, at.layers[i].d_weight.total, at.on_chip.weights[i]);
        add(layers[i].linear.bias, at.layers[i].d_bias, at.on_chip.biases[i]);
      }
    } else {
      TILEWELD_TRY(walk_back(all, back, at, stream));
      TILEWELD_TRY(sum_over_rows(index_t{all.steps} * all.method.stages * all.batch, layers, add, at, stream));
    }
    return at.is_one_chunk ? status() : sums.launch();
  }

  template <class Back>
  status report(const Back& back, const room& at, training::transfers& copies) const {
    copies.copy(back.d_x, at.d_state);
    if (back.d_conditioning.extent(0) == 1) {
      copies.sum(back.d_conditioning.select(0, 0), at.d_conditioning);
    } else {
      copies.copy(back.d_conditioning, at.d_conditioning);
    }
    for (std::size_t i = 0; i < back.d_weights.layers.size() && !at.is_one_chunk; ++i) {
      const ode_layer_gradients& to = back.d_weights.layers[i];
      const layer_room& from = at.layers[i];
      const auto give = [&](const auto& gradient, const auto& own) {
        copies.copy_or_add(gradient, own.total, back.accumulate);
      };
      give(to.linear.weight, from.d_weight), copies.copy_or_add(to.linear.bias, from.d_bias, back.accumulate);
      give(to.time_bias.weight, from.d_time_weight), give(to.time_bias.bias, from.d_time_bias);
      give(to.norm.weight, from.d_norm_weight), give(to.norm.bias, from.d_norm_bias);
    }
    return copies.launch();
  }

 private:
  struct time_bias {
    view<G, 2> weight;
    view<real, 1> bias;
  };

  template <gemm::math Math>
  void choose_kernels() {
    recompute_ = {shape_.is_plain() ? recompute<G, Math, true> : recompute<G, Math, false>};
    retrace_ = {shape_.is_plain() ? retrace<G, Math, true> : retrace<G, Math, false>};
    if constexpr (is_16_bit<G> || Math == gemm::math::split) {
      if (shape_.is_plain()) recompute_many_ = {recompute<G, Math, true, 2 * warp_groups>};
    }
    if constexpr (!std::is_same_v<G, double>) {
      if (shape_.is_plain() && device_.clusters) retrace_in_cluster_ = {retrace<G, Math, true, true>};
    }
  }

  status walk_back(const walk<G>& all, const adjoint<real>& back, const room& at, cudaStream_t stream) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    if constexpr (has_resident) {
      if (resident_.suits(all.batch) && !*partition && back.d_conditioning.data() == nullptr) {
        walk<G> ahead = all;
        for (int i = 0; i + 1 < all.layers; ++i) ahead.layer[i].gradients -= index_t{all.batch} * all.gradient_pitch;
        TILEWELD_TRY(evaluate(ahead, at, stream));
        return resident_.run(all, back, stream);
      }
    }
    TILEWELD_TRY(evaluate(all, at, stream));
    walk_shape tiles(shape_, all.method.stages, all.batch, sizeof(G), device_);
    if (!*partition) tiles.share_tiles(shape_, all.batch, sizeof(G), clustered_blocks_);
    return launch(tiles.cluster > 1 ? retrace_in_cluster_ : retrace_, all, tiles, 1, stream, back);
  }

  /// Calls `add(gradient, its total, its terms)` for each gradient of the weights.
  template <class Add>
  status sum_over_rows(index_t rows, const std::vector<ode_layer_gradients>& wanted, const Add& add, const room& at,
                       cudaStream_t stream) const {
    const auto used = [&](const view<G, 2>& matrix, index_t columns) {
      return matrix.slice(0, 0, rows).slice(1, 0, columns);
    };
    const auto sum_products = [&](const any_mutable_view<2>& to, const summed_matrix& own, const view<G, 2>& gradients,
                                  const view<G, 2>& operand) {
      if (!to.present()) return status();
      const auto terms = products_.gradient(own.partials, used(gradients, to.extent(0)).transposed(),
                                            used(operand, to.extent(1)).transposed(), stream);
      if (terms) add(to, own.total, *terms);
      return terms.error();
    };
    const auto sum_columns = [&](const any_mutable_view<1>& to, const summed_vector& own, const view<G, 2>& from) {
      if (!to.present()) return status();
      const auto terms = summer_.run(own.partials, used(from, to.extent(0)), device_, stream);
      if (terms) add(to, own.total, *terms);
      return terms.error();
    };
    if (std::any_of(wanted.begin(), wanted.end(), [](const auto& to) { return to.linear.bias.present(); })) {
      const auto terms = summer_.run(at.bias_partials, at.gradients.slice(0, 0, rows), device_, stream);
      TILEWELD_TRY(terms);
      for (int i = 0; i < shape_.layers; ++i)
        add(wanted[i].linear.bias, at.layers[i].d_bias, terms->slice(1, first_gradient(i), shape_.widths[i + 1]));
    }
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const layer_room& layer = at.layers[i];
      const ode_layer_gradients& to = wanted[i];
      TILEWELD_TRY(sum_products(to.linear.weight, layer.d_weight, layer.gradients, layer.inputs));
      TILEWELD_TRY(sum_products(to.time_bias.weight, layer.d_time_weight, layer.sums, at.time_features));
      TILEWELD_TRY(sum_columns(to.time_bias.bias, layer.d_time_bias, layer.sums));
      TILEWELD_TRY(sum_columns(to.norm.weight, layer.d_norm_weight, layer.standard));
      TILEWELD_TRY(sum_columns(to.norm.bias, layer.d_norm_bias, layer.d_normed));
    }
    return {};
  }

  status retrace_on_chip(const walk<G>& all, const adjoint<real>& back, const room& at, cudaStream_t stream) const {
    on_chip::params own{{}, at.on_chip, activation_form(function_.kind)};
    for (int i = 0; i < on_chip::layers; ++i) {
      TILEWELD_TRY(
          make_tensor_map(own.weights[i], device_, dense_[i], {on_chip::panel, on_chip::panel}, gemm::line_bytes));
    }
    return on_chip_.launch(at.blocks_on_chip, stream, all, back, own);
  }

  int width(int layer) const { return padded_width(shape_, layer); }
  int first_gradient(int layer) const { return layer == 0 ? 0 : first_gradient(layer - 1) + width(layer); }
  index_t inputs(int layer) const { return layer == 0 ? shape_.all_columns() : shape_.widths[layer]; }

  int time_columns() const { return shape_.time_features + time_remainders(shape_); }

  template <class Kernel, class... Others>
  status launch(const Kernel& which, walk<G> all, const walk_shape& tiles, int steps_at_once, cudaStream_t stream,
                const Others&... others) const {
    all.shape = tiles;
    // Beside another kernel, a cluster would get only what that leaves of L1.
    const launch_mode mode = tiles.cluster > 1 ? launch_mode::plain : launch_mode::overlapped;
    const launch_shape block{walk_threads, tiles.is_shared ? static_cast<int>(tiles.block_bytes) : 0, mode,
                             tiles.cluster};
    return which.reshaped(block).launch({ceil_div(all.batch, tiles.samples) * tiles.cluster, steps_at_once}, stream,
                                        all, others...);
  }

  const network_shape& shape_;
  const device_facts& device_;
  const training::transfer_kernel& transfer_;
  activation function_;
  walked_layer<G> packed_[max_layers] = {};  // without the chunk's matrices
  time_bias time_biases_[max_layers] = {};
  view<G, 2> dense_[max_layers];  // for `on_chip_`, and to give the first layer a column for the time's remainder
  stored_inputs<> inputs_;
  kernel<decltype(&list_time_features<G>)> list_features_{list_time_features<G>};
  training::chunk_packer<G, 2 * max_layers> packer_;
  training::products<G> products_;
  training::column_summer<G> summer_;
  kernel<void (*)(walk<G>)> recompute_;
  kernel<void (*)(walk<G>)> recompute_many_;  // whose warps take twice the samples
  kernel<void (*)(walk<G>, adjoint<real>)> retrace_;
  kernel<void (*)(walk<G>, adjoint<real>)> retrace_in_cluster_;
  kernel<void (*)(walk<G>, adjoint<real>, on_chip::params)> on_chip_;
  int clustered_blocks_[largest_cluster + 1] = {};  // that the card holds, by the size of their clusters
  resident_retracer<G> resident_;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
