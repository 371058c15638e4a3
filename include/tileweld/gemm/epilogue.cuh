// What a GEMM does with each sum before it stores it.
#pragma once

#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

/// Where a sum belongs, and what its epilogue fetched for that place.
template <class Sum>
struct element {
  int batch;
  int row;
  int column;
  bool inside;  // false past a ragged edge, where the sum may be anything, the terms are 0 and the result is dropped
  Sum row_term;
  Sum column_term;
  Sum element_term;
};

/// The base of every epilogue, which hides the members that it needs. The terms are fetched ahead of the sums, and only
/// inside the matrix.
///
/// An epilogue may also have `template <class Body> void visit(Sum row_term, Body body) const`, which calls `body` with
/// the functor to use for a thread's part of a fragment, given the term of its first row. That takes a run-time choice,
/// such as an activation's, out of the loop over elements.
///
/// One that `takes_fragments` has `fetch(fragment_terms&)` for the elements' terms, and `apply(const fragment_terms&,
/// sums, of_column)` in the place of the functor and `finish`. It can then find a row's address once, and move pairs.
struct identity {
  static constexpr bool takes_fragments = false;

  // NOLINTBEGIN(readability-convert-member-functions-to-static): their types tell whether an epilogue hides them.
  TILEWELD_DEVICE float row_term(int /*batch*/, int /*row*/) const { return 0; }
  TILEWELD_DEVICE float column_term(int /*batch*/, int /*column*/) const { return 0; }
  TILEWELD_DEVICE float element_term(int /*batch*/, int /*row*/, int /*column*/) const { return 0; }
  // NOLINTEND(readability-convert-member-functions-to-static)

  template <class Sum>
  TILEWELD_DEVICE Sum operator()(Sum sum, const element<Sum>& /*at*/) const {
    return sum;
  }

  /// Then it may change a thread's results together.
  template <class Sum, int Count>
  TILEWELD_DEVICE void finish(Sum (& /*results*/)[Count]) const {}
};

/// A null bias adds nothing.
template <class Sum>
struct add_row_bias : identity {
  explicit add_row_bias(const Sum* values = nullptr) : bias(values) {}
  TILEWELD_DEVICE Sum row_term(int /*batch*/, int row) const { return bias == nullptr ? 0 : bias[row]; }
  TILEWELD_DEVICE Sum operator()(Sum sum, const element<Sum>& at) const { return sum + at.row_term; }

  const Sum* bias;
};

template <class Sum>
struct add_column_bias : identity {
  explicit add_column_bias(const Sum* values = nullptr) : bias(values) {}
  TILEWELD_DEVICE Sum column_term(int /*batch*/, int column) const { return bias == nullptr ? 0 : bias[column]; }
  TILEWELD_DEVICE Sum operator()(Sum sum, const element<Sum>& at) const { return sum + at.column_term; }

  const Sum* bias;
};

template <class Epilogue>
inline constexpr bool has_column_terms =
    !std::is_same_v<decltype(&Epilogue::column_term), decltype(&identity::column_term)>;

template <class Epilogue>
inline constexpr bool has_element_terms =
    Epilogue::takes_fragments || !std::is_same_v<decltype(&Epilogue::element_term), decltype(&identity::element_term)>;

struct any_body {
  template <class Functor>
  TILEWELD_HOST_DEVICE void operator()(const Functor& /*functor*/) const {}
};

template <class Epilogue, class = void>
inline constexpr bool has_visit = false;

template <class Epilogue>
inline constexpr bool has_visit<Epilogue, std::void_t<decltype(&Epilogue::template visit<any_body>)>> = true;

/// One thread's `Count` sums of a 16-row fragment, laid out as in tile/fragment.cuh: their places and their terms.
template <class Sum, int Count>
struct fragment_terms {
  int batch;
  int row;     // of the thread's first sum
  int column;  // likewise
  int rows;    // of the matrix
  int columns;
  Sum of_row[2];
  Sum of_element[Count];

  TILEWELD_DEVICE int row_of(int i) const { return row + tile::sum_row(0, i); }
  TILEWELD_DEVICE int column_of(int i) const { return column + tile::sum_column(0, i); }
  TILEWELD_DEVICE bool inside(int i) const { return row_of(i) < rows && column_of(i) < columns; }

  template <class Epilogue>
  TILEWELD_DEVICE void fetch_rows(const Epilogue& epilogue) {
#pragma unroll
    for (int i = 0; i < 2; ++i) of_row[i] = row_of(2 * i) < rows ? epilogue.row_term(batch, row_of(2 * i)) : 0;
  }

  template <class Epilogue>
  TILEWELD_DEVICE void fetch_elements(const Epilogue& epilogue) {
    if constexpr (Epilogue::takes_fragments) {
      epilogue.fetch(*this);
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        of_element[i] = inside(i) ? epilogue.element_term(batch, row_of(i), column_of(i)) : 0;
    }
  }

  /// Replaces each sum by its result. `of_column` holds the terms of the thread's columns, in order.
  template <class Epilogue>
  TILEWELD_DEVICE void apply(const Epilogue& epilogue, Sum (&sums)[Count], const Sum (&of_column)[Count / 2]) const {
    if constexpr (Epilogue::takes_fragments) {
      epilogue.apply(*this, sums, of_column);
    } else {
      apply_to_each(epilogue, sums, of_column);
      epilogue.finish(sums);
    }
  }

  template <class Epilogue>
  TILEWELD_DEVICE void apply_to_each(const Epilogue& epilogue, Sum (&sums)[Count],
                                     const Sum (&of_column)[Count / 2]) const {
    const auto apply_each = [&](const auto& functor) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        sums[i] = functor(sums[i], element<Sum>{batch, row_of(i), column_of(i), inside(i), of_row[i / 2 % 2],
                                                of_column[i / 4 * 2 + i % 2], of_element[i]});
      }
    };
    if constexpr (has_visit<Epilogue>) {
      epilogue.visit(of_row[0], apply_each);
    } else {
      apply_each(epilogue);
    }
  }
};

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
