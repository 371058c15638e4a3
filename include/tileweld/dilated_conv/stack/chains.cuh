// Which runs of a stack's stages take the chain kernel, and where their results lie in it. It runs without a GPU.
//
// The choice depends on the stages alone, and so never on a call's batch or length.
#pragma once

#include <tileweld/dilated_conv/kernels/geometry.cuh>
#include <tileweld/dilated_conv/stack/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

inline constexpr int chain_threads = 4 * warpgroup_size;
inline constexpr int chain_buffers = 2;
inline constexpr int chain_tile_bytes = 64 * 1024;  // of a buffer, and of the operand
inline constexpr int max_chain_links = 7;
inline constexpr int max_chain_channels = 2 * block_channels;
inline constexpr int max_head_columns = 16;   // its outputs times its taps
inline constexpr int max_chain_padding = 64;  // of a stage, on either side

/// In the place of a buffer: for an input, the previous stage's result; for a residual, the input.
inline constexpr int in_registers = chain_buffers;

/// A stage's buffers, each of which may be `none`.
struct link_buffers {
  int loaded = none;  // receives a result from before the chain
  int input = none;
  int residual = none;
  int addend = none;
  int result = none;
};

struct chain {
  struct link {
    link_buffers buffers;
    int loads = none;  // the stage whose result that is
  };

  int first = 0;
  std::vector<link> links;
  int left = 0;  // a tile's first and last rows, which only feed the others
  int right = 0;
  bool has_head = false;  // the last stage writes one of the call's outputs, of a few channels

  int last() const { return first + static_cast<int>(links.size()) - 1; }

  /// Whether a stage leaves alone, after its products, the buffer that the next link loads, in this tile or the next.
  bool frees_next_input_early(int stage) const {
    const auto number = static_cast<std::size_t>(stage - first);
    const link_buffers& own = links[number].buffers;
    const int loaded = links[(number + 1) % links.size()].buffers.loaded;
    return loaded != own.addend && (loaded != own.result || stage == last());
  }
};

/// The stages as they are packed: a head as one tap, whose outputs go round once for each of its own.
inline std::vector<dilated_conv::problem> packed_stages(const problem& stack, const std::vector<chain>& chains) {
  std::vector<dilated_conv::problem> stages(stack.stages.begin(), stack.stages.end());
  for (const chain& each : chains) {
    layer_shape& shape = stages[static_cast<std::size_t>(each.last())].shape;
    if (each.has_head) shape = {shape.inputs, shape.outputs * shape.taps, 1};
  }
  return stages;
}

/// The bytes of a step, padded; a tile has `chain_tile_bytes` of them.
inline int chain_step_bytes(int channels, int element_bytes) {
  return round_up(channels, block_channels) * element_bytes;
}

/// A sample is cut into equal strips, and each of those into tiles. Blocks take the strips' first tiles, then their
/// second ones, and so on. With a strip for each block, all end together, on a tile that needs fewer warpgroups.
struct chain_tiling {
  struct span {
    int sample;
    int first;
    int steps;
  };

  int length = 0;
  int tile_steps = 0;  // that a whole tile writes
  int strip_steps = 0;
  divisor sample_strips;
  divisor strips;
  int tiles = 0;

  TILEWELD_HOST_DEVICE span span_of(int tile) const {
    const int strip = strips.remainder(tile);
    const int in_strip = strips.quotient(tile) * tile_steps;
    const int first = sample_strips.remainder(strip) * strip_steps + in_strip;
    return {sample_strips.quotient(strip), first,
            clamped(length - first, 0, least(tile_steps, strip_steps - in_strip))};
  }
};

/// A strip for each block where there are several rounds and that adds none, and otherwise one for each tile.
inline chain_tiling tile_chain(index_t batch, int length, int tile_steps, int blocks) {
  if (batch == 0 || length == 0) return {};
  const auto with_strips = [&](int strip_steps) {
    const int in_sample = ceil_div(length, strip_steps);
    const auto strips = static_cast<int>(batch * in_sample);
    return chain_tiling{length,          tile_steps,
                        strip_steps,     divisor(in_sample),
                        divisor(strips), strips * ceil_div(strip_steps, tile_steps)};
  };
  const chain_tiling plain = with_strips(tile_steps);
  if (batch > blocks || plain.tiles <= blocks) return plain;
  const chain_tiling even = with_strips(ceil_div(length, blocks / static_cast<int>(batch)));
  return ceil_div(even.tiles, blocks) <= ceil_div(plain.tiles, blocks) ? even : plain;
}

class chain_finder {
 public:
  chain_finder(const problem& stack, int element_bytes, int first) : stack_(stack), element_bytes_(element_bytes) {
    growing_.first = first;
  }

  /// It has no links unless there are two.
  chain longest() {
    chain best;
    for (int index = growing_.first; index < stack_.count() && !growing_.has_head; ++index) {
      growing_.has_head = is_head(index);
      if (!can_join(index) || !append(index)) break;
      if (index > growing_.first && may_end_at(index)) best = growing_;
    }
    return best;
  }

 private:
  struct held {
    int stage = none;
    int left = 0;  // the rows that are spoilt
    int right = 0;
  };

  /// It must be packed as wide as the other stages.
  bool is_head(int index) const {
    const wired_stage& stage = stack_.at(index);
    const dilated_conv_stage& given = stage.given;
    return stage.shape.outputs <= max_head_columns / stage.shape.taps && stage.shape.inputs <= block_channels &&
           stage.slot == none && stage.residual == none && stage.addend == none && given.output_scale == 1 &&
           !given.accumulate && given.scale == 1;
  }

  /// With more taps or wider steps, a stage's products take longer than what a launch of its own adds.
  bool can_join(int index) const {
    constexpr int most_taps = 9;
    const wired_stage& stage = stack_.at(index);
    const layer_shape& shape = stage.shape;
    const auto is_alike = [&](int source) {
      return source == none || (source >= 0 && stack_.are_alike(source, growing_.first));
    };
    const bool is_plain =
        is_alike(index) && stage.layer.after.kind == activation_kind::none && stage.given.output == none;
    return growing_.links.size() < max_chain_links && shape.taps <= most_taps && shape.inputs <= max_chain_channels &&
           shape.inputs * element_bytes_ % vector_bytes == 0 &&
           greatest(shape.left, shape.right) <= max_chain_padding && !shape.resamples() && shape.growth() == 0 &&
           !shape.is_gated && (is_plain || growing_.has_head) && is_alike(stage.input) && is_alike(stage.residual) &&
           is_alike(stage.addend) && !stage.layer.batch_statistics && stage.layer.last.kind == activation_kind::none &&
           stage.given.sample_bias == none;
  }

  /// One that holds nothing that stage `reader` or a later one needs, or else what can be loaded again; or `none`.
  int free_buffer(int reader, int first_choice) const {
    int reloadable = none;
    for (int choice = first_choice; choice < first_choice + chain_buffers; ++choice) {
      const int buffer = choice % chain_buffers;
      const int own = held_[buffer].stage;
      if (own == none || stack_.at(own).last_reader < reader) return buffer;
      if (own < growing_.first && (reader == stack_.count() || !reads(reader, own))) reloadable = buffer;
    }
    return reloadable;
  }

  /// Whether a result is read only as the next stage's input, and perhaps as its residual too.
  bool is_only_passed_on(int index) const {
    const int next = index + 1;
    return stack_.at(index).last_reader == next && stack_.at(next).input == index && stack_.at(next).addend != index;
  }

  bool reads(int reader, int source) const {
    const wired_stage& stage = stack_.at(reader);
    return stage.input == source || stage.residual == source || stage.addend == source;
  }

  bool append(int index) {
    const wired_stage& stage = stack_.at(index);
    chain::link added;
    held result{index};
    const auto place = [&](int source, int& buffer, int left, int right) {
      if (source == none) return true;
      const auto holds = [&](const held& each) { return each.stage == source; };
      const held* found = std::find_if(held_, held_ + chain_buffers, holds);
      if (buffer == none && found == held_ + chain_buffers) {
        buffer = free_buffer(index, 0);
        if (added.loads != none || buffer == none) return false;
        added.loads = source, added.buffers.loaded = buffer;
        held_[buffer] = {source};
      } else if (buffer == none) {
        buffer = static_cast<int>(found - held_);
      }
      result.left = greatest(result.left, held_[buffer].left + left);
      result.right = greatest(result.right, held_[buffer].right + right);
      return true;
    };
    link_buffers& buffers = added.buffers;
    if (stage.input == held_[in_registers].stage) buffers.input = in_registers;
    if (stage.residual == stage.input) buffers.residual = in_registers;
    if (!place(stage.input, buffers.input, stage.shape.left, stage.shape.right) ||
        (buffers.residual == none && !place(stage.residual, buffers.residual, 0, 0)) ||
        !place(stage.addend, buffers.addend, 0, 0)) {
      return false;
    }
    held_[in_registers] = result;
    if (!is_only_passed_on(index)) {
      // The first buffer is left for the next tile's input, which can then arrive during the products.
      buffers.result = free_buffer(index + 1, 1);
      if (buffers.result == none) return false;
      held_[buffers.result] = result;
    }
    growing_.links.push_back(added);
    growing_.left = result.left, growing_.right = result.right;
    return result.left + result.right <= chain_tile_bytes / chain_step_bytes(stage.shape.inputs, element_bytes_) / 4;
  }

  /// Only the last result reaches the workspace, and not where other tiles still read.
  bool may_end_at(int end) const {
    int index = growing_.first;
    for (const chain::link& each : growing_.links) {
      if (index != end && stack_.at(index).last_reader > end) return false;
      if (each.loads != none && stack_.at(each.loads).slot == stack_.at(end).slot) return false;
      ++index;
    }
    return true;
  }

  const problem& stack_;
  int element_bytes_;
  chain growing_;
  held held_[chain_buffers + 1];
};

inline std::vector<chain> find_chains(const problem& stack, int element_bytes) {
  std::vector<chain> chains;
  for (int first = 0; first < stack.count(); ++first) {
    const chain found = chain_finder(stack, element_bytes, first).longest();
    if (!found.links.empty()) first = chains.emplace_back(found).last();
  }
  return chains;
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
