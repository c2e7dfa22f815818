# The test-only module: the CUDA source run on the host, and the 16-lane source compiled for AVX2.
cmake_minimum_required(VERSION 3.26)
project(dal3d_harness LANGUAGES CXX)

include(../../csrc/build.cmake)
add_compile_options(-O1)
set_source_files_properties(${DAL3D_SOURCES}/bindings.cpp PROPERTIES COMPILE_OPTIONS
                                                                     "-O0;-fno-sanitize=all")
# ASan cannot follow fibers from stack to stack. It still checks all other memory.
set_source_files_properties(fibers.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
if(DAL3D_SANITIZE)
  add_compile_options(--param=asan-stack=0 -fno-sanitize-address-use-after-scope)
endif()

set(cuda_files ${DAL3D_CUDA_FILES} faults.cu)
set_source_files_properties(${cuda_files} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                                                                 "-Wno-unknown-pragmas")
dal3d_module(_harness fibers.cpp ${cuda_files})
target_precompile_headers(_harness PRIVATE <cmath> <functional> <stdexcept> <string>)
set_source_files_properties(${DAL3D_SOURCES}/bindings.cpp fibers.cpp PROPERTIES
                            SKIP_PRECOMPILE_HEADERS ON) # they have other options
target_include_directories(_harness PRIVATE include)
target_compile_options(_harness PRIVATE -fno-strict-aliasing) # as CUDA code assumes
target_compile_definitions(_harness PRIVATE DAL3D_HARNESS DAL3D_GPU DAL3D_ARCHITECTURES="the host")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  dal3d_instruction_set(_harness wide_avx2 16 ${DAL3D_AVX2})
endif()
