#include "scope/call_monitor.h"

#include <ATen/Context.h>

#include <set>

#include "replay/generators.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kMostBytesOfCompiledState = 64_KiB;

thread_local CallMonitor* innermost_monitor = nullptr;

/// On an accelerator, comparing checksums makes the host wait, so code that was once seen only to read is believed.
class KnownReaders {
 public:
  static KnownReaders& instance() {
    static auto* const readers = new KnownReaders;  // never destroyed: threads may outlive static objects
    return *readers;
  }

  void add(const OpRule& rule) {
    const std::scoped_lock lock(mutex_);
    rules_.insert(&rule);
  }

  bool contains(const OpRule& rule) {
    const std::scoped_lock lock(mutex_);
    return rules_.contains(&rule);
  }

 private:
  std::mutex mutex_;
  std::set<const OpRule*> rules_;
};

Checksum checksum_of_all(const c10::Storage& storage) {
  return {storage, 0, bytes_of(storage)};
}

}  // namespace

MonitoredCall::MonitoredCall(std::shared_ptr<Step> step, const OpRule& rule, Arguments inputs, CallMonitor::Kind kind,
                             at::TensorList only_read)
    : monitor_(std::make_shared<CallMonitor>(std::move(step), rule, kind)) {
  monitor_->start(inputs, only_read);
}

MonitoredCall::~MonitoredCall() {
  monitor_->stop(/*has_failed=*/true);
}

void CallMonitor::start(Arguments inputs, at::TensorList only_read) {
  // Without a goal nothing here is replayed, so a pointer may as well count as a write.
  is_pure_ = step_->has_goal();
  if (is_pure_) {
    compares_inputs_ = step_->device().is_cpu() || !KnownReaders::instance().contains(rule_);
    default_generator_hash_ = hash_of_default_generator();
    for_each_tensor(inputs, [&](const at::Tensor& input) {
      if (input.numel() == 0) return;
      Input* const known = find_input(input.storage());
      (known != nullptr ? *known : inputs_.emplace_back(Input{input.storage()})).may_be_written |=
          std::ranges::none_of(only_read, [&](const at::Tensor& tensor) { return tensor.is_same(input); });
    });
    for (const Input& input : inputs_) {
      if (input.may_be_written && !watch_writes(*storage_of(input.storage), weak_from_this()))
        before_write(input.storage);
    }
  }
  outer_ = std::exchange(innermost_monitor, this);
  intercepting_.emplace(*this);
}

CallMonitor::Input* CallMonitor::find_input(const c10::Storage& storage) {
  const auto found =
      std::ranges::find_if(inputs_, [&](const Input& input) { return input.storage.is_alias_of(storage); });
  return found == inputs_.end() ? nullptr : &*found;
}

void CallMonitor::before_write(const c10::Storage& storage) {
  Input& input = *find_input(storage);
  std::optional<Checksum> checksum;
  if (compares_inputs_) checksum = checksum_of_all(storage);
  const bool is_state = kind_ == Kind::kCompiled && compares_inputs_ && bytes_of(storage) <= kMostBytesOfCompiledState;
  c10::Storage old_contents = is_state ? copy_storage(storage, 0, bytes_of(storage)) : c10::Storage();
  const std::scoped_lock lock(mutex_);
  input.has_lent_pointer = true;
  input.checksum = std::move(checksum);
  input.old_contents = std::move(old_contents);
}

bool CallMonitor::postpones_write(Step& step, const c10::Storage& storage) {
  for (CallMonitor* monitor = innermost_monitor; monitor != nullptr; monitor = monitor->outer_) {
    Input* const input = monitor->step_.get() == &step ? monitor->find_input(storage) : nullptr;
    if (input == nullptr) continue;
    input->was_watched_by_tape = true;
    if (monitor->compares_inputs_ && input->may_be_written) input->snapshot_for_tape = step.snapshot_if_needed(storage);
    return true;
  }
  return false;
}

void CallMonitor::settle(Input& input, bool is_written) {
  if (is_written) {
    step_->after_write(input.storage, std::move(input.snapshot_for_tape));
  } else if (input.was_watched_by_tape) {
    watch_writes(*storage_of(input.storage), step_->as_listener());
  }
  input.was_watched_by_tape = false;
  input.snapshot_for_tape = {};
}

std::string_view CallMonitor::before_recording(const OpRule& rule, Arguments arguments) {
  std::string_view reason;
  for (CallMonitor* monitor = innermost_monitor; monitor != nullptr; monitor = monitor->outer_) {
    const auto written = rule.written_by(arguments);
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool is_written = std::ranges::find(written, i) != written.end();
      if (!is_written && rule.uses[i] == ArgumentUse::kShapeOnly) continue;
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        Input* const input = monitor->find_input(tensor.storage());
        if (input == nullptr || !input->has_lent_pointer) return;
        reason = "a custom function held a pointer to one of its inputs";
        if (is_written) monitor->settle(*input, /*is_written=*/true);
      });
    }
  }
  return reason;
}

bool CallMonitor::is_in_call() {
  return innermost_monitor != nullptr;
}

bool CallMonitor::is_in_unrecorded_call() {
  return innermost_monitor != nullptr && innermost_monitor->kind_ != Kind::kFunction;
}

uint64_t CallMonitor::hash_of_default_generator() const {
  return hash_of_state(at::globalContext().defaultGenerator(step_->device()));
}

void CallMonitor::note_draw(const OpRule& rule, Arguments arguments) {
  if (!rule.generator || !arguments[*rule.generator].isNone() ||
      default_generator_hash_ != hash_of_default_generator()) {
    is_pure_ = false;
    return;
  }
  const at::Generator generator = generator_of_call(arguments);
  if (!drawn_from_.defined()) before_first_draw_ = snapshot_of(drawn_from_ = generator);
  is_pure_ = is_pure_ && generator == drawn_from_;
}

void CallMonitor::intercept(const OperatorCall& call) {
  const OpRule& rule = rule_of(call.op);
  if (rule.is_wrapper || rule.is_profiler_marker || call.decomposes() || step_->is_locked_by_this_thread())
    return call.proceed();
  const auto arguments = call.arguments().vec();
  if (rule.has_effects) is_pure_ = false;
  const bool draws = is_pure_ && !looks_into(rule) && rule.draws_in(arguments);
  if (draws) note_draw(rule, arguments);
  for (const size_t index : rule.written_by(arguments)) {
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      // A compiled graph writes only its inputs, which the trap sees, and buffers that we didn't see it allocate.
      const bool is_own = kind_ == Kind::kCompiled || (is_plain(tensor) && new_storages_.count(storage_of(tensor)) > 0);
      is_pure_ = is_pure_ && is_own;
    });
  }

  call.proceed();

  if (draws) default_generator_hash_ = hash_of_default_generator();
  if (rule.is_view) return;
  if (rule.only_allocates() && is_pure_ && kind_ != Kind::kCompiled) {
    const TrustedAccessGuard trusted(step_->as_listener());
    zero_uninitialised(call.results());
  }
  for_each_tensor(call.results(), [&](const at::Tensor& result) {
    if (!is_plain(result)) return;
    bool is_alias = false;
    for_each_tensor(arguments, [&](const at::Tensor& input) {
      is_alias = is_alias || (is_plain(input) && input.is_alias_of(result));
    });
    if (!is_alias) new_storages_.insert(storage_of(result));
  });
  if (is_pure_ && !call.results().empty() && call.results()[0].isTensor()) {
    cost_.seconds += cost_of(rule, arguments, call.results(), step_->device()).seconds;
  }
}

void CallMonitor::stop(bool has_failed) {
  if (!intercepting_) return;
  intercepting_.reset();
  innermost_monitor = outer_;
  for (Input& input : inputs_) {
    unwatch_writes(*storage_of(input.storage), weak_from_this());
    const bool is_written =
        input.has_lent_pointer && (has_failed || (input.checksum && *input.checksum != checksum_of_all(input.storage)));
    settle(input, is_written);
    if (is_written) written_inputs_.push_back({input.storage, std::move(input.old_contents)});
  }
  inputs_.clear();
}

OpaqueCall CallMonitor::finish() {
  stop(/*has_failed=*/false);
  // A kernel may take numbers from the generator by itself.
  is_pure_ = is_pure_ && default_generator_hash_ == hash_of_default_generator();
  if (is_pure_ && written_inputs_.empty() && !step_->device().is_cpu()) KnownReaders::instance().add(rule_);
  const auto has_made = [made = std::move(new_storages_), kind = kind_](const c10::Storage& storage) {
    return kind == Kind::kCompiled ? storage.resizable() : made.count(storage_of(storage)) > 0;
  };
  return {.has_made = has_made,
          .generator = before_first_draw_,
          .cost = cost_,
          .allocates_zeros = kind_ != Kind::kCompiled};
}

}  // namespace slimgrad::detail
