#!/bin/sh
# A compiler launcher for nvcc. It fails where ptxas serialises a wgmma, or spills registers in code for sm_90a.
report=$("$@" -Xptxas=-v 2>&1)
compiled=$?
printf '%s\n' "$report" | c++filt | awk '
  /Compiling entry function/ { hopper = /sm_90a/; next }
  /Function properties for/ { sub(/.*Function properties for /, ""); kernel = $0; next }
  /bytes spill stores/ {
    if (hopper && $5 > 0) { print "error: " $5 " bytes spilled in " kernel; slow = 1 }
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
