// Chooses the instruction set at run time.
#include <atomic>

#include "kernels.h"

#if defined(PW_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(PW_HAS_AVX2)
#include <cpuid.h>
#endif

namespace packweight {

namespace isa {
extern const Kernels avx512, avx2, neon, portable;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> result;
#if defined(PW_HAS_AVX512)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    result.push_back(&isa::avx512);
  }
#endif
#if defined(PW_HAS_AVX2)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c) result.push_back(&isa::avx2);
#endif
#if defined(PW_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) result.push_back(&isa::neon);
#elif defined(PW_HAS_NEON) && defined(__APPLE__)
  result.push_back(&isa::neon);  // every ARM Mac has the dot product
#endif
  result.push_back(&isa::portable);
  return result;
}

namespace {
std::atomic<const Kernels*> chosen = available_kernels().front();
}

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed); }

void use_kernels(std::string_view name) {
  for (const Kernels* candidate : available_kernels()) {
    if (name == candidate->name) return chosen.store(candidate);
  }
  throw Refusal("this CPU cannot run the " + std::string(name) + " kernels");
}

}  // namespace packweight
