# Each operator is compiled once for each element type, in a file of its own, into tileweld_<operator>_instances.
# Tests, examples and benchmarks link that library.
set(element_types float __half __nv_bfloat16 double)
# Further classes that share an operator's kernels:
set(hyena_classes hyena_mixer)
set(dilated_conv_classes dilated_conv_stack)

foreach(operator IN LISTS TILEWELD_OPERATORS)
  add_library(tileweld_${operator}_instances STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(tileweld_${operator}_instances PUBLIC tileweld_development)
  foreach(type IN LISTS element_types)
    set(content "#include <tileweld/${operator}.cuh>\n\n")
    foreach(class IN ITEMS ${operator} ${${operator}_classes})
      string(APPEND content "template class tileweld::${class}<${type}>;\n")
    endforeach()
    string(MAKE_C_IDENTIFIER "${operator}<${type}>" name)
    set(source ${PROJECT_BINARY_DIR}/instances/${name}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT "@content@" @ONLY)
    target_sources(tileweld_${operator}_instances PRIVATE ${source})
    list(APPEND tileweld_${operator}_instance_sources ${source})
  endforeach()
endforeach()
