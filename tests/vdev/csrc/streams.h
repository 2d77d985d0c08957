// What torch.Stream, torch.Event and torch.accelerator call.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "host.h"

namespace vdev {

// While it is set, this gives the seconds between two recordings, in place of the clock on the wall.
inline std::atomic<double (*)(int64_t, int64_t)> event_timer = nullptr;

struct Event {
  Clock clock;
  Lane lane;
  int64_t id;  // new with every recording
  bool timed;
  std::chrono::steady_clock::time_point recorded_at;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { current_device = resolve(device.index()); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, resolve(device.index()))};
  }

  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getStream(Device device) const override {
    return stream_on(device, current_stream_ids[resolve(device.index())]);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    Lock lock;
    return stream_on(device, 1 + streams_made_[resolve(device.index())]++ % kPooledStreams);
  }

  Stream exchangeStream(Stream stream) const override {
    TORCH_CHECK(stream.id() >= 0 && stream.id() < kLanesPerDevice, "vdev error: invalid stream");
    Stream old = getStream(stream.device());
    current_stream_ids[old.device_index()] = stream.id();
    return old;
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    record_use(pointer, stream);
  }

  void record(void** slot, const Stream& stream, DeviceIndex device, c10::EventFlag flag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device index ", int(device),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    Lock lock;
    if (!*slot) *slot = new Event;
    Lane lane = lane_of(stream);
    int64_t id = recordings_++;
    bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    *static_cast<Event*>(*slot) = {clocks[lane], lane, id, timed, std::chrono::steady_clock::now()};
    trace({.kind = "record", .lane = lane, .what = "event " + std::to_string(id), .event = id});
  }

  void block(void* handle, const Stream& stream) const override {
    auto* event = static_cast<Event*>(handle);
    if (!event) return;  // as in CUDA, waiting for an unrecorded event does nothing
    Lock lock;
    join(clocks[lane_of(stream)], event->clock);
    auto what = "event " + std::to_string(event->id) + " of " + label(event->lane);
    trace({.kind = "wait", .lane = lane_of(stream), .what = what, .event = event->id});
  }

  void destroyEvent(void* handle, DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }

  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    auto *start = static_cast<Event*>(first), *end = static_cast<Event*>(second);
    TORCH_CHECK(start && end && start->timed && end->timed,
                "Both events must be recorded with enable_timing=True.");
    if (auto timer = event_timer.load()) {
      Overhead overhead;
      return 1000 * timer(start->id, end->id);
    }
    return std::chrono::duration<double, std::milli>(end->recorded_at - start->recorded_at).count();
  }

  void synchronizeEvent(void* handle) const override {
    if (auto* event = static_cast<Event*>(handle)) host_wait(event->clock, event->lane, "event", event->id);
  }

  void synchronizeStream(const Stream& stream) const override {
    host_wait(clocks[lane_of(stream)], lane_of(stream), "stream");
  }

  void synchronizeDevice(DeviceIndex index) const override {
    int device = resolve(index);
    Clock all{};
    {
      Lock lock;
      for (int id = 0; id < kLanesPerDevice; ++id) join(all, clocks[lane_of(device, id)]);
    }
    host_wait(all, lane_of(device, 0), "device");
  }

  // The work is always done, and a host that learns so has as good as waited for it.
  bool queryEvent(void* handle) const override {
    synchronizeEvent(handle);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

 private:
  static Stream stream_on(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(kType, resolve(device.index())), id);
  }

  mutable int64_t streams_made_[kMaxDevices] = {};
  mutable int64_t recordings_ = 0;
};

}  // namespace vdev
