// Work is shared among torch's own threads. Python hands over torch's entry points, so nothing links against it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <utility>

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

// Memory that another core has read is slow to take back, so it is asked for early. Without -mprfchw, the builtin
// would ask only for a shared copy.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Threads that are forked once for many loops. The leader runs ordinary code, and the others wait for its loops.
//
// A loop ends when its indices are done, not when every thread has come by, so a thread that the system has put aside
// holds nobody up. Each thread works through its own stretch of indices, which keeps its reads sequential, and then
// helps the others.
class Team {
 public:
  static constexpr int kMaxThreads = 256;

  // The team that this thread leads, if any.
  static Team*& led() {
    thread_local Team* team = nullptr;
    return team;
  }

  template <class Body>
  static void lead(int threads, const Body& body) {
    Team team(std::min(threads, kMaxThreads));
    struct Context {
      Team& team;
      const Body& body;
    } context{team, body};
    const ThreadPool::Task task = [](int64_t own, int64_t, void* given) {
      const auto& [team, body] = *static_cast<Context*>(given);
      if (own) return team.follow(int(own));
      Team* const outer = std::exchange(led(), &team);
      team.guarded(body);
      led() = outer;
      team.round_.store(kDismissed, std::memory_order_release);
    };
    thread_pool.parallel_for(0, team.size_, 1, task, &context);
    if (team.error_) std::rethrow_exception(team.error_);
  }

  int size() const { return size_; }

  template <class Body>
  void share(int64_t count, const Body& body) {
    body_ = &body;
    call_ = [](const void* given, int64_t index) { (*static_cast<const Body*>(given))(index); };
    const int64_t threads = std::min<int64_t>(count, size_), goal = done_.load(std::memory_order_relaxed) + count;
    for (int64_t i = 0; i < threads; ++i) {
      stretches_[i].range.store(uint64_t(count * (i + 1) / threads) << 32 | count * i / threads,
                                std::memory_order_release);
    }
    round_.store(round_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    work(0);
    wait_until([&] { return done_.load(std::memory_order_acquire) == goal; });
    if (failed_) std::rethrow_exception(error_);
  }

 private:
  static constexpr int64_t kDismissed = -1;

  explicit Team(int size) : size_(size) {}

  static void wait_until(auto condition) {
    for (int spins = 0; !condition(); ++spins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      if (spins > 1000) std::this_thread::yield();  // there may be more threads than cores
    }
  }

  void guarded(const auto& action) {
    try {
      action();
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void follow(int own) {
    for (int64_t seen = 0; seen != kDismissed; work(own)) {
      wait_until([&, before = seen] { return (seen = round_.load(std::memory_order_acquire)) != before; });
    }
  }

  // A claimed index keeps its loop from ending, so the loop's body is read only after a claim.
  void work(int own) {
    const auto is_open = [](uint64_t range) { return uint32_t(range) < range >> 32; };
    int64_t done = 0;
    for (int turn = 0; turn < size_; ++turn) {
      std::atomic<uint64_t>& range = stretches_[(own + turn) % size_].range;
      while (is_open(range.load(std::memory_order_relaxed))) {
        const uint64_t claimed = range.fetch_add(1, std::memory_order_acquire);
        if (is_open(claimed)) guarded([&] { call_(body_, uint32_t(claimed)); }), ++done;
      }
    }
    if (done) done_.fetch_add(done, std::memory_order_release);
  }

  struct alignas(64) Stretch {
    std::atomic<uint64_t> range = 0;  // its end, and in the low half its next index
  } stretches_[kMaxThreads];
  alignas(64) std::atomic<int64_t> round_ = 0;
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  const int size_;
  alignas(64) std::atomic<int64_t> done_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

inline int thread_count() {
  if (Team::led()) return Team::led()->size();
  uint32_t size = 1;
  if (thread_pool.get_size) thread_pool.get_size(&size);
  return static_cast<int>(size);
}

// Runs `body` with one fork and join for all the parallel loops in it.
template <class Body>
void with_threads(const Body& body) {
  const int threads = Team::led() ? 1 : thread_count();
  threads > 1 ? Team::lead(threads, body) : body();
}

// Calls body(index) for each index below count. The body has no parallel loop of its own.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  with_threads([&] { Team::led()->share(count, body); });
}

// Light work on this many values takes about as long as handing it to another thread.
constexpr int64_t kPieceValues = 4096;

// The same for light work on about `values` values for each index, which is dealt out in batches.
template <class Body>
void parallel_for(int64_t count, int64_t values, const Body& body) {
  const int64_t batch = std::max<int64_t>(kPieceValues / std::max<int64_t>(values, 1), 1);
  parallel_for((count + batch - 1) / batch, [&](int64_t task) {
    for (int64_t index = task * batch; index < std::min(count, (task + 1) * batch); ++index) body(index);
  });
}

// Calls body(row, first column, count) for pieces of all rows, so that a single wide row is shared too.
template <class Body>
void for_pieces(int64_t rows, int64_t columns, const Body& body) {
  const int64_t pieces = (columns + kPieceValues - 1) / kPieceValues;
  parallel_for(rows * pieces, std::min(columns, kPieceValues), [&](int64_t index) {
    const int64_t column = index % pieces * kPieceValues;
    body(index / pieces, column, std::min(kPieceValues, columns - column));
  });
}

}  // namespace packweight
