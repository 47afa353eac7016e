// Work is shared among torch's own threads. Python hands over torch's entry points, so nothing links against it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

namespace packweight {

struct ThreadPool {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task task, void* context) = nullptr;
  int32_t (*get_size)(uint32_t* size) = nullptr;
};

inline ThreadPool thread_pool;

inline void share_threads(uintptr_t parallel_for, uintptr_t get_size) {
  thread_pool.parallel_for = reinterpret_cast<decltype(thread_pool.parallel_for)>(parallel_for);
  thread_pool.get_size = reinterpret_cast<decltype(thread_pool.get_size)>(get_size);
}

inline int thread_count() {
  uint32_t size = 1;
  if (thread_pool.get_size) thread_pool.get_size(&size);
  return static_cast<int>(size);
}

// Calls body(index) for each index below count. Each thread works through its own stretch of indices, which keeps its
// reads sequential, and then helps the others, so a slow thread holds nobody up.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  constexpr int64_t kMaxThreads = 256;
  const int64_t threads = count > 1 ? std::min<int64_t>({count, thread_count(), kMaxThreads}) : 1;
  if (threads == 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  struct alignas(64) Stretch {
    int64_t next, end;
  } stretches[kMaxThreads];
  for (int64_t i = 0; i < threads; ++i) stretches[i] = {count * i / threads, count * (i + 1) / threads};
  struct Job {
    const Body& body;
    Stretch* stretches;
    int64_t threads;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{body, stretches, threads};
  const ThreadPool::Task task = [](int64_t own, int64_t, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      for (int64_t turn = 0; turn < job.threads; ++turn) {
        Stretch& stretch = job.stretches[(own + turn) % job.threads];
        while (__atomic_load_n(&stretch.next, __ATOMIC_RELAXED) < stretch.end) {
          const int64_t index = __atomic_fetch_add(&stretch.next, 1, __ATOMIC_RELAXED);
          if (index < stretch.end) job.body(index);
        }
      }
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  thread_pool.parallel_for(0, threads, 1, task, &job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace packweight
