#include "paging/births.h"

#include <pthread.h>

#include <algorithm>

#include "paging/device_pager.h"
#include "paging/host_pager.h"
#include "paging/waiting_gradients.h"
#include "torch/autograd_state.h"
#include "torch/table_lookups.h"

namespace slimgrad::detail {
namespace {

thread_local std::weak_ptr<std::shared_ptr<Place>> place_of_results;
thread_local BackwardId backward_of_results = BackwardId::kNone;  // an optimiser may step in a gradient's hook

class Router final : public OperandListener {
 public:
  static Router& instance() {
    static auto* const router = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Router;  // never destroyed: PyTorch may call it until the process ends
    }();
    return *router;
  }

  std::unique_ptr<Use> before_kernel(const Kernel& kernel) override {
    manage_waiting_gradients(kernel);
    auto on_host =
        kernel.operands.empty() || Reclaimer::installed() == nullptr ? nullptr : HostPager::instance().use(kernel);
    auto on_device = kernel.accelerator && DevicePager::exists(*kernel.accelerator)
                         ? Pager::of(*kernel.accelerator).use(kernel)
                         : nullptr;
    if (!on_host || !on_device) return on_host ? std::move(on_host) : std::move(on_device);
    return std::make_unique<BothUses>(std::move(on_host), std::move(on_device));
  }

  void after_operator(const at::Tensor& result, Result kind, bool is_nested) override {
    const auto place = current_backward() == backward_of_results ? place_of_results.lock() : nullptr;
    if (place && (suspensions == 0 || !c10::GradMode::is_enabled())) {
      if (kind != Result::kViewed && !is_nested) Pager::of(result.device()).manage(result, *place);
    } else if (is_in_backward()) {
      if (!is_nested) note_result_of_backward(result);
    } else if (const auto birthplace = this->birthplace()) {
      Pager::of(result.device()).give_birth(result, kind, is_nested, birthplace);
    }
  }

  void after_gradient(const at::Tensor& leaf) override {
    if (is_large(leaf) && is_large(leaf.grad())) Pager::of(leaf.device()).manage_gradient(leaf);
  }

  std::shared_ptr<Place> birthplace() {
    const std::scoped_lock lock(mutex_);
    return birthplaces_.empty() || suspensions > 0 ? nullptr : birthplaces_.back();
  }

  void add_birthplace(const std::shared_ptr<Place>& place) {
    const std::scoped_lock lock(mutex_);
    birthplaces_.push_back(place);
  }

  void remove_birthplace(const std::shared_ptr<Place>& place) {
    const std::scoped_lock lock(mutex_);
    std::erase(birthplaces_, place);
  }

  static inline std::atomic<int> suspensions = 0;

 private:
  /// For a copy between the CPU and an accelerator.
  struct BothUses final : Use {
    BothUses(std::unique_ptr<Use> first, std::unique_ptr<Use> second)
        : first(std::move(first)), second(std::move(second)) {}
    std::unique_ptr<Use> first;
    std::unique_ptr<Use> second;
  };

  std::mutex mutex_;
  std::vector<std::shared_ptr<Place>> birthplaces_;  // the innermost last
};

}  // namespace

Pager& Pager::of(c10::Device device) {
  if (device.is_cpu()) return HostPager::instance();
  return DevicePager::instance(device);
}

std::shared_ptr<Place> place_of(const at::Tensor& tensor) {
  if (!is_large(tensor)) return nullptr;
  const bool has_pager = tensor.is_cpu() ? Reclaimer::installed() != nullptr : DevicePager::exists(tensor.device());
  if (!has_pager) return nullptr;
  Pager& pager = Pager::of(tensor.device());
  return pager.has_homes() ? pager.destination_of(tensor) : nullptr;
}

class OperatorsWatched {
  LookupsInParts lookups_;
  ListsInParts in_parts_;
  OperandWatch watch_{Router::instance(), OperandWatch::Events::kOperators};
};

std::shared_ptr<OperatorsWatched> watch_operators() {
  return std::make_shared<OperatorsWatched>();
}

std::unique_ptr<OperandWatch> watch_gradients() {
  return std::make_unique<OperandWatch>(Router::instance(), OperandWatch::Events::kGradients);
}

bool are_births_on() {
  return Router::instance().birthplace() != nullptr;
}

Births::Births(std::shared_ptr<Place> place) : place_(std::move(place)) {
  Router::instance().add_birthplace(place_);
}

Births::~Births() {
  Router::instance().remove_birthplace(place_);
}

BirthsSuspended::BirthsSuspended() {
  ++Router::suspensions;
}

BirthsSuspended::~BirthsSuspended() {
  --Router::suspensions;
}

ResultsManaged::ResultsManaged(std::shared_ptr<Place> place)
    : place_(std::make_shared<std::shared_ptr<Place>>(std::move(place))) {
  place_of_results = place_;
  backward_of_results = current_backward();
}

}  // namespace slimgrad::detail
