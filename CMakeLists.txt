cmake_minimum_required(VERSION 3.26)
project(dal3d LANGUAGES CXX)

set(DAL3D_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
if(NOT DAL3D_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "DAL3D_CUDA must be AUTO, ON or OFF, got '${DAL3D_CUDA}'")
endif()

include(csrc/build.cmake)
dal3d_module(_core)
dal3d_instruction_set(_core baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  dal3d_instruction_set(_core avx2 8 ${DAL3D_AVX2})
  dal3d_instruction_set(_core avx512 16 ${DAL3D_AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl
                        -mprefer-vector-width=512
                        -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>) # raised by its own headers
endif()

if(NOT DAL3D_CUDA STREQUAL "OFF")
  # An nvcc that is found but does not work is an error, never a silent CPU-only build.
  find_program(DAL3D_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
               PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(DAL3D_NVCC)
    set(CMAKE_CUDA_COMPILER ${DAL3D_NVCC})
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
      # sm_86 and sm_89 run the sm_80 code; GPUs with no machine code compile the sm_90 PTX.
      set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
      if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
        list(INSERT CMAKE_CUDA_ARCHITECTURES 2 87-real) # Jetson Orin
      endif()
      execute_process(COMMAND ${DAL3D_NVCC} --list-gpu-code OUTPUT_VARIABLE supported_codes)
      foreach(blackwell 100 120)
        if(supported_codes MATCHES "sm_${blackwell}")
          list(APPEND CMAKE_CUDA_ARCHITECTURES ${blackwell}-real)
        endif()
      endforeach()
    endif()
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
      message(FATAL_ERROR "dal3d needs nvcc 12 or later, found ${CMAKE_CUDA_COMPILER_VERSION}; "
                          "put a newer one on PATH, or set DAL3D_CUDA=OFF")
    endif()
    target_sources(_core PRIVATE ${DAL3D_CUDA_FILES})
    list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
    string(REPLACE "-real" "" architectures "${architectures}")
    target_compile_definitions(_core PRIVATE DAL3D_GPU DAL3D_ARCHITECTURES="${architectures}")
    set_target_properties(_core PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static
                                           CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  elseif(DAL3D_CUDA STREQUAL "ON")
    message(FATAL_ERROR "DAL3D_CUDA=ON, but nvcc was not found; put it on PATH or set CUDACXX")
  endif()
endif()

install(TARGETS _core DESTINATION dal3d)
