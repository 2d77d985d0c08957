// Answers to the questions that ATen asks of any accelerator.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generators.h"
#include "memory.h"

namespace vdev {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(DeviceIndex device) const override { current_device = resolve(device); }
  DeviceIndex maybeExchangeDevice(DeviceIndex device) const override { return exchangeDevice(device); }

  DeviceIndex exchangeDevice(DeviceIndex device) const override {
    return std::exchange(current_device, resolve(device));
  }

  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return default_generators[resolve(device)];
  }

  at::Generator getNewGenerator(DeviceIndex device) const override { return new_generator(resolve(device)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }

  bool isPinnedPtr(const void* data) const override {
    return pinned_memory->contains(static_cast<const char*>(data));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    Overhead overhead;
    c10::DataPtr resized = adopt(fresh_bytes(size), storage.device().index());
    size_t kept = std::min(size, storage.nbytes());
    if (kept && !(shapes_only && kept >= kLarge)) std::memcpy(resized.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

}  // namespace vdev
