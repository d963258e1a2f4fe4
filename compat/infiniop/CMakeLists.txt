# InfiniCore's three C libraries, on Stridewise's public C interface.

set(generated_headers "${CMAKE_CURRENT_BINARY_DIR}/include")
include(generate.cmake)
include(signatures.cmake)
write_infiniop_sources()

add_library(infinirt SHARED runtime.cc)
add_library(infiniccl SHARED collectives.cc)
add_library(infiniop SHARED descriptors.cc operators.cc "${CMAKE_CURRENT_BINARY_DIR}/entry_points.cc")
# The current device is libinfinirt's, so that all three see the same one.
target_link_libraries(infiniccl PUBLIC infinirt)
target_link_libraries(infiniop PUBLIC infinirt)

# InfiniCore's clients look in lib and include, whatever the system's convention is.
file(RELATIVE_PATH to_stridewise "${CMAKE_INSTALL_PREFIX}/lib" "${CMAKE_INSTALL_FULL_LIBDIR}")
set(origin "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
foreach(target infinirt infiniccl infiniop)
  add_library(Stridewise::${target} ALIAS ${target})
  target_link_libraries(${target} PRIVATE stridewise stridewise_warnings)
  target_include_directories(${target} PRIVATE . PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<BUILD_INTERFACE:${generated_headers}>")
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${origin};${origin}/${to_stridewise}")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE
      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  endif()
  install(TARGETS ${target} EXPORT Stridewise LIBRARY DESTINATION lib INCLUDES DESTINATION include)
endforeach()
install(DIRECTORY include/ "${generated_headers}/" DESTINATION include)
configure_file(infiniop.pc.in infiniop.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/infiniop.pc" DESTINATION lib/pkgconfig)
