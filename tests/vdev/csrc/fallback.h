// The one kernel behind nearly every op: check the devices, run the CPU's kernel, account for it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"
#include "host.h"
#include "mirror.h"
#include "pretend.h"

namespace vdev {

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
      if (!shapes_only || syncs_ || !Pretence(op_, stack_).run()) {
        op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
      } else if (generator_) {
        move_on(*generator_);
      }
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
      if (parameters[i].name() == "is_causal") causal_ = value.toBool();
      if (parameters[i].name() == "custom_mask_type") causal_ = value.toInt() != 0;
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
    generator_ = generator;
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
        nbytes += bytes_read(pair.device);
      }
      if (picks_elements()) {
        nbytes -= std::max<int64_t>(
            0, bytes_read(mirror_.tensors().front().device) - bytes_read(mirror_.tensors().back().device));
      }
      if (tracing) {
        trace({.kind = "op", .lane = lane, .what = name_, .nbytes = nbytes, .shapes = shapes_, .causal = causal_});
      }
    }
    if (syncs_) host_wait(clocks[lane], lane, name_.c_str());
  }

  // These read no more of their first argument than they return.
  bool picks_elements() const {
    return name_ == "aten::index_select" || name_ == "aten::index" || name_ == "aten::gather" ||
           name_ == "aten::nll_loss_forward";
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
  std::optional<at::Generator> generator_;
  bool causal_ = false;
  std::string shapes_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Overhead overhead;
  Launch(op, *stack).run();
}

// Accounts for a kernel that a library would launch by itself, and computes nothing.
inline void launch_foreign(std::string name, at::TensorList read, at::TensorList written) {
  Lock lock;
  Entry entry{.kind = "op", .lane = current_lane(written[0].get_device()), .what = name};
  Moment when = enqueue(entry.lane);
  Mirror mirror;
  for (auto& tensor : read) mirror.to_cpu(tensor, /*written=*/false);
  for (auto& tensor : written) mirror.to_cpu(tensor, /*written=*/true);
  for (auto& pair : mirror.tensors()) {
    TORCH_CHECK(pair.device.device() == written[0].device(), name, " was given tensors of two devices");
    touch(pair.device, when, pair.written, "a library's kernel");
    entry.nbytes += bytes_read(pair.device);
    append_shape(entry.shapes, pair.device);
  }
  TORCH_CHECK(std::ranges::none_of(read, &Tensor::is_cpu), name, " was given a tensor of the host");
  trace(entry);
}

}  // namespace vdev
