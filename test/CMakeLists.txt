add_subdirectory(emulator)
add_subdirectory(manual)

# One executable for each folder, and two CTest entries for each: the host cases, and the cases tagged [gpu].
# The emulated programs share its host objects.
function(tileweld_add_tests folder)
  file(GLOB host_sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  file(GLOB device_sources CONFIGURE_DEPENDS ${folder}/*.cu)
  add_executable(test_${folder} ${device_sources})
  target_link_libraries(test_${folder} PRIVATE tileweld_testing ${ARGN})
  if(host_sources)
    add_library(test_${folder}_host OBJECT ${host_sources})
    target_link_libraries(test_${folder}_host PRIVATE tileweld_development Catch2::Catch2)
    target_include_directories(test_${folder}_host PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_precompile_headers(test_${folder}_host PRIVATE support/testing.hpp)
    target_sources(test_${folder} PRIVATE $<TARGET_OBJECTS:test_${folder}_host>)
  endif()
  add_test(NAME ${folder}.host COMMAND test_${folder} "~[gpu]")
  add_test(NAME ${folder}.gpu COMMAND test_${folder} "[gpu]")
  # Catch2 exits with 4 both when all is skipped and when four checks fail, so the summary decides.
  set_tests_properties(${folder}.gpu PROPERTIES RESOURCE_LOCK gpu SKIP_REGULAR_EXPRESSION
                                                 "test cases: +[0-9]+ \\|( +0 passed \\|)? +[0-9]+ skipped\n")
  if(COMMAND tileweld_add_emulated_tests AND NOT folder STREQUAL splice)
    tileweld_add_emulated_tests(${folder} ${device_sources})
  endif()
endfunction()

tileweld_add_tests(core)
target_include_directories(test_core_host SYSTEM PRIVATE ${CUDAToolkit_TARGET_DIR}/include/cccl) # from CUDA 13 on
tileweld_add_tests(gemm)
foreach(operator IN LISTS TILEWELD_OPERATORS tileweld_training)
  tileweld_add_tests(${operator} tileweld_${operator}_instances)
endforeach()
if(TARGET tileweld_splice)
  tileweld_add_tests(splice tileweld_splice)
endif()

if(TILEWELD_EMULATE)
  add_test(NAME every_kernel COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/emulator/every_kernel.sh ${tileweld_kernel_logs} gemm
                                     ${TILEWELD_OPERATORS} ${tileweld_training})
  set_tests_properties(every_kernel PROPERTIES LABELS emulated FIXTURES_REQUIRED kernel_logs)
endif()
