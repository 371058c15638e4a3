// Calls an element of a tensor of any type to L2.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/core/view.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Unless the tensor is absent.
template <int Rank, class... Indices>
TILEWELD_DEVICE void prefetch_element(const any_view<Rank>& tensor, Indices... at) {
  if (tensor.data() != nullptr)
    arch::prefetch_to_l2(static_cast<const char*>(tensor.data()) + tensor.offset(at...) * size_of(tensor.type()));
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
