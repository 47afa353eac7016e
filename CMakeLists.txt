cmake_minimum_required(VERSION 3.20)
project(packweight LANGUAGES CXX)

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
