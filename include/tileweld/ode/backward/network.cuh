// The network's weights in both directions, and the launches that take a chunk of steps backwards.
#pragma once

#include <tileweld/ode/backward/kernels/walk.cuh>
#include <tileweld/ode/backward/problem.cuh>
#include <tileweld/training/kernels/runs.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

template <class G>
class network {
  using real = sum_t<G>;

 public:
  network(const network_shape& shape, const device_facts& device, const training::transfer_kernel& transfer)
      : shape_(shape), device_(device), transfer_(transfer) {}

  status load(precision mode, const activation& function) {
    constexpr gemm::math exact = gemm::exact_math<G>;
    function_ = function;
    recompute_ = {mode == precision::fp32 ? recompute<G, exact> : recompute<G, gemm::math::native>};
    retrace_ = {mode == precision::fp32 ? retrace<G, exact> : retrace<G, gemm::math::native>};
    TILEWELD_TRY(packer_.load(mode == precision::fp32, device_));
    TILEWELD_TRY(products_.load(mode, device_));
    return load_kernels(device_, recompute_, retrace_, summer_);
  }

  void carve(arena& places) {
    for (int i = 0; i < shape_.layers; ++i) {
      packed_[i] = {width(i),
                    width(i + 1),
                    packer_.take(places, width(i + 1), width(i)),
                    packer_.take(places, width(i), width(i + 1)),
                    places.take<real>(width(i + 1)),
                    nullptr,
                    nullptr};
    }
  }

  status pack(const ode_weights& weights, cudaStream_t stream) const {
    training::transfers copies(transfer_, stream);
    training::chunk_packings<2 * max_layers> matrices{};
    for (int i = 0; i < shape_.layers; ++i) {
      const linear_weights& given = weights.layers[i].linear;
      const index_t outputs = given.weight.extent(0);
      matrices.items[2 * i] = {given.weight.broadcast(1), packed_[i].weight, width(i)};
      matrices.items[2 * i + 1] = {given.weight.transposed().broadcast(1), packed_[i].transposed, width(i + 1)};
      copies.copy(view(packed_[i].bias, outputs), given.bias);
      copies.copy(view(packed_[i].bias + outputs, width(i + 1) - outputs), any_view<1>());
    }
    TILEWELD_TRY(packer_.pack(matrices, 2 * shape_.layers, stream));
    return copies.launch();
  }

  struct layer_room {
    view<G, 2> inputs;
    view<G, 2> gradients;
    real* partials;
    view<real, 3> bias_sums;
    view<real, 2> d_weight;  // of all chunks so far
    view<real, 1> d_bias;
  };

  struct room {
    int steps;  // of a chunk
    layer_room layers[max_layers];
    view<real, 3> outputs;
    char* scratch;
    view<real, 2> d_state;
    view<real, 2> d_conditioning;
  };

  room take_room(arena& memory, index_t steps, int stages, index_t batch) const {
    using training::take_matrix;
    room at{};
    at.steps = chunk_steps(shape_, steps, stages, batch, sizeof(G));
    const index_t rows = index_t{at.steps} * stages * batch;
    for (int i = 0; i < shape_.layers; ++i) {
      at.layers[i] = {take_matrix<G>(memory, rows, width(i)),
                      take_matrix<G>(memory, rows, width(i + 1)),
                      memory.take<real>(products_.count_partials(shape_.widths[i + 1], inputs(i), rows)),
                      training::take_column_sums<real>(memory, 1, shape_.widths[i + 1], device_),
                      take_matrix<real>(memory, shape_.widths[i + 1], inputs(i)),
                      training::take_vector<real>(memory, shape_.widths[i + 1])};
    }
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
    }
    all.scratch = at.scratch;
    all.function = function_;
    all.columns = shape_.columns;
    all.batch = static_cast<int>(args.x.extent(0));
    all.method.stages = args.method.stages();
    for (int row = 1; row <= all.method.stages; ++row) {
      all.method.offsets[row - 1] = static_cast<real>(args.method.c[row - 1]);
      for (int column = 0; column < row; ++column)
        all.method.weights[all.method.place(row, column)] = static_cast<real>(slope_weight(args.method, row, column));
    }
    all.conditioning =
        args.conditioning.extent(0) == 1 ? args.conditioning.slice(0, 0, all.batch, 0) : args.conditioning;
    all.outputs = at.outputs;
    all.output_stages = all.method.stages - 1;
    return all;
  }

  status evaluate(const walk<G>& all, cudaStream_t stream) const { return launch(recompute_, all, all.steps, stream); }

  /// `back` needs only the caller's gradients. The first chunk starts the weights' sums.
  status retrace_chunk(const walk<G>& all, adjoint<real> back, const ode_gradients& wanted, bool wants_conditioning,
                       bool is_first, const room& at, cudaStream_t stream) const {
    training::transfers sums(transfer_, stream);
    back.d_state = at.d_state;
    if (wants_conditioning) back.d_conditioning = at.d_conditioning;
    if (is_first) sums.copy(back.d_conditioning, any_view<2>());
    TILEWELD_TRY(sums.launch());
    TILEWELD_TRY(evaluate(all, stream));
    TILEWELD_TRY(launch(retrace_, all, 1, stream, back));

    const index_t rows = index_t{all.steps} * all.method.stages * all.batch;
    for (std::size_t i = 0; i < wanted.layers.size(); ++i) {
      const layer_room& layer = at.layers[i];
      const view<G, 2> gradients = layer.gradients.slice(0, 0, rows).slice(1, 0, layer.d_weight.extent(0));
      if (wanted.layers[i].linear.weight.present()) {
        const view<G, 2> operand = layer.inputs.slice(0, 0, rows).slice(1, 0, layer.d_weight.extent(1));
        const auto terms = products_.gradient(layer.partials, gradients.transposed(), operand.transposed(), stream);
        TILEWELD_TRY(terms);
        sums.sum(layer.d_weight, *terms, !is_first);
      }
      if (wanted.layers[i].linear.bias.present()) {
        const auto terms = summer_.run(layer.bias_sums, gradients, device_, stream);
        TILEWELD_TRY(terms);
        sums.sum(layer.d_bias, *terms, !is_first);
      }
    }
    return sums.launch();
  }

  template <class Back>
  status report(const Back& back, const room& at, cudaStream_t stream) const {
    training::transfers copies(transfer_, stream);
    copies.copy(back.d_x, at.d_state);
    if (back.d_conditioning.extent(0) == 1) {
      copies.sum(back.d_conditioning.select(0, 0), at.d_conditioning);
    } else {
      copies.copy(back.d_conditioning, at.d_conditioning);
    }
    for (std::size_t i = 0; i < back.d_weights.layers.size(); ++i) {
      copies.copy_or_add(back.d_weights.layers[i].linear.weight, at.layers[i].d_weight, back.accumulate);
      copies.copy_or_add(back.d_weights.layers[i].linear.bias, at.layers[i].d_bias, back.accumulate);
    }
    return copies.launch();
  }

 private:
  int width(int layer) const { return padded_width(shape_, layer); }
  index_t inputs(int layer) const { return layer == 0 ? shape_.all_columns() : shape_.widths[layer]; }

  template <class Kernel, class... Others>
  status launch(const Kernel& which, walk<G> all, int steps_at_once, cudaStream_t stream,
                const Others&... others) const {
    all.shape = {shape_, all.method.stages, index_t{all.batch} * steps_at_once, sizeof(G), device_};
    return which
        .reshaped(
            {walk_threads, all.shape.is_shared ? static_cast<int>(all.shape.block_bytes) : 0, launch_mode::overlapped})
        .launch({ceil_div(all.batch, all.shape.samples), steps_at_once}, stream, all, others...);
  }

  const network_shape& shape_;
  const device_facts& device_;
  const training::transfer_kernel& transfer_;
  activation function_;
  walked_layer<G> packed_[max_layers] = {};  // without the chunk's matrices
  training::chunk_packer<G, 2 * max_layers> packer_;
  training::products<G> products_;
  training::column_summer<G> summer_;
  kernel<void (*)(walk<G>)> recompute_;
  kernel<void (*)(walk<G>, adjoint<real>)> retrace_;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
