// Whether a call reads an activated copy of its input, and whether that joins its samples. It runs without a GPU.
#pragma once

#include <tileweld/dilated_conv/kernels/geometry.cuh>

#include <cstdlib>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// Which wide accesses a tensor's strides allow.
struct tensor_form {
  bool rows = true;
  bool columns = true;
  bool time_major = false;  // neighbouring steps are closer than neighbouring channels
  bool regular = true;      // the other stride is small
  bool words = false;       // its elements have 4 bytes, and its steps adjoin
};

template <class T>
tensor_form form_of(const view<T, 3>& tensor) {
  if (!tensor.present()) return {};
  constexpr auto length = static_cast<index_t>(vector_bytes / sizeof(T));
  const auto whole = [&](int axis) { return tensor.extent(axis) == 1 || tensor.stride(axis) % length == 0; };
  const auto is_small = [&](int axis) { return is_small_stride<T>(tensor.stride(axis)); };
  const auto vectors_along = [&](int fine, int coarse) {
    return is_aligned(tensor.data(), vector_bytes) && whole(0) && whole(coarse) && is_small(coarse) &&
           tensor.stride(fine) == 1 && tensor.extent(fine) % length == 0;
  };
  const bool time_major = std::llabs(tensor.stride(2)) < std::llabs(tensor.stride(1));
  return {vectors_along(1, 2), vectors_along(2, 1), time_major, is_small(time_major ? 1 : 2),
          sizeof(T) == word_bytes && tensor.stride(2) == 1 && is_small(1)};
}

/// How joined samples lie. A period of 0 leaves them apart.
struct sample_joining {
  int period = 0;  // their distance in the activated input
  int pitch = 0;   // and in the output, in steps
  int length = 0;  // of each one's output
};

/// For every tile's halo to fit shared memory, with the steps in their own order.
constexpr int most_joined_reach(const filter_layout& layout) { return layout.parts == 1 ? 128 : 32; }

/// The steps from one sample to the next, if the input were a single one; 0 if it cannot be. In a copy, neighbours
/// share their padding. An input that is activated already, as a stride's windows are, must do as it lies.
template <class T>
index_t joined_period(const layer_call<T>& call, index_t reach) {
  if (!call.is_activated)
    return greatest(call.x.extent(2) + call.left, call.output_length + greatest<index_t>(reach - call.left, 0));
  const bool has_no_padding = reach == 0 && call.left == 0 && call.x.extent(2) == call.output_length;
  const index_t step = call.x.stride(2);
  return has_no_padding && step > 0 && call.x.stride(0) % step == 0 ? call.x.stride(0) / step : 0;
}

/// How a call's samples could be joined. All tensors of its epilogue must have theirs equally many steps apart.
template <class T>
sample_joining possible_joining(const layer_call<T>& call) {
  constexpr index_t longest_period = 512;  // that a `row_mark` can follow
  const index_t reach = index_t{call.filter.layout.taps - 1} * call.filter.dilation;
  const view<T, 3>& to = call.steps[call.step_count - 1].to;
  if (call.input_lengths.given.present() || call.output_lengths.given.present() ||
      reach > most_joined_reach(call.filter.layout) || to.stride(2) <= 0) {
    return {};
  }
  const index_t pitch = to.stride(0) / to.stride(2);
  const auto lines_up = [&](const auto& each) { return !each.present() || each.stride(0) == pitch * each.stride(2); };
  for (int i = 0; i < call.step_count; ++i) {
    if (!lines_up(call.steps[i].to) || !lines_up(call.steps[i].addend)) return {};
  }
  const index_t period = joined_period(call, reach);
  const index_t batch = call.x.extent(0);
  const bool is_countable = greatest(period, pitch) <= max_tiles / (batch + max_slab_rows);
  // Without a gap, the epilogue would take all rows for outputs.
  const bool hides_padding = period == pitch && period > call.output_length;
  if (least(period, pitch) < call.output_length || period > longest_period || !is_countable || hides_padding) return {};
  return {static_cast<int>(period), static_cast<int>(pitch), call.output_length};
}

/// What activate.cuh makes of a call's input: a channels-last tensor, without its address.
template <class T>
struct input_copy {
  view<T, 3> tensor;      // absent where it does not pay
  sample_joining joined;  // in the copy, or else in the input itself
};

inline constexpr index_t usual_tile_steps = 128;

/// The cycles that the loaders are spared where the input is activated already.
///
/// The figures are cycles of a multiprocessor for each 64 bytes of input, from layers of 512 to 1536 channels on an
/// H200. Split operands hide their loaders' work behind three products.
template <class T>
double spared_loading(const layer_call<T>& call, const device_facts& device) {
  constexpr double first_slab = 420;
  const filter_layout& layout = call.filter.layout;
  if (layout.parts > 1) return 0;
  const tensor_form form = form_of(call.x);
  const double moving = form.rows ? (layout.taps == 1 ? 3.5 : 1.2) : form.columns ? 3 : 9;
  const double loader = moving + (is_linear_in_parts(call.before) ? 0 : 9);
  const index_t steps = call.x.extent(0) * call.x.extent(2);
  const double rows = static_cast<double>(steps * layout.chunks()) / device.multiprocessors;
  // However small the call, some multiprocessor loads a whole tile.
  const double loaded =
      greatest(rows * layout.channel_tiles(), static_cast<double>(least(steps, usual_tile_steps) * layout.chunks()));
  // Nothing hides the slabs of its first tile, which three loaders share if that is its only one.
  const bool has_one_round = ceil_div(steps, usual_tile_steps) * layout.channel_tiles() <= device.multiprocessors;
  return loaded * loader + (device.hopper ? layout.chunks() * first_slab / (has_one_round ? 3 : 1) : 0);
}

/// The cycles of the tiles that joined samples do without. Under one round, narrower tiles share the work out.
template <class T>
double spared_tiles(const layer_call<T>& call, const sample_joining& joined, const device_facts& device) {
  constexpr double least_rounds = 0.3;
  constexpr double epilogue = 1000;
  const filter_layout& layout = call.filter.layout;
  const auto rounds = [&](index_t tiles) {
    return greatest(static_cast<double>(tiles * layout.channel_tiles()) / device.multiprocessors, least_rounds);
  };
  const index_t batch = call.x.extent(0);
  const double tile = epilogue + 2.0 * layout.chunks() * layout.taps * layout.tile_channels * (2 * layout.parts - 1);
  return tile * (rounds(batch * ceil_div(joined.length, usual_tile_steps)) -
                 rounds(ceil_div(batch * joined.period, usual_tile_steps)));
}

template <class T>
input_copy<T> activated_copy(const layer_call<T>& call, const device_facts& device) {
  constexpr double pass = 9.5;  // for each 64 bytes, as above
  constexpr double launch = 5000;
  const filter_layout& layout = call.filter.layout;
  const index_t steps = call.x.extent(0) * call.x.extent(2);
  if (std::is_same_v<T, double> || steps == 0 || steps > max_tiles || call.output_length == 0 ||
      (call.x.stride(1) != 1 && call.x.stride(2) != 1)) {
    return {};
  }
  const sample_joining joined = possible_joining(call);
  const double by_joining = joined.period > 0 ? spared_tiles(call, joined, device) : 0;
  if (call.is_activated) return {{}, by_joining > 0 && form_of(call.x).rows ? joined : sample_joining{}};
  const double copying = launch + pass * static_cast<double>(steps * layout.chunks()) / device.multiprocessors;
  if (spared_loading(call, device) + greatest(by_joining, 0.0) < copying) return {};
  const auto copy_of = [&](index_t batch, index_t length) {
    return view(static_cast<T*>(nullptr), batch, length, round_up(layout.inputs, vector_bytes / layout.element_bytes))
        .transposed();
  };
  if (by_joining > 0) return {copy_of(1, call.x.extent(0) * joined.period), joined};
  return {copy_of(call.x.extent(0), call.x.extent(2)), {}};
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
