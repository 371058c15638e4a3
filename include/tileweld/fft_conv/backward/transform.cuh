// Takes rows through a `pass`, by whichever kernels suit their length and type.
#pragma once

#include <tileweld/fft_conv/backward/kernels/pass.cuh>
#include <tileweld/fft_conv/backward/plan.cuh>
#include <tileweld/fft_conv/launchers/fused.cuh>
#include <tileweld/fft_conv/launchers/plain_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

template <class T>
class row_transform {
 public:
  status load(const transform_shape& shape, const device_facts& device) {
    is_long_ = shape.is_long();
    if (is_long_) return long_.load(shape, device);
    TILEWELD_TRY(block_.load(shape, device));
    const int points = rows_per_block(shape) * shape.points();
    if (shared_bytes_for(points) + points * static_cast<int>(sizeof(complex)) > device.shared_bytes) return {};
    TILEWELD_TRY(holding_.load(shape, device, sizeof(complex)));
    can_hold_ = pays_to_hold(holding_.resident_rows(), block_.resident_rows());
    return {};
  }

  /// Whether it takes `exchange::hold`.
  bool can_hold() const { return can_hold_; }

  /// For a `pass` over `rows`, of which each `filter_rows` share a filter.
  int summed_rows(index_t rows, index_t filter_rows, bool holds) const {
    return is_long_ ? 1 : choose_summed_rows(rows, filter_rows, block_for(holds).resident_rows(), holds);
  }

  std::size_t workspace_bytes(index_t rows) const {
    return is_long_ ? greatest(long_.workspace_bytes(rows), long_.workspace_bytes(rows, {true, false})) : 0;
  }

  status run(const call<T>& x, const pass<T>& work, void* workspace, cudaStream_t stream) const {
    return is_long_ ? long_.run(x, work, workspace, stream, {work.splits(), work.merges()})
                    : block_for(work.refills()).run(x, work, workspace, stream);
  }

 private:
  const block_launcher<T, pass<T>, true>& block_for(bool holds) const { return holds ? holding_ : block_; }

  block_launcher<T, pass<T>, true> block_;
  block_launcher<T, pass<T>, true> holding_;  // the same kernel, with more shared memory
  long_launcher<T, pass<T>> long_;
  bool is_long_ = false;
  bool can_hold_ = false;
};

/// A template, so that its kernels are compiled only where it is used.
template <class Real>
class plain_row_transform {
 public:
  status load(const transform_shape& shape, const device_facts& device) {
    TILEWELD_TRY(transform_.load(shape.list(), max_rows, false, device));
    return load_kernels(device, ends_, exchange_);
  }

  static bool can_hold() { return false; }
  static int summed_rows(index_t /*rows*/, index_t /*filter_rows*/, bool /*holds*/) { return 1; }

  std::size_t workspace_bytes(index_t rows) const {
    arena workspace;
    transform_.carve(workspace, rows);
    return workspace.bytes();
  }

  status run(const call<Real>& x, const pass<Real>& work, void* memory, cudaStream_t stream) const {
    arena workspace(memory);
    const auto scratch = transform_.carve(workspace, x.rows());
    const transform_form form = transform_.form();
    for (index_t first = 0, rows = 0; first < x.rows(); first += rows) {
      rows = transform_.batch(x.rows() - first);
      const auto move = [&](plain_step way, const launched_call<Real>& tensors) {
        return ends_.for_each(rows * form.points, stream, way, tensors, {nullptr, work.late_skips, 0, {}}, scratch.rows,
                              first, rows, form);
      };
      if (work.splits()) {
        TILEWELD_TRY(move(plain_step::load, launched(x)));
        TILEWELD_TRY(transform_.run(scratch, rows, direction::forward, stream));
      }
      TILEWELD_TRY(
          exchange_.for_each(rows * form.points, stream, launched(x), work, scratch.rows, first, rows, form.points));
      if (!work.has_output) continue;
      TILEWELD_TRY(transform_.run(scratch, rows, inverse, stream));
      TILEWELD_TRY(move(plain_step::store, launched(x)));
      if (work.second.row_count > 0) TILEWELD_TRY(move(plain_step::store, work.second));
    }
    return {};
  }

 private:
  plain_transform<Real> transform_;
  kernel<decltype(&plain_step_kernel<Real>)> ends_{plain_step_kernel<Real>};
  kernel<decltype(&plain_exchange_kernel<Real>)> exchange_{plain_exchange_kernel<Real>};
};

template <class T>
using transform_of = std::conditional_t<std::is_same_v<T, double>, plain_row_transform<T>, row_transform<T>>;

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
