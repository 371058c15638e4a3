# How the project's own programs are compiled. Nothing here reaches a consumer.
set(TILEWELD_OPERATORS "${tileweld_all_operators}" CACHE STRING "The operators whose programs are built")
# Off unless asked for: another compiler has other warnings and spills.
option(TILEWELD_STRICT "Fail on a warning, and on a register spill or a serialised wgmma in a Hopper kernel"
       $ENV{TILEWELD_STRICT})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(TILEWELD_OPERATORS STREQUAL tileweld_all_operators)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON) # for the PyTorch example
endif()

add_library(tileweld_development INTERFACE)
target_link_libraries(tileweld_development INTERFACE tileweld::tileweld CUDA::cudart_static)
target_include_directories(tileweld_development INTERFACE ${PROJECT_SOURCE_DIR}/examples)
target_compile_options(tileweld_development INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
                                                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wshadow>")
# PyTorch's extensions are built with these, so the library must not lean on the 16-bit types' operators.
target_compile_definitions(
  tileweld_development
  INTERFACE __CUDA_NO_HALF_OPERATORS__ __CUDA_NO_HALF_CONVERSIONS__ __CUDA_NO_HALF2_OPERATORS__
            __CUDA_NO_BFLOAT16_OPERATORS__ __CUDA_NO_BFLOAT16_CONVERSIONS__)

if(TILEWELD_STRICT)
  target_compile_options(tileweld_development INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Werror>
                                                        $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  if(CMAKE_BUILD_TYPE STREQUAL "Release")
    list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/check_kernels.sh)
  endif()
endif()

# Each operator is compiled once for each element type, in a file of its own, into tileweld_<operator>_instances.
# Tests, examples and benchmarks link that library.
foreach(operator IN LISTS TILEWELD_OPERATORS)
  set(listing ${PROJECT_SOURCE_DIR}/test/${operator}/instances.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${listing})
  file(STRINGS ${listing} units)
  add_library(tileweld_${operator}_instances STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(tileweld_${operator}_instances PUBLIC tileweld_development)
  foreach(unit IN LISTS units)
    string(REGEX MATCH "^[^ ]+" name "${unit}")
    string(MAKE_C_IDENTIFIER "${name}" name)
    string(REGEX REPLACE "([^ ]+) *" "template class tileweld::\\1;\n" definitions "${unit}")
    set(source ${PROJECT_BINARY_DIR}/instances/${name}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT "#include <tileweld/@operator@.cuh>\n\n@definitions@" @ONLY)
    target_sources(tileweld_${operator}_instances PRIVATE ${source})
    list(APPEND tileweld_${operator}_instance_sources ${source})
  endforeach()
endforeach()
