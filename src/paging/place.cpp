#include "paging/place.h"

#include <c10/util/Exception.h>
#include <slimgrad/bytes.h>

#include <system_error>

#include "offload/pinned_pool.h"

namespace slimgrad::detail {
namespace {

// Unique among all places, since a tensor may pass from one to another.
int64_t new_step_number() {
  static std::atomic<int64_t> last = 0;
  return ++last;
}

}  // namespace

Place::Place(const std::optional<std::string>& first, const std::optional<std::string>& spill_folder)
    : has_host_(first == "cpu"), step_(new_step_number()) {
  TORCH_CHECK_VALUE(!spill_folder || has_host_, "slimgrad: a folder to spill to, \"", *spill_folder,
                    "\", needs \"cpu\" as the first place.");
  if (const auto& path = has_host_ ? spill_folder : first) folder_ = std::make_unique<Folder>(*path);
}

void Place::note_failure(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!has_failed_.exchange(true)) failure_ = cause;
}

void Place::throw_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (!has_failed_.exchange(false)) return;
  TORCH_CHECK(!folder_, "slimgrad: can't page to \"", folder_->path(), "\": ", failure_,
              ". Every tensor still has its contents. Make room there, choose another folder, or raise the limit.");
  TORCH_CHECK(false, "slimgrad: can't page to host memory: ", failure_,
              ". Every tensor still has its contents. Name a folder after \"cpu\" for the rest, or raise the limit.");
}

int64_t Place::free_host_bytes() {
  if (!has_host_) return 0;
  const std::scoped_lock lock(mutex_);
  if (!most_host_bytes_) most_host_bytes_ = most_pinned_bytes();
  return std::max<int64_t>(*most_host_bytes_ - pinned_bytes().in_homes - pinned_bytes().in_pools, 0);
}

void Place::check_room(int64_t bytes, bool is_from_cpu) {
  if (!is_from_cpu && bytes > 0) bytes -= free_host_bytes();
  if (!folder_ && bytes > 0) {
    note_failure("the pinned memory is " + format_bytes(bytes) + " short (SLIMGRAD_PINNED_MEMORY sets its size)");
  }
  try {
    if (folder_) folder_->check_room(bytes);
  } catch (const std::system_error& error) {
    note_failure(error.code().message() + ", and " + format_bytes(bytes) + " have to go there");
  }
  throw_if_failed();
}

void Place::begin_step() {
  step_ = new_step_number();
  paged_bytes_ = written_bytes_ = 0;
  is_in_step_ = true;
}

void Place::count_written(int64_t bytes, int64_t& counted_in) {
  if (const int64_t step = step_; std::exchange(counted_in, step) != step) written_bytes_ += bytes;
}

void Place::note_paged(int64_t bytes) {
  if (is_in_step_ && bytes > paged_bytes_) paged_bytes_ = bytes;
}

}  // namespace slimgrad::detail
