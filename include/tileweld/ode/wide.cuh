// Networks too wide for the chip, and double: a chain of matrix products, each overlapping the launch of the next.
//
// The state lies in the workspace, unrounded, beside its copy as an operand. A hidden layer's epilogue activates. The
// output layer's epilogue does the Runge-Kutta update and returns the next stage's operand, so an Euler step is one
// launch for each layer and nothing else. For __half, one more before each scales its inputs into range.
#pragma once

#include <tileweld/ode/activation.cuh>
#include <tileweld/ode/combine.cuh>
#include <tileweld/ode/first_layer.cuh>
#include <tileweld/tile/block_peak.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

template <class T>
inline constexpr bool scales_rows = !std::is_same_v<T, wide_element_t<T>>;

/// Rounds rows of floats, a block to each, under a power of two for each. Both pitches are whole units.
template <class T>
__global__ void scale_rows(view<const float, 3> from, view<T, 3> to, float* unscales) {
  if constexpr (arch::has_sm80) {
    constexpr int length = tile::vector_length<float>;
    constexpr int exponent = 14;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    const auto width = static_cast<int>(from.extent(2));
    const int vectors = ceil_div(width, length);
    const index_t row = blockIdx.x;
    float values[length] = {};
    const float peak = tile::block_peak(vectors, [&](int i) {
      tile::load_vector(values, &from(0, row, 0) + i * length);
      float largest = 0;
#pragma unroll
      for (int k = 0; k < length; ++k) largest = fmaxf(largest, i * length + k < width ? fabsf(values[k]) : 0);
      return largest;
    });
    const float scale = tile::scale_to_exponent(peak, exponent);
    for (auto i = static_cast<int>(threadIdx.x); i < vectors; i += static_cast<int>(blockDim.x)) {
      if (vectors > static_cast<int>(blockDim.x)) tile::load_vector(values, &from(0, row, 0) + i * length);
      tile::store_vector(&to(0, row, 0) + i * length,
                         {scale * values[0], scale * values[1], scale * values[2], scale * values[3]});
    }
    if (threadIdx.x == 0) unscales[row] = tile::exact_inverse(scale);
  }
}

/// Takes the scale of its row of inputs out of a sum.
template <class T>
struct unscaling_epilogue : keep_sum {
  using real = sum_t<T>;

  TILEWELD_DEVICE real row_term(int /*batch*/, int row) const { return scales_rows<T> ? unscales[row] : 0; }
  TILEWELD_DEVICE static real biased(real sum, const product_element<real>& at) {
    return scales_rows<T> ? sum * at.row_term + at.column_term : sum + at.column_term;
  }

  const float* unscales = nullptr;
};

template <class T, tile::accuracy Level, class Real = sum_t<T>>
struct hidden_epilogue : unscaling_epilogue<T> {
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const {
    return terms.row[column] + (terms.time_weights == nullptr ? 0 : t * terms.time_weights[column]);
  }
  TILEWELD_DEVICE Real element_term(int /*batch*/, int row, int column) const {
    return terms.sample_rows == nullptr ? 0 : terms.sample_rows[static_cast<index_t>(row) * terms.pitch + column];
  }

  template <class Body>
  TILEWELD_DEVICE void visit(Body body) const {
    const auto apply = [&](auto activate) {
      body([=](Real sum, const product_element<Real>& at) {
        return activate(unscaling_epilogue<T>::biased(sum, at) + at.element_term);
      });
    };
    if constexpr (std::is_same_v<Real, double>) {
      apply([kind = function.kind](double x) { return activate_double(kind, x); });
    } else {
      any_activation<Level>{function, {false, Level == tile::accuracy::fast && traits->exposed_tails}}.visit(
          [&](auto activate) { apply([=](float x) { return activate(activate.input_scale * x); }); });
    }
  }

  first_layer_terms<Real> terms;  // of later layers, only `row` is set
  Real t = 0;
  activation_form function;
  const weight_traits* traits = nullptr;
};

/// The slope is the sum and its bias; the result is base + weight * slope. All arrays have the same pitch.
template <class T, class Real = sum_t<T>>
struct update_epilogue : unscaling_epilogue<T> {
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const { return bias[column]; }
  TILEWELD_DEVICE Real element_term(int /*batch*/, int row, int column) const { return (base + row * pitch)[column]; }

  TILEWELD_DEVICE Real operator()(Real sum, const product_element<Real>& at) const {
    const Real slope = this->biased(sum, at);
    const Real next = at.element_term + weight * slope;
    if (at.inside) (kept + at.row * pitch)[at.column] = ends_step ? next : slope;
    return next;
  }

  const Real* bias = nullptr;
  const Real* base = nullptr;
  Real* kept = nullptr;  // the state after a step's last stage; the slope after any other
  Real weight = 0;
  int pitch = 0;
  bool ends_step = false;
};

template <class T>
struct wide_scratch {
  using real = sum_t<T>;
  using element = wide_element_t<T>;

  wide_scratch(arena& memory, const network_shape& shape, int stages, index_t chunk)
      : pitch(round_up(greatest(shape.state(), shape.outputs()), unit_width)),
        hidden_pitch(round_up(shape.widest_hidden(), unit_width)),
        state(memory.take<real>(chunk * pitch)),
        base(memory.take<real>(stages > 1 ? chunk * pitch : 0)),
        slopes(memory.take<real>((stages - 1) * chunk * pitch)),
        operand(memory.take<element>(chunk * pitch)),
        hidden(memory.take<element>(chunk * hidden_pitch)),
        spare(memory.take<T>(chunk * spare_pitch(shape))),
        unscales(memory.take<float>(scales_rows<T> ? chunk : 0)) {}

  int spare_pitch(const network_shape& shape) const {
    if (scales_rows<T>) return greatest(pitch, hidden_pitch);
    return shape.layers > 2 ? hidden_pitch : 0;
  }

  int pitch;
  int hidden_pitch;
  real* state;
  real* base;  // the state and a stage's earlier slopes, added up
  real* slopes;
  element* operand;
  element* hidden;
  T* spare;  // the scaled rows, or else every other hidden layer
  float* unscales;
};

template <class T, product_math Math>
class wide_solver {
  using real = sum_t<T>;
  using layout = product_layout<major::k, major::k>;
  using element = wide_element_t<T>;
  using activating = hidden_epilogue<T, Math == product_math::split ? tile::accuracy::full : tile::accuracy::fast>;
  // Float has two arithmetics to compile, so it has fewer widths.
  using hidden_product = product<T, element, activating, layout, Math,
                                 std::conditional_t<is_16_bit<T>, all_product_widths, product_widths<128>>>;
  using output_product = product<T, element, update_epilogue<T>, layout, Math, product_widths<64>>;

 public:
  status prepare(const network_shape& shape, const stored_weights<T>& weights, const device_facts& device) {
    const result<hidden_product> hidden = hidden_product::create(device);
    TILEWELD_TRY(hidden);
    const result<output_product> output = output_product::create(device);
    TILEWELD_TRY(output);
    hidden_ = *hidden, output_ = *output, shape_ = shape, weights_ = &weights, device_ = device;
    if constexpr (scales_rows<T>) TILEWELD_TRY(prepare_kernel(scale_rows<T>, device));
    return {};
  }

  status solve(const chunk_call<T>& call, const wide_scratch<T>& scratch, cudaStream_t stream) const {
    const ode_args<T>& args = call.args;
    const auto matrix = [&](auto* data, int width) { return view(data, {call.count, width}, {scratch.pitch, 1}); };
    const view<real, 2> state = matrix(scratch.state, shape_.outputs());
    TILEWELD_TRY(combine<T>(
        {call.samples_of(args.x), matrix(scratch.state, shape_.state()), matrix(scratch.operand, shape_.state())},
        device_, stream));

    if (call.wanted == goal::field) {
      const std::size_t bytes = sizeof(real) * call.count * scratch.pitch;
      TILEWELD_TRY(from_cuda(cudaMemsetAsync(scratch.state, 0, bytes, stream), "cudaMemsetAsync"));
    }

    first_layer_terms<real> terms = call.terms;
    for (index_t step = 0; step < step_count(args); ++step) {
      const double begin = time_after(args, step);
      const double end = time_after(args, step + 1);
      for (int stage = 0; stage < args.method.stages(); ++stage, terms.row += terms.row_pitch) {
        const result<update_epilogue<T>> update =
            prepare_update(call, scratch, stage, call.wanted == goal::field ? 1 : end - begin, stream);
        TILEWELD_TRY(update);
        const double offset = args.method.c[stage];
        const double t = offset == 1 ? end : begin + offset * (end - begin);
        TILEWELD_TRY(evaluate(call.count, scratch, terms, static_cast<real>(t), *update, stream));
      }
      if (const int slot = trajectory_slot(args, step + 1); slot >= 0) {
        TILEWELD_TRY(combine<T>({state, call.samples_of(args.trajectory).select(0, slot)}, device_, stream));
      }
    }
    return combine(clamped_copy(args, state, call.samples_of(args.y)), device_, stream);
  }

 private:
  /// What follows from a stage's slope. Where earlier slopes count too, a launch adds them up beforehand.
  result<update_epilogue<T>> prepare_update(const chunk_call<T>& call, const wide_scratch<T>& scratch, int stage,
                                            double length, cudaStream_t stream) const {
    const auto weight = [&](int j) { return static_cast<real>(length * slope_weight(call.args.method, stage + 1, j)); };
    const index_t slope_size = call.count * scratch.pitch;
    update_epilogue<T> update;
    update.bias = weights_->biases + weights_->packed.first_bias[shape_.layers - 1];
    update.unscales = scratch.unscales;
    update.base = scratch.state;
    update.weight = weight(stage);
    update.pitch = scratch.pitch;
    update.ends_step = stage == call.args.method.stages() - 1;
    update.kept = update.ends_step ? scratch.state : scratch.slopes + stage * slope_size;

    const index_t extents[] = {call.count, shape_.state()};
    combination<T> earlier{view(scratch.state, extents, {scratch.pitch, 1}),
                           view(scratch.base, extents, {scratch.pitch, 1})};
    earlier.slopes = view(scratch.slopes, {stage, call.count, shape_.state()}, {slope_size, scratch.pitch, 1});
    for (int j = 0; j < stage; ++j) {
      earlier.weights[j] = weight(j);
      if (weight(j) != 0) update.base = scratch.base;
    }
    if (update.base == scratch.base && stage > 0) TILEWELD_TRY(combine(earlier, device_, stream));
    return update;
  }

  status evaluate(index_t count, const wide_scratch<T>& scratch, const first_layer_terms<real>& terms, real t,
                  const update_epilogue<T>& update, cudaStream_t stream) const {
    const auto matrix = [](auto* data, index_t rows, int columns, index_t pitch) {
      return view(data, {1, rows, columns}, {0, pitch, 1});
    };
    view<element, 3> stored = matrix(scratch.operand, count, shape_.state(), scratch.pitch);
    for (int layer = 0;; ++layer) {
      view<T, 3> inputs;
      element* next = scratch.hidden;
      if constexpr (scales_rows<T>) {
        inputs = matrix(scratch.spare, count, shape_.widths[layer], stored.stride(1));
        constexpr int most_warps = 16;
        const int warps = least(ceil_div(shape_.widths[layer], warp_size * tile::vector_length<float>), most_warps);
        launch_shape shape{dim3(static_cast<unsigned>(count)), warps * warp_size};
        shape.overlap_previous = device_.hopper;
        TILEWELD_TRY(launch(scale_rows<T>, shape, device_, stream, stored, inputs, scratch.unscales));
      } else {
        inputs = stored;
        if (layer % 2 == 1) next = scratch.spare;
      }
      const int width = shape_.widths[layer + 1];
      const view<T, 2>& dense = weights_->dense[layer];
      const view<T, 3> weights = matrix(dense.data(), width, shape_.widths[layer], dense.stride(0));
      if (layer == shape_.layers - 1) {
        return output_.run({inputs, weights, matrix(scratch.operand, count, width, scratch.pitch)}, update, stream);
      }
      activating epilogue;
      epilogue.terms =
          layer == 0 ? terms : first_layer_terms<real>{weights_->biases + weights_->packed.first_bias[layer]};
      epilogue.unscales = scratch.unscales;
      epilogue.t = t;
      epilogue.traits = weights_->packed.traits;
      epilogue.function = weights_->packed.function;
      stored = matrix(next, count, width, scratch.hidden_pitch);
      TILEWELD_TRY(hidden_.run({inputs, weights, stored}, epilogue, stream));
    }
  }

  hidden_product hidden_;
  output_product output_;
  network_shape shape_;
  const stored_weights<T>* weights_ = nullptr;
  device_facts device_;
};

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
