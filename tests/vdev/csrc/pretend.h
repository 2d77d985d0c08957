// The kernels of vdev.shapes_only(): an op on large data gives zeros of the right shape, and computes nothing.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <sstream>

#include "blank.h"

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

inline bool is_attention(const std::string& op) {
  return op.starts_with("aten::_scaled_dot_product_") || op.starts_with("aten::_efficient_attention_");
}

// One call of an op, whose tensors are the CPU's.
class Pretence {
 public:
  Pretence(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), arguments_(stack.end() - op.schema().arguments().size(), stack.end()) {
    for (c10::IValue value : arguments_) {
      map_tensors(value, [&](const Tensor& tensor) {
        if (tensor.defined()) given_.push_back(tensor);
        return tensor;
      });
    }
    is_large_ = is_attention(op.schema().name()) || std::ranges::any_of(given_, is_blank);
  }

  const std::vector<Tensor>& given() const { return given_; }

  // Replaces the arguments with the results. It returns false, and does nothing, if the op must really run.
  bool run() {
    if (is_in_place()) {
      if (!is_large_ || !holds_data(given_[0].scalar_type())) return false;
      torch::jit::drop(stack_, arguments_.size() - op_.schema().returns().size());
      return true;
    }
    const Outline& outline = find_outline();
    if (!outline.is_pretended) return false;
    torch::jit::drop(stack_, arguments_.size());
    for (c10::IValue result : outline.results) {
      map_tensors(result, [&](const Tensor& meta) { return fill_in(meta, outline); });
      stack_.push_back(std::move(result));
    }
    return true;
  }

 private:
  // What the op makes of meta tensors.
  struct Outline {
    std::vector<Tensor> given;
    torch::jit::Stack results;
    bool is_pretended = false;
  };

  bool is_in_place() const {
    const auto& schema = op_.schema();
    const auto* alias = given_.empty() ? nullptr : schema.arguments()[0].alias_info();
    return alias && alias->isWrite() && schema.returns().size() <= 1;
  }

  // Many meta kernels are written in Python and are slow, so each runs once for a signature.
  const Outline& find_outline() {
    static auto& outlines = *new std::unordered_map<std::string, Outline>;
    std::string key = signature();
    {
      Lock lock;
      if (auto found = outlines.find(key); found != outlines.end()) return found->second;
    }
    Outline outline = make_outline();
    Lock lock;
    return outlines.try_emplace(key, std::move(outline)).first->second;
  }

  std::string signature() const {
    std::ostringstream text;
    text << op_.operator_name() << c10::get_default_dtype_as_scalartype();
    for (auto& value : arguments_) {
      if (value.isTensor() || value.isTensorList() || value.isOptionalTensorList() || value.isGenerator()) {
        text << (value.isTensor() && !value.toTensor().defined() ? " -" : " T");
        if (!value.isList()) continue;
        for (auto& item : value.toListRef()) text << (item.isTensor() && item.toTensor().defined());
      } else {
        text << ' ' << value;
      }
    }
    for (auto& tensor : given_) {
      text << tensor.scalar_type() << tensor.sizes() << tensor.strides() << is_number(tensor);
    }
    return text.str();
  }

  Outline make_outline() const {
    Outline outline{.results = arguments_};
    for (auto& value : outline.results) {
      if (value.isDevice()) value = Device(c10::kMeta);
      if (value.isGenerator()) value = c10::IValue();
      map_tensors(value, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (is_number(tensor)) return outline.given.emplace_back(tensor);
        return outline.given.emplace_back(
            at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
      });
    }
    try {
      Unobserved unobserved;
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &outline.results);
    } catch (const std::exception&) {
      if (is_large_) throw;  // to compute it instead could take all of the machine's memory
      return {};
    }
    for (c10::IValue result : outline.results) {
      map_tensors(result, [&](const Tensor& meta) {
        if (meta.defined()) {
          outline.is_pretended |= is_blank(meta) || (is_large_ && holds_data(meta.scalar_type()));
        }
        return meta;
      });
    }
    return outline;
  }

  Tensor fill_in(const Tensor& meta, const Outline& outline) const {
    if (!meta.defined()) return meta;
    for (size_t i = 0; i < given_.size(); ++i) {
      if (!meta.is_same(outline.given[i])) continue;
      if (given_[i].sizes() != meta.sizes()) given_[i].resize_(meta.sizes());  // it is an out= argument
      return given_[i];
    }
    return at::detail::empty_strided_cpu(meta.sizes(), meta.strides(), meta.scalar_type());
  }

  // A Python number has its own rule of type promotion.
  static bool is_number(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

  // The caller's function and dispatch modes must not see the calls that a meta kernel makes.
  struct Unobserved {
    using Functions = at::impl::PythonTorchFunctionTLS;
    at::impl::TorchFunctionDisabledState before = Functions::get_disabled_state();
    c10::impl::ExcludeDispatchKeyGuard dispatch_modes{c10::python_ks};

    Unobserved() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
    ~Unobserved() { Functions::set_disabled_state(before); }
  };

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  torch::jit::Stack arguments_;
  std::vector<Tensor> given_;
  bool is_large_;
};

}  // namespace vdev
