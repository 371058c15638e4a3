// Kernels that fill, read and inspect device tensors of any rank, type and strides. Those without a stream synchronise.
#pragma once

#include <tileweld/core/footprint.cuh>

#include <cstdint>

namespace support {

using tileweld::index_t;
using tileweld::detail::footprint;

/// Every byte of a poisoned tensor. It is a NaN in each floating type.
inline constexpr unsigned char poison = 0xff;

enum class distribution { normal, uniform };

/// Throws unless the call succeeded.
void check_cuda(cudaError_t error);

index_t element_count(const footprint& tensor);

/// offset + scale x, where x depends on the seed and the element's logical position alone.
void fill_random(const footprint& tensor, distribution kind, std::uint64_t seed, double scale, double offset);

// `values` is dense, in the tensor's logical order, on the host.
void read_device(const footprint& tensor, double* values);
void write_device(const footprint& tensor, const double* values);
void read_host(const footprint& tensor, double* values);

/// How many of the tensor's bytes are not `poison`.
index_t written_bytes(const footprint& tensor);

/// Enqueues a comparison of two tensors of one type and shape, which sets `*differs` unless their bits are the same.
void flag_difference(const footprint& a, const footprint& b, int* differs, cudaStream_t stream);

/// Enqueues a copy between tensors of one shape and any types, which lets the next kernel start before it writes
/// anything.
void copy_late(const footprint& to, const footprint& from, cudaStream_t stream);

}  // namespace support
