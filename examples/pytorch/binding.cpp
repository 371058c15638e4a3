// A C interface to the five operators, for tileweld_torch.py. PyTorch's tensors arrive as pointers with extents and
// strides, and its stream and allocator as plain values, so this file needs no header of PyTorch's.
#include <tileweld/dilated_conv.cuh>
#include <tileweld/gru.cuh>
#include <tileweld/hyena.cuh>
#include <tileweld/ode.cuh>
#include <tileweld/triangle.cuh>

#include <functional>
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

/// Mirrored by `_Call` in Python: the arguments of one call, in the order in which the functions below take them.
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

using runner = std::function<void(arguments&)>;

/// Creates an operator, and pairs it with the function that reads the arguments of its `run`.
template <class Operator, class Weights, class Options, class ReadArgs>
runner make_runner(const Weights& weights, Options options, const arguments& creation, ReadArgs read_args) {
  options.allocator = creation.allocator();
  const auto made = std::make_shared<Operator>(example::unwrap(Operator::create(weights, options, creation.stream())));
  return [made, read_args](arguments& in) {
    const auto args = read_args(in);
    // PyTorch reuses freed memory in stream order, so the workspace may go back as soon as the work is enqueued.
    const tw::buffer workspace =
        example::unwrap(tw::buffer::allocate(made->workspace_bytes(args), in.allocator(), in.stream()));
    example::check(made->run(args, workspace, in.stream()));
  };
}

template <class T>
runner bind_hyena(arguments& in) {
  tw::hyena_weights weights;
  weights.in_proj = in.linear();
  weights.out_proj = in.linear();
  weights.mixer.long_filters = {{tw::hyena_silu_filter{in.linear(), in.linear()}, {}}};
  while (in.has_tensors()) weights.mixer.gate_filters.push_back({in.tensor<2>(), in.tensor<1>()});
  tw::hyena_options options;
  options.max_length = static_cast<tw::index_t>(in.number());
  return make_runner<tw::hyena<T>>(weights, options, in, [](arguments& call) {
    tw::hyena_args<T> args;
    args.x = call.tensor<3, T>();
    args.y = call.tensor<3, T>();
    return args;
  });
}

template <class T>
runner bind_triangle(arguments& in) {
  tw::triangle_weights weights;
  weights.norm_in = {in.tensor<1>(), in.tensor<1>()};
  weights.norm_out = {in.tensor<1>(), in.tensor<1>()};
  for (tw::linear_weights* layer :
       {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b, &weights.proj_out, &weights.gate_out}) {
    *layer = in.linear();
  }
  return make_runner<tw::triangle<T>>(weights, tw::triangle_options(), in, [](arguments& call) {
    tw::triangle_args<T> args;
    args.z = call.tensor<4, T>();
    args.mask = call.tensor<3>();
    args.out = call.tensor<4, T>();
    return args;
  });
}

template <class T>
runner bind_dilated_conv(arguments& in) {
  tw::dilated_conv_weights weights;
  weights.norm = {in.tensor<1>(), in.tensor<1>(), in.tensor<1>(), in.tensor<1>()};
  weights.weight = in.tensor<3>();
  weights.bias = in.tensor<1>();
  tw::dilated_conv_options options;
  options.dilation = static_cast<tw::index_t>(in.number());
  options.epsilon = in.number();
  return make_runner<tw::dilated_conv<T>>(weights, options, in, [](arguments& call) {
    tw::dilated_conv_args<T> args;
    args.x = args.residual = call.tensor<3, T>();
    args.y = call.tensor<3, T>();
    return args;
  });
}

template <class T>
runner bind_ode(arguments& in) {
  tw::ode_weights weights;
  while (in.has_tensors()) weights.layers.push_back({in.linear()});
  return make_runner<tw::ode<T>>(weights, tw::ode_options(), in, [](arguments& call) {
    tw::ode_args<T> args;
    args.x = call.tensor<2, float>();
    args.y = call.tensor<2, float>();
    args.steps = static_cast<tw::index_t>(call.number());
    return args;
  });
}

template <class T>
runner bind_gru(arguments& in) {
  std::vector<tw::gru_layer> layers;
  while (in.has_tensors())
    layers.emplace_back().forward = {in.tensor<2>(), in.tensor<2>(), in.tensor<1>(), in.tensor<1>()};
  return make_runner<tw::gru<T>>(layers, tw::gru_options(), in, [](arguments& call) {
    tw::gru_args<T> args;
    args.x = call.tensor<3, T>();
    args.initial_state = call.tensor<3>();
    args.y = call.tensor<3, T>();
    args.final_state = call.tensor<3>();
    return args;
  });
}

template <class T>
runner bind_by_name(std::string_view name, arguments& in) {
  if (name == "hyena") return bind_hyena<T>(in);
  if (name == "triangle") return bind_triangle<T>(in);
  if (name == "dilated_conv") return bind_dilated_conv<T>(in);
  if (name == "ode") return bind_ode<T>(in);
  if (name == "gru") return bind_gru<T>(in);
  throw example::error("there is no operator " + std::string(name));
}

/// Null on success; otherwise a message that lasts until this thread's next failure.
template <class Body>
const char* failure_of(const Body& body) noexcept {
  thread_local tw::status failure;
  try {
    body();
    return nullptr;
  } catch (const std::exception& caught) {
    failure = {tw::errc::invalid_argument, caught.what()};
    return failure.message();
  }
}

}  // namespace

extern "C" const char* tileweld_create(const char* name, tw::element_type type, const foreign_call* call,
                                       void** handle) {
  return failure_of([&] {
    arguments in(*call);
    if (type > tw::element_type::bfloat16) throw example::error("the weights must be float32, float16 or bfloat16");
    *handle = new runner(type == tw::element_type::float16    ? bind_by_name<__half>(name, in)
                         : type == tw::element_type::bfloat16 ? bind_by_name<__nv_bfloat16>(name, in)
                                                              : bind_by_name<float>(name, in));
  });
}

extern "C" const char* tileweld_run(void* handle, const foreign_call* call) {
  return failure_of([&] {
    arguments in(*call);
    (*static_cast<runner*>(handle))(in);
  });
}

extern "C" void tileweld_destroy(void* handle) { delete static_cast<runner*>(handle); }
