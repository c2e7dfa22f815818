# Compiler settings shared by the package and by the test harness.
set(DAL3D_SOURCES ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it would mix code for different instruction sets

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB DAL3D_CPU_FILES CONFIGURE_DEPENDS ${DAL3D_SOURCES}/*/cpu.cpp)
file(GLOB DAL3D_CUDA_FILES CONFIGURE_DEPENDS ${DAL3D_SOURCES}/*/*.cu)
set(DAL3D_AVX2 -mavx2 -mfma -mf16c -mbmi -mbmi2)

include_directories(${DAL3D_SOURCES})
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-ffp-contract=off>")

set(DAL3D_SANITIZE "" CACHE STRING "Sanitizers for the C++ code, such as address,undefined")
if(DAL3D_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-O1;-g1;-fsanitize=${DAL3D_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${DAL3D_SANITIZE})
  # pybind11 would take a third of the build.
  set_source_files_properties(${DAL3D_SOURCES}/bindings.cpp PROPERTIES COMPILE_OPTIONS
                                                                       "-O0;-fno-sanitize=all")
endif()

function(dal3d_module name)
  pybind11_add_module(${name} NO_EXTRAS ${DAL3D_SOURCES}/bindings.cpp ${ARGN})
  target_compile_definitions(${name} PRIVATE DAL3D_MODULE=${name})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
endfunction()

# Compiles every cpu.cpp for instruction set `isa`. Add sets from oldest to newest: if several emit
# the same inline function, the linker keeps the first.
function(dal3d_instruction_set module isa lanes)
  add_library(${isa} OBJECT ${DAL3D_CPU_FILES})
  target_compile_definitions(${isa} PRIVATE DAL3D_ISA=${isa} DAL3D_LANES=${lanes})
  target_compile_options(${isa} PRIVATE ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_BUILD_TYPE STREQUAL Release AND NOT DAL3D_SANITIZE)
    # Interleaves the long dependent chains of unrolled polynomials.
    target_compile_options(${isa} PRIVATE -fschedule-insns -fsched-pressure)
  endif()
  # Parsing these takes longer than compiling most kernels.
  target_precompile_headers(${isa} PRIVATE <cmath> <functional>)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_precompile_headers(${isa} PRIVATE <immintrin.h>)
  endif()
  target_link_libraries(${isa} PRIVATE OpenMP::OpenMP_CXX)
  target_sources(${module} PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()
