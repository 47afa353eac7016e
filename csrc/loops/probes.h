// The two limits that the benchmark holds the kernels against.
#pragma once

#include "loops/gemv.h"

namespace packweight {
namespace {

// Reads in four streams, which drew more bandwidth than any other pattern. `count` is a multiple of 256.
uint32_t read_memory(const uint8_t* bytes, int64_t count) {
  U32 sum{};
  for (int64_t done = 0; done < count / 4; done += 64) {
    PW_UNROLL for (int stream = 0; stream < 4; ++stream) {
      const uint8_t* line = bytes + stream * (count / 4) + done;
      __builtin_prefetch(line + 512, 0, 1);
      PW_UNROLL for (int i = 0; i < 64; i += sizeof sum) sum ^= load<U32>(line + i);
    }
  }
  uint32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result ^= sum[lane];
  return result;
}

int64_t run_dots(int64_t rounds) {
  constexpr int kCodes = 3, kInputs = kSums16 ? 3 : 6;
  volatile uint32_t unknown = 1;
  U32 codes[kCodes];
  Sum sums[kCodes][kInputs] = {};
  for (U32& code : codes) code = splat(uint32_t{unknown});
  static uint32_t inputs[64 + kInputs];
  inputs[unknown] = 1;
  for (int64_t round = 0; round < rounds; ++round) {
    PW_UNROLL for (int j = 0; j < kInputs; ++j) {
      const U32 x = splat(inputs[(round & 63) + j]);
      PW_UNROLL for (int i = 0; i < kCodes; ++i) sums[i][j] = dot(sums[i][j], codes[i], x);
    }
  }
  PW_UNROLL for (int i = 0; i < kCodes * kInputs; ++i) unknown = sums[i / kInputs][i % kInputs][0];
  return rounds * kCodes * kInputs * kLanes * 8;
}

}  // namespace
}  // namespace packweight
