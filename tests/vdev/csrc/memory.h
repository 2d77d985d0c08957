// Device and pinned memory: host bytes that are counted and that remember their users.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>

#include "blank.h"
#include "faults.h"
#include "races.h"
#include "trace.h"

namespace vdev {

constexpr int kGarbage = 0xFF;                        // reads as NaN in the usual float types
constexpr int64_t kGranule = 512;                     // CUDA's allocator rounds up to this
constexpr int64_t kNominalBytes = int64_t(16) << 30;  // reported while no capacity is set

struct Usage {
  int64_t live = 0, peak = 0;
  int64_t capacity = 0;  // 0: no limit
};
inline Usage usages[kMaxDevices];
inline auto& pinned_ranges = *new std::map<const char*, size_t>;

struct Block {
  c10::Storage bytes;
  int device;  // kHost: pinned
  Lane owner = kHost;
  int64_t charged = 0;
  History history;
};

inline void release(void* context) {
  Overhead overhead;
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock;
  if (block->device == kHost) {
    pinned_ranges.erase(static_cast<const char*>(block->bytes.data()));
  } else {
    usages[block->device].live -= block->charged;
    block->history.check_free(block->owner);
  }
}

// Null for ordinary CPU memory.
inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == release ? static_cast<Block*>(pointer.get_context()) : nullptr;
}

// Makes CPU bytes a device's own, allocated on its current stream.
inline c10::DataPtr adopt(c10::Storage bytes, int device) {
  size_t size = bytes.nbytes();
  void* data = bytes.mutable_data();
  std::unique_ptr<Block> block(new Block{std::move(bytes), device, current_lane(device)});
  block->charged = (size + kGranule - 1) / kGranule * kGranule;

  Lock lock;
  Usage& usage = usages[device];
  bool fits = !usage.capacity || usage.live + block->charged <= usage.capacity;
  TORCH_CHECK_WITH(OutOfMemoryError, !(size && allocation_fuses[device].fires()) && fits, "vdev:", device,
                   " out of memory. Tried to allocate ", size, " bytes");
  usage.live += block->charged;
  usage.peak = std::max(usage.peak, usage.live);
  // Recycled bytes may still be in use by whatever this stream has queued so far.
  block->history.add({latest(block->owner), 0, size, /*write=*/true, "allocation"});
  return {data, block.release(), release, Device(kType, device)};
}

inline c10::Storage fresh_bytes(size_t size) {
  c10::Storage bytes(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator(), /*resizable=*/true);
  if (size && !shapes_only) std::memset(bytes.mutable_data(), kGarbage, size);
  return bytes;
}

// An expanded tensor has fewer bytes than elements.
inline size_t bytes_read(const Tensor& tensor) { return std::min(tensor.nbytes(), tensor.storage().nbytes()); }

// Tells a tensor's block of a kernel's read or write. Call with the lock held.
inline void touch(const Tensor& tensor, Moment when, bool write, const char* op) {
  Block* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  size_t begin = tensor.storage_offset() * tensor.itemsize();
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
  block->history.add({when, begin, end, write, op});
}

inline void record_use(const c10::DataPtr& pointer, const Stream& stream) {
  Lock lock;
  if (Block* block = block_of(pointer)) block->history.record_stream(lane_of(stream));
  trace({.kind = "record_stream", .lane = lane_of(stream)});
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    Overhead overhead;
    return adopt(fresh_bytes(size), current_device);
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, Stream stream) override { record_use(pointer, stream); }
  void resetAccumulatedStats(DeviceIndex) override {}

  void resetPeakStats(DeviceIndex device) override {
    Lock lock;
    Usage& usage = usages[resolve(device)];
    usage.peak = usage.live;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    Lock lock;
    const Usage& usage = usages[resolve(device)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* stat : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      stat->current = usage.live;
      stat->peak = usage.peak;
    }
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    Lock lock;
    const Usage& usage = usages[resolve(device)];
    int64_t total = usage.capacity ? usage.capacity : kNominalBytes;
    return {std::max<int64_t>(0, total - usage.live), total};
  }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Overhead overhead;
    auto* block = new Block{fresh_bytes(size), kHost};
    void* data = block->bytes.mutable_data();
    Lock lock;
    if (size) pinned_ranges[static_cast<const char*>(data)] = size;
    return {data, block, release, Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  bool contains(const char* data) const {
    Lock lock;
    auto next = pinned_ranges.upper_bound(data);
    if (next == pinned_ranges.begin()) return false;
    auto [begin, size] = *std::prev(next);
    return data < begin + size;
  }
};

inline auto* const device_memory = new DeviceMemory;
inline auto* const pinned_memory = new PinnedMemory;

}  // namespace vdev
