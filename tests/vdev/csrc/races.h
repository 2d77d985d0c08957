// Finds accesses to one allocation that nothing puts in order.
#pragma once

#include <set>

#include "clocks.h"

namespace vdev {

inline auto& race_lines = *new std::vector<std::string>;

inline void report_race(std::string text) {
  if (race_lines.size() < 1000) race_lines.push_back(std::move(text));
}

struct Access {
  Moment when;
  size_t begin, end;  // in bytes; a strided view counts as its whole span
  bool write;
  const char* op;

  bool conflicts_with(const Access& other) const {
    return (write || other.write) && begin < other.end && other.begin < end;
  }
  // Whatever races with `earlier` also races with this one.
  bool supersedes(const Access& earlier) const {
    return when.lane == earlier.when.lane && begin <= earlier.begin && earlier.end <= end &&
           (write || !earlier.write);
  }
};

// Who has read and written one allocation. Use with the lock held.
class History {
 public:
  void add(const Access& access) {
    for (auto& earlier : accesses_) {
      if (access.conflicts_with(earlier) && !earlier.when.precedes(access.when.lane)) {
        report_race(std::string("missing wait: ") + access.op +
                    (access.write ? " writes on " : " reads on ") + label(access.when.lane) +
                    ", unordered with " + earlier.op + (earlier.write ? " writing on " : " reading on ") +
                    label(earlier.when.lane));
        break;
      }
    }
    std::erase_if(accesses_, [&](auto& old) { return old.when.seen_by_host() || access.supersedes(old); });
    accesses_.push_back(access);
  }

  void record_stream(Lane lane) { recorded_.insert(lane); }

  // A caching allocator would now hand the bytes to the next request on `owner`.
  void check_free(Lane owner) const {
    for (auto& access : accesses_) {
      if (!recorded_.contains(access.when.lane) && !access.when.precedes(owner)) {
        report_race("missing record_stream: memory of stream " + label(owner) + " freed while " + access.op +
                    " on " + label(access.when.lane) + " may be using it");
        break;
      }
    }
  }

 private:
  std::vector<Access> accesses_;
  std::set<Lane> recorded_;
};

}  // namespace vdev
