#!/usr/bin/env bash
# every_kernel.sh LOGS FOLDER... fails unless each kernel under include/tileweld/FOLDER is named in some
# LOGS/FOLDER.*.log, which --kernel-log wrote. A template counts as reached when any of its instances is. The kernels
# in the operators' backward/ folders are those of the FOLDER training.
set -euo pipefail
logs=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

# The name that follows __global__, past any launch bounds.
kernel_name='__global__\s+void\s+(?:__launch_bounds__(\((?:[^()]|(?1))*\))\s*)?\K\w+'
count=0
missed=0
for folder; do
  sources=(--exclude-dir=backward "include/tileweld/$folder")
  if [ "$folder" = training ]; then sources=(include/tileweld/training include/tileweld/*/backward); fi
  for name in $(grep -rhPzo "$kernel_name" "${sources[@]}" | tr '\0' '\n'); do
    count=$((count + 1))
    if grep -Eq "(^|[ :])$name([<(]|\$)" "$logs/$folder".*.log; then continue; fi
    echo "no case of $folder launches and checks $name"
    missed=$((missed + 1))
  done
done
echo "$((count - missed)) of $count kernels were reached"
((count > 0 && missed == 0))
