cmake_minimum_required(VERSION 3.18...3.31)
project(fastdg LANGUAGES NONE)

option(FASTDG_CUDA "Build the CUDA kernel if nvcc is found" ON)
option(FASTDG_SANITIZE "Build with AddressSanitizer" OFF)
option(FASTDG_EMULATE "Compile each vector width for the baseline processor, to test widths that it lacks" OFF)

# Without a usable compiler the package installs on its PyTorch paths. A compile error, though, fails the install.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR NOT Python_Development.Module_FOUND)
  message(WARNING "fastdg._C needs GCC or Clang and Python's headers. Installing without it.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_library(options INTERFACE)
target_include_directories(options INTERFACE .)
target_compile_options(options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi;-Wno-unknown-pragmas;-ffp-contract=fast;-fno-math-errno;-fno-trapping-math>")
if(OpenMP_CXX_FOUND)
  target_link_libraries(options INTERFACE OpenMP::OpenMP_CXX)
endif()
if(FASTDG_SANITIZE)
  target_compile_options(options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address;-g;-fno-omit-frame-pointer>")
  target_compile_definitions(options INTERFACE FASTDG_SANITIZE)
  target_link_options(options INTERFACE -fsanitize=address)
endif()
if(FASTDG_EMULATE)
  target_compile_definitions(options INTERFACE FASTDG_EMULATE)
endif()

nanobind_add_module(_C NOMINSIZE NOSTRIP bindings.cpp)
target_link_libraries(_C PRIVATE options)

# One source, compiled once for each vector width. bindings.cpp picks among them when the module loads.
set(widths 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND widths 8 16)
  target_compile_definitions(options INTERFACE FASTDG_X86)
endif()
foreach(lanes IN LISTS widths)
  add_library(passes${lanes} OBJECT cpu/passes.cpp)
  target_compile_definitions(passes${lanes} PRIVATE FASTDG_LANES=${lanes} FASTDG_PASSES=passes${lanes})
  target_link_libraries(passes${lanes} PRIVATE options)
  target_link_libraries(_C PRIVATE passes${lanes})
endforeach()

# No GPU is needed to build, and with a static runtime no driver is needed to import.
if(FASTDG_CUDA)
  check_language(CUDA)
endif()
if(FASTDG_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)  # The driver compiles the first for any other GPU.
  endif()
  # CMake tries a program with these architectures, and an nvcc that lacks sm_90 must not fail the install.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
endif()
if(known MATCHES "sm_90")
  enable_language(CUDA)
  target_sources(_C PRIVATE cuda/augment.cu cuda/mix.cu)
  target_compile_definitions(_C PRIVATE FASTDG_CUDA)
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden
                                      CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "Building without CUDA, which needs nvcc 11.8 or later.")
endif()

install(TARGETS _C LIBRARY DESTINATION fastdg)
