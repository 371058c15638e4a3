// The fused kernels that an operator is compiled with, and their launch.
#pragma once

#include <tileweld/ode/kernels/block.cuh>
#include <tileweld/ode/kernels/spread.cuh>
#include <tileweld/ode/kernels/streaming.cuh>
#include <tileweld/ode/kernels/throughput.cuh>
#include <tileweld/ode/launchers/first_layer.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// One of the three is set, but for the wide family.
struct fused_kernel {
  kernel<void (*)(solve_params)> plain;
  kernel<void (*)(solve_params, stream_params)> streaming;
  kernel<void (*)(solve_params, spread_params)> spread = {};

  status load(const launch_shape& shape, const device_facts& device) {
    plain = plain.reshaped(shape);
    streaming = streaming.reshaped(shape);
    spread = spread.reshaped({shape.threads, shape.shared_bytes, launch_mode::cooperative});
    return load_kernels(device, plain, streaming, spread);
  }

  result<int> resident_blocks(const device_facts& device, cudaStream_t stream) const {
    if (!plain && !streaming) return 1;
    return plain ? plain.resident_blocks(device, stream) : streaming.resident_blocks(device, stream);
  }

  template <class T>
  status launch(const candidate& tiles, const network_shape& shape, int planes, const solve_params& params,
                const stored_weights<T>& weights, const fused_scratch& scratch, const device_facts& device,
                cudaStream_t stream) const {
    if (spread) {
      spread_params more{
          {}, weights.biases, tiles.division, scratch.mail, spread.shape().shared_bytes - spread_sum_bytes};
      for (int layer = 0; layer < params.network.layers; ++layer) more.dense[layer] = weights.dense[layer].data();
      TILEWELD_TRY(tile::clear_mail(scratch.mail, scratch.mail_bytes, stream));
      return spread.launch(tiles.division.first[params.network.layers], stream, params, more);
    }
    const int grid = tiles.grid(params.x.extent(0));
    if (plain) return plain.launch(grid, stream, params);
    stream_params more{{}, stream_layout_of(tiles, shape, planes)};
    TILEWELD_TRY(map_slabs<T>(more, params.network, planes, device));
    return streaming.launch(grid, stream, params, more);
  }
};

struct compiled_kernel {
  candidate shape;
  fused_kernel function{};
};

template <int State, int Hidden, int Warpgroups>
struct throughput_tiles {
  static constexpr int state = State;
  static constexpr int hidden = Hidden;
  static constexpr int warpgroups = Warpgroups;
};

template <class Arithmetic, path Path, class... Tiles>
void add_throughput_kernels(std::vector<compiled_kernel>& kernels) {
  (kernels.push_back({{ode_kernel::throughput, Path, warpgroup_samples, Tiles::state, Tiles::hidden, Tiles::warpgroups},
                      {{throughput_kernel<Arithmetic, Tiles, Path>}, {}}}),
   ...);
}

template <class Arithmetic, int Samples>
void add_block_kernels(std::vector<compiled_kernel>& kernels) {
  candidate shape{ode_kernel::block, path::portable, Samples};
  for (; shape.cluster <= max_cluster; shape.cluster *= 2) {
    kernels.push_back({shape, {{block_kernel<Arithmetic, Samples>}, {}}});
    shape.family = ode_kernel::cluster;
    shape.path = path::hopper;
  }
}

template <class Arithmetic, int Samples, int State, int Hidden, int Cluster>
void add_resident_kernel(std::vector<compiled_kernel>& kernels) {
  kernels.push_back({{Cluster == 1 ? ode_kernel::block : ode_kernel::cluster,
                      Cluster == 1 ? path::portable : path::hopper, Samples, State, Hidden, 1, Cluster},
                     {{resident_kernel<Arithmetic, Samples, State, Hidden, Cluster>}, {}}});
}

template <class Arithmetic, int Width>
void add_streaming_kernels(std::vector<compiled_kernel>& kernels) {
  // Any widths would give the largest cluster slices that are too thin to pay for its copies.
  for (int cluster = 1; cluster <= most_streaming_blocks / (Width == any_width ? 2 : 1); cluster *= 2) {
    const int slices = Width == any_width ? 0 : cluster * streaming_consumers;
    kernels.push_back({{ode_kernel::streaming, path::hopper, warpgroup_samples, slices * state_slices(Width).widest,
                        slices * Width, 1, cluster},
                       {{}, {streaming_kernel<Arithmetic, Width>}}});
  }
}

template <class Arithmetic, class Tiles>
std::vector<compiled_kernel> compiled_kernels() {
  std::vector<compiled_kernel> kernels;
  if constexpr (std::is_base_of_v<ode_throughput_tiles, Tiles>) {
    add_throughput_kernels<Arithmetic, path::hopper, Tiles>(kernels);
    add_throughput_kernels<Arithmetic, path::portable, Tiles>(kernels);
  } else if constexpr (std::is_base_of_v<ode_block_tiles, Tiles>) {
    add_block_kernels<Arithmetic, Tiles::samples>(kernels);
  } else {
    static_assert(std::is_same_v<Tiles, automatic_tiles>, "Tiles derives from ode_throughput_tiles or ode_block_tiles");
    // As many warpgroups as the registers allow.
    if constexpr (Arithmetic::split) {
      add_throughput_kernels<Arithmetic, path::hopper, throughput_tiles<8, 64, 4>, throughput_tiles<32, 64, 3>,
                             throughput_tiles<32, 96, 2>, throughput_tiles<16, 112, 2>, throughput_tiles<64, 128, 2>>(
          kernels);
      add_resident_kernel<Arithmetic, 16, 64, 256, 2>(kernels);
    } else {
      add_throughput_kernels<Arithmetic, path::hopper, throughput_tiles<8, 64, Arithmetic::scaled_weights ? 6 : 4>,
                             throughput_tiles<32, 64, 4>, throughput_tiles<32, 128, 4>, throughput_tiles<64, 128, 2>,
                             throughput_tiles<64, 256, 2>>(kernels);
      add_resident_kernel<Arithmetic, 8, 64, 256, 1>(kernels);
      add_resident_kernel<Arithmetic, 8, 64, 512, 8>(kernels);
    }
    // Float compiles two arithmetics, so it goes without these.
    if constexpr (!Arithmetic::scaled_weights) {
      add_throughput_kernels<Arithmetic, path::hopper, throughput_tiles<64, 192, 2>>(kernels);
      add_throughput_kernels<Arithmetic, path::portable, throughput_tiles<32, 128, 2>>(kernels);
      add_streaming_kernels<Arithmetic, 256>(kernels);
    }
    // __half goes without these: its scales take registers, and time to compile.
    if constexpr (!Arithmetic::scaled) {
      add_resident_kernel<Arithmetic, 16, 64, 256, 1>(kernels);
      add_streaming_kernels<Arithmetic, 96>(kernels);
    }
    add_throughput_kernels<Arithmetic, path::portable, throughput_tiles<16, 64, 3>>(kernels);
    add_resident_kernel<Arithmetic, 8, 64, 256, 4>(kernels);
    add_resident_kernel<Arithmetic, 8, 32, 512, 16>(kernels);
    add_streaming_kernels<Arithmetic, 128>(kernels);
    add_streaming_kernels<Arithmetic, 64>(kernels);
    add_streaming_kernels<Arithmetic, any_width>(kernels);
    add_block_kernels<Arithmetic, 8>(kernels);
    add_block_kernels<Arithmetic, Arithmetic::scaled_weights ? 16 : 32>(kernels);
    kernels.push_back({{ode_kernel::spread, path::portable, spread_samples}, {{}, {}, {spread_kernel<Arithmetic>}}});
    kernels.back().shape.operand_bytes = Arithmetic::scaled ? sizeof(float) : sizeof(typename Arithmetic::operand);
  }
  return kernels;
}

template <class T>
listed_step step_at(const call<T>& args, index_t step) {
  const double begin = time_after(args, step);
  const double end = time_after(args, step + 1);
  return {{static_cast<float>(begin), static_cast<float>(end), static_cast<float>(end - begin)},
          trajectory_slot(args, step + 1)};
}

template <class T>
result<solve_params> fused_params(const chunk_call<T>& job, const packed_network& network, int cluster,
                                  const fused_scratch& scratch) {
  const call<T>& args = job.args;
  const result<ode_integrator> method = ode_integrator::create(args.method);
  TILEWELD_TRY(method);
  const auto steps = static_cast<int>(step_count(args));
  const double length = args.wanted == goal::field ? 1 : (args.t1 - args.t0) / steps;
  // A stage at the step's end takes the grid's own last time.
  const plain_steps plain{method->stages() == 1 && scratch.listed == nullptr && args.method.c[0] != 1,
                          static_cast<float>(args.t0 + args.method.c[0] * length),
                          static_cast<float>(args.method.b[0] * length)};
  return solve_params{job.samples_of(args.x),
                      job.samples_of(args.y),
                      job.samples_of(args.trajectory),
                      static_cast<float>(args.clamp_low),
                      static_cast<float>(args.clamp_high),
                      args.wanted,
                      {static_cast<float>(args.t0), static_cast<float>(args.t1), static_cast<float>(length), steps},
                      plain,
                      scratch.listed,
                      job.terms,
                      scratch.slopes,
                      cluster,
                      network,
                      *method};
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
