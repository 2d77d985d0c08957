// Ops that launch no kernel: they make a tensor, or edit its metadata.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace vdev {

constexpr c10::DispatchKeySet kKeys(DispatchKey::PrivateUse1);

inline Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<Device> device, std::optional<bool> pin,
                    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(Device(kType)));
  return at::detail::empty_generic(size, device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                            std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(Device(kType)));
  return at::detail::empty_strided_generic(size, stride, device_memory, kKeys, c10::dtype_or_default(dtype));
}

// The CPU's kernels for views, set_ and resize_ take device tensors as they are.
inline void edit_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor& self = (stack->end() - op.schema().arguments().size())->toTensor();
  c10::DeviceGuard guard(self.device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

inline void record_stream(Tensor& tensor, Stream stream) { record_use(tensor.storage().data_ptr(), stream); }

// Lets `parameter.data = moved` cross between the CPU and a device, as it can with CUDA.
// Without it Module.to() builds new parameters and silently unties shared weights.
inline bool can_swap_data(const Tensor& a, const Tensor& b) {
  auto plain = [](const Tensor& t) {
    return (t.is_cpu() || t.is_privateuseone()) && t.layout() == c10::kStrided;
  };
  return plain(a) && plain(b);
}

}  // namespace vdev
