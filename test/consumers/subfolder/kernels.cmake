enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 14) # which the library's target must raise
add_executable(program program.cu)
target_link_libraries(program PRIVATE tileweld::dilated_conv)
