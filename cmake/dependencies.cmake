# Finds a dependency of the tests, examples or benchmark: installed; else from conda-forge, where micromamba is on the
# path; else from its source release. The library itself has none.
include(FetchContent)

function(tileweld_require package version conda_package release_url)
  set(conda_prefix ${PROJECT_BINARY_DIR}/conda/${package})
  list(APPEND CMAKE_PREFIX_PATH ${conda_prefix})
  find_package(${package} ${version} QUIET)
  find_program(TILEWELD_MICROMAMBA micromamba)
  if(NOT ${package}_FOUND AND TILEWELD_MICROMAMBA)
    message(STATUS "Installing ${conda_package} from conda-forge")
    execute_process(COMMAND ${TILEWELD_MICROMAMBA} create --yes --quiet --prefix ${conda_prefix} --channel conda-forge
                            ${conda_package})
    find_package(${package} ${version} QUIET)
  endif()
  if(NOT ${package}_FOUND)
    message(STATUS "Downloading ${release_url}")
    FetchContent_Declare(${package} URL ${release_url} DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM)
    FetchContent_MakeAvailable(${package})
  endif()
endfunction()

if(TILEWELD_BUILD_TESTS)
  # conda-forge's later builds do not link with g++ 12.
  tileweld_require(Catch2 3.4 catch2=3.6.0 https://github.com/catchorg/Catch2/archive/refs/tags/v3.6.0.tar.gz)
endif()

if(TILEWELD_BUILD_TESTS OR TILEWELD_BUILD_EXAMPLES)
  tileweld_require(nlohmann_json 3.9 nlohmann_json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)
  if("dilated_conv" IN_LIST TILEWELD_OPERATORS) # for splice
    tileweld_require(CLI11 2.3 cli11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)
    set(ZLIB_BUILD_EXAMPLES OFF)
    set(SKIP_INSTALL_ALL ON)
    tileweld_require(ZLIB 1.2.11 zlib https://github.com/madler/zlib/archive/refs/tags/v1.3.1.tar.gz)
    if(TARGET zlibstatic) # built from source, which lacks the usual name
      add_library(ZLIB::ZLIB ALIAS zlibstatic)
    endif()
  endif()
endif()

if(TILEWELD_BUILD_BENCH)
  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  tileweld_require(benchmark 1.7 benchmark https://github.com/google/benchmark/archive/refs/tags/v1.8.3.tar.gz)
endif()
