// Working memory that a thread keeps between calls, because fresh pages cost more than a small product.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

namespace packweight {

// Room for at least `count` values, aligned to a cache line. Growing discards what it held.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t wanted = count * sizeof(T);
    if (wanted > size_) {
      const size_t size = wanted + wanted / 8;
      size_ = 0;
      bytes_.reset();
      bytes_.reset(::operator new(size, kAlignment));
      std::memset(bytes_.get(), 0, size);
      size_ = size;
    }
    return static_cast<T*>(bytes_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* bytes) const { ::operator delete(bytes, kAlignment); }
  };
  std::unique_ptr<void, Free> bytes_;
  size_t size_ = 0;
};

}  // namespace packweight
