// The host's view: what it has waited for, and the downloads that it may not read yet.
#pragma once

#include "memory.h"

namespace vdev {

struct Download {
  Moment when;
  Tensor destination, values;
};
inline auto& downloads = *new std::vector<Download>;

// Until the download lands, its destination reads as garbage.
inline void withhold(const Tensor& destination, Moment when) {
  Download download{when, destination.tensor_data(), destination.clone()};
  std::memset(destination.data_ptr(), kGarbage, destination.nbytes());
  Lock lock;
  downloads.push_back(std::move(download));
}

template <class Predicate>
void land_downloads(Predicate is_due) {
  std::vector<Download> landed;  // declared first, so dropped after the lock
  Lock lock;
  for (auto& download : std::exchange(downloads, {})) {
    bool due = is_due(download);
    if (due)
      std::memcpy(download.destination.data_ptr(), download.values.data_ptr(), download.values.nbytes());
    (due ? landed : downloads).push_back(std::move(download));
  }
}

// Call without the lock.
inline void host_wait(const Clock& clock, Lane lane, const char* reason, int64_t event = -1) {
  {
    Lock lock;
    join(host_clock, clock);
    trace({.kind = "host_sync", .lane = lane, .what = reason, .event = event});
  }
  land_downloads([](const Download& download) { return download.when.seen_by_host(); });
}

}  // namespace vdev
