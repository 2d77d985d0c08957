// The memory of vdev.shapes_only(). A large block is a mapping that nothing writes to, so it reads as zeros
// and takes no real memory.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <unordered_map>

#include "devices.h"

namespace vdev {

inline std::atomic<bool> shapes_only = false;

constexpr int64_t kLarge = 1 << 16;  // elements of a tensor, and bytes of a block

// Bytes hold quantised weights. Wider integers and booleans steer the model, so they keep their values.
inline bool holds_data(c10::ScalarType type) {
  return c10::isFloatingType(type) || type == c10::kByte || type == c10::kChar;
}

inline bool is_blank(const Tensor& tensor) {
  return shapes_only && holds_data(tensor.scalar_type()) && tensor.numel() >= kLarge;
}

// It stands in for the CPU's allocator from the first use of the mode on. It cannot leave again, because
// oneDNN frees its blocks through whichever allocator is current.
class BlankMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (!shapes_only || size < kLarge) {
      c10::DataPtr block = c10::GetDefaultCPUAllocator()->allocate(size);
      if (shapes_only && size) std::memset(block.get(), 0, size);
      return block;
    }
    void* data =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "vdev error: cannot map ", size, " bytes");
    Lock lock;
    sizes_[data] = size;
    return {data, data, give_back, Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

 private:
  static void give_back(void* data) {
    Lock lock;
    if (auto mapping = sizes_.extract(data)) {
      munmap(data, mapping.mapped());
    } else {
      c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }
  }

  static inline auto& sizes_ = *new std::unordered_map<void*, size_t>;
};

inline auto* const blank_memory = new BlankMemory;

}  // namespace vdev
