# A project outside Stridewise, in one language: C or CXX.
cmake_minimum_required(VERSION 3.24)
project(Consumer LANGUAGES ${LANGUAGE})

find_package(Stridewise 0.1 REQUIRED)
add_executable(consumer $<IF:$<STREQUAL:${LANGUAGE},C>,main.c,main.cc>)
target_link_libraries(consumer PRIVATE Stridewise::stridewise)
