#!/bin/sh
# run_as_test.sh PROGRAM [ARGUMENT...] runs an example for CTest, with @DATA@ standing for $TILEWELD_DATA.
# It exits with 77 for a skip. Under TILEWELD_REQUIRE_GPU=1, an example that skips for want of a GPU fails.
for argument; do
  shift
  case $argument in
  @DATA@*)
    if [ -z "${TILEWELD_DATA:-}" ]; then
      echo "skipped: TILEWELD_DATA does not name a folder of trained models"
      exit 77
    fi
    argument=$TILEWELD_DATA${argument#@DATA@}
    ;;
  esac
  set -- "$@" "$argument"
done

output=$("$@")
result=$?
printf '%s\n' "$output"
[ "$result" -eq 0 ] || exit 1
case $output in
skipped:*GPU*) if [ "${TILEWELD_REQUIRE_GPU:-}" = 1 ]; then exit 1; else exit 77; fi ;;
skipped:*) exit 77 ;;
"No GPU"*) [ "${TILEWELD_REQUIRE_GPU:-}" != 1 ] ;;
esac
