// Chooses the instruction set at run time.
#include <atomic>

#include "kernels.h"

#if defined(PW_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(PW_HAS_AVX2)
#include "x86_features.h"
#endif

namespace packweight {

namespace isa {
extern const Kernels avx512, avxvnni, avx2, neon, portable;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> result;
#if defined(PW_HAS_AVX512)
  if (x86_features().avx512) result.push_back(&isa::avx512);
#endif
#if defined(PW_HAS_AVXVNNI)
  if (x86_features().avxvnni) result.push_back(&isa::avxvnni);
#endif
#if defined(PW_HAS_AVX2)
  if (x86_features().avx2) result.push_back(&isa::avx2);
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
