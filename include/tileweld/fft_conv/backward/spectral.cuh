// Both passes of a long filter, for one prepared length.
//
// `backward` takes some filters' channels at a time through three transforms:
//
//     w     --> spectrum W, kept  --times H-->           d_post_gate
//     d_v   --> spectrum D        --times H reversed-->  d_value and d_pre_gate;  kept = D times W reversed
//     the kept spectra of a filter, added up         --> d_filter, whose present tap's is also d_skip
//
// The first falls away where `forward` has saved W and v. The second then also multiplies v by d_y, for d_post_gate.
// Where a block has room for two spectra, W is not saved: the second finds w in its gates, and transforms it last.
#pragma once

#include <tileweld/fft_conv/backward/problem.cuh>
#include <tileweld/fft_conv/backward/transform.cuh>
#include <tileweld/tile/run_column.cuh>
#include <tileweld/training/calls.cuh>
#include <tileweld/training/plan.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// Either may be absent.
template <class T>
struct saved_rows {
  basic_complex<sum_t<T>>* spectra = nullptr;  // [channels, batch, points]
  view<T, 3> ungated = {};                     // v, with a post gate
};

template <class T>
class spectral_filter {
  using real = sum_t<T>;
  using point = basic_complex<real>;

 public:
  spectral_filter(const sizes& size, int length, const device_facts& device)
      : size_(size), length_(length), shape_(choose_shape(length, fitting_block_points(device.shared_bytes))) {}

  int length() const { return length_; }
  int points() const { return shape_.points(); }
  bool can_hold(index_t length) const { return rows_.can_hold() && length % tile::vector_length<T> == 0; }

  status load(const device_facts& device) {
    TILEWELD_TRY(rows_.load(shape_, device));
    TILEWELD_TRY(taps_.load(shape_, device));
    return sum_.load(device);
  }

  void carve(arena& places) {
    spectra_ = places.take<point>(size_.groups * points());
    staged_ = training::take_matrix<real>(places, clamped<index_t>(staged_points / length_, 1, size_.groups), length_);
    pack_workspace_ = places.take<char>(static_cast<index_t>(taps_.workspace_bytes(size_.groups)));
  }

  status pack(const any_view<2>& filter, const training::transfer_kernel& transfer, cudaStream_t stream) const {
    const used_taps used(size_, length_);
    TILEWELD_TRY(pack_side(filter.slice(1, size_.lead, used.past + 1), 0, transfer, stream));
    return used.future == 0 ? status()
                            : pack_side(filter.slice(1, size_.lead - 1, used.future, -1), 1, transfer, stream);
  }

  std::size_t workspace_bytes(index_t batch) const {
    return training::bytes_of([&](arena& memory) { carve_scratch(memory, batch); });
  }

  status forward(const call<T>& x, const real* skip, const saved_rows<T>& saved, void* workspace,
                 cudaStream_t stream) const {
    pass<T> work = filtering(0, skip, saved.spectra, x.y.extent(0));
    work.what = saved.spectra == nullptr ? exchange::none : exchange::store;
    work.has_output = true;
    if (saved.ungated.present()) {
      work.second = launched<T>({x.value, x.pre_gate, {}, {}, saved.ungated, x.lengths});
      work.both[0] = {x.post_gate.data, x.y};
      work.both[1] = {{}, saved.ungated};
      work.stores_both = are_even(x, {x.post_gate, {x.y, {}}, {saved.ungated, {}}});
    }
    return rows_.run(x, work, workspace, stream);
  }

  /// Whether `backward` can make d_post_gate from a saved v as it loads d_y.
  static bool multiplies_on_the_way(const gradient_call<T>& back) {
    const bool transforms = back.d_value.present() || back.d_pre_gate.present() || back.d_weights.filter.present();
    return transforms && back.d_post_gate.present() &&
           are_even(back.forward, {{back.d_y, {}}, back.forward.post_gate, {back.ungated, {}}, {back.d_post_gate, {}}});
  }

  status backward(const gradient_call<T>& back, const real* skip, const point* saved, void* workspace,
                  const training::transfer_kernel& transfer, cudaStream_t stream) const {
    const index_t batch = back.d_y.extent(0);
    const index_t filter_rows = batch * group_channels();
    arena memory(workspace);
    const scratch room = carve_scratch(memory, batch);
    const any_mutable_view<2>& d_filter = back.d_weights.filter;
    const index_t at_once = d_filter.present() ? room.taps.extent(0) : size_.groups;
    for (index_t first = 0; first < size_.groups; first += at_once) {
      const index_t count = least(at_once, size_.groups - first);
      const index_t channel = first * group_channels();
      const gradient_call<T> part = back.on_channels(channel, count * group_channels());
      pass<T> work = filtering(first, skip == nullptr ? nullptr : skip + channel, room.kept, batch);
      work.partners = saved == nullptr ? room.kept : saved + channel * batch * points();
      const bool holds = saved == nullptr && holds_for(part);
      if (saved == nullptr && !holds) TILEWELD_TRY(through_w(part, work, room, stream));
      if (d_filter.present()) work.summed_rows = rows_.summed_rows(count * filter_rows, filter_rows, holds);
      TILEWELD_TRY(through_d_v(part, work, holds, room, stream));
      if (d_filter.present())
        TILEWELD_TRY(to_d_filter(part, d_filter.slice(0, first, count), work.summed_rows, room, transfer, stream));
    }
    return {};
  }

 private:
  static constexpr index_t staged_points = 1 << 23;
  static constexpr index_t kept_points = 1 << 26;  // unless one filter's rows have more

  struct scratch {
    void* transforms;
    point* kept;
    view<real, 2> taps;
  };

  index_t group_channels() const { return size_.channels / size_.groups; }

  scratch carve_scratch(arena& memory, index_t batch) const {
    const index_t filter_points = batch * group_channels() * points();
    const index_t most = clamped<index_t>(kept_points / filter_points, 1, size_.groups);
    const index_t filters = ceil_div(size_.groups, ceil_div(size_.groups, most));
    const std::size_t bytes = greatest(rows_.workspace_bytes(batch * size_.channels), taps_.workspace_bytes(filters));
    return {memory.take<char>(static_cast<index_t>(bytes)), memory.take<point>(filters * filter_points),
            training::take_matrix<real>(memory, filters, length_)};
  }

  pass<T> filtering(index_t first_group, const real* skip, point* kept, index_t batch) const {
    pass<T> work;
    work.kept = kept;
    work.kept_pitch = points();
    work.batch = static_cast<int>(batch);
    work.spectra = {spectra_ + first_group * points(), nullptr, static_cast<unsigned>(points()),
                    divisor(static_cast<int>(group_channels()))};
    work.late_skips = skip;
    return work;
  }

  /// A pass over rows of taps, with one kept spectrum for each.
  pass<real> on_taps(exchange what, point* kept, index_t pitch) const {
    pass<real> work;
    work.what = what;
    work.scale = real{1} / static_cast<real>(points());
    work.kept = kept;
    work.kept_pitch = pitch;
    work.has_output = !work.splits();
    return work;
  }

  /// The taps of the past from the present one on, or those of the future from position 1 on.
  status pack_side(const any_view<2>& taps, int start, const training::transfer_kernel& transfer,
                   cudaStream_t stream) const {
    const bool is_ready = start == 0 && taps.type() == element_type_of<real>;
    const index_t at_once = is_ready ? size_.groups : staged_.extent(0);
    for (index_t first = 0; first < size_.groups; first += at_once) {
      const any_view<2> some = taps.slice(0, first, least(at_once, size_.groups - first));
      call<real> x;
      if (is_ready) {
        x.value.data = {static_cast<const real*>(some.data()),
                        {1, some.extent(0), some.extent(1)},
                        {0, some.stride(0), some.stride(1)}};
      } else {
        const view<real, 2> rows = staged_.slice(0, 0, some.extent(0)).slice(1, 0, start + some.extent(1));
        training::transfers stage(transfer, stream);
        stage.copy(rows.slice(1, 0, start), any_view<2>());
        stage.copy(rows.slice(1, start, some.extent(1)), some);
        TILEWELD_TRY(stage.launch());
        x.value.data = rows.broadcast(0);
      }
      const exchange what = start == 0 ? exchange::store : exchange::add_reversed;
      TILEWELD_TRY(taps_.run(gradient_call<real>::shaped(x), on_taps(what, spectra_ + first * points(), points()),
                             pack_workspace_, stream));
    }
    return {};
  }

  static bool are_even(const call<T>& x, std::initializer_list<operand<T>> tensors) {
    const auto is_even = [](const operand<T>& each) {
      return each.filter.taps == nullptr && tile::has_whole_runs<tile::vector_length<T>>(each.data);
    };
    return !std::is_same_v<T, double> && !x.lengths.present() && std::all_of(tensors.begin(), tensors.end(), is_even);
  }

  static bool has_even_outputs(const gradient_call<T>& back) {
    const call<T>& x = back.forward;
    return are_even(x, {x.value, x.pre_gate, {back.d_value, {}}, {back.d_pre_gate, {}}});
  }

  static bool recomputes_v(const gradient_call<T>& back) {
    return back.d_post_gate.present() && !back.ungated.present();
  }

  /// Whether the transform of d_v can make W too.
  bool holds_for(const gradient_call<T>& back) const {
    return rows_.can_hold() && back.d_weights.filter.present() && !recomputes_v(back) &&
           (back.d_value.present() || back.d_pre_gate.present()) && has_even_outputs(back);
  }

  status through_w(const gradient_call<T>& part, pass<T> work, const scratch& room, cudaStream_t stream) const {
    work.what = part.d_weights.filter.present() ? exchange::store : exchange::none;
    work.has_output = recomputes_v(part);
    return run_if_needed(part.of_w(), work, room, stream);
  }

  status through_d_v(const gradient_call<T>& part, pass<T> work, bool holds, const scratch& room,
                     cudaStream_t stream) const {
    work.what = holds ? exchange::hold : part.d_weights.filter.present() ? exchange::correlate : exchange::none;
    work.filter_sign = -1;
    work.has_output = part.d_value.present() || part.d_pre_gate.present();
    if (part.ungated.present()) work.on_the_way = {part.ungated, part.d_post_gate};
    const bool has_two_outputs = part.d_value.present() && part.d_pre_gate.present();
    if (has_two_outputs) work.second = launched(part.to_d_pre_gate());
    work.both[0] = {part.forward.pre_gate.data, part.d_value};
    work.both[1] = {part.forward.value.data, part.d_pre_gate};
    work.stores_both = holds || (has_two_outputs && has_even_outputs(part));
    return run_if_needed(part.d_value.present() ? part.to_d_value() : part.to_d_pre_gate(), work, room, stream);
  }

  status run_if_needed(const call<T>& x, pass<T> work, const scratch& room, cudaStream_t stream) const {
    if (!work.has_output) work.spectra.items = nullptr;
    return work.has_output || work.what != exchange::none ? rows_.run(x, work, room.transforms, stream) : status();
  }

  /// Every `step`-th kept spectrum holds the sum of that many.
  status to_d_filter(const gradient_call<T>& part, const any_mutable_view<2>& to, index_t step, const scratch& room,
                     const training::transfer_kernel& transfer, cudaStream_t stream) const {
    const index_t filters = to.extent(0);
    const index_t rows = part.d_y.extent(0) * group_channels();
    constexpr index_t loaded_terms = 16;  // that the transform adds up itself, one after another
    for (; step * loaded_terms < rows; step *= summed_spectra) {
      TILEWELD_TRY(sum_.for_each(filters * ceil_div(rows, step * summed_spectra) * points(), stream, room.kept, filters,
                                 rows, step, points()));
    }
    // Lag 0 comes with either side.
    const auto side = [&](exchange what, const any_mutable_view<2>& taps, int start) {
      const bool is_ready = start == 0 && !part.accumulate && taps.type() == element_type_of<real>;
      const view<real, 2> lags =
          is_ready ? view(static_cast<real*>(taps.data()), {filters, taps.extent(1)}, {taps.stride(0), taps.stride(1)})
                   : room.taps.slice(0, 0, filters).slice(1, 0, start + taps.extent(1));
      call<real> x;
      x.y = lags.broadcast(0);
      pass<real> work = on_taps(what, room.kept, rows * points());
      work.terms = static_cast<int>(ceil_div(rows, step));
      work.term_pitch = step * points();
      TILEWELD_TRY(taps_.run(x, work, room.transforms, stream));
      training::transfers finish(transfer, stream);
      if (!is_ready) finish.copy_or_add(taps, lags.slice(1, start, taps.extent(1)), part.accumulate);
      if (start == 0) finish.copy_or_add(part.d_weights.skip, lags.select(1, 0), part.accumulate);
      return finish.launch();
    };
    const used_taps used(size_, static_cast<int>(part.d_y.extent(2)));
    TILEWELD_TRY(side(exchange::load, to.slice(1, size_.lead, used.past + 1), 0));
    return used.future == 0 ? status() : side(exchange::load_reversed, to.slice(1, size_.lead - 1, used.future, -1), 1);
  }

  sizes size_;
  int length_;
  transform_shape shape_;
  transform_of<T> rows_;
  transform_of<real> taps_;
  kernel<decltype(&sum_spectra_kernel<real>)> sum_{sum_spectra_kernel<real>};
  point* spectra_ = nullptr;
  view<real, 2> staged_;  // taps of another type, or of the future, on their way to the transform
  void* pack_workspace_ = nullptr;
};

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
