// How a call is cut into launches, and the scratch that they need. It runs without a GPU.
#pragma once

#include <tileweld/core/memory.cuh>
#include <tileweld/gru/tiles.cuh>

#include <string>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The scratch for one chunk of steps. With the states, a stack in one direction stays under 256 MB.
inline constexpr index_t chunk_budget_bytes = index_t{216} << 20;
inline constexpr index_t max_chunk_steps = 1 << 20;
inline constexpr int max_step_batch = 64;

/// Layers that go through the sequence together, chunk by chunk: a run of layers in one direction, or one
/// bidirectional layer. The whole sequence is stored only between segments.
struct segment {
  int first_layer = 0;
  int layers = 1;
  int directions = 1;
  kernel_choice choice;
  index_t chunk_steps = 1;  // at most

  /// The layers and the cells of each launch.
  int pass_layers() const { return choice.chained ? layers : 1; }
  int pass_cells() const { return pass_layers() * directions; }
};

template <class T>
constexpr index_t row_pitch(index_t width) {
  return round_up(width, 16 / static_cast<int>(sizeof(T)));
}

/// Elements of scratch for one step of one sample.
template <class T>
struct step_sizes {
  index_t projections;
  index_t aligned_input;  // a copy of x, should its rows not suit TMA
  index_t between;        // one layer's output for the next one of the segment

  step_sizes(const stack_shape& stack, const segment& part)
      : projections(index_t{part.pass_cells()} * gates * padded_hidden(stack.hidden)),
        aligned_input(part.first_layer == 0 ? row_pitch<T>(stack.inputs()) : 0),
        between(part.pass_layers() < part.layers ? row_pitch<T>(stack.hidden) : 0) {}

  /// The two kinds of input are never needed at the same time.
  index_t inputs() const { return greatest(aligned_input, between); }
  index_t bytes() const { return (projections + inputs()) * static_cast<index_t>(sizeof(T)); }
};

template <class T>
std::vector<segment> plan_segments(const stack_shape& stack, const kernel_menu& menu, int batch,
                                   const device_facts& device) {
  std::vector<segment> segments;
  for (std::size_t i = 0; i < stack.layers.size(); ++i) {
    const layer_shape& layer = stack.layers[i];
    if (i > 0 && layer.directions == 1 && segments.back().directions == 1 &&
        stack.layers[i - 1].reverse == layer.reverse) {
      ++segments.back().layers;
    } else {
      segments.push_back({static_cast<int>(i), 1, layer.directions, {}, 1});
    }
  }
  for (segment& part : segments) {
    part.choice = choose_kernel(menu, stack.hidden, batch, part.layers, part.directions, device);
    part.chunk_steps =
        clamped<index_t>(chunk_budget_bytes / (batch * step_sizes<T>(stack, part).bytes()), 1, max_chunk_steps);
  }
  return segments;
}

/// Whether a call takes the step kernel. That reads the weights once for each sample, which must cost less than the
/// launches that it saves.
template <class T>
bool is_single_step(const stack_shape& stack, const kernel_menu& menu, index_t steps, index_t batch,
                    const device_facts& device) {
  constexpr index_t most_read_bytes = index_t{16} << 20;
  index_t inputs = 0;
  for (const layer_shape& layer : stack.layers) inputs = greatest(inputs, row_pitch<T>(layer.inputs));
  const index_t padded = padded_hidden(stack.hidden);
  const index_t bytes = gates * padded * (padded * menu.parts * half_bytes + inputs * static_cast<index_t>(sizeof(T)));
  return menu.step && steps == 1 && batch >= 1 &&
         batch <= clamped<index_t>(most_read_bytes / bytes, 1, max_step_batch) &&
         step_shared_bytes(stack.hidden, inputs) <= device.shared_bytes;
}

/// The grid kernel has one counter, and the wide kernel one for each group.
inline index_t counters_of(const segment& part, int batch) {
  if (part.choice.kind == kernel_kind::wide) {
    return index_t{part.directions} * part.choice.wide.groups * wide_counter_spacing;
  }
  if (!part.choice.chained) return 1;
  return (1 + index_t{ceil_div(batch, part.choice.samples)} * part.layers * part.choice.team.blocks) * block_counters;
}

/// One routine both sizes and carves the workspace.
template <class T>
struct scratch {
  T* sequences[2];  // between segments, taken in turn
  T* projections;
  T* inputs;
  sum_t<T>* carried;  // every cell's state between chunks
  T* step_outputs;    // every cell's, in a single step
  sum_t<T>* states;
  float* state_scales;
  unsigned char* operands;
  unsigned* counters;
  index_t sequence_pitch = 0;
  std::size_t bytes;

  scratch(void* base, const stack_shape& stack, const std::vector<segment>& segments, index_t steps, int batch) {
    const index_t padded = padded_hidden(stack.hidden);
    index_t projection_size = 0;
    index_t input_size = 0;
    index_t state_rows = 0;
    index_t operand_size = 0;
    index_t counter_count = 0;
    for (const segment& part : segments) {
      const step_sizes<T> sizes(stack, part);
      const index_t rows = least(steps, part.chunk_steps) * batch;
      const index_t copies = part.choice.kind == kernel_kind::grid ? 3 : 1;
      projection_size = greatest(projection_size, rows * sizes.projections);
      input_size = greatest(input_size, rows * sizes.inputs());
      state_rows = greatest(state_rows, copies * part.pass_cells() * batch);
      counter_count = greatest(counter_count, counters_of(part, batch));
      const wide_shape& wide = part.choice.wide;
      operand_size = greatest(operand_size, index_t{2} * part.directions * wide.groups * wide.image_bytes());
      if (&part != &segments.back())
        sequence_pitch = greatest(sequence_pitch, row_pitch<T>(part.directions * stack.hidden));
    }

    const index_t step_rows = index_t{stack.cells} * least(batch, max_step_batch);
    arena memory(base);
    for (std::size_t i = 0; i < 2; ++i)
      sequences[i] = memory.take<T>(i + 1 < segments.size() ? steps * batch * sequence_pitch : 0);
    projections = memory.take<T>(projection_size);
    inputs = memory.take<T>(input_size);
    carried = memory.take<sum_t<T>>(index_t{stack.cells} * batch * stack.hidden);
    step_outputs = memory.take<T>(step_rows * stack.hidden);
    states = memory.take<sum_t<T>>(state_rows * padded);
    state_scales = memory.take<float>(state_rows);
    operands = memory.take<unsigned char>(operand_size);
    counters = memory.take<unsigned>(counter_count);
    bytes = memory.bytes();
  }
};

inline std::string text_of(const segment& part) {
  const kernel_choice& choice = part.choice;
  const auto counted = [](int count, const char* noun) {
    return std::to_string(count) + noun + (count == 1 ? "" : "s");
  };
  if (choice.kind == kernel_kind::grid) return "grid kernel";
  if (choice.kind == kernel_kind::wide) {
    return "wide kernel on " + counted(choice.wide.blocks, " block") + " for " + counted(choice.wide.rows, " sample");
  }
  const resident_shape& shape = choice.team.shape;
  return (choice.chained ? "wavefront of " + counted(part.layers, " layer") + ", " : "") +
         (shape.clustered() ? "cluster " : "resident ") + std::to_string(shape.width()) + "/" +
         std::to_string(shape.splits) + " on " + counted(choice.team.blocks, " block") + " for " +
         counted(choice.samples, " sample");
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
