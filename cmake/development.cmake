# How the project's own programs are compiled. Nothing here reaches a consumer.
set(TILEWELD_OPERATORS "${tileweld_all_operators}" CACHE STRING "The operators whose programs are built")
if("hyena" IN_LIST TILEWELD_OPERATORS AND NOT "fft_conv" IN_LIST TILEWELD_OPERATORS) # it links the FFT's kernels
  list(PREPEND TILEWELD_OPERATORS fft_conv)
endif()
# Off unless asked for: another compiler has other warnings and spills.
option(TILEWELD_STRICT "Fail on a warning, and on a register spill or a serialised wgmma in a Hopper kernel"
       $ENV{TILEWELD_STRICT})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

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
