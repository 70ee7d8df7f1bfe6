#include "paging/births.h"

#include <pthread.h>

#include <algorithm>

#include "paging/device_pager.h"
#include "paging/host_pager.h"
#include "torch/autograd_state.h"

namespace slimgrad::detail {
namespace {

thread_local std::weak_ptr<std::shared_ptr<Place>> place_of_results;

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
    auto on_host =
        kernel.operands.empty() || Reclaimer::installed() == nullptr ? nullptr : HostPager::instance().use(kernel);
    auto on_device = kernel.accelerator && DevicePager::exists(*kernel.accelerator)
                         ? Pager::of(*kernel.accelerator).use(kernel)
                         : nullptr;
    if (!on_host || !on_device) return on_host ? std::move(on_host) : std::move(on_device);
    return std::make_unique<BothUses>(std::move(on_host), std::move(on_device));
  }

  void after_operator(const at::Tensor& result, Result kind, bool is_nested) override {
    if (is_in_backward()) return;
    if (const auto place = place_of_results.lock(); place && (suspensions == 0 || !c10::GradMode::is_enabled())) {
      if (kind != Result::kViewed && !is_nested) Pager::of(result.device()).manage(result, *place);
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

class OperatorsWatched {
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
}

}  // namespace slimgrad::detail
