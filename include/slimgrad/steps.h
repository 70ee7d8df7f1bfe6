// What feeds a chain: a step, which handles one sample, and an iteration, which runs a step over the data.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <atomic>
#include <concepts>
#include <functional>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>

#include "slimgrad/pipes.h"

namespace slimgrad {
namespace detail {

/// The mode that an iteration has last set, on any module.
inline std::atomic<bool> latest_iteration_trains = true;

template <bool kTraining, typename Module, typename Sample, typename Result>
class StepBase : public Producer {
 public:
  using Criterion = std::function<at::Tensor(const at::Tensor& prediction, const at::Tensor& target)>;

  virtual Result forward(Module& module, const Sample& sample) = 0;

  /// Runs `forward` in the step's grad mode, feeds its result to the branches, and returns it.
  Result operator()(Module& module, const Sample& sample) {
    const c10::AutoGradMode grad_mode(kTraining);
    Result result = forward(module, sample);
    feed_branches(result);
    return result;
  }

  Criterion criterion;
  at::Device device;

 protected:
  StepBase(Criterion loss, at::Device target) : criterion(std::move(loss)), device(target) {}
};

/// One pass of an iteration, as a range that can be walked once. A step runs each time that its iterator moves.
template <typename Iteration>
class IterationPass {
 public:
  struct Iterator {
    auto& operator*() const { return *pass->result_; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !pass->result_; }
    Iterator& operator++() {
      pass->result_.reset();  // its graph goes before the next one is built
      ++pass->position_;
      pass->run_step();
      return *this;
    }

    IterationPass* pass;
  };

  explicit IterationPass(Iteration& iteration) : iteration_(iteration), position_(std::begin(iteration.data_)) {}

  Iterator begin() {
    iteration_.start();
    run_step();
    return {this};
  }

  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

 private:
  void run_step() {
    if (position_ != std::end(iteration_.data_)) {
      result_.emplace(iteration_.run(*position_));
    } else {
      iteration_.finish();
    }
  }

  Iteration& iteration_;
  typename Iteration::Position position_;
  std::optional<typename Iteration::Result> result_;
};

// `StepType` and `Data` are references where the arguments were named objects: see Note [Who owns an operation].
template <bool kTraining, typename StepType, typename Module, typename Data>
class Iteration : public Producer {
 public:
  Iteration(StepType&& step, Module module, Data&& data)
      : step_(std::forward<StepType>(step)), module_(std::move(module)), data_(std::forward<Data>(data)) {}

  /// A range of each step's result. What follows an accumulator runs once, when the data ends.
  [[nodiscard]] IterationPass<Iteration> operator()() & { return IterationPass<Iteration>(*this); }

 private:
  friend IterationPass<Iteration>;
  using Position = decltype(std::begin(std::declval<Data&>()));
  using Result = std::invoke_result_t<StepType&, Module&, decltype(*std::declval<Position&>())>;
  static constexpr bool kStepHasBranches = std::derived_from<std::remove_cvref_t<StepType>, Producer>;

  void set_mode() {
    module_->train(kTraining);
    latest_iteration_trains = kTraining;
  }

  void start() {
    set_mode();
    if constexpr (kStepHasBranches) step_.reset_branches();
    reset_branches();
  }

  template <typename Sample>
  Result run(Sample&& sample) {
    // A validation in mid-epoch has switched the module or a part of it. Setting the mode at every step would undo the
    // program's own choices, such as a batch norm that it has frozen.
    if (latest_iteration_trains != kTraining || module_->is_training() != kTraining) set_mode();
    const c10::AutoGradMode grad_mode(kTraining);
    Result result = step_(module_, std::forward<Sample>(sample));
    feed_branches(result);
    return result;
  }

  void finish() {
    if constexpr (kStepHasBranches) step_.finish_branches();
    finish_branches();
  }

  StepType step_;
  Module module_;
  Data data_;
};

}  // namespace detail

/// Derive from one and override `Result forward(Module& module, const Sample& sample)`, in which `criterion` and
/// `device` are at hand. `Result` is anything that converts to a `c10::IValue`, such as a `std::tuple` of tensors.
namespace steps {

/// A step that runs with gradients on.
template <typename Module, typename Sample, typename Result = c10::IValue>
class Train : public detail::StepBase<true, Module, Sample, Result> {
 public:
  explicit Train(typename Train::Criterion loss, at::Device target = at::kCPU)
      : Train::StepBase(std::move(loss), target) {}
};

/// A step that runs with gradients off.
template <typename Module, typename Sample, typename Result = c10::IValue>
class Eval : public detail::StepBase<false, Module, Sample, Result> {
 public:
  explicit Eval(typename Eval::Criterion loss, at::Device target = at::kCPU)
      : Eval::StepBase(std::move(loss), target) {}
};

}  // namespace steps

/// Each takes `(step, module, data)` and calls `step(module, sample)` for every sample in `data`, a range such as a
/// dereferenced data loader. `step` may be any function. Neither calls backward.
namespace iterations {

/// Puts the module in training mode, and runs the step with gradients on.
template <typename Step, typename Module, typename Data>
class Train : public detail::Iteration<true, Step, Module, Data> {
 public:
  using detail::Iteration<true, Step, Module, Data>::Iteration;
};

/// Puts the module in evaluation mode, and runs the step with gradients off.
template <typename Step, typename Module, typename Data>
class Eval : public detail::Iteration<false, Step, Module, Data> {
 public:
  using detail::Iteration<false, Step, Module, Data>::Iteration;
};

template <typename Step, typename Module, typename Data>
Train(Step&&, Module, Data&&) -> Train<Step, Module, Data>;

template <typename Step, typename Module, typename Data>
Eval(Step&&, Module, Data&&) -> Eval<Step, Module, Data>;

}  // namespace iterations
}  // namespace slimgrad
