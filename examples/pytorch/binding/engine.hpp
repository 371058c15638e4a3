// One of the library's objects, for all layers of one shape. It holds no device memory: its packed weights are in a
// tensor that each call brings.
//
// Python may switch threads while it allocates. So a call allocates first, and runs no Python after `use_memory`.
#pragma once

#include "read.hpp"

namespace binding {

/// Where a call's work and memory go.
struct context {
  PyObject* allocator;  // takes bytes, and returns a tensor
  cudaStream_t stream;
};

inline void check(const tw::status& done) {
  if (done) return;
  throw error{done.code() == tw::errc::invalid_argument || done.code() == tw::errc::wrong_device ? PyExc_ValueError
              : done.code() == tw::errc::unsupported ? PyExc_NotImplementedError
                                                     : PyExc_RuntimeError,
              done.message()};
}

struct memory {
  object tensor;
  tw::device_span span;

  memory() = default;
  memory(const context& where, std::size_t bytes)
      : tensor(owned(PyObject_CallFunction(where.allocator, "n", static_cast<Py_ssize_t>(bytes)))),
        span{address_of(tensor.get()), bytes} {}

  static memory unless_empty(const context& where, std::size_t bytes) {
    return bytes == 0 ? memory() : memory(where, bytes);
  }
};

inline tw::device_span span_of(PyObject* tensor) {
  const auto bytes = view_of<std::uint8_t, 1>(tensor);
  if (bytes.extent(0) > 1 && bytes.stride(0) != 1) throw error{PyExc_ValueError, "a buffer is not dense"};
  return {bytes.data(), static_cast<std::size_t>(bytes.extent(0))};
}

/// A class for inference has the first two calls, and a training class the others.
class engine {
 public:
  engine() = default;
  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;
  virtual ~engine() = default;

  /// Returns the packed weights, in `into` unless that is None.
  virtual object pack(const context& /*where*/, PyObject* /*weights*/, PyObject* /*into*/) { throw wrong_class(); }
  virtual object run(const context& /*where*/, PyObject* /*packed*/, PyObject* /*args*/) { throw wrong_class(); }
  /// Returns the packed weights and `saved`, in one tensor.
  virtual object forward(const context& /*where*/, PyObject* /*weights*/, PyObject* /*args*/) { throw wrong_class(); }
  /// Returns whether `kept` is what `forward` returns, by its size. If not, it does nothing.
  virtual object backward(const context& /*where*/, PyObject* /*kept*/, PyObject* /*back*/) { throw wrong_class(); }

 protected:
  template <class Operator, class Weights, class Options>
  Operator create(const context& where, PyObject* weights, PyObject* given_options) {
    struct loan {
      const context& where;
      memory lent;
    } first{where, {}};
    auto options = read_as<Options>(given_options);
    options.allocator = {[](std::size_t bytes, cudaStream_t /*stream*/, void* own) {
                           loan& asked = *static_cast<loan*>(own);
                           return (asked.lent = memory(asked.where, bytes)).span.data;
                         },
                         [](void* /*data*/, std::size_t /*bytes*/, void* /*own*/) {}, &first};
    tw::result<Operator> made = Operator::create(read_as<Weights>(weights), options, where.stream);
    if (!made) check(made.error());
    packed_bytes_ = first.lent.span.bytes;
    return *std::move(made);
  }

  std::size_t packed_bytes() const { return packed_bytes_; }

 private:
  static error wrong_class() { return {PyExc_TypeError, "the engine was created for another kind of call"}; }

  std::size_t packed_bytes_ = 0;
};

template <class T, template <class> class TraitsOf, class Operator, class Args>
class inference final : public engine {
  using traits = TraitsOf<T>;

 public:
  inference(const context& where, PyObject* weights, PyObject* options)
      : operator_(create<Operator, typename traits::weights, typename traits::options>(where, weights, options)) {}

  object pack(const context& where, PyObject* given, PyObject* into) override {
    const auto weights = read_as<typename traits::weights>(given);
    object packed = into == Py_None ? memory(where, packed_bytes()).tensor : object(Py_NewRef(into));
    use(span_of(packed.get()));
    check(operator_.set_weights(weights, where.stream));
    return packed;
  }

  object run(const context& where, PyObject* packed, PyObject* given) override {
    const auto args = read_as<Args>(given);
    const memory workspace = memory::unless_empty(where, operator_.workspace_bytes(args));
    use(span_of(packed));
    if constexpr (std::is_same_v<Args, tw::ode_field_args<T>>) {
      check(operator_.evaluate(args, workspace.span, where.stream));
    } else {
      check(operator_.run(args, workspace.span, where.stream));
    }
    return object(Py_NewRef(Py_None));
  }

 private:
  void use(tw::device_span packed) {
    if (packed.data != used_.data || packed.bytes != used_.bytes) check(operator_.use_memory(packed));
    used_ = packed;
  }

  Operator operator_;
  tw::device_span used_;
};

template <class Traits>
class trainer final : public engine {
  using layer = tw::training<Traits>;

 public:
  trainer(const context& where, PyObject* weights, PyObject* options)
      : layer_(create<layer, typename Traits::weights, typename Traits::options>(where, weights, options)) {}

  object forward(const context& where, PyObject* given_weights, PyObject* given) override {
    const auto weights = read_as<typename Traits::weights>(given_weights);
    const auto args = read_as<typename Traits::args>(given);
    memory kept(where, packed_bytes() + layer_.saved_bytes(args));
    const memory workspace = memory::unless_empty(where, layer_.workspace_bytes(args));
    check(layer_.use_memory(kept.span));
    check(layer_.set_weights(weights, where.stream));
    check(layer_.forward(args, saved_in(kept.span), workspace.span, where.stream));
    return std::move(kept.tensor);
  }

  object backward(const context& where, PyObject* given_kept, PyObject* given) override {
    const auto back = read_as<typename Traits::backward_args>(given);
    const tw::device_span kept = span_of(given_kept);
    if (kept.bytes != packed_bytes() + layer_.saved_bytes(back.forward)) return object(Py_NewRef(Py_False));
    const memory workspace = memory::unless_empty(where, layer_.workspace_bytes(back.forward));
    check(layer_.use_memory(kept));
    check(layer_.backward(back, saved_in(kept), workspace.span, where.stream));
    return object(Py_NewRef(Py_True));
  }

 private:
  tw::device_span saved_in(tw::device_span kept) const {
    return {static_cast<char*>(kept.data) + packed_bytes(), kept.bytes - packed_bytes()};
  }

  layer layer_;
};

}  // namespace binding
