// The kernel for networks that outgrow a cluster, at batches that leave a GEMM's tiles empty. Any card.
//
// Each block of a cooperative grid keeps some outputs of one layer in its shared memory for the whole solve. Samples
// pass from layer to layer through L2 as mail (tile/mail.cuh), 16 at a time, so all layers work at once on different
// rounds:
//
//     layer 0     round 0   round 1   round 2   round 3 | round 0 of the next evaluation ...
//     layer 1               round 0   round 1   round 2   round 3
//     the last                        round 0   round 1   round 2   round 3
//
// A layer's inputs for one evaluation are complete only after all blocks have read theirs for the one before. So a
// block may then clear its older mail. A fence after each evaluation orders that before the slot's next use, three
// later.
#pragma once

#include <tileweld/ode/kernels/solve.cuh>
#include <tileweld/tile/chunk_product.cuh>
#include <tileweld/tile/mail.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

struct spread_params {
  const void* dense[max_layers];
  const float* biases;
  layer_blocks division;
  std::uint32_t* mail;  // [layer][slot][group][chunk][sample][16 words]
  int cached_bytes;     // that a block has for weights
};

/// Operands are bf16 or tf32, and so need no scales.
template <class Arithmetic>
class spread_block {
  using T = typename Arithmetic::element;
  using operand = std::conditional_t<std::is_same_v<T, __nv_bfloat16>, T, float>;
  static constexpr int groups = spread_samples / tile::group_samples;
  static constexpr int chunk_depth = tile::chunk_bytes / sizeof(operand);
  static constexpr int held_chunks = 8;
  using inputs = tile::mail<held_chunks, 4>;
  using sums_type = float[spread_tiles][groups][4];

 public:
  TILEWELD_DEVICE spread_block(const solve_params& p, const spread_params& spread) : p_(p), spread_(spread) {
    while (static_cast<int>(blockIdx.x) >= spread.division.first[layer_ + 1]) ++layer_;
    first_tile_ = (static_cast<int>(blockIdx.x) - spread.division.first[layer_]) * spread.division.tiles[layer_];
    tiles_ = least(spread.division.tiles[layer_], width_of(layer_ + 1) / tile_outputs - first_tile_);
    const int share = ceil_div(chunks_of(layer_), block_warps);
    first_chunk_ = warp_ * share;
    chunks_ = clamped(chunks_of(layer_) - first_chunk_, 0, share);
    cached_chunks_ = spread.cached_bytes / (block_warps * tiles_ * 2 * warp_size * static_cast<int>(sizeof(uint4)));
    own_mail_ = mail_of(layer_);
    next_mail_ = mail_of(next_layer());
  }

  TILEWELD_DEVICE void run() {
    post_initial_state();
#pragma unroll 4
    for (int i = 0; i < least(chunks_, cached_chunks_) * tiles_; ++i) {
      uint4 fragments[2];
      fetch_weights(fragments, i % tiles_, i / tiles_);
      cached(i % tiles_, i / tiles_)[0] = fragments[0];
      cached(i % tiles_, i / tiles_)[warp_size] = fragments[1];
    }
#pragma unroll
    for (inputs& each : coming_) each.forget();

    const int evaluations = p_.grid.steps * p_.method.stages();
#pragma unroll 1
    for (int evaluation = 0; evaluation < evaluations; ++evaluation) {
      const int step = evaluation / p_.method.stages();
      const moment now{evaluation, evaluation % p_.method.stages(), evaluation + 1 == evaluations,
                       p_.listed != nullptr ? p_.listed[step] : listed_step{p_.grid[step], -1}};
#pragma unroll 1
      for (int round = 0; round < rounds(); ++round) {
#pragma unroll 1
        for (int tile = 0; tile < tiles_; tile += spread_tiles) take_pass(now, round, tile);
      }
      __threadfence();
    }
  }

 private:
  struct moment {
    int evaluation;
    int stage;
    bool is_last;
    listed_step step;
  };

  /// After the products, a thread has two neighbouring features of two neighbouring samples: value 2 f + s.
  struct place {
    int sample;
    int feature;
  };

  TILEWELD_DEVICE int batch() const { return static_cast<int>(p_.x.extent(0)); }
  TILEWELD_DEVICE int rounds() const { return ceil_div(batch(), spread_samples); }
  TILEWELD_DEVICE int width_of(int layer) const { return p_.network.blocks[layer] * unit_width; }
  TILEWELD_DEVICE int chunks_of(int layer) const { return width_of(layer) / chunk_depth; }
  TILEWELD_DEVICE int next_layer() const { return layer_ + 1 == p_.network.layers ? 0 : layer_ + 1; }

  TILEWELD_DEVICE std::uint32_t* mail_of(int layer) const {
    index_t chunks = 0;
    for (int before = 0; before < layer; ++before) chunks += chunks_of(before);
    return spread_.mail + chunks * spread_slots * rounds() * groups * inputs::pitch;
  }

  /// From the start of a layer's mail.
  TILEWELD_DEVICE int offset_of(int layer, unsigned evaluation, int group, int chunk) const {
    return ((static_cast<int>(evaluation % spread_slots) * rounds() * groups + group) * chunks_of(layer) + chunk) *
           inputs::pitch;
  }

  /// Calls `body(address, word)` for each word of one sample's pair of features.
  template <class Body>
  TILEWELD_DEVICE void for_each_word(std::uint32_t* mail, int layer, int evaluation, place at, float2 pair,
                                     const Body& body) const {
    constexpr int sample_words = tile::chunk_bytes / 4;
    const auto sample = static_cast<unsigned>(at.sample);
    const auto feature = static_cast<unsigned>(at.feature);
    std::uint32_t* to = mail + offset_of(layer, evaluation, sample / tile::group_samples, feature / chunk_depth) +
                        sample % tile::group_samples * sample_words +
                        feature % chunk_depth * sample_words / chunk_depth;
    if constexpr (is_16_bit<operand>) {
      body(to, arch::pack<operand>(pair.x, pair.y));
    } else {
      body(to, __float_as_uint(pair.x));
      body(to + 1, __float_as_uint(pair.y));
    }
  }

  TILEWELD_DEVICE float initial(int sample, int feature) const {
    return sample < batch() && feature < p_.x.extent(1) ? p_.x(sample, feature) : 0;
  }

  TILEWELD_DEVICE void post_initial_state() const {
    const int pairs = width_of(0) / 2;
    for_each_index(index_t{rounds()} * spread_samples * pairs, [&](index_t i) {
      const place at{static_cast<int>(i) / pairs, static_cast<int>(i) % pairs * 2};
      for_each_word(spread_.mail, 0, 0, at, {initial(at.sample, at.feature), initial(at.sample, at.feature + 1)},
                    [](std::uint32_t* to, std::uint32_t word) { tile::post(to, word); });
    });
  }

  /// A lane's rows g and g + 8 are the neighbouring outputs 2g and 2g + 1.
  TILEWELD_DEVICE void fetch_weights(uint4 (&to)[2], int tile, int chunk) const {
    constexpr int length = tile::vector_length<operand>;
    const int lane = arch::lane_index();
    const T* from = static_cast<const T*>(spread_.dense[layer_]) +
                    index_t{(first_tile_ + tile) * tile_outputs + lane / 4 * 2} * width_of(layer_) +
                    (first_chunk_ + chunk) * chunk_depth + lane % 4 * length;
    std::uint32_t rows[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row, from += width_of(layer_)) {
      if constexpr (is_16_bit<operand>) {
        const uint4 words = *reinterpret_cast<const uint4*>(from);
        memcpy(rows[row], &words, sizeof words);
      } else {
        float values[length];
        tile::load_vector(values, from);
#pragma unroll
        for (int i = 0; i < length; ++i)
          rows[row][i] = Arithmetic::split ? __float_as_uint(values[i]) : arch::pack_tf32<false>(values[i]);
      }
    }
    to[0] = {rows[0][0], rows[1][0], rows[0][1], rows[1][1]};
    to[1] = {rows[0][2], rows[1][2], rows[0][3], rows[1][3]};
  }

  /// Each lane caches what only it reads, after the sums.
  TILEWELD_DEVICE uint4* cached(int tile, int chunk) const {
    constexpr int first = spread_sum_bytes / sizeof(uint4);
    return arch::dynamic_shared<uint4>() + first + ((warp_ * cached_chunks_ + chunk) * tiles_ + tile) * 2 * warp_size +
           arch::lane_index();
  }

  TILEWELD_DEVICE const std::uint32_t* source(int evaluation, int round, int group, int chunk) const {
    return own_mail_ + offset_of(layer_, evaluation, round * groups + group, first_chunk_ + chunk);
  }

  /// The warps share the depth.
  TILEWELD_DEVICE void multiply(sums_type& sums, int evaluation, int round, int first_tile) {
#pragma unroll 1
    for (int first = 0; first < chunks_; first += held_chunks) {
#pragma unroll
      for (int group = 0; group < groups && first > 0; ++group)
        coming_[group].request(source(evaluation, round, group, first), chunks_ - first);
#pragma unroll
      for (int group = 0; group < groups; ++group)
        coming_[group].await(source(evaluation, round, group, first), chunks_ - first);
#pragma unroll
      for (int k = 0; k < held_chunks && first + k < chunks_; ++k) {
#pragma unroll
        for (int tile = 0; tile < spread_tiles && first_tile + tile < tiles_; ++tile) {
          uint4 weights[2];
          if (first + k < cached_chunks_) {
            weights[0] = cached(first_tile + tile, first + k)[0];
            weights[1] = cached(first_tile + tile, first + k)[warp_size];
          } else {
            fetch_weights(weights, first_tile + tile, first + k);
          }
#pragma unroll
          for (int group = 0; group < groups; ++group) {
            const auto& words = coming_[group].words[k];
            tile::multiply_chunk<operand, Arithmetic::split>(sums[tile][group], weights,
                                                             {words[0], words[1], words[2], words[3]});
          }
        }
      }
    }
  }

  TILEWELD_DEVICE void take_pass(const moment& now, int round, int first_tile) {
    const int tile = first_tile + warp_ / groups;
    const place at{(round * groups + warp_ % groups) * tile::group_samples + arch::lane_index() % 4 * 2,
                   (first_tile_ + least(tile, tiles_ - 1)) * tile_outputs + arch::lane_index() / 4 * 2};
    float values[4];
    float x[4];
    fetch_terms(values, x, now, at);

    sums_type sums = {};
    multiply(sums, now.evaluation, round, first_tile);
    // A next pass over the same samples finds its inputs in place, if they were all held.
    if (const bool moves_on = first_tile + spread_tiles >= tiles_; moves_on || chunks_ > held_chunks) {
      const bool wraps = moves_on && round + 1 == rounds();
#pragma unroll
      for (int group = 0; group < groups; ++group)
        coming_[group].request(
            source(now.evaluation + (wraps ? 1 : 0), wraps ? 0 : round + (moves_on ? 1 : 0), group, 0), chunks_);
    }

    float4* shared = arch::dynamic_shared<float4>() + arch::lane_index();
#pragma unroll
    for (int i = 0; i < block_warps && first_tile + i / groups < tiles_; ++i) {
      const float (&sum)[4] = sums[i / groups][i % groups];
      shared[(i * block_warps + warp_) * warp_size] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
    if (tile < tiles_) {
#pragma unroll
      for (int i = 0; i < block_warps; ++i) {
        const float4 term = shared[(warp_ * block_warps + i) * warp_size];
        values[0] += term.x, values[1] += term.y, values[2] += term.z, values[3] += term.w;
      }
      if (next_layer() == 0) {
        update(values, x, now, at);
      } else {
        tile::activate_each<tile::accuracy::full>(p_.network.function.kind, values);
      }
      if (next_layer() != 0 || !now.is_last) hand_on(values, now.evaluation + (next_layer() == 0 ? 1 : 0), at);
    }
    __syncthreads();
  }

  /// The state, and after it the slopes, as [stage][value][thread's place].
  TILEWELD_DEVICE ode_slopes kept(place at) const {
    const int pairs = width_of(layer_ + 1) / 2;
    return {p_.slopes + at.sample / 2 * pairs + at.feature / 2, rounds() * spread_samples / 2 * pairs};
  }

  /// All that the layer adds to its sums and, in the last layer, the state.
  TILEWELD_DEVICE void fetch_terms(float (&terms)[4], float (&x)[4], const moment& now, place at) const {
    first_layer_terms<float> first = p_.terms;
    first.row += index_t{now.evaluation} * first.row_pitch;
    const float2 biases =
        layer_ == 0 ? first_biases(first, integrator_access::time_of(p_.method, now.stage, now.step.span), at.feature)
                    : load_pair(spread_.biases + p_.network.first_bias[layer_] + at.feature);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[i] = i < 2 ? biases.x : biases.y;
      if (layer_ == 0 && first.sample_rows != nullptr)
        terms[i] +=
            first.sample_rows[index_t{least(at.sample + i % 2, batch() - 1)} * first.pitch + at.feature + i / 2];
      x[i] = next_layer() != 0 || p_.wanted == goal::field ? 0
             : now.evaluation == 0                         ? initial(at.sample + i % 2, at.feature + i / 2)
                                                           : kept(at).data[i * kept(at).stride];
    }
  }

  /// Turns a velocity into the next stage's point.
  TILEWELD_DEVICE void update(float (&values)[4], float (&x)[4], const moment& now, place at) const {
    const ode_slopes state = kept(at);
    float point[4];
    integrator_access::finish_stage(p_.method, now.stage, values, now.step.span.length, x, point,
                                    ode_slopes{state.data + 4 * state.stride, state.stride});
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = point[i];
      state.data[i * state.stride] = x[i];
      const int sample = at.sample + i % 2;
      const int feature = at.feature + i / 2;
      if (sample >= batch() || feature >= p_.y.extent(1) || now.stage + 1 < p_.method.stages()) continue;
      if (now.step.slot >= 0) p_.trajectory(now.step.slot, sample, feature) = x[i];
      if (now.is_last) p_.y(sample, feature) = clamped(x[i], p_.clamp_low, p_.clamp_high);
    }
  }

  TILEWELD_DEVICE void hand_on(const float (&values)[4], int evaluation, place at) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool clears = i >= 2;
      for_each_word(next_mail_, next_layer(), clears ? evaluation + spread_slots - 1 : evaluation,
                    {at.sample + i % 2, at.feature}, {values[i % 2], values[i % 2 + 2]},
                    [&](std::uint32_t* to, std::uint32_t word) {
                      clears ? arch::store_relaxed(to, tile::no_mail) : tile::post(to, word);
                    });
    }
  }

  const solve_params& p_;
  const spread_params& spread_;
  int warp_ = arch::warp_index();
  int layer_ = 0;
  int first_tile_;
  int tiles_;
  int first_chunk_;  // of this warp
  int chunks_;
  int cached_chunks_;
  std::uint32_t* own_mail_;
  std::uint32_t* next_mail_;
  inputs coming_[groups];
};

template <class Arithmetic>
__global__ void __launch_bounds__(block_threads, 1)
    spread_kernel(const __grid_constant__ solve_params p, const __grid_constant__ spread_params spread) {
  if constexpr (arch::has_sm80) spread_block<Arithmetic>(p, spread).run();
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
