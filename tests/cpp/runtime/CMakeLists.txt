# The accelerators' runtime: the allocator, the cache on disk and the OpenCL driver.
add_library(fake_opencl MODULE fake_opencl.cc)
target_include_directories(fake_opencl PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_features(fake_opencl PRIVATE cxx_std_20)
target_link_libraries(fake_opencl PRIVATE stridewise_warnings)
set_target_properties(fake_opencl PROPERTIES CXX_VISIBILITY_PRESET default)

add_executable(runtime_tests
  allocator_test.cc disk_cache_test.cc opencl_discovery_test.cc opencl_test.cc)
add_dependencies(runtime_tests fake_opencl)
target_compile_definitions(runtime_tests PRIVATE FAKE_OPENCL="$<TARGET_FILE:fake_opencl>")
target_compile_options(runtime_tests PRIVATE -O0)
target_link_libraries(runtime_tests PRIVATE stridewise_internal GTest::gtest_main)
gtest_discover_tests(runtime_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 300 ENVIRONMENT "POCL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/pocl")
