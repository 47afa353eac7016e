nanobind_add_module(_encoders NOMINSIZE NB_DOMAIN packweight binding.cpp blocks.cpp nearest.cpp)

function(add_block_encoders isa)
  add_library(encoders_${isa} OBJECT block_types.cpp)
  target_compile_definitions(encoders_${isa} PRIVATE ENCODER_ISA=${isa})
  target_compile_options(encoders_${isa} PRIVATE ${ARGN})
  target_link_libraries(_encoders PRIVATE encoders_${isa})
endfunction()

add_block_encoders(baseline $<$<NOT:$<CONFIG:Debug>>:-O2>)
if(PACKWEIGHT_X86_64)
  add_block_encoders(avx2 -mavx2)
  target_compile_definitions(_encoders PRIVATE PACKWEIGHT_ENCODERS_AVX2)
endif()

install(TARGETS _encoders LIBRARY DESTINATION packweight)
