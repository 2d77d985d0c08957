// What is known to come before what. Kernels run at once; a stream is only a vector clock.
// An event is a snapshot of a clock, and a wait merges it into another.
#pragma once

#include <array>
#include <vector>

#include "devices.h"

namespace vdev {

constexpr int kLanes = kMaxDevices * kLanesPerDevice;

// For each lane, how many of its kernels are certain to have finished.
using Clock = std::array<uint32_t, kLanes>;

inline Clock clocks[kLanes] = {};
inline Clock host_clock = {};  // the work that some host thread has waited for

inline void join(Clock& into, const Clock& from) {
  for (Lane lane = 0; lane < device_count * kLanesPerDevice; ++lane) {
    into[lane] = std::max(into[lane], from[lane]);
  }
}

// A position in one stream's queue.
struct Moment {
  Lane lane;
  uint32_t tick;

  bool seen_by_host() const { return tick <= host_clock[lane]; }
  bool precedes(Lane next) const { return tick <= clocks[next][lane] || seen_by_host(); }
};

inline Moment latest(Lane lane) { return {lane, clocks[lane][lane]}; }
inline Moment enqueue(Lane lane) { return {lane, ++clocks[lane][lane]}; }

}  // namespace vdev
