// The log behind vdev.trace(): a line holds the host's nanoseconds, and then a JSON object with the other
// fields of Entry in _trace.py.
#pragma once

#include <vector>

#include "devices.h"

namespace vdev {

struct Entry {
  const char* kind;
  Lane lane;
  std::string what;
  int64_t event = -1;
  int64_t nbytes = 0;
  std::string source, target;
  std::string shapes;  // "[2, 3], [3]"
  bool causal = false, pageable = false;
  int64_t backlog = 0;
};

inline std::atomic<bool> tracing = false;
inline auto& trace_lines = *new std::vector<std::string>;

// Call with the lock held, so that the log's order is the order of the clocks.
inline void trace(const Entry& entry) {
  if (!tracing) return;
  static int threads = 0;
  thread_local int thread = threads++;
  std::string line;
  auto field = [&](std::string name, std::string json) {
    line += (line.empty() ? "{\"" : ", \"") + name + "\": " + json;
  };
  auto text = [&](std::string name, std::string value) {
    if (!value.empty()) field(name, '"' + value + '"');
  };
  text("kind", entry.kind);
  text("stream", label(entry.lane));
  text("what", entry.what);
  text("source", entry.source);
  text("target", entry.target);
  field("thread", std::to_string(thread));
  field("nbytes", std::to_string(entry.nbytes));
  field("shapes", "[" + entry.shapes + "]");
  if (entry.event >= 0) field("event", std::to_string(entry.event));
  if (entry.causal) field("causal", "true");
  if (entry.pageable) field("pageable", "true");
  if (entry.backlog) field("backlog", std::to_string(entry.backlog));
  trace_lines.push_back(std::to_string(Overhead::take_host_time()) + " " + line + "}");
}

inline void append_shape(std::string& shapes, const Tensor& tensor) {
  shapes += shapes.empty() ? "[" : ", [";
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    shapes += (dim ? ", " : "") + std::to_string(tensor.size(dim));
  }
  shapes += "]";
}

}  // namespace vdev
