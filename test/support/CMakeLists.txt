# Tensor pools, for the tests, the benchmark and the tour.
add_library(tileweld_pools STATIC EXCLUDE_FROM_ALL book.cpp device_access.cu pools.cpp)
target_include_directories(tileweld_pools PUBLIC ${PROJECT_SOURCE_DIR}/test)
target_link_libraries(tileweld_pools PUBLIC tileweld_development)

if(TILEWELD_BUILD_TESTS)
  add_library(tileweld_testing STATIC background_load.cpp busy_card.cpp green_context.cpp heap.cpp second_device.cpp stretches.cpp testing.cpp)
  target_link_options(tileweld_testing INTERFACE LINKER:--undefined=__wrap_cudaGetDevice,--wrap=cudaGetDevice,--wrap=cudaPointerGetAttributes)
  target_link_libraries(tileweld_testing PUBLIC tileweld_pools tileweld_safetensors Catch2::Catch2WithMain PRIVATE CUDA::cublas)
  set_source_files_properties(testing.cpp PROPERTIES COMPILE_DEFINITIONS
                                                     TILEWELD_CASES_FOLDER="${PROJECT_SOURCE_DIR}/test/cases")
  target_precompile_headers(tileweld_testing PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/testing.hpp>)
endif()
