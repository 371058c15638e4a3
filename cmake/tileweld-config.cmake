include(CMakeFindDependencyMacro)
find_dependency(CUDAToolkit 12)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/tileweld-targets.cmake)
