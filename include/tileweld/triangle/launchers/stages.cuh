// The kernels that the first and last stages take, and their launches.
#pragma once

#include <tileweld/triangle/kernels/plain.cuh>
#include <tileweld/triangle/launchers/resident.cuh>
#include <tileweld/triangle/plan.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

template <class T>
class stage_launcher {
 public:
  status load_plain(widths width, const device_facts& device) {
    constexpr int channel_bytes = plain_positions * sizeof(sum_t<T>);
    first_ = {plain_positions, {first_plain<T>, {warpgroup_size, width.channels * channel_bytes}}};
    last_ = {plain_positions, {last_plain<T>, {warpgroup_size, (width.channels + width.hidden) * channel_bytes}}};
    return load_kernels(device, first_.tiles, last_.tiles);
  }

  template <class Tiles, bool Split>
  status load(widths width, const device_facts& device) {
    if constexpr (std::is_same_v<Tiles, automatic_tiles>) {
      const stage_tile first = choose_tile(stage::first, width, Split, device);
      offer<Split, narrow_positions(true, Split), narrow_positions(false, Split)>(
          first, choose_tile(stage::last, width, Split, device));
      if constexpr (!Split) {
        if (first.positions == wide_positions)
          first_ = on<first_params<T>>(first, first_sm90<T, Split, wide_positions>);
        if (device.hopper) TILEWELD_TRY(resident_.load(width, device));
      }
    } else {
      static_assert(Tiles::warpgroups == 1 || Tiles::warpgroups == 2, "Tiles::warpgroups is 1 or 2");
      const auto tile = [&](stage which) {
        return stage_tile{Tiles::positions, Tiles::warpgroups, shared_bytes(which, width, Tiles::positions, Split),
                          device.hopper};
      };
      if (!fits(width, Tiles::positions, Split, device)) {
        return fail(errc::unsupported, "Tiles::positions is %d, which needs %d bytes of shared memory; the limit is %d",
                    Tiles::positions, tile(stage::last).shared_bytes, device.shared_bytes);
      }
      offer<Split, Tiles::positions, Tiles::positions>(tile(stage::first), tile(stage::last));
    }
    return load_kernels(device, first_.tiles, last_.tiles);
  }

  bool has_resident_kernels() const { return resident_.exist(); }
  bool have_hopper_tiles() const { return have_hopper_tiles_; }

  status run(const triangle_args<T>& part, const first_params<T>& params, const device_facts& device,
             cudaStream_t stream) const {
    return run(first_, resident_.takes(stage::first, part), params, device, stream);
  }

  status run(const triangle_args<T>& part, const last_params<T>& params, const device_facts& device,
             cudaStream_t stream) const {
    return run(last_, resident_.takes(stage::last, part), params, device, stream);
  }

  std::string text(const triangle_args<T>& args) const {
    const auto text_of = [&](stage which, const auto& own) {
      if (resident_.takes(which, args)) return resident_.text();
      return std::to_string(own.positions) + " positions x " + std::to_string(own.tiles.shape().threads) + " threads";
    };
    return text_of(stage::first, first_) + ", " + text_of(stage::last, last_);
  }

 private:
  template <class Params>
  struct tiled_stage {
    int positions = 0;
    kernel<void (*)(Params)> tiles;
  };

  template <class Params>
  static tiled_stage<Params> on(const stage_tile& tile, void (*function)(Params)) {
    return {tile.positions, {function, {tile.warpgroups * warpgroup_size, tile.shared_bytes, launch_mode::overlapped}}};
  }

  template <bool Split, int HopperPositions, int PortablePositions>
  void offer(const stage_tile& first, const stage_tile& last) {
    have_hopper_tiles_ = last.hopper;  // the first stage's is no larger
    first_ = on<first_params<T>>(
        first, first.hopper ? first_sm90<T, Split, HopperPositions> : first_sm80<T, Split, PortablePositions>);
    last_ = on<last_params<T>>(
        last, last.hopper ? last_sm90<T, Split, HopperPositions> : last_sm80<T, Split, PortablePositions>);
  }

  template <class Params>
  status run(const tiled_stage<Params>& own, bool resident, const Params& params, const device_facts& device,
             cudaStream_t stream) const {
    if constexpr (!std::is_same_v<T, double>) {
      const result<bool> takes = resident ? resident_.fit(stream, device) : false;
      TILEWELD_TRY(takes);
      if (*takes) return resident_.run(params, device, stream);
    }
    return own.tiles.launch({ceil_div(params.shape.positions(), own.positions), params.z.extent(0)}, stream, params);
  }

  tiled_stage<first_params<T>> first_;
  tiled_stage<last_params<T>> last_;
  bool have_hopper_tiles_ = false;
  resident_launcher<T> resident_;  // preferred, for the calls that it takes
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
