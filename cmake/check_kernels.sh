#!/bin/sh
# A compiler launcher for nvcc. It fails where ptxas serialises a wgmma, or spills registers in a kernel built for
# sm_90a that may_spill.txt does not name.
report=$("$@" -Xptxas=-v 2>&1)
compiled=$?
printf '%s\n' "$report" | c++filt | awk -v list="$(dirname "$0")/may_spill.txt" '
  BEGIN { while ((getline name <list) > 0) if (name ~ /^[a-z]/) exempt[name] = 1 }
  /Compiling entry function/ { hopper = /sm_90a/; next }
  /Function properties for/ {
    sub(/.*Function properties for (void )?/, "")
    kernel = name = $0
    sub(/[<(].*/, "", name)
    sub(/.*detail::/, "", name)
    next
  }
  /bytes spill stores/ {
    if (hopper && $5 > 0 && !(name in exempt)) { print "error: " $5 " bytes spilled in " kernel; slow = 1 }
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
