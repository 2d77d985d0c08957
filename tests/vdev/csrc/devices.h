// The devices, their streams, and which of them are current on this thread.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <mutex>

#include "stopwatch.h"

namespace vdev {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 8;
constexpr int kHost = -1;           // stands for the CPU where a device or a lane is expected
constexpr int kPooledStreams = 32;  // as in CUDA, new streams come round-robin from a pool
constexpr int kLanesPerDevice = 1 + kPooledStreams;

// Globals with a destructor are leaked (`*new`) here and elsewhere, because tensors outlive them.
inline auto& state_mutex = *new std::recursive_mutex;

// Guards all shared state. Never drop a tensor under it: that may wait for the GIL.
struct Lock {
  Overhead overhead;
  std::lock_guard<std::recursive_mutex> held{state_mutex};
};

inline int device_count = 0;
inline thread_local DeviceIndex current_device = 0;
inline thread_local int current_stream_ids[kMaxDevices] = {};

// A negative index means the current device.
inline int resolve(int index) {
  TORCH_CHECK(index < device_count, "vdev error: invalid device ordinal ", index);
  return index < 0 ? current_device : index;
}

// A stream's number across all devices.
using Lane = int;

inline Lane lane_of(int device, int stream_id) { return device * kLanesPerDevice + stream_id; }
inline Lane lane_of(const Stream& stream) { return lane_of(stream.device_index(), stream.id()); }
inline Lane current_lane(int device) { return lane_of(device, current_stream_ids[device]); }

inline std::string label(Lane lane) {
  if (lane == kHost) return "cpu";
  return std::to_string(lane / kLanesPerDevice) + "/" + std::to_string(lane % kLanesPerDevice);
}

}  // namespace vdev
