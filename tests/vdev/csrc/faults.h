// Failures that a test asks for; _faults.py is the other half.
#pragma once

#include "devices.h"

namespace vdev {

// Fires once, after a set number of chances have passed.
struct Fuse {
  int64_t chances_left = -1;  // negative: not armed, or spent

  bool fires() { return chances_left >= 0 && chances_left-- == 0; }
};

struct Link {
  bool delivers_zeros = false;
  Fuse fuse;
};

inline Fuse allocation_fuses[kMaxDevices];

// The way from one device, or kHost, to another.
inline Link& link_between(int source, int target) {
  static Link links[1 + kMaxDevices][1 + kMaxDevices];
  return links[1 + source][1 + target];
}

}  // namespace vdev
