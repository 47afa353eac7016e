// What an x86 CPU can run. __builtin_cpu_supports would need a runtime library that Clang does not link on Windows.
#pragma once

#include <cpuid.h>

namespace packweight {

struct X86Features {
  bool avx2 = false;  // with FMA and F16C
  bool avxvnni = false;
  bool avx512 = false;  // F, BW, DQ, VL and VNNI
};

inline X86Features x86_features() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  constexpr unsigned kAvxVnni = 1 << 4;
  const bool has_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has(eax, kAvxVnni);
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return {};

  // Wide registers are of use only if the operating system saves them when it switches threads.
  constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));

  const bool avx2 = has(saved, kSavesYmm) && has(ebx, bit_AVX2);
  const bool avx512 = avx2 && has(saved, kSavesZmm) && has(ecx, bit_AVX512VNNI) &&
                      has(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return {avx2, avx2 && has_vnni, avx512};
}

}  // namespace packweight
