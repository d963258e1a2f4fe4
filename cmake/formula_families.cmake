# Compiles the CPU's map, reduce and rows kernels once for each file of src/ops/formulas, so that
# families build in parallel and an edit rebuilds one. map/losses.inc must define `LossesMap`.

function(add_formula_families library)
  set(lists "")
  foreach(engine Map Reduce Rows)
    string(TOLOWER ${engine} folder)
    string(TOUPPER ${engine} upper)
    file(GLOB files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src"
         src/ops/formulas/${folder}/*.inc)
    string(APPEND lists "#define SW_${upper}_FAMILIES(X, Kernel)")
    foreach(file IN LISTS files)
      cmake_path(GET file STEM stem)
      string(REPLACE "_" ";" words ${stem})
      set(family "")
      foreach(word IN LISTS words)
        string(SUBSTRING ${word} 0 1 initial)
        string(SUBSTRING ${word} 1 -1 rest)
        string(TOUPPER ${initial} initial)
        string(APPEND family ${initial}${rest})
      endforeach()
      string(APPEND family ${engine})
      string(APPEND lists " X(Kernel, ${family})")
      set(target stridewise_${folder}_${stem})
      add_library(${target} OBJECT src/backends/cpu/kernels/${folder}.cc)
      target_link_libraries(${target} PRIVATE stridewise_options)
      target_compile_definitions(${target} PRIVATE
        SW_FAMILY=${family} SW_FAMILY_FILE="${file}" SW_FAMILY_LOOKUP=kernel_in_${family})
      # By default g++ copies a struct of over about 130 bytes through memory, and the passes of a
      # row formula hand each other lists of blocks.
      if(engine STREQUAL Rows AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
        target_compile_options(${target} PRIVATE --param=sra-max-scalarization-size-Ospeed=2048)
      endif()
      # The linter need see each kernel file once. It sees the formulas in the operators' files.
      list(FIND files ${file} place)
      if(place GREATER 0)
        set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
      endif()
      target_sources(${library} PRIVATE $<TARGET_OBJECTS:${target}>)
    endforeach()
    string(APPEND lists "\n")
  endforeach()
  file(CONFIGURE OUTPUT families/formula_families.h CONTENT "${lists}")
  set_source_files_properties(src/backends/cpu/kernels/lookup.cc PROPERTIES
    INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/families")
endfunction()
