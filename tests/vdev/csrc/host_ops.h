// In vdev.shapes_only(), the host too skips its work on large data, such as a staging copy or an optimizer's step.
#pragma once

#include <set>

#include "mirror.h"
#include "pretend.h"

namespace vdev {

// These are the ops that fill, copy, add up, clip and update weights and gradients. Random ops are left out,
// because pipehelper has kernels of its own for them under the same key.
inline bool is_host_op(const std::string& name) {
  static const std::set<std::string> names = {
      "copy_", "fill_", "zero_", "add", "add_", "sub_", "mul", "mul_", "div", "div_", "lerp_", "sqrt", "sqrt_",
      "cat", "addcmul_", "addcdiv_", "sum", "_fused_sgd_", "_fused_adam_", "_fused_adamw_", "linalg_vector_norm"};
  return name.starts_with("aten::") && names.contains(name.substr(6));
}

inline bool pretend_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Overhead overhead;
  CpuKernelScope scope;
  Pretence pretence(op, stack);
  if (std::ranges::none_of(pretence.given(), is_blank) || !pretence.run()) return false;
  Entry entry{.kind = "host_op", .lane = kHost, .what = op.schema().name()};
  for (auto& tensor : pretence.given()) entry.nbytes += tensor.nbytes();
  for (size_t i = 0; i < op.schema().returns().size(); ++i) {
    const c10::IValue& result = stack[stack.size() - 1 - i];
    if (!op.schema().is_mutable() && result.isTensor()) entry.nbytes += result.toTensor().nbytes();
  }
  Lock lock;
  trace(entry);
  return true;
}

// A kernel for the BackendSelect key, which every call on every thread passes on its way to a backend.
inline void before_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  bool is_hosts = keys.highestPriorityTypeId() == DispatchKey::CPU && !Overhead::is_open();
  if (!is_hosts || !pretend_on_host(op, *stack)) op.redispatchBoxed(keys, stack);
}

}  // namespace vdev
