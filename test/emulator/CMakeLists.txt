# A card in software: see docs/testing.md. Defines tileweld_add_emulated_tests, where the host can build it.
if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64))
  message(STATUS "The emulator is left out: it needs g++ on x86-64 Linux")
  return()
endif()

execute_process(COMMAND nvidia-smi --list-gpus RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
string(COMPARE NOTEQUAL "${no_gpu}" 0 no_gpu)
option(TILEWELD_EMULATE "Run the GPU tests on the emulator too. It is on by default where there is no GPU" ${no_gpu})

file(GLOB wrappers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/include/tileweld/arch/*)
foreach(wrapper IN LISTS wrappers)
  if(NOT EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${wrapper})
    message(FATAL_ERROR "include/${wrapper} has no twin: add test/emulator/${wrapper}")
  endif()
endforeach()

# What tileweld_development gives, without CUDA's runtime. This folder comes first, so its tileweld/arch hides the real one.
add_library(tileweld_emulation INTERFACE)
target_include_directories(tileweld_emulation INTERFACE . ${PROJECT_SOURCE_DIR}/test ${PROJECT_SOURCE_DIR}/examples)
target_compile_definitions(tileweld_emulation INTERFACE $<TARGET_PROPERTY:tileweld_development,INTERFACE_COMPILE_DEFINITIONS>)
target_include_directories(tileweld_emulation SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(tileweld_emulation INTERFACE -g1 -fno-pie -fno-strict-aliasing -march=x86-64-v3 -Wno-psabi)
target_link_libraries(tileweld_emulation INTERFACE tileweld::tileweld Catch2::Catch2)
target_link_options(
  tileweld_emulation INTERFACE -no-pie -fsanitize=address,undefined LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/static_shared.ld
  LINKER:--wrap=dlopen,--wrap=cudaGetDevice,--wrap=cudaPointerGetAttributes)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)

# The card, and the tests' support. Only device code is instrumented.
file(GLOB machine CONFIGURE_DEPENDS *.cpp runtime/*.cpp)
file(GLOB support CONFIGURE_DEPENDS ../support/*.cpp)
list(FILTER support EXCLUDE REGEX background_load)
add_library(tileweld_emulator OBJECT EXCLUDE_FROM_ALL ${machine} ${support} ${PROJECT_SOURCE_DIR}/examples/common/safetensors.cpp)
target_link_libraries(tileweld_emulator PRIVATE tileweld_emulation nlohmann_json::nlohmann_json)
target_compile_options(tileweld_emulator PRIVATE $<TARGET_PROPERTY:tileweld_development,INTERFACE_COMPILE_OPTIONS> -O2)
target_compile_definitions(tileweld_emulator PRIVATE TILEWELD_CASES_FOLDER="${PROJECT_SOURCE_DIR}/test/cases")
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS -fcf-protection=none)

# tileweld_add_device_code(TARGET ARCH SOURCE...) is an object library of .cu files, as the host compiler reads them.
function(tileweld_add_device_code target arch)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL)
  target_link_libraries(${target} PRIVATE tileweld_emulation)
  target_compile_definitions(${target} PRIVATE TILEWELD_EMULATED_ARCH=${arch})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -w -fdata-sections) # warnings are nvcc's to give
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    set(wrapper ${PROJECT_BINARY_DIR}/emulated/${target}/${name}.cpp)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"emulator/language.hpp\"\n#include \"@source@\"\n" @ONLY)
    target_sources(${target} PRIVATE ${wrapper})
  endforeach()
endfunction()

file(GLOB support CONFIGURE_DEPENDS ../support/*.cu)
foreach(arch IN ITEMS 80 90 120)
  tileweld_add_device_code(tileweld_emulated_support_${arch} ${arch} ${support} ${CMAKE_CURRENT_SOURCE_DIR}/compiled_arch.cu)
  target_compile_options(tileweld_emulated_support_${arch} PRIVATE -O2)
endforeach()

# The same where every access becomes a call, which accesses.cpp takes.
function(tileweld_add_checked_code target arch)
  tileweld_add_device_code(${target} ${arch} ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/instances)
  target_compile_options(
    ${target} PRIVATE -O1 -fsanitize=address,alignment,bounds,shift,integer-divide-by-zero,signed-integer-overflow
                      -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope --param=asan-stack=0
                      --param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0)
endfunction()

# tileweld_add_emulated_program(NAME ARCH OBJECT_LIBRARIES SOURCE...) is built by default once a test runs it.
function(tileweld_add_emulated_program name arch libraries)
  if(ARGN)
    tileweld_add_checked_code(${name}_device ${arch} ${ARGN})
    list(APPEND libraries ${name}_device)
  endif()
  add_executable(${name} EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE tileweld_emulation)
  foreach(objects IN ITEMS ${libraries} tileweld_emulator tileweld_emulated_support_${arch})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()

set(tileweld_kernel_logs ${PROJECT_BINARY_DIR}/emulated/kernels PARENT_SCOPE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/emulated/kernels)

# tileweld_add_emulated_run(NAME PROGRAM ARGUMENT...)
function(tileweld_add_emulated_run name program)
  if(TILEWELD_EMULATE)
    set_target_properties(${program} PROPERTIES EXCLUDE_FROM_ALL OFF)
    add_test(NAME ${name} COMMAND ${program} --kernel-log ${tileweld_kernel_logs}/${name}.log ${ARGN})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS emulated FIXTURES_SETUP kernel_logs)
  endif()
endfunction()

# emulated_<folder> holds sm_90a's device code, emulated_<folder>_sm80 the portable code, and emulated_<folder>_sm120
# that with clusters.
function(tileweld_add_emulated_tests folder)
  set(architectures 90 80 120)
  set(suffixes "" _sm80 _sm120)
  foreach(arch suffix IN ZIP_LISTS architectures suffixes)
    set(objects "")
    if(TARGET test_${folder}_host)
      list(APPEND objects test_${folder}_host)
    endif()
    if(tileweld_${folder}_instance_sources)
      tileweld_add_checked_code(emulated_${folder}_instances_${arch} ${arch} ${tileweld_${folder}_instance_sources})
      list(APPEND objects emulated_${folder}_instances_${arch})
    endif()
    foreach(operator IN LISTS ${folder}_base)
      list(APPEND objects emulated_${operator}_instances_${arch})
    endforeach()
    tileweld_add_emulated_program(emulated_${folder}${suffix} ${arch} "${objects}" ${ARGN})
  endforeach()

  # The choice of runs and their budgets keep all of this, with its build, near 20 minutes on two cores.
  if(folder STREQUAL training)
    tileweld_add_emulated_run(training.h100 emulated_training [gpu] --cards h100:16 --seed 2 --budget 100)
    return()
  endif()
  tileweld_add_emulated_run(${folder}.h100 emulated_${folder} [gpu] --cards h100 --seed 2 --budget 320)
  tileweld_add_emulated_run(${folder}.rtx4090 emulated_${folder}_sm80 [gpu] --cards rtx4090 --seed 3 --budget 60)
  # On few SMs the rings go round sooner.
  tileweld_add_emulated_run(${folder}.two_cards emulated_${folder} [gpu] --cards rtx4090,h100:16 --seed 1 --budget 40)
  if(folder MATCHES "^(gru|ode)$") # they have kernels for clusters without wgmma
    tileweld_add_emulated_run(${folder}.rtx5090 emulated_${folder}_sm120 [gpu] --cards rtx5090 --seed 4 --budget 60)
  endif()
endfunction()

# The emulator's own cases: that it notices what it claims to.
tileweld_add_emulated_program(emulated_rules 90 "" ${CMAKE_CURRENT_SOURCE_DIR}/rules_test.cu)
tileweld_add_emulated_run(emulator emulated_rules)
