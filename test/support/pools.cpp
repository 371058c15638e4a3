#include "support/pools.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>

namespace support {
namespace {

constexpr index_t guard_bytes = 16 * 1024LL;

std::vector<int> natural_order(int rank) {
  std::vector<int> order(static_cast<std::size_t>(rank));
  std::iota(order.begin(), order.end(), 0);
  return order;
}

index_t written_between(const void* first, const void* last) {
  const auto* start = static_cast<const std::uint8_t*>(first);
  const index_t count = static_cast<const std::uint8_t*>(last) - start;
  if (count > 2 * guard_bytes) return written_bytes(footprint::of(tw::view(start, count)));
  // On a card that other processes share, a copy does not wait its turn as a kernel does.
  std::vector<std::uint8_t> band(static_cast<std::size_t>(count));
  check_cuda(cudaDeviceSynchronize());
  check_cuda(cudaMemcpy(band.data(), start, band.size(), cudaMemcpyDeviceToHost));
  return count - std::count(band.begin(), band.end(), poison);
}

/// Keeps small blocks for the next tensor of their size class, since cudaMalloc and cudaFree cost more than most cases.
class block_cache {
 public:
  static tw::allocator allocator() {
    static block_cache cache;
    return {[](std::size_t bytes, cudaStream_t, void*) { return cache.take(size_class(bytes)); },
            [](void* data, std::size_t bytes, void*) { cache.give_back(data, size_class(bytes)); }};
  }

 private:
  static constexpr std::size_t largest_kept = std::size_t{8} << 20;

  static std::size_t size_class(std::size_t bytes) {
    std::size_t rounded = guard_bytes;
    while (rounded < bytes) rounded *= 2;
    return rounded <= largest_kept ? rounded : bytes;
  }

  void* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (auto kept = blocks_.extract(bytes)) return kept.mapped();
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) static_cast<void>(cudaGetLastError());
    return data;
  }

  void give_back(void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (bytes <= largest_kept && cudaDeviceSynchronize() == cudaSuccess) {
      blocks_.emplace(bytes, data);
    } else {
      static_cast<void>(cudaFree(data));
    }
  }

  std::mutex mutex_;
  std::multimap<std::size_t, void*> blocks_;
};

}  // namespace

void require_same_shape(const footprint& a, const footprint& b) {
  if (!std::equal(a.extents, a.extents + a.rank, b.extents)) throw std::runtime_error("the compared shapes differ");
}

placement random_placement(std::mt19937& random, int rank) {
  placement where;
  if (random() % 2 == 0) return where;
  where.order = natural_order(rank);
  if (random() % 2 == 0) std::shuffle(where.order.begin(), where.order.end(), random);
  constexpr index_t paddings[] = {0, 1, 3, 8, 16};
  constexpr index_t offsets[] = {0, 0, 1, 2, 8};
  constexpr index_t spacings[] = {1, 1, 1, 1, 1, 1, 2, 3};
  const auto gaps = random();
  where.padding = paddings[gaps % std::size(paddings)];
  where.spacing = spacings[gaps / std::size(paddings) % std::size(spacings)];
  const auto start = random();
  where.offset = offsets[start % std::size(offsets)];
  const auto axis = static_cast<int>(start / std::size(offsets) % (3U * static_cast<unsigned>(rank)));
  if (axis < rank) where.reversed = axis;
  return where;
}

index_t lay_out(footprint& tensor, const placement& where) {
  const std::vector<int> order = where.order.empty() ? natural_order(tensor.rank) : where.order;
  if (static_cast<int>(order.size()) != tensor.rank) throw std::runtime_error("a placement has the wrong rank");
  index_t step = where.spacing;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    tensor.strides[*axis] = step;
    step *= tensor.extents[*axis] + (axis == order.rbegin() ? where.padding : 0);
  }
  return step;
}

std::vector<double> host_values(const footprint& tensor) {
  std::vector<double> values(static_cast<std::size_t>(element_count(tensor)));
  read_host(tensor, values.data());
  return values;
}

std::vector<double> device_values(const footprint& tensor) {
  std::vector<double> values(static_cast<std::size_t>(element_count(tensor)));
  read_device(tensor, values.data());
  return values;
}

footprint device_pool::allocate(footprint shape, const placement& where) {
  const index_t size = tw::size_of(shape.type);
  const index_t spanned = lay_out(shape, where);
  const auto bytes = static_cast<std::size_t>((where.offset + spanned) * size + 2 * guard_bytes);
  tw::result<tw::buffer> memory = tw::buffer::allocate(bytes, block_cache::allocator());
  if (!memory) throw std::runtime_error(memory.error().message());
  check_cuda(cudaMemset(memory->data(), poison, bytes));
  check_cuda(cudaDeviceSynchronize());
  shape.data = static_cast<char*>(memory->data()) + guard_bytes + where.offset * size;
  allocations_.push_back({*std::move(memory), shape, spanned});
  if (where.reversed >= 0 && !shape.empty()) {
    index_t& stride = shape.strides[where.reversed];
    shape.data = static_cast<const char*>(shape.data) + (shape.extents[where.reversed] - 1) * stride * size;
    stride = -stride;
  }
  return shape;
}

bool device_pool::guards_intact() const {
  return std::all_of(allocations_.begin(), allocations_.end(), [](const allocation& each) {
    const auto* start = static_cast<const char*>(each.memory.data());
    const char* end = start + each.memory.bytes();
    if (each.spanned != element_count(each.tensor)) return written_between(start, end) == written_bytes(each.tensor);
    const char* past = static_cast<const char*>(each.tensor.data) + each.spanned * tw::size_of(each.tensor.type);
    return written_between(start, each.tensor.data) == 0 && written_between(past, end) == 0;
  });
}

void error_sum::add(const footprint& got, const footprint& want) {
  require_same_shape(got, want);
  const std::vector<double> got_values = host_values(got);
  const std::vector<double> want_values = host_values(want);
  for (std::size_t i = 0; i < got_values.size(); ++i) add(got_values[i], want_values[i]);
}

bool same_bits(const footprint& a, const footprint& b) {
  require_same_shape(a, b);
  const std::vector<double> first = device_values(a);
  const std::vector<double> second = device_values(b);
  return first.empty() || std::memcmp(first.data(), second.data(), first.size() * sizeof(double)) == 0;
}

}  // namespace support
