// Virtual accelerators on host memory, as a PrivateUse1 backend. This file registers the parts with torch
// and holds the functions that Python calls. It is the only translation unit, because nearly all of the
// build's time goes to torch's headers.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/native_dropout_native.h>
#include <torch/library.h>

#include "autocast.h"
#include "copy.h"
#include "fallback.h"
#include "hooks.h"
#include "host_ops.h"
#include "locks.h"
#include "streams.h"
#include "tensors.h"

using namespace vdev;

namespace {

// Leaked, since a library's registrations end with it.
torch::Library& library(torch::Library::Kind kind, const char* name, std::optional<DispatchKey> key) {
  return *new torch::Library(kind, name, key, __FILE__, __LINE__);
}

// It has no generator argument. Run on device tensors, its bernoulli_ finds the device's generator.
// On large data it is one kernel, as on CUDA, and its mask is blank too.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!is_blank(input)) return at::native::native_dropout_cpu(input, p, train);
  Overhead overhead;
  auto like_input = [&](c10::ScalarType type) { return empty(input.sizes(), type, {}, input.device(), {}, {}); };
  Tensor output = like_input(input.scalar_type()), mask = like_input(c10::kBool);
  launch_foreign("aten::native_dropout", {input}, {output, mask});
  move_on(default_generators[input.get_device()]);
  return {output, mask};
}

void register_kernels() {
  auto on_cpu = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); };
  library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1).fallback(on_cpu());

  auto& aten = library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("copy_", &copy_);
  aten.impl("record_stream", &record_stream);
  aten.impl("_has_compatible_shallow_copy_type", &can_swap_data);
  aten.impl("native_dropout", &dropout);
  for (auto* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
        "is_set_to", "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&edit_metadata>());
  }

  // A generic decomposition outranks the fallback, so claim by name every op that the CPU runs whole.
  for (auto* name : {"convolution", "_convolution", "convolution_backward", "_grouped_mm"}) {
    aten.impl(name, on_cpu());
  }
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      aten.impl(c10::toString(name).c_str(), on_cpu());
    }
  }
}

// On a device that is not CUDA, the choice of flash attention leads to the op that is named after the CPU.
int64_t choose_attention(const Tensor& query, const Tensor&, const Tensor&, const std::optional<Tensor>& mask,
                         double, bool, std::optional<double>, bool) {
  bool fused = shapes_only && query.dim() == 4 && !(mask && mask->requires_grad());
  return int64_t(fused ? at::SDPBackend::flash_attention : at::SDPBackend::math);
}

std::unique_ptr<torch::Library> intercept_host_ops() {
  auto aten = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", DispatchKey::BackendSelect,
                                               __FILE__, __LINE__);
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (is_host_op(name.name)) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&before_backend>());
    }
  }
  return aten;
}

// The text lasts until this thread's next call.
const char* take(std::vector<std::string>& lines) {
  thread_local std::string text;
  text.clear();
  Lock lock;
  for (auto& line : std::exchange(lines, {})) text += line + "\n";
  return text.c_str();
}

int64_t set_fuse(Fuse& fuse, int64_t chances) {
  Lock lock;
  return std::exchange(fuse.chances_left, chances);
}

}  // namespace

extern "C" {

void vdev_install(int count) {
  device_count = count;
  for (int device = 0; device < count; ++device) default_generators.push_back(new_generator(device));
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library(torch::Library::DEF, "vdev", std::nullopt)
      .def("default_generator", &default_generator)
      .def("launch", &launch_foreign);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  register_kernels();
}

bool vdev_set_shapes_only(bool on) {
  static auto& host_ops = *new std::unique_ptr<torch::Library>;
  if (shapes_only.exchange(on) == on) return on;
  c10::SetCPUAllocator(blank_memory, /*priority=*/1);
  host_ops = on ? intercept_host_ops() : nullptr;
  return !on;
}

void vdev_follow_host(bool on) {
  static int traces = 0;
  host_trace = on ? ++traces : 0;
  Overhead starts_this_threads_clock;
}

void vdev_watch_method(Method* slot, const char* kind) { watch_method(slot, kind); }
void vdev_trace_threads(const char* kind, int64_t object) { trace_threads(kind, object); }
void vdev_set_event_timer(double (*timer)(int64_t, int64_t)) { event_timer = timer; }

bool vdev_set_tracing(bool on) { return tracing.exchange(on); }
const char* vdev_take_trace() { return take(trace_lines); }
const char* vdev_take_races() { return take(race_lines); }

void vdev_set_capacity(int device, int64_t nbytes) {
  Lock lock;
  usages[device].capacity = nbytes;
}

// These three return the setting that they replace.
bool vdev_set_link_broken(int source, int target, bool broken) {
  Lock lock;
  return std::exchange(link_between(source, target).delivers_zeros, broken);
}

int64_t vdev_set_copy_fuse(int source, int target, int64_t chances) {
  return set_fuse(link_between(source, target).fuse, chances);
}

int64_t vdev_set_allocation_fuse(int device, int64_t chances) {
  return set_fuse(allocation_fuses[device], chances);
}
}
