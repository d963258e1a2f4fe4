# Two clients of InfiniCore's C interface, built against an installed Stridewise:
#   cmake -S examples/infiniop -B build/clients -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/clients
cmake_minimum_required(VERSION 3.24)
project(InfiniopExamples LANGUAGES C CXX)

find_package(Stridewise 0.1 REQUIRED)
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)

add_executable(add_bias add_bias.c)
target_link_libraries(add_bias PRIVATE Stridewise::infiniop)

add_executable(next_token next_token.cc)
target_link_libraries(next_token PRIVATE Stridewise::infiniop Stridewise::infiniccl)
