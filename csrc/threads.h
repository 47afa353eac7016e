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

// Calls body(index) for each index below count. Threads claim indices as they go, so a slow one holds nobody up.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  const int64_t threads = std::min<int64_t>(count, count > 1 ? thread_count() : 1);
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  struct Job {
    const Body& body;
    int64_t count;
    alignas(64) std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{body, count};
  const ThreadPool::Task task = [](int64_t, int64_t, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      for (int64_t index; (index = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;) job.body(index);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  thread_pool.parallel_for(0, threads, 1, task, &job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace packweight
