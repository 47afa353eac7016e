cmake_minimum_required(VERSION 3.20)
project(packweight LANGUAGES CXX)

# The kernels are written in GCC's and Clang's vector extensions.
if(MSVC)
  message(FATAL_ERROR "packweight needs GCC or Clang. Install LLVM, and set CXX=clang++ and CMAKE_GENERATOR=Ninja.")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "packweight needs GCC 12 or later, not ${CMAKE_CXX_COMPILER_VERSION}. Name one in CXX, as in "
                      "CXX=g++-12, or use CXX=clang++.")
endif()

# Ask the compiler: CMAKE_SYSTEM_PROCESSOR is the host's when a Mac builds for the other architecture.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" PACKWEIGHT_X86_64)
check_cxx_symbol_exists(__aarch64__ "" PACKWEIGHT_ARM64)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Decoding must match each format bit for bit, so the compiler may not fuse a multiply and an add on its own.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
include_directories(csrc)

option(PACKWEIGHT_SANITIZE "Build with AddressSanitizer and UBSan; see `make test-sanitized`" OFF)
if(PACKWEIGHT_SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc/encoders)
add_subdirectory(csrc)
