# The kernels without their binding, which the tests also build for emulated CPUs.
add_library(kernels STATIC dense.cpp dequantize.cpp dispatch.cpp plan.cpp products.cpp tables.cpp tiling.cpp
            engine/altup.cpp engine/attention.cpp engine/feed_forward.cpp engine/pass.cpp engine/recurrent.cpp
            engine/sampler.cpp engine/step.cpp)

function(add_instruction_set name)
  add_library(isa_${name} OBJECT isa.cpp layer_isa.cpp)
  target_compile_definitions(isa_${name} PRIVATE PW_ISA=${name})
  target_compile_options(isa_${name} PRIVATE -fno-strict-aliasing ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:isa_${name}>)
  string(TOUPPER ${name} capitals)
  target_compile_definitions(kernels PRIVATE PW_HAS_${capitals})
endfunction()

add_instruction_set(portable $<$<NOT:$<CONFIG:Debug>>:-O2>)
if(PACKWEIGHT_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avxvnni -mavx2 -mfma -mf16c -mavxvnni)
  # GCC 12 warns about its own AVX-512 headers.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
                      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(PACKWEIGHT_ARM64)
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

nanobind_add_module(_kernels NOMINSIZE NB_DOMAIN packweight binding.cpp engine/binding.cpp)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION packweight)
