// Random numbers: each device has a default generator, which wraps one of the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "devices.h"

namespace vdev {

struct Generator final : c10::GeneratorImpl {
  at::Generator cpu;

  Generator(int device, at::Generator cpu)
      : GeneratorImpl(Device(kType, device), c10::DispatchKeySet(DispatchKey::PrivateUse1)),
        cpu(std::move(cpu)) {}

  c10::GeneratorImpl& inner() const { return *cpu.unsafeGetGeneratorImpl(); }
  void set_current_seed(uint64_t seed) override { inner().set_current_seed(seed); }
  uint64_t current_seed() const override { return inner().current_seed(); }
  uint64_t seed() override { return inner().seed(); }
  void set_offset(uint64_t offset) override { inner().set_offset(offset); }
  uint64_t get_offset() const override { return inner().get_offset(); }
  Generator* clone_impl() const override { return new Generator(device_.index(), cpu.clone()); }

  void set_state(const c10::TensorImpl& state) override {
    std::lock_guard lock(inner().mutex_);
    inner().set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    std::lock_guard lock(inner().mutex_);
    return inner().get_state();
  }
};

inline auto& default_generators = *new std::vector<at::Generator>;

inline at::Generator new_generator(int device) {
  return at::make_generator<Generator>(device, at::detail::createCPUGenerator());
}

// Stands for the draws of a kernel that was skipped, so that its use of the generator can be noticed.
inline void move_on(at::Generator generator) {
  at::Generator& cpu = generator.get<Generator>()->cpu;
  std::lock_guard lock(cpu.mutex());
  cpu.get<at::CPUGeneratorImpl>()->random();
}

inline at::Generator default_generator(int64_t device) { return default_generators.at(device); }

}  // namespace vdev
