// A C interface to the five operators, for tileweld_torch.py. PyTorch's tensors arrive as pointers with extents and
// strides, and its stream and allocator as plain values, so this file needs no header of PyTorch's.
#include <tileweld/dilated_conv.cuh>
#include <tileweld/gru.cuh>
#include <tileweld/hyena.cuh>
#include <tileweld/ode.cuh>
#include <tileweld/triangle.cuh>

#include <algorithm>
#include <string_view>

#include "common/error.hpp"

namespace tw = tileweld;

/// Mirrored by `_Tensor` in Python. An absent tensor has rank 0.
struct foreign_tensor {
  void* data;
  tw::element_type type;
  int rank;
  tw::index_t extents[4];
  tw::index_t strides[4];
};

/// Mirrored by `_Call` in Python. The tensors are the inputs, the outputs and then the weights.
struct foreign_call {
  const foreign_tensor* tensors;
  int tensor_count;
  const double* numbers;
  int number_count;
  cudaStream_t stream;
  tw::allocator allocator;
};

namespace {

/// Hands out a call's arguments one by one.
class arguments {
 public:
  explicit arguments(const foreign_call& call) : call_(call) {}

  bool has_tensors() const { return call_.tensor_count > 0; }
  cudaStream_t stream() const { return call_.stream; }
  const tw::allocator& allocator() const { return call_.allocator; }

  double number() {
    if (call_.number_count-- <= 0) throw example::error("a number is missing");
    return *call_.numbers++;
  }

  template <int Rank, class T = void>
  tw::view<T, Rank> tensor() {
    if (call_.tensor_count-- <= 0) throw example::error("a tensor is missing");
    const foreign_tensor& next = *call_.tensors++;
    if (next.rank == 0) return {};
    if (next.rank != Rank) {
      throw example::error("a tensor has " + std::to_string(next.rank) + " axes; expected " + std::to_string(Rank));
    }
    tw::index_t extents[Rank];
    tw::index_t strides[Rank];
    std::copy_n(next.extents, Rank, extents);
    std::copy_n(next.strides, Rank, strides);
    if constexpr (std::is_void_v<T>) {
      return {next.data, next.type, extents, strides};
    } else {
      if (next.type != tw::element_type_of<T>) {
        throw example::error(std::string("a tensor holds ") + name_of(next.type) + "; expected " +
                             name_of(tw::element_type_of<T>));
      }
      return {static_cast<T*>(next.data), extents, strides};
    }
  }

  // A braced list is evaluated from left to right.
  tw::linear_weights linear() { return {tensor<2>(), tensor<1>()}; }

 private:
  foreign_call call_;
};

/// Creates the operator for this one call, so it has the weights as they are now: PyTorch keeps no record of a write
/// through `.data`. It reuses freed memory in stream order, so all may go back as soon as the work is enqueued.
template <class Operator, class Weights, class Options, class Args>
void create_and_run(const Weights& weights, Options options, const Args& args, const arguments& in) {
  options.allocator = in.allocator();
  const Operator made = example::unwrap(Operator::create(weights, options, in.stream()));
  const tw::buffer workspace =
      example::unwrap(tw::buffer::allocate(made.workspace_bytes(args), in.allocator(), in.stream()));
  example::check(made.run(args, workspace, in.stream()));
}

template <class T>
void run_hyena(arguments& in) {
  tw::hyena_args<T> args;
  args.x = in.tensor<3, T>();
  args.y = in.tensor<3, T>();
  tw::hyena_weights weights;
  weights.in_proj = in.linear();
  weights.out_proj = in.linear();
  weights.mixer.long_filters = {{tw::hyena_silu_filter{in.linear(), in.linear()}, {}}};
  while (in.has_tensors()) weights.mixer.gate_filters.push_back({in.tensor<2>(), in.tensor<1>()});
  tw::hyena_options options;
  options.max_length = static_cast<tw::index_t>(in.number());
  options.use_cufft = false;  // its plans are slow to make
  create_and_run<tw::hyena<T>>(weights, options, args, in);
}

template <class T>
void run_triangle(arguments& in) {
  tw::triangle_args<T> args;
  args.z = in.tensor<4, T>();
  args.mask = in.tensor<3>();
  args.out = in.tensor<4, T>();
  tw::triangle_weights weights;
  weights.norm_in = {in.tensor<1>(), in.tensor<1>()};
  weights.norm_out = {in.tensor<1>(), in.tensor<1>()};
  for (tw::linear_weights* layer :
       {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b, &weights.proj_out, &weights.gate_out}) {
    *layer = in.linear();
  }
  tw::triangle_options options;
  options.epsilon = in.number();
  create_and_run<tw::triangle<T>>(weights, options, args, in);
}

template <class T>
void run_dilated_conv(arguments& in) {
  tw::dilated_conv_args<T> args;
  args.x = args.residual = in.tensor<3, T>();
  args.y = in.tensor<3, T>();
  tw::dilated_conv_weights weights;
  weights.weight = in.tensor<3>();
  weights.bias = in.tensor<1>();
  weights.norm = {in.tensor<1>(), in.tensor<1>(), in.tensor<1>(), in.tensor<1>()};
  tw::dilated_conv_options options;
  options.dilation = static_cast<tw::index_t>(in.number());
  options.epsilon = in.number();
  create_and_run<tw::dilated_conv<T>>(weights, options, args, in);
}

template <class T>
void run_ode(arguments& in) {
  tw::ode_args<T> args;
  args.x = in.tensor<2, float>();
  args.y = in.tensor<2, float>();
  args.steps = static_cast<tw::index_t>(in.number());
  tw::ode_weights weights;
  while (in.has_tensors()) weights.layers.push_back({in.linear()});
  create_and_run<tw::ode<T>>(weights, tw::ode_options(), args, in);
}

template <class T>
void run_gru(arguments& in) {
  tw::gru_args<T> args;
  args.x = in.tensor<3, T>();
  args.initial_state = in.tensor<3>();
  args.y = in.tensor<3, T>();
  args.final_state = in.tensor<3>();
  const auto direction = [&] {
    return tw::gru_weights{in.tensor<2>(), in.tensor<2>(), in.tensor<1>(), in.tensor<1>()};
  };
  std::vector<tw::gru_layer> layers;
  while (in.has_tensors()) layers.push_back({direction(), direction()});
  create_and_run<tw::gru<T>>(layers, tw::gru_options(), args, in);
}

template <class T>
void run_by_name(std::string_view name, arguments& in) {
  if (name == "hyena") return run_hyena<T>(in);
  if (name == "triangle") return run_triangle<T>(in);
  if (name == "dilated_conv") return run_dilated_conv<T>(in);
  if (name == "ode") return run_ode<T>(in);
  if (name == "gru") return run_gru<T>(in);
  throw example::error("there is no operator " + std::string(name));
}

}  // namespace

/// Null on success; otherwise a message that lasts until this thread's next failure.
extern "C" const char* tileweld_run(const char* name, tw::element_type type, const foreign_call* call) {
  thread_local tw::status failure;
  try {
    arguments in(*call);
    if (type > tw::element_type::bfloat16) throw example::error("the weights must be float32, float16 or bfloat16");
    const auto run = type == tw::element_type::float16    ? run_by_name<__half>
                     : type == tw::element_type::bfloat16 ? run_by_name<__nv_bfloat16>
                                                          : run_by_name<float>;
    run(name, in);
    return nullptr;
  } catch (const std::exception& caught) {
    failure = {tw::errc::invalid_argument, caught.what()};
    return failure.message();
  }
}
