// The tour where there is no GPU.
#pragma once

/// Runs each operator's float64 reference at a small size and prints a table. Returns whether every output is finite.
bool run_host_tour();
