cmake_minimum_required(VERSION 3.25)
project(
  tileweld
  VERSION 0.3.0
  DESCRIPTION "Fused CUDA operators for genomics, protein, speech and control models"
  LANGUAGES CXX)

option(TILEWELD_BUILD_TESTS "Build the tests" OFF)
option(TILEWELD_BUILD_EXAMPLES "Build the examples" OFF)
option(TILEWELD_BUILD_TOUR "Build the tour, which needs nothing but the CUDA Toolkit" OFF)
option(TILEWELD_BUILD_BENCH "Build tileweld_bench" OFF)
option(TILEWELD_INSTALL "Generate install rules" ${PROJECT_IS_TOP_LEVEL})

find_package(CUDAToolkit 12 REQUIRED)
find_package(Threads REQUIRED)

set(tileweld_all_operators fft_conv hyena triangle dilated_conv ode gru)

# The library is its headers. It asks for C++17 and passes on no flags and no architectures.
include(GNUInstallDirs)
foreach(name IN ITEMS tileweld ${tileweld_all_operators})
  add_library(tileweld_${name} INTERFACE)
  add_library(tileweld::${name} ALIAS tileweld_${name})
  set_target_properties(tileweld_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(tileweld_${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                        $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  # A CUDA feature is an error in a folder that has not enabled that language.
  target_compile_features(tileweld_${name} INTERFACE cxx_std_17 $<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_17>)
  target_link_libraries(tileweld_${name} INTERFACE CUDA::toolkit Threads::Threads)
endforeach()

if(TILEWELD_INSTALL)
  include(cmake/install.cmake)
endif()

if(TILEWELD_BUILD_TESTS OR TILEWELD_BUILD_EXAMPLES OR TILEWELD_BUILD_TOUR OR TILEWELD_BUILD_BENCH)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "CUDA architectures")
  endif()
  enable_language(CUDA)
  enable_testing()
  include(cmake/development.cmake)
  include(cmake/instances.cmake)
  include(cmake/dependencies.cmake)
  add_subdirectory(test/support)
  add_subdirectory(bench)
  add_subdirectory(examples)
  if(TILEWELD_BUILD_TESTS)
    add_subdirectory(test)
  endif()
endif()
