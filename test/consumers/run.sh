#!/usr/bin/env bash
# run.sh FOLDER runs the programs that build.sh left in FOLDER/bin, on an H100. A program's extension names the
# architectures that it was built for, which decide the path that it must take or the advice that it must give.
failed=0
for program in "${1:?usage: run.sh FOLDER}"/bin/*; do
  case $program in
  *.so) continue ;;
  *.90a | *.mixed) expected='^353 on the hopper path$' ;;
  *.none | *.120) expected='compile with -arch=sm_90a' ;;
  *.both) expected='^353 on the [a-z]+ path.353 on the [a-z]+ path$' ;;
  *.shared) expected='^0\.20.(0\.20|create: .* for the same architectures)$' ;;
  *.apart) expected='^353 on the portable path.353 on the hopper path$' ;;
  *) expected='^353 on the portable path$' ;;
  esac
  output=$("$program" 2>&1)
  if [[ $output =~ $expected ]]; then verdict=ok; else verdict=FAILED failed=1; fi
  printf '%-7s %-18s %s\n' "$verdict" "$(basename "$program")" "${output//$'\n'/; }"
done
exit $failed
