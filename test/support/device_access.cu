#include "support/device_access.hpp"

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "support/launch.hpp"

namespace support {
namespace {

namespace detail = tileweld::detail;

constexpr int threads = 256;

unsigned blocks_for(const footprint& tensor) {
  constexpr index_t most_blocks = 2048;
  return static_cast<unsigned>(std::clamp<index_t>(element_count(tensor) / threads / 4, 1, most_blocks));
}

__host__ __device__ index_t offset_of(const footprint& tensor, index_t position) {
  index_t offset = 0;
  for (int axis = tensor.rank - 1; axis > 0; --axis) {
    offset += position % tensor.extents[axis] * tensor.strides[axis];
    position /= tensor.extents[axis];
  }
  return offset + position * tensor.strides[0];
}

__device__ std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__global__ void fill_kernel(footprint tensor, index_t count, distribution kind, std::uint64_t seed, double scale,
                            double offset) {
  detail::for_each_index(count, [&](index_t i) {
    const std::uint64_t bits = scramble(scramble(seed) + 0x9e3779b97f4a7c15 * static_cast<std::uint64_t>(i + 1));
    const float u = (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
    const float v = static_cast<float>(bits & 0xffffff) * 0x1p-23F;
    const float x = kind == distribution::uniform ? u : sqrtf(-2 * logf(u)) * cospif(v);
    detail::store_element(const_cast<void*>(tensor.data), tensor.type, offset_of(tensor, i), offset + scale * x);
  });
}

__global__ void gather_kernel(footprint tensor, index_t count, double* values) {
  detail::for_each_index(count, [&](index_t i) {
    values[i] = detail::load_element<double>(tensor.data, tensor.type, offset_of(tensor, i));
  });
}

__global__ void scatter_kernel(footprint tensor, index_t count, const double* values) {
  detail::for_each_index(count, [&](index_t i) {
    detail::store_element(const_cast<void*>(tensor.data), tensor.type, offset_of(tensor, i), values[i]);
  });
}

__global__ void count_kernel(footprint tensor, index_t count, unsigned long long* total) {
  const int size = tileweld::size_of(tensor.type);
  unsigned long long found = 0;
  detail::for_each_index(count, [&](index_t i) {
    const unsigned char* bytes = static_cast<const unsigned char*>(tensor.data) + offset_of(tensor, i) * size;
    for (int byte = 0; byte < size; ++byte) found += bytes[byte] == poison ? 0 : 1;
  });
  if (found != 0) atomicAdd(total, found);
}

__global__ void compare_kernel(footprint a, footprint b, index_t count, int* differs) {
  const int size = tileweld::size_of(a.type);
  detail::for_each_index(count, [&](index_t i) {
    const unsigned char* first = static_cast<const unsigned char*>(a.data) + offset_of(a, i) * size;
    const unsigned char* second = static_cast<const unsigned char*>(b.data) + offset_of(b, i) * size;
    for (int byte = 0; byte < size; ++byte) {
      if (first[byte] != second[byte]) *differs = 1;
    }
  });
}

__global__ void late_copy_kernel(footprint to, footprint from, index_t count) {
  constexpr unsigned head_start_nanoseconds = 4000;
  detail::arch::let_next_grid_start();
  __nanosleep(head_start_nanoseconds);
  detail::for_each_index(count, [&](index_t i) {
    const auto value = detail::load_element<double>(from.data, from.type, offset_of(from, i));
    detail::store_element(const_cast<void*>(to.data), to.type, offset_of(to, i), value);
  });
}

/// Pinned memory that kernels reach directly. It is kept, since allocating it costs more than most tests.
double* staging(index_t count) {
  thread_local struct area {
    double* data = nullptr;
    index_t capacity = 0;
    ~area() { static_cast<void>(cudaFreeHost(data)); }
  } kept;
  if (count > kept.capacity) {
    check_cuda(cudaFreeHost(std::exchange(kept.data, nullptr)));
    kept.capacity = std::max<index_t>(count, 1 << 20);
    check_cuda(cudaMallocHost(&kept.data, static_cast<std::size_t>(kept.capacity) * sizeof(double)));
  }
  return kept.data;
}

void finish() {
  check_cuda(cudaGetLastError());
  check_cuda(cudaDeviceSynchronize());
}

}  // namespace

void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

index_t element_count(const footprint& tensor) {
  index_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.extents[axis] < 0) throw std::runtime_error("a view has a negative extent");
    count *= tensor.extents[axis];
  }
  return count;
}

void fill_random(const footprint& tensor, distribution kind, std::uint64_t seed, double scale, double offset) {
  launch(fill_kernel, {blocks_for(tensor), threads}, tensor, element_count(tensor), kind, seed, scale, offset);
  finish();
}

void read_device(const footprint& tensor, double* values) {
  const index_t count = element_count(tensor);
  finish();
  launch(gather_kernel, {blocks_for(tensor), threads}, tensor, count, staging(count));
  finish();
  std::copy_n(staging(count), count, values);
}

void write_device(const footprint& tensor, const double* values) {
  const index_t count = element_count(tensor);
  finish();
  std::copy_n(values, count, staging(count));
  launch(scatter_kernel, {blocks_for(tensor), threads}, tensor, count, staging(count));
  finish();
}

void read_host(const footprint& tensor, double* values) {
  const index_t count = element_count(tensor);
  for (index_t i = 0; i < count; ++i)
    values[i] = detail::load_element<double>(tensor.data, tensor.type, offset_of(tensor, i));
}

index_t written_bytes(const footprint& tensor) {
  thread_local const tileweld::buffer counter(sizeof(unsigned long long));
  unsigned long long total = 0;
  finish();
  check_cuda(cudaMemset(counter.data(), 0, sizeof total));
  launch(count_kernel, {blocks_for(tensor), threads}, tensor, element_count(tensor),
         static_cast<unsigned long long*>(counter.data()));
  check_cuda(cudaMemcpy(&total, counter.data(), sizeof total, cudaMemcpyDeviceToHost));
  return static_cast<index_t>(total);
}

void flag_difference(const footprint& a, const footprint& b, int* differs, cudaStream_t stream) {
  launch(compare_kernel, {blocks_for(a), threads, 0, stream}, a, b, element_count(a), differs);
}

void copy_late(const footprint& to, const footprint& from, cudaStream_t stream) {
  launch(late_copy_kernel, {blocks_for(to), threads, 0, stream}, to, from, element_count(to));
}

}  // namespace support
