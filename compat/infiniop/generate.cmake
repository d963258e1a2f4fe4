# Turns the rows of signatures.cmake into headers and into the functions that they declare.

set(includes "")
set(entry_points "")

# Declares a function in `header` and defines it in `entry_points`. Parameters are a list.
function(add_entry_point name parameters body)
  list(JOIN parameters ",\n    " parameters)
  set(header "${header}SW_INFINI_API ${name}(\n    ${parameters});\n" PARENT_SCOPE)
  set(entry_points "${entry_points}infiniStatus_t ${name}(\n    ${parameters}) {\n  return ${body};\n}\n"
      PARENT_SCOPE)
endfunction()

# Appends "TYPE name" to the list `parameters` for each of the names.
function(add_parameters type)
  list(TRANSFORM ARGN PREPEND "${type} " OUTPUT_VARIABLE added)
  set(parameters ${parameters} ${added} PARENT_SCOPE)
endfunction()

# Appends declarations to `parameters`, and sets `extras` to ", name" for each.
function(add_extras)
  list(TRANSFORM ARGN REPLACE ".* " ", " OUTPUT_VARIABLE names)
  list(JOIN names "" names)
  set(extras "${names}" PARENT_SCOPE)
  set(parameters ${parameters} ${ARGN} PARENT_SCOPE)
endfunction()

# infiniop(FILE STEM [OUT names] [IN names] [UPDATED names] [CREATE declarations]
#          [RUN declarations] [TYPES text] [EXTENDS stem] [NO_WORKSPACE] [UNDESCRIBED_OUTPUTS])
# An operator that EXTENDS the one before it shares its header, descriptor type and two functions.
function(infiniop file stem)
  cmake_parse_arguments(PARSE_ARGV 2 arg
    "NO_WORKSPACE;UNDESCRIBED_OUTPUTS" "TYPES;EXTENDS" "OUT;IN;UPDATED;CREATE;RUN")
  if(arg_EXTENDS)
    set(type "infiniop${arg_EXTENDS}Descriptor_t")
  else()
    set(type "infiniop${stem}Descriptor_t")
    set(header "typedef struct InfiniopDescriptor* ${type};\n")
    if(arg_TYPES)
      string(APPEND header "${arg_TYPES};\n")
    endif()
    string(APPEND includes "#include \"infiniop/ops/${file}.h\"\n")
    if(NOT arg_NO_WORKSPACE)
      add_entry_point(infiniopGet${stem}WorkspaceSize "${type} descriptor;size_t* size"
                      "get_workspace_size(descriptor, size)")
    endif()
    add_entry_point(infiniopDestroy${stem}Descriptor "${type} descriptor" "destroy(descriptor)")
  endif()

  set(tensors ${arg_OUT} ${arg_IN} ${arg_UPDATED})
  set(described ${tensors})
  if(arg_UNDESCRIBED_OUTPUTS)
    set(described ${arg_IN})
  endif()
  set(parameters "infiniopHandle_t handle" "${type}* descriptor")
  add_parameters(infiniopTensorDescriptor_t ${described})
  add_extras(${arg_CREATE})
  list(JOIN described ", " described)
  add_entry_point(infiniopCreate${stem}Descriptor "${parameters}"
                  "k${stem}.create(handle, descriptor, {${described}}${extras})")

  set(parameters "${type} descriptor")
  set(workspace "nullptr, kNoWorkspaceArgument")
  if(NOT arg_NO_WORKSPACE)
    list(APPEND parameters "void* workspace" "size_t workspace_size")
    set(workspace "workspace, workspace_size")
  endif()
  add_parameters("void*" ${arg_OUT})
  add_parameters("const void*" ${arg_IN})
  add_parameters("void*" ${arg_UPDATED})
  add_extras(${arg_RUN})
  list(JOIN tensors ", " tensors)
  add_entry_point(infiniop${stem} "${parameters};void* stream"
                  "k${stem}.run(descriptor, {{${tensors}}, ${workspace}, stream}${extras})")

  string(TOUPPER "STRIDEWISE_INFINIOP_OPS_${file}_H_" guard)
  set(header_of_${file} [[
/* Generated from Stridewise's table of InfiniOP's signatures. */
#ifndef @guard@
#define @guard@

#include <infiniop/operator_descriptor.h>

@header@
#endif
]])
  string(CONFIGURE "${header_of_${file}}" header_of_${file} @ONLY)
  foreach(variable header header_of_${file} includes entry_points)
    set(${variable} "${${variable}}" PARENT_SCOPE)
  endforeach()
  set(files ${files} ${file} PARENT_SCOPE)
endfunction()

# A file whose text is unchanged keeps its time.
function(write_infiniop_sources)
  foreach(file IN LISTS files)
    file(CONFIGURE OUTPUT "${generated_headers}/infiniop/ops/${file}.h"
         CONTENT "${header_of_${file}}" @ONLY)
  endforeach()
  file(CONFIGURE OUTPUT "${generated_headers}/infiniop.h" @ONLY CONTENT [[
/* All of InfiniOP's operators. Generated from Stridewise's table of their signatures. */
#ifndef STRIDEWISE_INFINIOP_H_
#define STRIDEWISE_INFINIOP_H_

/* InfiniCore's header brings this in, and a client may count on it. */
#ifdef __cplusplus
extern "C++" {
#include <vector>
}
#endif

@includes@
#endif
]])
  file(CONFIGURE OUTPUT entry_points.cc @ONLY CONTENT [[
// Generated from signatures.cmake.
#include "operators.h"

using namespace infini;

@entry_points@]])
endfunction()
