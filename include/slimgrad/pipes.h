// Operations chained with `|`, which carry a step's results off the accelerator and into a sum, a list or a log.
//
// Values travel as `c10::IValue`: a tensor, a number, or a tuple, list or dictionary of those.
//
// Note [Who owns an operation]
// As with the standard library's ranges, `|` takes over a temporary and refers to a named object. So a named
// accumulator can be read afterwards, and must outlive its chain.
#pragma once

#include <ATen/core/ivalue.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <iostream>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace slimgrad {

/// One stage of a chain. Override `forward`.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual c10::IValue forward(const c10::IValue& data) = 0;
  c10::IValue operator()(const c10::IValue& data) { return forward(data); }
};

/// A stage that gathers its inputs. What follows it in a chain runs once, on `calculate()`, when the data ends.
class Accumulator : public Operation {
 public:
  [[nodiscard]] virtual c10::IValue calculate() const = 0;
  virtual void reset() = 0;
};

/// Picks one item of a tuple or a list, or a tuple of several. Names are for the reader and for errors.
class Select final : public Operation {
 public:
  explicit Select(int64_t index) : Select("item", index) {}
  Select(std::string name, int64_t index) : selection_{{std::move(name), index}} {}
  Select(std::initializer_list<std::pair<std::string, int64_t>> selection);
  c10::IValue forward(const c10::IValue& data) override;

 private:
  std::vector<std::pair<std::string, int64_t>> selection_;
};

/// Operations that run left to right: what `a | b` gives.
class Chain {
 public:
  explicit Chain(std::shared_ptr<Operation> operation) : stages_{std::move(operation)} {}

  /// The last stage's result, or None if an accumulator took the value on the way.
  c10::IValue operator()(const c10::IValue& data) const { return run_from(0, data); }

  void append(const Chain& next);

  /// Empties the accumulators.
  void reset() const;

  /// Hands each accumulator's result to what follows it, and empties it. One that ends the chain keeps its result.
  void finish() const;

 private:
  c10::IValue run_from(size_t first, c10::IValue data) const;

  std::vector<std::shared_ptr<Operation>> stages_;
};

/// Something whose results feed chains: a step or an iteration.
class Producer {
 public:
  virtual ~Producer() = default;

  /// Adds a branch, and returns it so that it can grow.
  Chain& attach(Chain branch) { return branches_.emplace_back(std::move(branch)); }

  void feed_branches(const c10::IValue& data) const;
  void reset_branches() const;
  void finish_branches() const;

 private:
  std::deque<Chain> branches_;
};

namespace detail {

/// What `producer | a` gives, so that a further `| b` in the statement lengthens the same branch.
struct Branch {
  Chain& chain;
};

template <typename Function>
class FunctionOperation final : public Operation {
 public:
  explicit FunctionOperation(Function f) : f_(std::move(f)) {}

  c10::IValue forward(const c10::IValue& data) override {
    if constexpr (std::is_void_v<std::invoke_result_t<Function&, const c10::IValue&>>) {
      f_(data);
      return data;
    } else {
      return f_(data);
    }
  }

 private:
  Function f_;
};

template <typename T>
concept Piped = std::derived_from<std::remove_cvref_t<T>, Operation> || std::same_as<std::remove_cvref_t<T>, Chain>;

/// An operation, a chain, or a function of a `c10::IValue`. One that returns nothing passes its input on.
template <typename T>
concept Stage = Piped<T> || std::invocable<std::decay_t<T>&, const c10::IValue&>;

// See Note [Who owns an operation].
template <Stage T>
Chain to_chain(T&& stage) {
  using Value = std::decay_t<T>;
  if constexpr (std::same_as<Value, Chain>) {
    return std::forward<T>(stage);
  } else if constexpr (!std::derived_from<Value, Operation>) {
    return Chain(std::make_shared<FunctionOperation<Value>>(std::forward<T>(stage)));
  } else if constexpr (std::same_as<T, Value&>) {
    return Chain(std::shared_ptr<Operation>(&stage, [](Operation*) {}));
  } else {
    return Chain(std::make_shared<Value>(std::forward<T>(stage)));
  }
}

template <Stage Next>
Branch operator|(Branch branch, Next&& next) {
  branch.chain.append(to_chain(std::forward<Next>(next)));
  return branch;
}

}  // namespace detail

template <detail::Piped First, detail::Stage Next>
Chain operator|(First&& first, Next&& next) {
  Chain chain = detail::to_chain(std::forward<First>(first));
  chain.append(detail::to_chain(std::forward<Next>(next)));
  return chain;
}

/// Attaches a chain in place. Each statement adds one branch.
template <detail::Stage First>
detail::Branch operator|(Producer& producer, First&& first) {
  return {producer.attach(detail::to_chain(std::forward<First>(first)))};
}

/// None of these keeps an autograd graph.
namespace accumulators {

/// Gathers its inputs in a list.
class List final : public Accumulator {
 public:
  c10::IValue forward(const c10::IValue& data) override;
  [[nodiscard]] c10::IValue calculate() const override;
  void reset() override { items_.clear(); }

 private:
  std::vector<c10::IValue> items_;
};

/// Adds up tensors or numbers: integers in 64 bits, and floats in at least 32. The sum of nothing is 0.
class Sum final : public Accumulator {
 public:
  c10::IValue forward(const c10::IValue& data) override;
  [[nodiscard]] c10::IValue calculate() const override { return total_; }
  void reset() override { total_ = 0; }

 private:
  c10::IValue total_ = 0;
};

/// Their sum over their count. The mean of nothing is NaN.
class Mean final : public Accumulator {
 public:
  c10::IValue forward(const c10::IValue& data) override;
  [[nodiscard]] c10::IValue calculate() const override;
  void reset() override { *this = Mean(); }

 private:
  c10::IValue total_ = 0;
  int64_t count_ = 0;
};

}  // namespace accumulators

namespace callbacks {

/// Writes a line, `name: value`, to `stream`, which must outlive it, and passes the value on.
class Logger final : public Operation {
 public:
  explicit Logger(std::string name, std::ostream& stream = std::clog) : name_(std::move(name)), stream_(&stream) {}
  c10::IValue forward(const c10::IValue& data) override;

 private:
  std::string name_;
  std::ostream* stream_;
};

}  // namespace callbacks
}  // namespace slimgrad
