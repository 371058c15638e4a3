# The extension of the Python package. The root's pyproject.toml builds it.
cmake_minimum_required(VERSION 3.26)
project(tileweld_python LANGUAGES CXX)

include(architectures.cmake)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_subdirectory(../.. tileweld EXCLUDE_FROM_ALL)

# Every class and type in a file of its own, so that they compile side by side.
add_library(tileweld_development INTERFACE)
target_link_libraries(tileweld_development INTERFACE tileweld::tileweld CUDA::cudart_static)
get_directory_property(tileweld_all_operators DIRECTORY ../.. DEFINITION tileweld_all_operators)
set(TILEWELD_OPERATORS ${tileweld_all_operators})
include(../../cmake/instances.cmake)

python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI binding/module.cpp)
target_link_libraries(_native PRIVATE tileweld_training_instances)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION tileweld)
