// The vocabulary is never sorted. The peaks of its blocks bound the k-th largest logit, so few blocks are read again,
// and top-p sorts only the candidates of one narrow band.
#include "engine/sampler.h"

#include <cmath>
#include <numeric>

#include "kernels.h"
#include "threads.h"

namespace packweight::engine {
namespace {

constexpr int64_t kBlock = 128;

struct Candidates {
  std::vector<int32_t> tokens;
  std::vector<float> logits, weights;

  // Keeps them in the order of their tokens.
  void keep(auto is_kept) {
    size_t kept = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const bool stays = is_kept(i);
      tokens[kept] = tokens[i], logits[kept] = logits[i], weights[kept] = weights[i];
      kept += stays;
    }
    tokens.resize(kept), logits.resize(kept), weights.resize(kept);
  }
};

float kth_largest(std::vector<float> values, int64_t k) {
  if (k <= 0 || k > std::ssize(values)) return -INFINITY;
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater{});
  return values[k - 1];
}

// A candidate stays while those before it, likeliest first, weigh less than `mass`. The likeliest always stays.
void keep_nucleus(Candidates& candidates, float peak, float temperature, double mass) {
  constexpr int kBands = 2048;
  const auto band_of = [&, rate = 64 / temperature](size_t i) {
    return int(std::min<float>(kBands - 1, (peak - candidates.logits[i]) * rate));
  };
  double masses[kBands] = {}, before = 0;
  for (size_t i = 0; i < candidates.tokens.size(); ++i) masses[band_of(i)] += candidates.weights[i];
  int edge = 0;
  while (edge < kBands - 1 && before + masses[edge] < mass) before += masses[edge++];

  std::vector<size_t> border;
  for (size_t i = 0; i < candidates.tokens.size(); ++i) {
    if (band_of(i) == edge) border.push_back(i);
  }
  std::ranges::stable_sort(border, std::greater{}, [&](size_t i) { return candidates.logits[i]; });
  for (size_t i : border) {
    const bool stays = before < mass || before == 0;
    before += candidates.weights[i];
    if (!stays) candidates.weights[i] = 0;
  }
  candidates.keep([&](size_t i) { return band_of(i) <= edge; });
}

}  // namespace

int64_t sample(std::span<float> logits, const Sampling& sampling, std::span<const Penalised> seen,
               std::span<const int64_t> suppressed, double chance) {
  const LayerKernels& isa = kernels().layers;
  const int64_t size = std::ssize(logits);
  for (const auto& [token, count] : seen) {
    if (token < 0 || token >= size) continue;
    float& logit = logits[token];
    logit = logit < 0 ? logit * sampling.repetition_penalty : logit / sampling.repetition_penalty;
    if (count) logit -= sampling.presence_penalty + sampling.frequency_penalty * count;
  }
  for (int64_t token : suppressed) {
    if (0 <= token && token < size) logits[token] = -INFINITY;
  }

  const auto block = [&](int64_t index) {
    return logits.subspan(index * kBlock, std::min(kBlock, size - index * kBlock));
  };
  std::vector<float> peaks(ceil_div(size, kBlock));
  parallel_for(std::ssize(peaks), kBlock / 8,
               [&](int64_t i) { peaks[i] = isa.peak(block(i).data(), block(i).size()); });
  const float peak = isa.peak(peaks.data(), std::ssize(peaks));
  if (!sampling.temperature) {  // as torch.argmax, which takes the first, and NaN for the largest
    const auto is_peak = [&](float value) { return value == peak || std::isnan(value); };
    const auto best = block(std::ranges::find_if(peaks, is_peak) - peaks.begin());
    return &*std::ranges::find_if(best, is_peak) - logits.data();
  }
  if (!std::isfinite(peak))
    throw Refusal("the logits are not finite, or all tokens are suppressed, so none can be sampled");

  // Top-p weighs all that top-k leaves, so min-p can narrow the search only without it.
  const bool has_nucleus = sampling.top_p < 1;
  const float by_min_p = has_nucleus ? -INFINITY : peak + sampling.temperature * (std::log(sampling.min_p) - 0.01f);
  const float lowest = std::max(kth_largest(peaks, sampling.top_k), by_min_p);
  thread_local Candidates candidates;
  candidates.tokens.clear(), candidates.logits.clear();
  for (int64_t index = 0; index < std::ssize(peaks); ++index) {
    if (peaks[index] < lowest) continue;
    for (const float& logit : block(index)) {
      if (logit >= lowest)
        candidates.tokens.push_back(int32_t(&logit - logits.data())), candidates.logits.push_back(logit);
    }
  }
  std::vector<float>& weights = candidates.weights;
  weights.resize(candidates.logits.size());
  if (sampling.top_k) {  // ties with the k-th stay, as in transformers
    candidates.keep(
        [&, kth = kth_largest(candidates.logits, sampling.top_k)](size_t i) { return candidates.logits[i] >= kth; });
  }
  const float total =
      isa.exponentials(candidates.logits.data(), peak, 1 / sampling.temperature, weights.size(), weights.data());
  if (has_nucleus) keep_nucleus(candidates, peak, sampling.temperature, sampling.top_p * total);
  candidates.keep([&](size_t i) { return weights[i] > 0 && weights[i] >= sampling.min_p; });

  double left = chance * std::accumulate(weights.begin(), weights.end(), 0.0);
  size_t chosen = 0;
  while (chosen + 1 < weights.size() && (left -= weights[chosen]) >= 0) ++chosen;
  return candidates.tokens.at(chosen);
}

}  // namespace packweight::engine
