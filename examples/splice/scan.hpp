// Cuts any number of records of any length into windows of bounded size, and maps the scores back.
//
// The records are laid end to end, with `reach` unknown bases before, between and after them, so that none sees
// another. Windows overlap by twice the reach, and only their middles are kept: a score does not depend on where the
// cuts fall.
//
//     NNNN record one NNNN record two, which is longer NNNN
//     |...|<-  kept  ->|...|
//                  |...|<-  kept  ->|...|
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "splice/fasta.hpp"

namespace splice_tool {

/// A score at or over the threshold.
struct hit {
  int position;  // in the window, on the forward strand
  bool is_donor;
  bool is_reverse;
  float probability;
};

/// Returns a window's hits, in any order.
using window_scorer = std::function<std::vector<hit>(const std::vector<base>& window)>;

struct scan_callbacks {
  /// In the order of the file. `position` counts from 1.
  std::function<void(const std::string& record, long long position, const hit& found)> on_site;
  /// After each window, with the bases scored so far.
  std::function<void(long long bases)> on_progress;
};

struct scan_totals {
  long long records = 0;
  long long bases = 0;
  long long sites = 0;
};

/// A window holds at most `chunk` + 2 `reach` bases.
scan_totals scan(fasta_reader& reader, std::size_t reach, std::size_t chunk, const window_scorer& score,
                 const scan_callbacks& callbacks);

}  // namespace splice_tool
