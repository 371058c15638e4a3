// Choosing a plan takes the host longer than several launches do, so an operator remembers its recent ones.
#pragma once

#include <tileweld/dilated_conv/plan.cuh>

#include <array>
#include <mutex>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// For one device, and any number of threads.
class planner {
 public:
  plan choose(const call_shape& call, const device_facts& device) const {
    const key wanted = key_of(call);
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const entry& each : recent_) {
      if (each.of == wanted) return each.chosen;
    }
    return (recent_[added_++ % recent_.size()] = {wanted, choose_plan(call, device)}).chosen;
  }

 private:
  using key = std::array<index_t, 16>;

  struct entry {
    key of{};  // zeros are no call's
    plan chosen;
  };

  template <class... Flags>
  static index_t bits_of(Flags... flags) {
    index_t bits = 0;
    ((bits = 2 * bits + (flags ? 1 : 0)), ...);
    return bits;
  }

  static key key_of(const call_shape& call) {
    const auto form = [](const tensor_form& of) {
      return bits_of(of.rows, of.columns, of.time_major, of.regular, of.words);
    };
    const filter_layout& layout = call.layout;
    return {layout.inputs,        layout.outputs,
            layout.taps,          layout.element_bytes,
            layout.tile_channels, layout.parts,
            call.dilation,        call.left,
            call.batch,           call.length,
            call.joined.period,   call.joined.pitch,
            call.joined.length,   form(call.input),
            form(call.output),    bits_of(layout.is_fixed, call.is_simple, call.is_activated)};
  }

  mutable std::mutex mutex_;
  mutable std::array<entry, 32> recent_;
  mutable std::size_t added_ = 0;
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
