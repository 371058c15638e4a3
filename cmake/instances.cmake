# Each operator is compiled once for each element type, in a file of its own, into tileweld_<operator>_instances.
# Tests, examples and benchmarks link that library.
set(element_types float __half __nv_bfloat16 double)
# Further classes that share an operator's kernels:
set(hyena_classes hyena_mixer)
set(dilated_conv_classes dilated_conv_stack)
# The operators whose kernels others link:
set(hyena_base fft_conv)
set(training_base triangle dilated_conv ode gru)

# tileweld_engine_declaration(VARIABLE OPERATOR ENGINE) names the function that holds an engine's kernels.
function(tileweld_engine_declaration variable operator engine)
  set(engine "tileweld::detail::${operator}::${engine}")
  set(${variable}
      "template tileweld::result<tileweld::detail::owner<${engine}>> tileweld::detail::load_engine<${engine}>(\
const ${engine}::problem_type&, const tileweld::detail::device_facts&, const tileweld::${operator}_options&, cudaStream_t)"
      PARENT_SCOPE)
endfunction()

# Ninja starts on targets in the order in which they are added, and this one has the longest files.
if(TILEWELD_OPERATORS STREQUAL tileweld_all_operators)
  add_library(tileweld_training_instances STATIC EXCLUDE_FROM_ALL)
endif()

foreach(operator IN LISTS TILEWELD_OPERATORS)
  add_library(tileweld_${operator}_instances STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(tileweld_${operator}_instances PUBLIC tileweld_development)
  set(includes "#include <tileweld/${operator}.cuh>\n")
  foreach(base IN LISTS ${operator}_base)
    target_link_libraries(tileweld_${operator}_instances PUBLIC tileweld_${base}_instances)
    string(APPEND includes "#include <${base}_instances.cuh>\n")
  endforeach()
  foreach(type IN LISTS element_types)
    tileweld_engine_declaration(kernels ${operator} "engine<${type}, tileweld::automatic_tiles>")
    string(APPEND ${operator}_externs "extern ${kernels};\n")
    set(content "${includes}\n${kernels};\n")
    foreach(class IN ITEMS ${operator} ${${operator}_classes})
      string(APPEND content "template class tileweld::${class}<${type}>;\n")
    endforeach()
    string(MAKE_C_IDENTIFIER "${operator}<${type}>" name)
    set(source ${PROJECT_BINARY_DIR}/instances/${name}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT "@content@" @ONLY)
    target_sources(tileweld_${operator}_instances PRIVATE ${source})
    list(APPEND tileweld_${operator}_instance_sources ${source})
  endforeach()
  # A file that builds on an engine includes this, and links its kernels instead of compiling them again.
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/instances/${operator}_instances.cuh
       CONTENT "#pragma once\n#include <tileweld/${operator}.cuh>\n\n@${operator}_externs@" @ONLY)
  target_include_directories(tileweld_${operator}_instances SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/instances)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    # nvcc takes a kernel that an extern engine's members start with for one that such a file launches.
    target_compile_options(tileweld_${operator}_instances INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-diag-suppress=20280>)
  endif()
endforeach()

# The training classes go into tileweld_training_instances. They link the forward kernels, and share their GEMMs.
if(NOT TARGET tileweld_training_instances)
  return()
endif()
set(tileweld_training training) # beside the operators, where a list of them also takes it

function(tileweld_add_training_source name content)
  set(source ${PROJECT_BINARY_DIR}/instances/${name}_training.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "@content@" @ONLY)
  target_sources(tileweld_training_instances PRIVATE ${source})
  set(tileweld_training_instance_sources ${tileweld_training_instance_sources} ${source} PARENT_SCOPE)
endfunction()

# The FFT's backward kernels take longest, and Hyena links them too.
foreach(type IN LISTS element_types)
  tileweld_engine_declaration(kernels fft_conv backward::engine<${type}>)
  tileweld_add_training_source(fft_conv_${type} "#include <tileweld/fft_conv_training.cuh>\n${kernels};\n")
  string(APPEND fft_conv_training_kernels "extern ${kernels};\n")
endforeach()
set(hyena_training_kernels "${fft_conv_training_kernels}")

set(products "#include <tileweld/training/products.cuh>\n")
set(linked_products "${products}")
foreach(type IN ITEMS float __nv_bfloat16 double)
  set(load "template tileweld::status tileweld::detail::training::products<${type}>::load(precision, const device_facts&);\n")
  tileweld_add_training_source(gemm_${type} "${products}${load}")
  string(APPEND linked_products "extern ${load}")
endforeach()

set(ode_classes ode_field)
foreach(operator IN LISTS TILEWELD_OPERATORS)
  target_link_libraries(tileweld_training_instances PUBLIC tileweld_${operator}_instances)
  set(content "#include <tileweld/${operator}_training.cuh>\n#include <${operator}_instances.cuh>\n${linked_products}")
  string(APPEND content "${${operator}_training_kernels}")
  foreach(class IN ITEMS ${operator} ${${operator}_classes})
    foreach(type IN LISTS element_types)
      string(APPEND content "template class tileweld::training<tileweld::${class}_traits<${type}>>;\n")
    endforeach()
  endforeach()
  tileweld_add_training_source(${operator} "${content}")
endforeach()
