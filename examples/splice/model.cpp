#include "splice/model.hpp"

#include <cmath>
#include <sstream>

namespace splice_tool {
namespace {

using stage = tw::dilated_conv_stage;

constexpr tw::index_t any = -1;
constexpr std::size_t units_per_skip = 4;
constexpr double largest_dilation = 1 << 16;

/// The comma-separated numbers under a key of the metadata.
std::vector<double> numbers(const example::safetensors& file, const std::string& key) {
  const std::string& text = file.metadata(key);
  std::istringstream items(text + ',');
  std::vector<double> values;
  for (std::string item; std::getline(items, item, ',');) {
    std::istringstream field(item);
    std::string rest;
    if (!(field >> values.emplace_back()) || field >> rest) {
      file.fail(
          std::string("the metadata's '").append(key).append("' is '").append(text).append("'; expected numbers"));
    }
  }
  return values;
}

double number(const example::safetensors& file, const std::string& key) {
  const std::vector<double> values = numbers(file, key);
  if (values.size() != 1 || values[0] < 0) {
    file.fail("the metadata's '" + key + "' is '" + file.metadata(key) + "'; expected one number, not negative");
  }
  return values[0];
}

template <int Rank>
tw::any_view<Rank> tensor(const example::safetensors& file, const std::string& name,
                          const tw::index_t (&expected)[Rank]) {
  const tw::any_view<Rank> found = file.tensor<Rank>(name);
  if (found.type() > tw::element_type::float64) {
    file.fail("tensor '" + name + "' holds " + tw::name_of(found.type()) + "; expected a floating type");
  }
  for (int axis = 0; axis < Rank; ++axis) {
    if (expected[axis] == any ? found.extent(axis) > 0 : found.extent(axis) == expected[axis]) continue;
    file.fail("axis " + std::to_string(axis) + " of tensor '" + name + "' is " + std::to_string(found.extent(axis)) +
              " long; expected " + (expected[axis] == any ? "at least 1" : std::to_string(expected[axis])));
  }
  return found;
}

stage convolution(const example::safetensors& file, const std::string& name, tw::index_t outputs, tw::index_t inputs) {
  stage made;
  made.before = tw::activation_kind::none;
  made.weights.weight = tensor(file, name + ".weight", {outputs, inputs, any});
  made.weights.bias = tensor(file, name + ".bias", {made.weights.weight.extent(0)});
  return made;
}

tw::batch_norm_weights batch_norm(const example::safetensors& file, const std::string& name, tw::index_t channels) {
  return {tensor(file, name + ".weight", {channels}), tensor(file, name + ".bias", {channels}),
          tensor(file, name + ".running_mean", {channels}), tensor(file, name + ".running_var", {channels})};
}

}  // namespace

//   stem -> 4 units -> 4 units -> ...
//    |           |          |
//  skip.0 --> skip.1 --> skip.2 ... -> head
model read_model(const example::safetensors& file) {
  const std::vector<double> dilations = numbers(file, "dilations");
  const double epsilon = number(file, "bn_eps");
  const auto slope = static_cast<float>(number(file, "negative_slope"));
  const std::size_t units = dilations.size();
  const auto has_unit = [&](std::size_t unit) { return file.has("unit." + std::to_string(unit) + ".conv1.weight"); };
  if (has_unit(units) || !has_unit(units - 1)) {
    file.fail("the metadata's 'dilations' lists " + std::to_string(units) + " residual units, but the file has " +
              (has_unit(units) ? "more" : "fewer"));
  }

  model made;
  const auto append = [&](stage next, int input, int residual) {
    next.input = input;
    next.residual = residual;
    made.reach += (next.dilation * (next.weights.weight.extent(2) - 1) + 1) / 2;
    made.stages.push_back(next);
    return static_cast<int>(made.stages.size()) - 1;
  };
  int trunk = append(convolution(file, "stem", any, input_channels), stage::stack_input, stage::none);
  const tw::index_t channels = made.stages[0].weights.weight.extent(0);
  int skip = append(convolution(file, "skip.0", channels, channels), trunk, stage::none);

  for (std::size_t unit = 0; unit < units; ++unit) {
    const double dilation = dilations[unit];
    if (dilation < 1 || dilation > largest_dilation || dilation != std::floor(dilation)) {
      file.fail("entry " + std::to_string(unit + 1) +
                " of the metadata's 'dilations' is not a whole number from 1 to 65536");
    }
    const auto half = [&](char which) {
      const std::string prefix = "unit." + std::to_string(unit);
      stage next = convolution(file, prefix + ".conv" + which, channels, channels);
      next.weights.norm = batch_norm(file, prefix + ".bn" + which, channels);
      next.before = {slope == 0 ? tw::activation_kind::relu : tw::activation_kind::leaky_relu, slope};
      next.dilation = static_cast<tw::index_t>(dilation);
      next.epsilon = epsilon;
      return next;
    };
    const int middle = append(half('1'), trunk, stage::none);
    trunk = append(half('2'), middle, trunk);
    if ((unit + 1) % units_per_skip == 0 || unit + 1 == units) {
      skip = append(convolution(file, "skip." + std::to_string(unit / units_per_skip + 1), channels, channels), trunk,
                    skip);
    }
  }
  stage head = convolution(file, "head", classes, channels);
  head.output = 0;
  append(head, skip, stage::none);
  return made;
}

std::vector<stage> upload_stages(const model& host, example::device_memory& memory) {
  std::vector<stage> stages = host.stages;
  for (stage& each : stages) {
    tw::dilated_conv_weights& weights = each.weights;
    weights.weight = memory.upload(weights.weight);
    for (tw::any_view<1>* vector :
         {&weights.bias, &weights.norm.weight, &weights.norm.bias, &weights.norm.mean, &weights.norm.variance}) {
      *vector = memory.upload(*vector);
    }
  }
  return stages;
}

}  // namespace splice_tool
