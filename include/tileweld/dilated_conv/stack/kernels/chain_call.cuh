// What the host tells the kernel of chain.cuh.
#pragma once

#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/stack/chains.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// A head's link has one tap, with a column for each of the head's taps and outputs. The sum over those taps follows.
struct chain_head {
  int taps = 0;  // 0 without a head
  int dilation = 0;
  int left = 0;
  activation after;
};

/// Tensors are channels last, with dense steps, but for a head's output.
template <class T>
struct chain_call {
  struct link {
    const unsigned char* weights;
    int bytes;
    const float* constants[6];  // the input's `packed_norm`, and then `packed_filter::finish`
    activation before;
    int taps;
    int dilation;
    int left;
    float scale;
    link_buffers buffers;
    const T* loads;
    index_t sample_stride;
    bool frees_next_input_early;
  };

  link links[max_chain_links];
  int link_count;
  int channels;
  int chunks;
  chain_head head;
  view<T, 3> to;
  sample_lengths lengths;
  int left;
  int spoilt_rows;  // of a tile, at both ends
  chain_tiling tiling;
};

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
