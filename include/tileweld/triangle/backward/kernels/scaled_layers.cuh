// The steps that the fused kernels for gradients of float share. Both multiply __half, which has tf32's bits at half
// the bytes and twice the speed, and which `wgmma` can transpose. Each operand is scaled by measured powers of two,
// along the axis that its product does not sum over:
//
//     the weights               by row
//     x and u                   by position
//     the layers' gradients     by position, in shared memory, for the gradients of x and u
//                               by channel, in registers, for those of the weights: by the largest so far
#pragma once

#include <tileweld/triangle/backward/kernels/float_piece.cuh>
#include <tileweld/triangle/backward/kernels/scaled_weights.cuh>
#include <tileweld/triangle/kernels/operand.cuh>
#include <tileweld/triangle/kernels/prefetch.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

// The layers, and the inputs that they read in the last stage: u and x.
inline constexpr int value_layer = 0;
inline constexpr int gate_layer = 1;

using half_piece = unsigned char[shared_piece<__half, true>::bytes];
using float_piece = unsigned char[shared_piece<float, true>::bytes];

struct scaled_tables {
  position_scales::table bounds[2];
  float units[2][fused_positions];  // of u and x; in the first stage, the mask and those of x
  alignas(tile::vector_bytes) decltype(scaled_weights<1>::exponents) exponents;
  arch::mbarrier has_weights;
  arch::mbarrier has_inputs;
  arch::mbarrier has_incoming;
};

/// `Storage` has the `weights`, the `inputs` and the `tables`, and says whether operands are `split` into two parts.
template <class Job, class Storage, bool IsLast>
class scaled_layers {
  using pair_piece = shared_piece<__half, false>;
  using plane_piece = shared_piece<__half, true>;
  static constexpr int parts = Storage::split ? 2 : 1;
  static constexpr int sums = fused_positions / 2;

 public:
  /// Otherwise x has the fixed scale that the forward pass gives it.
  static constexpr bool measures_inputs = IsLast || Storage::split;
  static constexpr int inputs = IsLast ? 2 : 1;
  /// A layer's gradient as the A operand of its weight's.
  using operand_parts = std::uint32_t[parts][fused_positions / fragment_depth][4];

  TILEWELD_DEVICE explicit scaled_layers(const Job& job) : job_(&job), shared_(*arch::dynamic_shared<Storage>()) {}

  TILEWELD_DEVICE static constexpr int input_of(int layer) { return IsLast ? layer : gate_layer; }
  TILEWELD_DEVICE pair_piece input(int which, int part = 0) const { return pair_piece(shared_.inputs[which][part]); }

  TILEWELD_DEVICE const Job& job() const { return *job_; }

  /// By whole warps. The job is read again from here on, where the compiler would hold all that it has read.
  TILEWELD_DEVICE void forget(const Job& job) { job_ = &job + fresh_zero(); }

  template <class Fetch>
  TILEWELD_DEVICE void start(const Fetch& fetch_first_piece) const {
    scaled_tables& tables = shared_.tables;
    if (threadIdx.x == 0) {
      tables.has_weights.init(1), tables.has_inputs.init(1), tables.has_incoming.init(1);
      arch::fence_barrier_init();
    }
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (threadIdx.x == 0) {
      tables.has_weights.arrive_expecting(sizeof *job_->weights);
      arch::bulk_load(arch::shared_address(tables.exponents), job_->weights->exponents, sizeof tables.exponents,
                      tables.has_weights);
      arch::bulk_load(arch::shared_address(shared_.weights), job_->weights->rows, sizeof shared_.weights,
                      tables.has_weights);
    }
    __syncwarp();
    fetch_first_piece();
    tables.has_weights.wait(0);
  }

  /// If there is such a piece, one thread of the second warpgroup's `warp` calls `body(its place)`. The first
  /// warpgroup meanwhile keeps the tensor cores busy.
  template <class Body>
  TILEWELD_DEVICE void by_one_thread(int warp, unsigned number, const Body& body) const {
    if (arch::warp_index() == warpgroup_size / warp_size + warp && number < job_->order.count && arch::elect_one())
      body(job_->order.locate(number));
    __syncwarp();
  }

  /// It is laid out as z in the last stage, and as a plane in the first.
  template <class T>
  TILEWELD_DEVICE void fetch_incoming(unsigned number, const shared_piece<T, !IsLast>& to) const {
    arch::mbarrier& full = shared_.tables.has_incoming;
    by_one_thread(0, number, [&](const piece_place& at) {
      full.arrive_expecting(to.bytes);
      to.fetch(job_->incoming_map, at, full);
    });
  }

  /// Calls to L2 what the first stage reads without TMA: this piece of d_z, which is laid out as `z`, and the next of
  /// the mask.
  template <class T>
  TILEWELD_DEVICE void prefetch(unsigned number, const shared_piece<T, false>& z) const {
    if constexpr (!IsLast) {
      by_one_thread(2, number, [&](const piece_place& at) { z.prefetch(job_->other_map, at); });
      if (arch::warp_index() == fused_threads / warp_size - 1 && number + gridDim.x < job_->order.count) {
        const piece_place at = job_->order.locate(number + gridDim.x);
        for (int column = at.column + arch::lane_index(); column < least(at.column + fused_positions, job_->length);
             column += warp_size)
          prefetch_element(job_->mask, at.entry, at.row, column);
      }
      __syncwarp();
    }
  }

  /// Normalises a position of t or z into that input. Returns its inverse spread.
  template <class Own>
  TILEWELD_DEVICE float take_input(int which, Own own) const {
    const float inverse_spread = is_raw(which) ? 1 : own.normalize(width_of(which), job_->epsilon);
    const float scale = measures_inputs ? tile::scale_to_exponent(own.amax(), top_exponent) : operand_scale;
    own.assign([&](int i) { return own[i] * scale; });
    own.write_piece(input(which));
    if constexpr (Storage::split) {
#pragma unroll
      for (auto& run : own.values) keep_remainders(run);
      own.write_piece(input(which, 1));
    }
    if (measures_inputs && Own::channel() == 0)
      shared_.tables.units[which][Own::position()] = tile::exact_inverse(scale);
    return inverse_spread;
  }

  TILEWELD_DEVICE void take_mask(float mask) const {
    if (position_floats::channel() == 0) shared_.tables.units[value_layer][position_floats::position()] = mask;
  }

  /// Gives both layers' gradients. If the incoming one `is_fetched`, it waits for that.
  TILEWELD_DEVICE void through_gate(piece_sums (&layers)[2], const shared_piece<float, !IsLast>& incoming,
                                    bool is_fetched, int parity) {
    arch::wgmma_fence(layers);
#pragma unroll
    for (int layer = gate_layer; layer >= value_layer; --layer) {
      bool adds = false;
      for_each_term<Storage>([&](int of_weight, int of_input) {
        project(layers[layer], shared_.weights[layer][of_weight], input(input_of(layer), of_input).anew(), adds);
        adds = true;
      });
    }
    arch::wgmma_commit();
    float units[2][2];
    float biases[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile::sum_row(arch::fresh_thread_index(), i % 2 * 2);
      units[i / 2][i % 2] = unit_of(i / 2, i % 2) * (measures_inputs ? 1 : 1 / operand_scale);
      biases[i / 2][i % 2] = row < width_of(IsLast ? gate_layer : value_layer) ? job_->biases[i / 2][row] : 0;
    }
    if (is_fetched) shared_.tables.has_incoming.wait(parity);
    arch::wgmma_wait<0>(layers);

    const std::uint32_t own = incoming.offset_of_sums();
    float d_biases[2][2] = {};
#pragma unroll
    for (int first = 0; first < sums; first += 2) {
      const int row = first / 2 % 2;
      float gradients[2];
      incoming.load_sums(gradients, own, first);
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
#pragma unroll
        for (int layer = 0; layer < 2; ++layer)
          layers[layer][i] = fmaf(layers[layer][i] * input_unit(layer, i), units[layer][row], biases[layer][row]);
        const float mask = IsLast ? 1 : of_position(shared_.tables.units[value_layer], i);
        differentiate_gate(mask == 0 ? 0 : mask * gradients[i % 2], layers[value_layer][i], layers[gate_layer][i]);
#pragma unroll
        for (int layer = 0; layer < 2; ++layer) d_biases[layer][row] += layers[layer][i];
      }
    }
    gradients_.add_to_biases(d_biases);
  }

  /// A barrier lies between this and `share_gradient`.
  TILEWELD_DEVICE void offer_bounds(const piece_sums (&d_layers)[2]) const {
    const float units[2][2] = {{unit_of(0, 0), unit_of(0, 1)}, {unit_of(1, 0), unit_of(1, 1)}};
#pragma unroll
    for (int which = gate_layer; which > gate_layer - inputs; --which) {
      position_scales::offer(shared_.tables.bounds[which], [&](int i) {
        float bound = -0.0F;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (input_of(j / 2) == which) bound = fmaf(fabsf(d_layers[j / 2][i + j % 2 * 2]), units[j / 2][j % 2], bound);
        }
        return bound;
      });
    }
  }

  /// Scales a layer's gradient by position, into shared memory, in the terms of the scaled weights.
  TILEWELD_DEVICE void share_gradient(int layer, const piece_sums& d_layer, const half_piece (&to)[parts]) const {
    const float units[] = {unit_of(layer, 0), unit_of(layer, 1)};
    const position_scales scales(shared_.tables.bounds[input_of(layer)]);
    const plane_piece pieces = plane_piece(to[0]).anew();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int first = quarter * sums / 4;
      const float2 factors[] = {scales.of_sums(first), scales.of_sums(first + 4)};
      float scaled[sums / 4];
#pragma unroll
      for (int i = 0; i < sums / 4; ++i)
        scaled[i] = d_layer[first + i] * units[i / 2 % 2] * (i % 2 == 0 ? factors[i / 4].x : factors[i / 4].y);
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        pieces.after(part).store_by_channel(quarter, scaled);
        keep_remainders(scaled);
      }
    }
  }

  /// Scales it by channel, in the terms of its scaled input.
  TILEWELD_DEVICE void hold_gradient(int layer, piece_sums& d_layer, operand_parts& to) {
#pragma unroll
    for (int i = 0; i < sums; ++i) d_layer[i] *= input_unit(layer, i);
    row_scales_[layer].fit(d_layer, gradients_.weights[layer]);
#pragma unroll
    for (int i = 0; i < sums / 2; ++i) {
      const tile::halves both = tile::split_pair(d_layer[2 * i], d_layer[2 * i + 1]);
      to[0][i / 4][i % 4] = both.high;
      if constexpr (Storage::split) to[1][i / 4][i % 4] = both.low;
    }
  }

  /// Starts adding a held gradient's share to that of its weight.
  TILEWELD_DEVICE void start_weight(int layer, operand_parts& held) {
    arch::wgmma_fence(gradients_.weights[layer], held);
    for_each_term<Storage>([&](int of_gradient, int of_input) {
      const pair_piece piece = input(input_of(layer), of_input).anew();
#pragma unroll
      for (int k = 0; k < fused_positions / fragment_depth; ++k) {
        arch::wgmma<__half, pair_piece::over_positions>(gradients_.weights[layer], held[of_gradient][k],
                                                        piece.from_position(k * fragment_depth));
      }
    });
    arch::wgmma_commit();
  }

  template <class Held>
  TILEWELD_DEVICE void wait_for_weights(Held& held) {
    arch::wgmma_wait<0>(gradients_.weights, held);
  }

  /// Moves the weights' gradients to the block's sums in memory, or `Adds` them to those.
  template <bool Adds = false>
  TILEWELD_DEVICE void give_weights() {
    constexpr float unit = measures_inputs ? 1 : 1 / operand_scale;
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) {
      row_scales& scales = row_scales_[layer];
      gradients_.template give_weight<Adds>(*job_, layer, {unit * scales.unit_of(0), unit * scales.unit_of(1)});
      scales = {};
    }
  }

  template <bool Adds = false>
  TILEWELD_DEVICE void give_biases() {
    gradients_.template give_biases<Adds>(*job_);
  }

  /// Starts the product of a shared gradient with its weight. In the first stage, the value's joins the gate's.
  TILEWELD_DEVICE void start_back(int layer, piece_sums& d_input, const half_piece (&d_layer)[parts]) const {
    bool adds = input_of(layer) != layer;
    for_each_term<Storage>([&](int of_weight, int of_gradient) {
      project_back(d_input, shared_.weights[layer][of_weight], plane_piece(d_layer[of_gradient]).anew(), adds);
      adds = true;
    });
  }

  /// Takes a position of those products, times `scale`, back through its norm.
  template <class Own>
  TILEWELD_DEVICE Own through_norm(int which, Own own, float inverse_spread, float scale = 1) const {
    const float unit = position_scales(shared_.tables.bounds[which]).unit_of(Own::position()) / scale;
    if (is_raw(which)) {
      own.assign([&](int i) { return own[i] * unit; });
      return own;
    }
    Own normalized = Own::of_piece(input(which));
    if constexpr (Storage::split) {
      Own low = Own::of_piece(input(which, 1));
      normalized.assign([&](int i) { return normalized[i] + low[i]; });
    }
    own.through_norm(normalized, width_of(which), inverse_spread * unit,
                     measures_inputs ? shared_.tables.units[which][Own::position()] : 1 / operand_scale);
    return own;
  }

  /// Adds the stage's share to d_z, from the piece where all warps have just stored the gradient of x.
  template <class Piece>
  TILEWELD_DEVICE void add_to_d_z(const piece_place& at, const Piece& d_x, float inverse_spread,
                                  float scale = 1) const {
    position_floats d_z = job_->template addend<IsLast>(at);
    __syncthreads();
    if (job_->d_z.data() == nullptr) return;
    position_floats share = through_norm(gate_layer, position_floats::of_piece(d_x), inverse_spread, scale);
    d_z.assign([&](int i) { return d_z[i] + share[i]; });
    d_z.write_pairs(job_->d_z, at);
  }

 private:
  TILEWELD_DEVICE bool is_raw(int which) const { return IsLast && which == gate_layer && job_->is_raw; }
  TILEWELD_DEVICE int width_of(int which) const {
    return which == gate_layer ? job_->width.channels : job_->width.hidden;
  }

  /// Of one of a thread's two rows of a weight.
  TILEWELD_DEVICE float unit_of(int layer, int row) const {
    const int at = tile::sum_row(arch::fresh_thread_index(), 2 * row);
    return cell_amax::of_exponent(shared_.tables.exponents[layer][at]).magnitude();
  }

  /// Of a thread's i-th sum.
  TILEWELD_DEVICE static float of_position(const float* table, int i) {
    const float2 both = *reinterpret_cast<const float2*>(table + tile::sum_column(arch::lane_index(), i / 2 * 2));
    return i % 2 == 0 ? both.x : both.y;
  }

  TILEWELD_DEVICE float input_unit(int layer, int i) const {
    return measures_inputs ? of_position(shared_.tables.units[input_of(layer)], i) : 1;
  }

  const Job* job_;
  Storage& shared_;
  layer_gradients gradients_;
  row_scales row_scales_[2];
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
