// Logs the use of Python's locks and simple queues; _threads.py says which methods to watch.
//
// Their types cannot be patched from Python, and many of the objects are older than any trace. So the
// function pointer in each method's definition is replaced, which every object of the type then calls.
#pragma once

#include <c10/util/python_stub.h>

#include <array>

#include "trace.h"

// These belong to Python's stable interface. To declare them here spares the build Python's headers.
extern "C" {
PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
long PyLong_AsLong(PyObject*);
void Py_DecRef(PyObject*);
extern PyObject _Py_FalseStruct;
}

namespace vdev {

// Each of Python's calling conventions passes at most five words, so this type can forward any of them.
using Method = PyObject* (*)(PyObject*, void*, void*, void*, void*);

struct WatchedMethod {
  Method original;
  std::string kind;  // "acquire", "release", "put" or "get"
};

constexpr size_t kMostMethods = 16;
inline auto& watched_methods = *new std::vector<WatchedMethod>;

inline void trace_threads(const char* kind, int64_t object, int64_t backlog = 0) {
  Lock lock;
  trace({.kind = kind, .lane = kHost, .event = object, .backlog = backlog});
}

inline int64_t queue_size(PyObject* queue) {
  PyObject* size = PyObject_CallMethod(queue, "qsize", nullptr);
  int64_t items = PyLong_AsLong(size);
  Py_DecRef(size);
  return items;
}

// The giver logs before it gives, and the taker after it has taken, so a cause precedes its effect in the log.
template <size_t kIndex>
PyObject* call_watched(PyObject* self, void* a, void* b, void* c, void* d) {
  const auto& [original, kind] = watched_methods[kIndex];
  bool gives = kind[0] == 'r' || kind[0] == 'p';
  if (host_trace && gives) trace_threads(kind.c_str(), intptr_t(self));
  PyObject* result = original(self, a, b, c, d);
  if (host_trace && !gives && result) {
    if (kind == "get") {
      trace_threads("get", intptr_t(self), queue_size(self));
    } else if (result != &_Py_FalseStruct) {
      trace_threads("acquire", intptr_t(self));
    }
  }
  return result;
}

inline void watch_method(Method* slot, const char* kind) {
  static constexpr auto stand_ins = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<Method, kMostMethods>{call_watched<kIndex>...};
  }(std::make_index_sequence<kMostMethods>());
  watched_methods.reserve(kMostMethods);  // a thread that is waiting refers to its element
  watched_methods.push_back({*slot, kind});
  *slot = stand_ins.at(watched_methods.size() - 1);
}

}  // namespace vdev
