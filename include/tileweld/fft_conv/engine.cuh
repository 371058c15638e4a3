// The FFT convolution behind its argument checks, with short filters on every operand. Hyena builds on this.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/fft_conv/kernel_block.cuh>
#include <tileweld/fft_conv/kernel_direct.cuh>
#include <tileweld/fft_conv/kernel_long.cuh>
#include <tileweld/fft_conv/kernel_plain.cuh>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <string>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

inline int knob(const char* name, int otherwise) { const char* v = std::getenv(name); return v ? std::atoi(v) : otherwise; }  // KNOB

/// The kernels that an engine checked, and so launches.
template <class T, bool Plain = std::is_same_v<T, double>>
struct kernel_set {
  using block = void (*)(launched_call<T>, filter_bank<complex>, block_work);
  block row_per_warp = block_kernel<T, line_points, radices<1>>;
  block full_segments = block_kernel<T, line_points, first_radices>;
  block short_segments = block_kernel<T, short_segment_lines, short_first_radices<is_16_bit<T>>>;
  void (*long_rows)(launched_call<T>, filter_bank<complex>, long_work) = long_kernel<T>;
  void (*direct)(launched_call<T>, filter_bank<float>, direct_work) = direct_kernel<T>;
  void (*compress)(complex*, index_t) = compress_kernel<T>;

  block block_for(const transform_shape& shape) const {
    return shape.lines != line_points ? short_segments : shape.first == 1 ? row_per_warp : full_segments;
  }

  status prepare(const device_facts& device) const {
    for (const block each : {row_per_warp, full_segments, short_segments}) TILEWELD_TRY(prepare_kernel(each, device));
    TILEWELD_TRY(prepare_kernel(long_rows, device));
    TILEWELD_TRY(prepare_kernel(compress, device));
    return prepare_kernel(direct, device);
  }
};

template <class T>
struct kernel_set<T, true> {
  decltype(&plain_step_kernel<T>) step = plain_step_kernel<T>;

  status prepare(const device_facts& device) const { return prepare_kernel(step, device); }
};

template <class T, class Tiles = automatic_tiles>
class engine {
  using real = real_t<T>;
  using point = basic_complex<real>;
  using limits = std::conditional_t<std::is_same_v<Tiles, automatic_tiles>, fft_conv_tiles, Tiles>;
  static constexpr bool is_plain = std::is_same_v<T, double>;

  static_assert(is_real<T>, "fft_conv takes float, __half, __nv_bfloat16 or double");
  static_assert(std::is_base_of_v<fft_conv_tiles, limits>, "Tiles must be automatic_tiles or derive from fft_conv_tiles");
  static_assert(limits::block_points >= long_tile_points && limits::block_points <= max_block_points, "block_points must be 8192 to 16384");
  static_assert(limits::direct_taps >= 0 && limits::direct_taps <= max_direct_taps, "direct_taps must be 0 to 128");

 public:
  static result<engine> create(const fft_conv_weights& weights, const fft_conv_options& options, cudaStream_t stream) {
    checker check;
    check_creation(check, weights, options);
    TILEWELD_TRY(check.verdict());
    const result<device_facts> device = inspect_device<engine>(options);
    TILEWELD_TRY(device);
    TILEWELD_TRY(check.verdict_on(*device));

    engine made(sizes_of(weights, options), *device);
    TILEWELD_TRY(made.prepare_kernels());
    TILEWELD_TRY(made.make_plans(options.lengths));
    result<buffer> memory = buffer::allocate(made.carve(nullptr), options.allocator, stream);
    TILEWELD_TRY(memory);
    made.memory_ = *std::move(memory);
    made.carve(made.memory_.data());
    TILEWELD_TRY(made.pack(weights, stream));
    return made;
  }

  status set_weights(const fft_conv_weights& weights, cudaStream_t stream) {
    checker check;
    check_weights(check, weights, size_);
    TILEWELD_TRY(check.verdict_on(device_));
    return pack(weights, stream);
  }

  const sizes& size() const { return size_; }
  const device_facts& device() const { return device_; }
  std::size_t held_bytes() const { return memory_.bytes(); }

  std::size_t workspace_bytes(index_t batch, index_t length) const {
    if (batch == 0 || length == 0) return 0;
    const plan& chosen = plan_for(length);
    const index_t rows = batch * size_.channels;
    if (is_plain) return static_cast<std::size_t>(plain_rows(rows, chosen) * chosen.shape.points()) * sizeof(point);
    arena workspace;
    if (!chosen.direct && chosen.shape.is_long()) long_work_for(rows, chosen, workspace);
    return workspace.bytes();
  }
  std::size_t workspace_bytes(const call<T>& x) const { return workspace_bytes(x.y.extent(0), x.length()); }

  status run(const call<T>& x, void* workspace, cudaStream_t stream) const {
    if (x.y.size() == 0) return {};
    const plan& chosen = plan_for(x.length());
    if constexpr (is_plain) {
      return run_plain(x, chosen, static_cast<point*>(workspace), stream);
    } else {
      if (chosen.direct) return run_direct(x, stream);
      return chosen.shape.is_long() ? run_long(x, chosen, workspace, stream) : run_block(x, chosen, stream);
    }
  }

  description describe(const call<T>& x) const {
    const plan& chosen = plan_for(x.length());
    const transform_shape& shape = chosen.shape;
    description account;
    account.held_bytes = held_bytes();
    if (chosen.direct) {
      account.kernel = "direct, " + std::to_string(size_.taps) + " taps";
    } else {
      account.kernel = std::string(is_plain ? "plain" : shape.is_long() ? "long" : "block") + " FFT ";
      for (const int radix : {shape.first, shape.outer, shape.inner, shape.lines}) {
        if (radix > 1) account.kernel += std::to_string(radix) + 'x';
      }
      account.kernel += std::to_string(line_points);
    }
    if (is_plain) {
      account.note = "double has no fused kernels";
    } else if (!chosen.direct && shape_for(x.length()).points() < shape.points()) {
      account.note = "the next prepared length is " + std::to_string(chosen.length) + "; name this one in options.lengths";
    } else if (!moves_as_vectors(x, chosen.direct ? warp_points : shape.points() - x.length())) {
      account.note = "rows move element by element: they are strided, or differ in their alignment to 16 bytes";
    }
    return account;
  }

 private:
  /// What serves inputs of up to `length`.
  struct plan {
    int length = 0;
    bool direct = false;
    transform_shape shape;
    int resident_blocks = 0;
    point* spectra = nullptr;
  };

  engine(const sizes& size, const device_facts& device) : size_(size), device_(device) {}

  status prepare_kernels() const {
    TILEWELD_TRY(prepare_kernel(wrap_filter_, device_));
    TILEWELD_TRY(prepare_kernel(reverse_filter_, device_));
    TILEWELD_TRY(prepare_kernel(plain_pass_, device_));
    return kernels_.prepare(device_);
  }

  transform_shape shape_for(int length) const {
    return choose_shape<is_16_bit<T>>(length, least(knob("BP", limits::block_points), device_.shared_bytes / line_bytes * line_points));
  }

  static launch_shape launch_for(const transform_shape& shape) {
    if (shape.is_long()) return {{}, long_threads, sizeof(long_storage)};
    const int points = knob("ROWS", rows_per_block(shape)) * shape.points();
    return {{}, points / line_points, shared_bytes_for(points)};
  }

  status make_plans(std::vector<index_t> lengths) {
    lengths.push_back(size_.max_length);
    std::sort(lengths.begin(), lengths.end());
    for (const index_t length : lengths) {
      plan next;
      next.length = static_cast<int>(length);
      next.shape = shape_for(next.length);
      // The direct kernel's tile would be mostly empty on the shortest rows.
      next.direct = !is_plain && size_.taps <= limits::direct_taps && length > min_points;
      if constexpr (!is_plain) {
        const launch_shape blocks = launch_for(next.shape);
        const result<int> resident = next.shape.is_long() ? resident_blocks(kernels_.long_rows, blocks, device_)
                                                          : resident_blocks(kernels_.block_for(next.shape), blocks, device_);
        TILEWELD_TRY(resident);
        next.resident_blocks = *resident;
      }
      const bool covers_last = !plans_.empty() && (plans_.back().direct || plans_.back().shape.points() == next.shape.points());
      if (covers_last) plans_.pop_back();
      plans_.push_back(next);
    }
    return {};
  }

  const plan& plan_for(index_t length) const {
    return *std::find_if(plans_.begin(), plans_.end() - 1, [&](const plan& each) { return each.length >= length; });
  }

  std::size_t carve(void* base) {
    arena memory(base);
    if (size_.has_skip) skip_ = memory.take<real>(size_.channels);
    if (plans_.back().direct) tables_ = memory.take<real>(size_.groups * direct_storage::table);
    for (plan& each : plans_) {
      if (!each.direct) each.spectra = memory.take<point>(size_.groups * each.shape.points());
    }
    return memory.bytes();
  }

  direct_reach reach() const { return direct_reach::of(static_cast<int>(size_.taps), static_cast<int>(size_.lead)); }

  template <class Kernel, class... Params>
  status launch_each(index_t count, Kernel kernel, cudaStream_t stream, const Params&... params) const {
    return launch(kernel, elementwise_shape(count, device_), device_, stream, params...);
  }

  /// Each spectrum is made where it will stay, so there is no scratch.
  status pack(const fft_conv_weights& weights, cudaStream_t stream) {
    if (size_.has_skip) {
      TILEWELD_TRY(launch_each(size_.channels, reverse_filter_, stream, skip_, weights.skip.broadcast(1), 0, 1));
    }
    for (const plan& each : plans_) {
      if (each.direct) {
        const index_t last = size_.lead + reach().before + direct_storage::margin;
        return launch_each(size_.groups * direct_storage::table, reverse_filter_, stream, tables_, weights.filter, last, direct_storage::table);
      }
      const int points = each.shape.points();
      TILEWELD_TRY(launch_each(size_.groups * points, wrap_filter_, stream, each.spectra, weights.filter, size_.lead, each.length, points));
      TILEWELD_TRY(plain_transform(plain_pass_, each.spectra, size_.groups, each.shape, forward, device_, stream));
      if constexpr (is_16_bit<T>) {
        const index_t segments = uses_tensor_cores<T>(each.shape.lines) ? size_.groups * points / warp_points : 0;
        TILEWELD_TRY(launch_each(segments * warp_size, kernels_.compress, stream, each.spectra, segments));
      }
    }
    return {};
  }

  template <class Item>
  filter_bank<Item, real> bank_of(const Item* items, int pitch) const {
    return {items, skip_, static_cast<unsigned>(pitch), divisor(static_cast<int>(size_.channels / size_.groups))};
  }

  status run_block(const call<T>& x, const plan& chosen, cudaStream_t stream) const {
    const int points = chosen.shape.points();
    const int rows = knob("ROWS", rows_per_block(chosen.shape));
    const block_work work{chosen.shape.first, divisor(points / line_points), rows, chosen.resident_blocks * rows * knob("AHEAD", 2) / 4, 1.0F / static_cast<float>(points),
                          knob("KNOB", 19)};
    launch_shape blocks = launch_for(chosen.shape);
    blocks.grid.x = static_cast<unsigned>(ceil_div(x.rows(), rows));
    blocks.overlap_previous = device_.hopper;
    return launch(kernels_.block_for(chosen.shape), blocks, device_, stream, launched(x, points - x.length()), bank_of(chosen.spectra, points), work);
  }

  long_work long_work_for(index_t rows, const plan& chosen, arena& workspace) const {
    const int points = chosen.shape.points();
    long_work work;
    work.shape = chosen.shape;
    work.schedule = choose_schedule(chosen.shape, rows, chosen.resident_blocks * knob("LAG", 100) / 100);
    work.schedule.slots += knob("SLOTS", 0);  // KNOB
    work.knob = knob("KNOB", 3); work.ahead = knob("LAHEAD", 0);  // KNOB
    work.tiles_per_step = divisor(work.schedule.tiles_per_step());
    work.slot_count = divisor(work.schedule.slots);
    work.counters = workspace.take<unsigned>(index_t{1 + work.schedule.slots} * counter_pitch);
    work.slots = workspace.take<complex>(index_t{work.schedule.slots} * points);
    work.scale = 1.0F / static_cast<float>(points);
    return work;
  }

  status run_long(const call<T>& x, const plan& chosen, void* memory, cudaStream_t stream) const {
    arena workspace(memory);
    long_work work = long_work_for(x.rows(), chosen, workspace);
    const index_t tickets = (x.rows() + 2 * work.schedule.lag) * work.schedule.tiles_per_step();
    if (tickets > INT_MAX) {
      return fail(errc::unsupported, "%lld rows are too many for a transform of %d points; name their length, %d, in options.lengths",
                  x.rows(), chosen.shape.points(), x.length());
    }
    work.tickets = static_cast<unsigned>(tickets);
    launch_shape blocks = launch_for(chosen.shape);
    blocks.grid.x = static_cast<unsigned>(least<index_t>(chosen.resident_blocks, x.rows() * work.schedule.tiles_per_step()));
    const std::size_t counter_bytes = sizeof(unsigned) * counter_pitch * (1 + work.schedule.slots);
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(work.counters, 0, counter_bytes, stream), "clearing the counters"));
    return launch(kernels_.long_rows, blocks, device_, stream, launched(x, chosen.shape.points() - x.length()), bank_of(chosen.spectra, chosen.shape.points()), work);
  }

  status run_direct(const call<T>& x, cudaStream_t stream) const {
    const int slack = moves_as_vectors(x, 0) ? 0 : tile::vector_length<T> - 1;
    const direct_work work{reach(), divisor(ceil_div(x.length() + slack, warp_points))};
    launch_shape blocks{{}, direct_warps * warp_size, direct_warps * sizeof(direct_storage)};
    blocks.grid.x = static_cast<unsigned>(ceil_div(x.rows() * work.tiles.value(), direct_warps));
    blocks.overlap_previous = device_.hopper;
    return launch(kernels_.direct, blocks, device_, stream, launched(x, slack), bank_of(tables_, direct_storage::table), work);
  }

  static index_t plain_rows(index_t rows, const plan& chosen) {
    return least<index_t>(rows, max_workspace_bytes / sizeof(point) / chosen.shape.points());
  }

  status run_plain(const call<T>& x, const plan& chosen, point* scratch, cudaStream_t stream) const {
    const auto spectra = bank_of(chosen.spectra, chosen.shape.points());
    for (index_t first = 0; first < x.rows(); first += plain_rows(x.rows(), chosen)) {
      const index_t rows = least(plain_rows(x.rows(), chosen), x.rows() - first);
      const auto apply = [&](plain_step step) {
        return launch_each(rows * spectra.pitch, kernels_.step, stream, step, launched(x, 0), spectra, scratch, first, rows);
      };
      TILEWELD_TRY(apply(plain_step::load));
      TILEWELD_TRY(plain_transform(plain_pass_, scratch, rows, chosen.shape, forward, device_, stream));
      TILEWELD_TRY(apply(plain_step::multiply));
      TILEWELD_TRY(plain_transform(plain_pass_, scratch, rows, chosen.shape, backward, device_, stream));
      TILEWELD_TRY(apply(plain_step::store));
    }
    return {};
  }

  sizes size_;
  device_facts device_;
  kernel_set<T> kernels_;
  decltype(&wrap_filter_kernel<real>) wrap_filter_ = wrap_filter_kernel<real>;
  decltype(&reverse_filter_kernel<real>) reverse_filter_ = reverse_filter_kernel<real>;
  decltype(&plain_pass_kernel<real>) plain_pass_ = plain_pass_kernel<real>;
  std::vector<plan> plans_;  // by length; only the last can be direct
  buffer memory_;
  real* skip_ = nullptr;
  real* tables_ = nullptr;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
