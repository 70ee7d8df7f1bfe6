#include "profile/batch_search.h"

#include <ostream>

#include "memory/cpu_allocator.h"
#include "memory/limit.h"
#include "profile/forecast.h"
#include "profile/growth.h"
#include "profile/holdings.h"
#include "profile/optimizer_snapshot.h"
#include "profile/recording.h"
#include "profile/trial_run.h"

namespace slimgrad {
namespace detail {
namespace {

// The trial batch doubles until it is at least 16, and at least a 64th of the predicted largest batch.
constexpr int64_t kLeastLastTrial = 16;
constexpr int64_t kAnswerPerLastTrial = 64;
constexpr int64_t kBoundlessBatch = uint64_t{1} << 32U;

/// The largest batch that `fits`, or kBoundlessBatch.
int64_t largest_fitting(c10::function_ref<bool(int64_t)> fits) {
  int64_t low = 0;
  int64_t high = 1;
  for (; fits(high); high *= 2) {
    if (high == kBoundlessBatch) return high;
    low = high;
  }
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

class BatchSearch {
 public:
  BatchSearch(const MakeStep& make_step, std::optional<int64_t> limit_bytes, c10::Device device,
              c10::ArrayRef<at::Tensor> leaves)
      : make_step_(make_step), limit_bytes_(limit_bytes), device_(device), trial_run_(device) {
    for (const at::Tensor& leaf : leaves) trial_run_.remember_gradient(leaf);
  }

  LargestBatch run(IsFatal is_fatal) {
    TORCH_CHECK_VALUE(budget_under_limit(device_, limit_bytes_) > 1,
                      "slimgrad.largest_batch: the limit leaves no room for a step. The process already holds ",
                      format_bytes(residence_on(device_).now_bytes), ".");
    try {
      try_batch(1);
    } catch (const std::exception& error) {
      if (is_fatal(error) || !slim_trials_.empty()) throw;
      try_batch(2);  // batch norm refuses a single sample, and any other error comes again
    }
    for (int64_t next = 2 * slim_trials_.back().batch; fits_slim(next); next *= 2) {
      if (next > kLeastLastTrial) {
        const LargestBatch found = answer();
        if (found.slim <= kAnswerPerLastTrial * slim_trials_.back().batch) return found;
      }
      try_batch(next);
    }
    return answer();
  }

 private:
  // The first run makes the gradients and the optimiser state that every later step begins with.
  void try_batch(int64_t batch) {
    std::function<void()> step;
    trial_run_.run([&] { step = make_step_(batch); });
    TORCH_CHECK_VALUE(step, "slimgrad.largest_batch: make_step returned an empty function.");
    run_slim(step, batch);
    const auto [slim, saved_bytes] = run_slim(step, batch);
    slim_trials_.push_back(slim);
    measure_capacity();

    const bool is_safe = plain_trials_.empty()
                             ? predict_peak(slim_trials_, batch) + static_cast<double>(saved_bytes) <= capacity_bytes_
                             : fits_plain(batch);
    if (!is_safe) return;
    const ScopesIgnored plain;
    plain_trials_.push_back(sample(step, batch));
    measure_capacity();
  }

  Trial sample(const std::function<void()>& step, int64_t batch) {
    Sampler sampler(device_, *meter_, {});
    trial_run_.run(step);
    TORCH_CHECK_VALUE(sampler.has_seen_backward(),
                      "slimgrad.largest_batch: the step ran no backward. It must run both forward and backward.");
    return {batch, sampler.finish().samples};
  }

  /// Also returns what plain PyTorch would have saved.
  std::pair<Trial, int64_t> run_slim(const std::function<void()>& step, int64_t batch) {
    StepLog log;
    std::optional<Recording> recording(std::in_place);
    Trial trial = sample(step, batch);
    recording.reset();
    int64_t saved_bytes = 0;
    for (const FinishedStep& finished : log.take()) {
      saved_bytes = std::max(saved_bytes, finished.report->stats.plain_saved_bytes);
      if (!finished.trace.ops.empty()) trial.traces.push_back(as_first_step(finished));
    }
    return {std::move(trial), saved_bytes};
  }

  // Called after each trial, since libraries such as oneDNN and cuBLAS take more memory as they are used.
  void measure_capacity() {
    capacity_bytes_ = static_cast<double>(meter_->live_bytes() + budget_under_limit(device_, limit_bytes_));
  }

  [[nodiscard]] bool fits_plain(int64_t batch) const {
    return !plain_trials_.empty() && predict_peak(plain_trials_, batch) <= capacity_bytes_;
  }

  // A budget that plain PyTorch fits in is never refused.
  [[nodiscard]] bool fits_slim(int64_t batch) const {
    return fits_plain(batch) || predict_least_peak(slim_trials_, batch) <= capacity_bytes_;
  }

  [[nodiscard]] LargestBatch answer() const {
    const LargestBatch found{largest_fitting([this](int64_t batch) { return fits_plain(batch); }),
                             largest_fitting([this](int64_t batch) { return fits_slim(batch); })};
    TORCH_CHECK_VALUE(found.slim < kBoundlessBatch,
                      "slimgrad.largest_batch: the step's memory doesn't grow with the size given to make_step.");
    return found;
  }

  const MakeStep& make_step_;
  std::optional<int64_t> limit_bytes_;
  c10::Device device_;
  PagePoolLease pool_;  // or the heap would keep what the trials freed, and seem to leave less room
  TrialRun trial_run_;
  std::unique_ptr<Meter> meter_ = Meter::start(device_);
  double capacity_bytes_ = 0;  // how high the meter may go
  std::vector<Trial> plain_trials_;
  std::vector<Trial> slim_trials_;
};

}  // namespace

bool is_out_of_memory(const std::exception& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

LargestBatch search_batch(const MakeStep& make_step, int64_t limit_bytes, std::optional<c10::Device> device,
                          c10::ArrayRef<at::Tensor> leaves, IsFatal is_fatal) {
  TORCH_CHECK_VALUE(make_step, "slimgrad.largest_batch: make_step is an empty function.");
  TORCH_CHECK_VALUE(limit_bytes > 0 || limit_bytes == kAutoLimit, "slimgrad.largest_batch: a limit of ", limit_bytes,
                    " bytes makes no sense. Give a positive number, such as 16_GiB, or kAutoLimit.");
  const auto limit = limit_bytes == kAutoLimit ? std::nullopt : std::optional(limit_bytes);
  return BatchSearch(make_step, limit, device_to_watch(device, {}), leaves).run(is_fatal);
}

}  // namespace detail

LargestBatch largest_batch(const detail::MakeStep& make_step, int64_t limit_bytes, std::optional<c10::Device> device) {
  return largest_batch(make_step, limit_bytes, ProfileOptions{.device = device});
}

LargestBatch largest_batch(const detail::MakeStep& make_step, int64_t limit_bytes, const ProfileOptions& options) {
  std::vector<at::Tensor> leaves = detail::holdings_of(options).weights;
  const c10::Device device = detail::device_to_watch(options.device, leaves);
  std::erase_if(leaves, [](const at::Tensor& weight) { return !weight.defined() || !weight.is_leaf(); });
  const detail::OptimizerSnapshot snapshot(options.optimizer);
  return detail::search_batch(make_step, limit_bytes, device, leaves, detail::is_out_of_memory);
}

std::ostream& operator<<(std::ostream& out, const LargestBatch& batch) {
  return out << "largest batch: " << batch.plain << " plain, " << batch.slim << " with slimgrad";
}

}  // namespace slimgrad
