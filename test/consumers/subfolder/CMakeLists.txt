# Someone else's project, which enables CUDA in one folder alone and links tileweld in both.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

add_subdirectory(${FROM} tileweld)
add_subdirectory(kernels)

file(WRITE ${PROJECT_BINARY_DIR}/host.cpp "#include <tileweld/gru.cuh>\n")
add_library(host STATIC ${PROJECT_BINARY_DIR}/host.cpp)
target_link_libraries(host PRIVATE tileweld::gru)
