// The instruction set that the build names in PW_ISA.
#pragma once

#define PW_QUOTE(text) #text
#define PW_STRING(text) PW_QUOTE(text)
// clang-format off
#include PW_STRING(simd/PW_ISA.h)
// clang-format on
