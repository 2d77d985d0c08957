// The one kernel behind nearly every op: check the devices, run the CPU's kernel, account for it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"
#include "host.h"
#include "mirror.h"

namespace vdev {

template <class Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (c10::IValue item = list.get(i); item.isTensor()) list.set(i, function(item.toTensor()));
    }
    value = std::move(list);
  }
}

// One call of an op, on the dispatcher's stack.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), name_(op.schema().name()), stack_(stack) {}

  void run() {
    lend_arguments();
    swap_generator();
    {
      CpuKernelScope scope;
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
      adopt_results();
    }
    account();
  }

 private:
  // As on CUDA, the CPU may supply only indices and scalars that are read.
  void lend_arguments() {
    const auto& parameters = op_.schema().arguments();
    bool indexing = name_ == "aten::index" || name_ == "aten::_index_put_impl_";
    syncs_ = !indexing &&
             (op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape));
    std::optional<Device> stranger;
    for (size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue& value = argument(i);
      bool written = parameters[i].alias_info() && parameters[i].alias_info()->isWrite();
      bool indices = indexing && i == 1;
      if (value.isDevice() && value.toDevice().type() == kType) {
        device_ = Device(kType, resolve(value.toDevice().index()));
        value = Device(c10::kCPU);
      }
      map_tensors(value, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (indices && tensor.scalar_type() == c10::kBool) syncs_ = true;  // a mask has to be counted
        if (tensor.is_privateuseone() && !device_) device_ = tensor.device();
        bool exempt = tensor.is_cpu() && !written && (tensor.dim() == 0 || indices);
        if (tensor.device() != device_ && !exempt) stranger = tensor.device();
        if (tracing) append_shape(shapes_, tensor);
        return mirror_.to_cpu(tensor, written);
      });
    }
    // Without a tensor or a device of ours, only a generator can have brought the op here.
    TORCH_CHECK(device_, "Expected a 'cpu' device type for generator but found 'vdev' (", name_, ")");
    TORCH_CHECK(!stranger, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", *stranger, "! (", name_, ")");
  }

  void swap_generator() {
    auto index = op_.schema().argumentIndexWithName("generator");
    if (!index) return;
    c10::IValue& value = argument(*index);
    at::Generator generator =
        value.isGenerator() ? value.toGenerator() : default_generators[device_->index()];
    TORCH_CHECK(generator.device().type() == kType, "Expected a 'vdev' device type for generator but found '",
                generator.device().type(), "'");
    value = generator.get<Generator>()->cpu;
  }

  void adopt_results() {
    mirror_.write_back(device_->index());
    for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); ++i) {
      map_tensors(stack_[i], [&](const Tensor& tensor) {
        if (tracing && tensor.defined()) append_shape(shapes_, tensor);
        return mirror_.to_device(tensor, device_->index());
      });
    }
  }

  void account() {
    Lane lane = current_lane(device_->index());
    {
      Lock lock;
      Moment when = enqueue(lane);
      int64_t nbytes = 0;
      for (auto& pair : mirror_.tensors()) {
        touch(pair.device, when, pair.written, name_.c_str());
        nbytes += std::min(pair.device.nbytes(), pair.device.storage().nbytes());  // less if expanded
      }
      if (tracing) trace({.kind = "op", .lane = lane, .what = name_, .nbytes = nbytes, .shapes = shapes_});
    }
    if (syncs_) host_wait(clocks[lane], lane, name_.c_str());
  }

  c10::IValue& argument(size_t index) {
    return stack_[stack_.size() - op_.schema().arguments().size() + index];
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  Mirror mirror_;
  std::optional<Device> device_;
  bool syncs_ = false;  // the host needs a value from the device to finish this op
  std::string shapes_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Launch(op, *stack).run(); }

}  // namespace vdev
