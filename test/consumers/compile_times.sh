#!/usr/bin/env bash
# compile_times.sh [PATTERN] compiles each operator and type for sm_90a, one at a time, with default and with fixed
# tiles, and fails where that takes too much longer than the bare include. PATTERN picks lines, as in "ode fixed float".
# The times are processor seconds, which still grow on a busy machine.
set -euo pipefail
include=$(cd "$(dirname "$0")/../../include" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

declare -A limit=([default]=60 [fixed]=15)
one_family='static constexpr bool long_rows = false, small_transforms = false; static constexpr int direct_taps = 0;'
declare -A fixed=(
  [fft_conv]="fft_conv_tiles { $one_family }"
  [hyena]="hyena_tiles { $one_family static constexpr bool gating_projection = false, reduced_precision = false; }"
  [triangle]="triangle_tiles {}"
  [dilated_conv]="dilated_conv_tiles {}"
  [ode]="ode_throughput_tiles {}"
  [gru]="gru_resident_tiles {}"
)

# seconds OPERATOR CODE
seconds() {
  printf '#include <tileweld/%s.cuh>\nusing namespace tileweld;\n%s\n' "$1" "$2" >"$work/unit.cu"
  local TIMEFORMAT='%U %S'
  { time nvcc "-I$include" -gencode=arch=compute_90a,code=sm_90a -c "$work/unit.cu" -o "$work/unit.o" 2>&3; } 3>&2 2>&1 |
    awk '{ print $1 + $2 }'
}

failed=0
for operator in fft_conv hyena triangle dilated_conv ode gru; do
  bare=
  for tiles in default fixed; do
    for type in float __half __nv_bfloat16 double; do
      [[ "$operator $tiles $type" =~ ${1:-.} ]] || continue
      [ "$tiles $type" != "fixed double" ] || continue # it has no tiles
      code="template class tileweld::$operator<$type>;"
      if [ $tiles = fixed ]; then
        code="struct my_tiles : ${fixed[$operator]}; template class tileweld::$operator<$type, my_tiles>;"
      fi
      bare=${bare:-$(for _ in 1 2 3; do seconds $operator ""; done | sort -n | sed -n 1p)}
      whole=$(seconds $operator "$code")
      awk -v name="$operator $tiles $type" -v bare="$bare" -v whole="$whole" -v limit="${limit[$tiles]}" 'BEGIN {
        over = whole - bare > limit
        printf "%-7s %-36s %4.1f s more than the %.1f s of its include\n", over ? "FAILED" : "ok", name, whole - bare, bare
        exit over
      }' || failed=1
    done
  done
done
exit $failed
