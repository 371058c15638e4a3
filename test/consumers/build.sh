#!/usr/bin/env bash
# build.sh FOLDER [STEP...] builds other people's projects against a copy of this one, in an empty FOLDER outside the
# checkout. The programs land in FOLDER/bin, for run.sh. TILEWELD_OLD_NVCC names a CUDA 12 compiler to try as well.
set -euo pipefail
unset CUDAARCHS # one project must have no architecture set
here=$(cd "$(dirname "$0")" && pwd)
root=$(dirname "$(dirname "$here")")
mkdir -p "${1:?usage: build.sh FOLDER [STEP...]}/bin"
cd "$1"
shift
work=$PWD
copy=$work/tileweld
strict=("-I$copy/include" -Werror=all-warnings "-Xcompiler=-Wall,-Wextra,-Wshadow")
hopper=-gencode=arch=compute_90a,code=sm_90a

# cmake_consumer NAME HOW FROM TARGET ARCHITECTURES
cmake_consumer() {
  mkdir "$1"
  cp "$here/cmake/CMakeLists.txt" "$here/program.cu" "$1"
  cmake -S "$1" -B "$1/build" -DHOW="$2" -DFROM="$3" -DTARGET_NAME="$4" ${5:+"-DCMAKE_CUDA_ARCHITECTURES=$5"}
  cmake --build "$1/build"
  cp "$1/build/program" "bin/$1"
}

step_subdirectory() { cmake_consumer subdirectory.90a add_subdirectory "$copy" tileweld 90a; }
step_fetch() { cmake_consumer fetch.80 FetchContent "$copy" dilated_conv 80; }

step_subfolder() {
  mkdir -p subfolder/kernels
  cp "$here/subfolder/CMakeLists.txt" subfolder
  cp "$here/subfolder/kernels.cmake" subfolder/kernels/CMakeLists.txt
  cp "$here/program.cu" subfolder/kernels
  cmake -S subfolder -B subfolder/build -DFROM="$copy" -DCMAKE_CUDA_ARCHITECTURES=80
  cmake --build subfolder/build
  cp subfolder/build/kernels/program bin/subfolder.80
}

step_package() {
  cmake -S "$copy" -B package
  cmake --install package --prefix "$work/installed"
  mv installed moved
  cmake_consumer moved.86 find_package "$work/moved" tileweld 86
  (cd package && cpack)
  mkdir archive
  tar -xzf package/tileweld-*.tar.gz -C archive --strip-components=1
  cmake_consumer archive.none find_package "$work/archive" dilated_conv ""
}

step_nvcc() {
  nvcc -std=c++17 "${strict[@]}" -arch=sm_89 "$here/program.cu" -o bin/nvcc.89
  nvcc -std=c++20 "${strict[@]}" -arch=sm_90 "$here/program.cu" -o bin/cxx20.90
  nvcc -std=c++17 "${strict[@]}" -arch=sm_120 "$here/program.cu" -o bin/nvcc.120
}

step_mixed() {
  nvcc "${strict[@]}" -gencode=arch=compute_75,code=sm_75 -gencode=arch=compute_80,code=sm_80 $hopper \
    "$here/program.cu" -o bin/nvcc.mixed
}

step_libraries() {
  nvcc "${strict[@]}" -c -Xcompiler=-fPIC -arch=sm_80 -Dmain=first_main "$work/returning.cu" -o first.o
  nvcc "${strict[@]}" -c -Xcompiler=-fPIC $hopper -Dmain=second_main "$work/returning.cu" -o second.o
  link_libraries both
  link_libraries apart -Xlinker=-Bsymbolic
}

step_shared_code() {
  nvcc "${strict[@]}" -c $hopper -DNAME=second_main "$here/shared_code.cu" -o shared_code.o
  for other in 80 90; do
    nvcc "${strict[@]}" -c -arch=sm_$other -DNAME=first_main "$here/shared_code.cu" -o shared_code_$other.o
    nvcc "$here/two_libraries.cpp" shared_code_$other.o shared_code.o -o bin/first_$other.shared
    nvcc "$here/two_libraries.cpp" shared_code.o shared_code_$other.o -o bin/last_$other.shared
  done
}

# link_libraries NAME FLAG...
link_libraries() {
  for library in first second; do nvcc -shared "${@:2}" $library.o -o "bin/lib${library}_$1.so"; done
  # shellcheck disable=SC2016
  c++ "$here/two_libraries.cpp" -Lbin "-lfirst_$1" "-lsecond_$1" '-Wl,-rpath,$ORIGIN' -o "bin/libraries.$1"
}

# No name in the headers is one that windows.h defines as a macro. Comments and texts may hold them.
step_windows() {
  local names='near|far|pascal|cdecl|small|hyper|interface|IN|OUT|OPTIONAL|CONST|VOID|ERROR|TRUE|FALSE'
  find "$copy/include" -name '*.cuh' -exec sed -E 's/"([^"\\]|\\.)*"//g; s|//.*||' {} + >code.txt
  if grep -E "\b($names)\b|\b(min|max) *\(" code.txt; then return 1; fi
}

step_headers() {
  (cd "$copy/include" && find tileweld -name '*.cuh' | sort) | sed 's/.*/#include <&>/' >all_first.cu
  while read -r line; do
    echo "$line" | tee alone.cu
    nvcc "${strict[@]}" $hopper -ptx alone.cu -o /dev/null
  done <all_first.cu
  { tac all_first.cu && echo 'int main() {}'; } >all_second.cu
  nvcc "${strict[@]}" $hopper all_first.cu all_second.cu -o all_headers
}

step_rejections() {
  for operator in fft_conv hyena triangle dilated_conv ode gru; do
    rejects "$operator" "int" "float, __half"
    rejects "$operator" "float, int" "iles"
  done
}

# rejects OPERATOR TEMPLATE_ARGUMENTS PART_OF_THE_MESSAGE
rejects() {
  printf '#include <tileweld/%s.cuh>\ntemplate class tileweld::%s<%s>;\n' "$1" "$1" "$2" >rejected.cu
  if nvcc "-I$copy/include" -cuda rejected.cu -o /dev/null 2>rejected.log; then return 1; fi
  grep "static assertion failed.*$3" rejected.log || { cat rejected.log && return 1; }
}

step_no_architecture() { nvcc "${strict[@]}" -c "$here/operators.cu" -o no_architecture.o; }

step_sm_120() { nvcc -std=c++20 "${strict[@]}" -gencode=arch=compute_120,code=sm_120 -c "$here/operators.cu" -o sm_120.o; }

# instances_for ARCHITECTURE CLASS<TYPE>... The project's own build covers 90a, and the PyTorch package 80.
instances_for() {
  for instance in "${@:2}"; do
    printf '#include <tileweld/%s.cuh>\ntemplate class tileweld::%s;\n' "${instance%<*}" "$instance"
  done >"sm_$1.cu"
  nvcc "${strict[@]}" "-gencode=arch=compute_$1,code=sm_$1" -c "sm_$1.cu" -o "sm_$1.o"
}
step_sm_89() { instances_for 89 'hyena<float>'; }
step_sm_90() { instances_for 90 'ode<__half>' 'gru<float>'; }
step_sm_100() { instances_for 100 'triangle<float>' 'dilated_conv<__half>'; }

step_old_nvcc() {
  "$TILEWELD_OLD_NVCC" -std=c++17 "${strict[@]}" $hopper -c "$here/operators.cu" -o old_nvcc.o
  "$TILEWELD_OLD_NVCC" -std=c++17 "${strict[@]}" $hopper "$here/program.cu" -o bin/old_nvcc.90a
}

if [ "${1:-}" = --step ]; then
  "step_$2"
  exit
fi

# The README's program is the one that these projects build.
sed -n '/^```cpp$/,/^```$/{/^```/!p}' "$root/README.md" | diff - <(sed -n '/^#include/,$p' "$here/program.cu")

mkdir "$copy"
cp -r "$root"/{CMakeLists.txt,LICENSE,cmake,include} "$copy"
git -C "$copy" init --quiet --initial-branch=main
git -C "$copy" add .
git -C "$copy" -c user.name=consumer -c user.email=consumer@example.com commit --quiet --message=copy
sed '$s/.*/  return 0;\n}/' "$here/program.cu" >returning.cu # only main may leave its return out

steps=(${TILEWELD_OLD_NVCC:+old_nvcc} headers sm_120 sm_89 sm_90 sm_100 windows no_architecture subdirectory subfolder
  fetch package nvcc mixed libraries shared_code rejections)
# shellcheck disable=SC2016
printf '%s\n' "${@:-${steps[@]}}" | xargs -P "$(getconf _NPROCESSORS_ONLN)" -I STEP sh -c '
  if bash "$0" . --step "$1" >"$1.log" 2>&1; then echo "ok      $1"; else echo "FAILED  $1"; tail -n 40 "$1.log"; exit 1; fi
' "$here/build.sh" STEP
