#include "support/book.hpp"

#include <algorithm>

namespace support {
namespace {

footprint absent(const entry& request) { return {nullptr, request.tensor.type, request.tensor.rank}; }

bool starts_with_values(const entry& request, const drawing& how) {
  return request.part <= role::state || (request.part == role::weight_gradient && how.accumulates);
}

double scale_of(const entry& request, const drawing& how) {
  return request.scale *
         (request.part == role::incoming || request.part == role::weight_gradient ? how.incoming_scale : 1);
}

void apply_edit(const entry& request, std::vector<double>& values) {
  for (std::size_t i = 0; request.edit && i < values.size(); ++i)
    values[i] = request.edit(values[i], static_cast<index_t>(i));
}

}  // namespace

tw::view<const int, 1> book::lengths(const std::vector<int>& values) {
  if (values.empty()) return {};
  return take<int>({role::input, "lengths", {}, 1, 0, {}, [&](double, index_t i) { return values.data()[i]; }},
                   {static_cast<index_t>(values.size())});
}

footprint book::add(entry request) {
  request.tensor = answer_(request, entries_.size());
  request.edit = {};
  return entries_.emplace_back(std::move(request)).tensor;
}

book draw_on_device(device_pool& gpu, const drawing& how) {
  return book([&gpu, how, random = std::mt19937(how.seed)](const entry& request, std::size_t number) mutable {
    if (how.is_awkward && request.part >= role::gradient && random() % 4 == 0) return absent(request);
    footprint made =
        gpu.allocate(request.tensor, how.is_awkward ? random_placement(random, request.tensor.rank) : request.where);
    if (starts_with_values(request, how))
      fill_random(made, distribution::normal, (how.seed << 20) + number, scale_of(request, how), request.mean);
    if (request.edit) {
      std::vector<double> values = device_values(made);
      apply_edit(request, values);
      write_device(made, values.data());
    } else if (how.is_awkward && request.part == role::incoming && random() % 4 == 0) {
      made.strides[random() % static_cast<unsigned>(made.rank)] = 0;  // as the gradient of a sum has
    }
    return made;
  });
}

footprint place_on_host(host_pool& cpu, footprint shape, const std::vector<double>& values) {
  shape.data = cpu.poisoned({static_cast<index_t>(values.size())}).data();
  lay_out(shape, {});
  for (std::size_t i = 0; i < values.size(); ++i)
    tw::detail::store_element(const_cast<void*>(shape.data), shape.type, static_cast<index_t>(i), values[i]);
  return shape;
}

book draw_on_host(host_pool& cpu, const drawing& how) {
  return book([&cpu, how](const entry& request, std::size_t /*number*/) {
    const index_t count = element_count(request.tensor);
    const auto drawn = starts_with_values(request, how) ? cpu.normal({count}, scale_of(request, how), request.mean)
                                                        : cpu.poisoned({count});
    std::vector<double> values(drawn.data(), drawn.data() + count);
    apply_edit(request, values);
    return place_on_host(cpu, request.tensor, values);
  });
}

book mirror_on_device(device_pool& gpu, const book& device) {
  return book([&](const entry& request, std::size_t number) {
    const footprint& original = device.entries().at(number).tensor;
    if (original.data == nullptr) return absent(request);
    const footprint made = gpu.allocate(request.tensor, request.where);
    if (request.part != role::output && request.part != role::gradient) copy_late(made, original, nullptr);
    return made;
  });
}

book mirror_on_host(host_pool& cpu, const book& device) {
  return book([&](const entry& request, std::size_t number) {
    const footprint& original = device.entries().at(number).tensor;
    return original.data == nullptr ? absent(request) : place_on_host(cpu, request.tensor, device_values(original));
  });
}

std::function<double(double, index_t)> spoil_padding(const std::vector<int>& lengths, index_t sample_stride,
                                                     index_t step_stride, index_t steps, index_t growth) {
  if (lengths.empty()) return {};
  return [=](double value, index_t at) {
    const index_t length = lengths[static_cast<std::size_t>(at / sample_stride) % lengths.size()];
    return at / step_stride % steps < std::max<index_t>(length, 0) + growth ? value : std::nan("");
  };
}

double as_dropout(double value, index_t /*position*/) {
  constexpr double lower_quartile = -0.674;
  return value < lower_quartile ? 0 : 4.0 / 3;
}

}  // namespace support
