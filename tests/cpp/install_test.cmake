# One STEP of the tests of an installed build, run with `cmake -P`. "install" comes first.

set(prefix "${SCRATCH}/prefix")
set(libraries "${prefix}/${LIBDIR}")
set(consumer "${CMAKE_CURRENT_LIST_DIR}/consumer")

# Leaves the command's standard output in `output`.
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE text ECHO_OUTPUT_VARIABLE COMMAND_ECHO STDOUT
                  COMMAND_ERROR_IS_FATAL ANY)
  set(output "${text}" PARENT_SCOPE)
endfunction()

if(STEP STREQUAL "install")
  file(REMOVE_RECURSE "${SCRATCH}")
  unset(ENV{DESTDIR})
  run("${CMAKE_COMMAND}" --install "${BUILD}" --config "${CONFIG}" --prefix "${prefix}")
elseif(STEP STREQUAL "find_package")
  foreach(language C CXX)
    run("${CMAKE_COMMAND}" -S "${consumer}" -B "${SCRATCH}/${language}" -G "${GENERATOR}"
        "-DLANGUAGE=${language}" "-DCMAKE_PREFIX_PATH=${prefix}"
        "-DCMAKE_${language}_COMPILER=${${language}_COMPILER}" "-DCMAKE_${language}_FLAGS=${FLAGS}"
        "-DCMAKE_RUNTIME_OUTPUT_DIRECTORY=$<1:${SCRATCH}/${language}>")
    run("${CMAKE_COMMAND}" --build "${SCRATCH}/${language}")
    run("${SCRATCH}/${language}/consumer")
  endforeach()
elseif(STEP STREQUAL "pkg_config")
  find_program(pkg_config NAMES pkg-config pkgconf)
  if(NOT pkg_config)
    message("Skipped: needs pkg-config")
    return()
  endif()
  set(ENV{PKG_CONFIG_PATH} "${libraries}/pkgconfig")
  run("${pkg_config}" --cflags --libs stridewise)
  separate_arguments(flags UNIX_COMMAND "${FLAGS} ${output}")
  run("${C_COMPILER}" -std=c99 -pedantic-errors "${consumer}/main.c" ${flags}
      "-Wl,-rpath,${libraries}" -o "${SCRATCH}/pkg_config_consumer")
  run("${SCRATCH}/pkg_config_consumer")
elseif(STEP STREQUAL "exports")
  run("${NM}" --dynamic --defined-only --portability "${libraries}/libstridewise.so")
  string(REGEX MATCHALL "[^\n]+" exported "${output}")
  list(TRANSFORM exported REPLACE " .*" "")
  file(STRINGS "${prefix}/${INCLUDEDIR}/stridewise/stridewise.h" declared REGEX "^SW_API ")
  string(REGEX MATCHALL "sw_[a-z0-9_]+\\(" declared "${declared}")
  list(TRANSFORM declared REPLACE "\\(" "")
  list(SORT exported)
  list(SORT declared)
  if(NOT declared OR NOT exported STREQUAL declared)
    message(FATAL_ERROR "expected the header's functions, ${declared}, got ${exported}")
  endif()
else()
  message(FATAL_ERROR "unknown step '${STEP}'")
endif()
