#include "torch/fused_steps.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

// By memory and not by tensor: `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
class FusedSteps {
 public:
  static FusedSteps& instance() {
    static auto* const steps = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new FusedSteps;  // never destroyed: threads may outlive static objects
    }();
    return *steps;
  }

  void add(const at::Tensor& weight) {
    const std::scoped_lock lock(mutex_);
    ++entries_.try_emplace(key_of(weight), Entry{weight.storage().getWeakStorageImpl()}).first->second.count;
    if (entries_.size() <= 2 * size_when_swept_) return;
    std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    size_when_swept_ = entries_.size();
  }

  uint64_t count(const at::Tensor& weight) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key_of(weight));
    return found == entries_.end() ? 0 : found->second.count;
  }

 private:
  using Key = std::pair<const c10::StorageImpl*, int64_t>;
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps the key from being reused
    uint64_t count = 0;
  };

  static Key key_of(const at::Tensor& weight) { return {storage_of(weight), weight.storage_offset()}; }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  size_t size_when_swept_ = 0;
};

void count_and_step(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  for_each_tensor(torch::jit::peek(*stack, 0, op.schema().arguments().size()), [](const at::Tensor& weight) {
    if (is_plain(weight)) FusedSteps::instance().add(weight);
  });
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {  // the one key that every call has
  for (const std::string name : {"_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_"}) {
    for (const std::string& overload : {name, name + ".tensor_lr"}) {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&count_and_step>());
    }
  }
}

uint64_t fused_step_count(const at::Tensor& weight) {
  return is_plain(weight) ? FusedSteps::instance().count(weight) : 0;
}

}  // namespace slimgrad::detail
