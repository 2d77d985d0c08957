// copy_, with CUDA's fences.
#pragma once

#include "host.h"
#include "mirror.h"

namespace vdev {

inline int place_of(const Tensor& tensor) { return tensor.is_cpu() ? kHost : tensor.get_device(); }
inline Lane current_lane(const Tensor& tensor) {
  return tensor.is_cpu() ? kHost : current_lane(tensor.get_device());
}

inline bool is_pageable(const Tensor& tensor) {
  return tensor.is_cpu() && !pinned_memory->contains(static_cast<const char*>(tensor.storage().data()));
}

inline void move_bytes(const Tensor& target, const Tensor& source) {
  bool zeros;
  {
    Lock lock;
    Link& way = link_between(place_of(source), place_of(target));
    TORCH_CHECK(!(target.numel() && way.fuse.fires()), "vdev error: the copy from ", source.device(), " to ",
                target.device(), " failed");
    zeros = way.delivers_zeros;
  }
  Mirror mirror;
  Tensor to = mirror.to_cpu(target, /*written=*/true);
  Tensor from = mirror.to_cpu(source, /*written=*/false);
  if (is_blank(target)) return;
  to.copy_(from);
  if (zeros) to.zero_();
}

// A copy between devices runs on the source's current stream. It waits for the target's current
// stream, which then waits for it.
inline Moment enqueue_copy(const Tensor& target, const Tensor& source, Lane lane) {
  Lane from = current_lane(source), to = current_lane(target);
  bool fenced = to != kHost && to != lane;
  Lock lock;
  if (fenced) join(clocks[lane], clocks[to]);
  Moment when = enqueue(lane);
  if (fenced) join(clocks[to], clocks[lane]);
  touch(source, when, /*write=*/false, "aten::copy_");
  touch(target, when, /*write=*/true, "aten::copy_");
  if (tracing) {
    Entry entry{.kind = "copy",
                .lane = lane,
                .nbytes = int64_t(target.nbytes() + (from == to ? bytes_read(source) : 0)),
                .source = label(from),
                .target = label(to),
                .pageable = is_pageable(source) || is_pageable(target)};
    entry.what = entry.source + " -> " + entry.target + " " + std::to_string(entry.nbytes) + " bytes";
    append_shape(entry.shapes, target);
    trace(entry);
  }
  return when;
}

inline Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  Overhead overhead;
  CpuKernelScope scope;
  bool upload = source.is_cpu(), download = target.is_cpu();
  Lane lane = current_lane(upload ? target : source);
  if (upload) {
    // A stream may pass on what the host itself cannot read yet.
    land_downloads(
        [&](const Download& d) { return d.destination.is_alias_of(source) && d.when.precedes(lane); });
  }
  move_bytes(target, source);
  if (!target.numel()) return target;
  Moment when = enqueue_copy(target, source, lane);

  bool into_pageable = is_pageable(target);
  if (into_pageable || ((upload || download) && !non_blocking)) {
    host_wait(clocks[lane], lane, "blocking copy");
  } else if (download && target.is_non_overlapping_and_dense() && !is_blank(target)) {
    withhold(target, when);
  }
  return target;
}

}  // namespace vdev
