#!/bin/sh
# A compiler launcher for nvcc. It fails where ptxas serialises a wgmma, or spills registers in a kernel built for
# sm_90a. Kernels named sm80 or portable are the fallback on that card, and may spill.
report=$("$@" -Xptxas=-v 2>&1)
compiled=$?
printf '%s\n' "$report" | awk '
  /Compiling entry function/ { hopper = /sm_90a/; next }
  /Function properties for/ { kernel = $NF; next }
  /bytes spill stores/ {
    if (hopper && $5 > 0 && kernel !~ /sm80|portable/) { print "error: " $5 " bytes spilled in " kernel; slow = 1 }
    next
  }
  /wgmma.* serialized/ { print "error: " $0; slow = 1; next }
  NF && !/^ptxas info/ { print }
  END { exit slow }' >&2 && exit "$compiled"

# Without its object file, the next build meets the same error.
previous=
for argument; do
  if [ "$previous" = -o ]; then rm -f "$argument"; fi
  previous=$argument
done
exit 1
