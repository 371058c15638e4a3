// The rows whose names start with train_: `set_weights`, `forward` and `backward`, with every gradient.
#include <memory>

#include "training/models.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using namespace training_test;  // NOLINT(google-build-using-namespace)

/// Up to some millions of a tensor's elements: every so many lines along its first axes.
std::vector<double> sample_of(support::footprint tensor) {
  constexpr index_t enough = 1 << 20;
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    const index_t step = std::min(support::element_count(tensor) / enough | 1, tensor.extents[axis]);
    tensor.extents[axis] = (tensor.extents[axis] + step - 1) / step;
    tensor.strides[axis] *= step;
  }
  return support::device_values(tensor);
}

template <class T, class Model>
struct training_trial {
  training_trial(const Model& drawn, const workload& row) : model(drawn), step(gpu, draw(row)) {}

  auto draw(const workload& row) {
    auto call = model.template draw<T>(all);
    row.configure(call.options);
    return call;
  }

  /// The worst of the outputs and the gradients. A weight's gradient sums over the whole batch, which is too slow on
  /// the host, so this is against the same class in double, which the tests hold to the reference.
  double error() const {
    support::device_pool other;
    book exact = support::mirror_on_device(other, all);
    example::check(
        runner<typename Model::template traits<double>>(other, model.template draw<double>(exact)).whole_step());
    double worst = 0;
    for (std::size_t i = 0; i < all.entries().size(); ++i) {
      if (all.entries()[i].part < role::output) continue;
      const std::vector<double> got = sample_of(all.entries()[i].tensor);
      const std::vector<double> want = sample_of(exact.entries()[i].tensor);
      const double found =
          support::relative_error(tw::view(got.data(), got.size()), tw::view(want.data(), want.size()));
      if (std::isnan(found) || found > worst) worst = found;
    }
    return worst;
  }

  Model model;
  support::device_pool gpu;
  book all = support::draw_on_device(gpu);
  runner<typename Model::template traits<T>> step;
};

template <class Model>
trial trial_of(const workload& row, const Model& model) {
  return with_element_type(row, [&](auto element) -> trial {
    const auto made = std::make_shared<training_trial<decltype(element), Model>>(model, row);
    return {[made](cudaStream_t stream) { return made->step.whole_step(stream); }, [made] { return made->error(); },
            made->step.saved.bytes + made->step.workspace.bytes, "training step"};
  });
}

}  // namespace

trial make_training(const workload& row) {
  const auto size = [&](const char* key) { return row.size(key); };
  if (row.operation == "fft_conv") {
    return trial_of(row, fft_conv_model{size("B"), size("D"), size("L"), row.size("K", size("L")),
                                        row.size("G", size("D")), 0, false});
  }
  if (row.operation == "hyena") {
    return trial_of(
        row, hyena_model{{size("B"), size("D"), size("L"), tw::hyena_form::base, 2, size("L"), 3, size("D"), true}});
  }
  if (row.operation == "triangle") {
    const auto direction =
        row.size("incoming", 0) != 0 ? tw::triangle_direction::incoming : tw::triangle_direction::outgoing;
    return trial_of(row, triangle_model{size("B"), size("N"), size("C"), size("H"), direction, false});
  }
  if (row.operation == "dilated_conv") {
    conv_block block{size("C"), size("C"), size("K"), {size("dilation")}};
    block.layer.batch_statistics = true;
    return trial_of(row, conv_model{block, {size("B"), size("L"), row.size("channels_first", 0) != 0}});
  }
  if (row.operation == "ode") {
    ode_network network{size("B"), size("dim"), {}};
    for (index_t i = 0; i < size("layers"); ++i) network.hidden.at(static_cast<std::size_t>(i)) = size("hidden");
    return trial_of(row, ode_model{network, size("steps")});
  }
  if (row.operation == "gru") {
    const std::string layers(static_cast<std::size_t>(size("layers")), row.size("directions", 1) == 2 ? 'b' : 'f');
    return trial_of(row, gru_model{size("T"), size("B"), size("I"), size("H"), layers});
  }
  throw example::error("the benchmark has no training step of '" + row.operation + "'");
}

}  // namespace bench
