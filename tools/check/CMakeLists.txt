# The runner of GGUF test files. It sees only the public headers; whoever links it brings the C
# interface, so that the Python module can use its own.
add_library(stridewise_check STATIC
  case.cc comparison.cc elements.cc gguf.cc infiniop_cases.cc runner.cc)
target_compile_features(stridewise_check PUBLIC cxx_std_20)
target_include_directories(stridewise_check PUBLIC .. "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(stridewise_check PUBLIC stridewise_warnings)

add_executable(infiniop-test infiniop_test.cc)
target_link_libraries(infiniop-test PRIVATE stridewise_check stridewise)

file(RELATIVE_PATH libraries_from_programs "${CMAKE_INSTALL_FULL_BINDIR}"
     "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(infiniop-test PROPERTIES
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${libraries_from_programs}")
install(TARGETS infiniop-test)
