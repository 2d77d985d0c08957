// Each thread's processor time, less what it spends on pretending to be a device.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>
#include <utility>

namespace vdev {

// Numbers the traces that follow the host, and is 0 while there is none.
inline std::atomic<int> host_trace = 0;

// The time inside such a scope is the backend's own, and a real device would not cost it.
class Overhead {
 public:
  Overhead() {
    if (depth_++ || !host_trace) return;
    int64_t time = now();
    spent_ = trace_ == host_trace ? spent_ + time - resumed_ : 0;
  }

  ~Overhead() {
    if (--depth_ || !host_trace) return;
    trace_ = host_trace;
    resumed_ = now();
  }

  static bool is_open() { return depth_ > 0; }

  // The nanoseconds that this thread has spent outside these scopes since it last asked.
  static int64_t take_host_time() { return host_trace ? std::exchange(spent_, 0) : 0; }

 private:
  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * int64_t(1'000'000'000) + time.tv_nsec;
  }

  static inline thread_local int depth_ = 0, trace_ = 0;
  static inline thread_local int64_t spent_ = 0, resumed_ = 0;
};

}  // namespace vdev
