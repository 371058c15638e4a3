#!/usr/bin/env bash
# sanitize.sh [BIN_FOLDER] runs compute-sanitizer's four tools over the small cases that reach every kernel.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
for tests in "${1:-build/bin}"/test_{gemm,fft_conv,hyena,triangle,dilated_conv,ode,gru,training}; do
  for tool in memcheck racecheck initcheck synccheck; do
    echo "$tests" "$tool" "$logs/$(basename "$tests").$tool"
  done
done | TILEWELD_REQUIRE_GPU=1 xargs -P "$(getconf _NPROCESSORS_ONLN)" -L 1 sh -c '
  if compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 4 "$0" "[sanitize]" >"$2" 2>&1; then
    echo "ok      $1 $0"
  else
    echo "FAILED  $1 $0"; tail -n 40 "$2"; exit 1
  fi'
