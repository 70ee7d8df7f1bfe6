// PyTorch's meta kernels know every result's shape, but under Python many are written in Python and take a second to
// load. So the operators whose results can dwarf their inputs have a `ResultSize` in their rule.
#include "rules/allocation_estimate.h"

#include <ATen/Context.h>
#include <c10/util/accumulate.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <mutex>

#include "rules/op_rule.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kMostRememberedCalls = 65536;

struct KnownAllocations {
  std::mutex mutex;
  ska::flat_hash_map<size_t, int64_t> by_call;
};

KnownAllocations& known_allocations() {
  static auto* const instance = new KnownAllocations;  // never destroyed: threads may outlive static objects
  return *instance;
}

/// The arguments haven't been checked yet, so nothing may be assumed of them.
class UnseenCall {
 public:
  UnseenCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) : op_(op), arguments_(arguments) {
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return;
      tensors_.push_back(tensor);
      input_bytes_ += bytes_of(tensor);
      largest_bytes_ = std::max(largest_bytes_, bytes_of(tensor));
    });
  }

  [[nodiscard]] int64_t bytes() const {
    const c10::FunctionSchema& schema = op_.schema();
    if (size_ == kResized) return product_of("size") * element_bytes();
    if (schema.returns().empty() || schema.returns()[0].alias_info() != nullptr) return 0;
    if (tensors_.empty()) return product_of("size") * element_bytes();
    if (op_.hasTag(at::Tag::pointwise)) return broadcast_count(tensors_) * element_bytes();
    if (size_ == kConcatenated) return input_bytes_;
    if (const int64_t count = gathered_count(); count > 0) return count * tensors_[0].element_size();
    if (const int64_t count = product_count(); count > 0) return 2 * count * element_bytes();
    return input_bytes_ + std::max(largest_bytes_, enlarged_count() * tensors_[0].element_size());
  }

 private:
  using enum ResultSize;

  [[nodiscard]] c10::IValue argument(std::string_view name) const {
    const auto index = op_.schema().argumentIndexWithName(name);
    return index && static_cast<size_t>(*index) < arguments_.size() ? arguments_[*index] : c10::IValue();
  }

  [[nodiscard]] int64_t product_of(std::string_view name) const {
    const c10::IValue sizes = argument(name);
    if (sizes.isInt()) return sizes.toInt();
    return sizes.isIntList() ? c10::multiply_integers(sizes.toIntVector()) : 0;
  }

  [[nodiscard]] int64_t element_bytes() const {
    const c10::IValue dtype = argument("dtype");
    if (dtype.isInt()) return static_cast<int64_t>(c10::elementSize(dtype.toScalarType()));
    int64_t bytes = 0;
    for (const at::Tensor& tensor : tensors_) {
      if (tensor.dim() > 0) bytes = std::max(bytes, tensor.element_size());
    }
    return bytes > 0 ? bytes : static_cast<int64_t>(c10::get_default_dtype().itemsize());
  }

  static int64_t broadcast_count(c10::ArrayRef<at::Tensor> tensors) {
    at::DimVector from_last;
    for (const at::Tensor& tensor : tensors) {
      from_last.resize(std::max<size_t>(from_last.size(), tensor.dim()), 1);
      for (int64_t i = 0; i < tensor.dim(); ++i) from_last[i] = std::max(from_last[i], tensor.size(-1 - i));
    }
    return c10::multiply_integers(from_last);
  }

  /// The elements of `tensor` for each position along `dim`.
  static int64_t slice_count(const at::Tensor& tensor, int64_t dim) {
    const bool has_dim = dim >= -tensor.dim() && dim < tensor.dim();
    return has_dim && tensor.numel() > 0 ? tensor.numel() / tensor.size(dim) : 0;
  }

  [[nodiscard]] int64_t gathered_count() const {
    const at::Tensor& table = tensors_.front();
    const at::Tensor& index = tensors_.back();
    if (size_ == kLikeIndex) return index.numel();
    if (size_ == kSelectedSlices) return slice_count(table, product_of("dim")) * index.numel();
    if (size_ == kEmbeddingTable && table.dim() > 0) return product_of("num_weights") * table.size(-1);
    if (size_ != kIndexed || table.numel() == 0) return 0;
    int64_t count = table.numel();
    const auto indices = arguments_[1].toListRef();
    for (int64_t dim = 0; dim < std::min(std::ssize(indices), table.dim()); ++dim) {
      if (indices[dim].isTensor() && indices[dim].toTensor().defined()) count /= table.size(dim);
    }
    const int64_t picked = broadcast_count(c10::ArrayRef<at::Tensor>(tensors_).slice(1));
    return index.scalar_type() == at::kBool ? table.numel() : count * picked;
  }

  [[nodiscard]] int64_t product_count() const {
    if (size_ != kProduct || tensors_.size() < 2 || tensors_.back().dim() < 2) return 0;
    return slice_count(tensors_.end()[-2], -1) * tensors_.back().size(-1);
  }

  /// For convolutions, resampling and their like.
  [[nodiscard]] int64_t enlarged_count() const {
    const at::Tensor& input = tensors_.front();
    if (input.dim() < 3) return 0;
    if (size_ == kUnfolded) return input.numel() * product_of("kernel_size");
    if (size_ != kConvolved || tensors_.size() < 2 || tensors_[1].dim() < 2) {
      return std::max(input.size(0) * input.size(1) * product_of("output_size"), product_of("input_size"));
    }
    const at::Tensor& weight = tensors_[1];
    const int64_t strides = std::max<int64_t>(product_of("stride"), 1);
    const c10::IValue flag = argument("transposed");
    const bool transposed = flag.isBool() ? flag.toBool() : op_.schema().name().find("transpose") != std::string::npos;
    if (!transposed) return slice_count(input, 1) * weight.size(0) / strides;
    return slice_count(input, 1) * weight.size(1) * std::max<int64_t>(product_of("groups"), 1) * strides;
  }

  const c10::OperatorHandle& op_;
  ResultSize size_ = rule_of(op_).result_size;
  c10::ArrayRef<c10::IValue> arguments_;
  c10::SmallVector<at::Tensor, 4> tensors_;
  int64_t input_bytes_ = 0;
  int64_t largest_bytes_ = 0;
};

}  // namespace

size_t hash_of_call(const void* op, c10::ArrayRef<c10::IValue> arguments) {
  auto hash = reinterpret_cast<size_t>(op);
  const auto mix = [&](int64_t number) { hash = c10::hash_combine(hash * 0x9e3779b97f4a7c15U, number); };
  const auto mix_value = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined() && is_plain(value.toTensor())) {
      const at::Tensor& tensor = value.toTensor();
      std::ranges::for_each(tensor.sizes(), mix);
      std::ranges::for_each(tensor.strides(), mix);
      mix(static_cast<int64_t>(tensor.scalar_type()));
      mix(tensor.is_cpu() ? 0 : 1);
    } else if (value.isBool()) {
      mix(value.toBool() ? 1 : 0);
    } else {
      mix(value.isInt() ? value.toInt() : -1);
    }
  };
  mix(at::globalContext().benchmarkCuDNN() ? 1 : 0);
  for (const c10::IValue& argument : arguments) {
    if (argument.isList()) std::ranges::for_each(argument.toListRef(), mix_value);
    mix_value(argument);
  }
  return hash;
}

std::optional<int64_t> remembered_allocation(size_t call) {
  KnownAllocations& known = known_allocations();
  const std::scoped_lock lock(known.mutex);
  const auto found = known.by_call.find(call);
  return found == known.by_call.end() ? std::nullopt : std::optional(found->second);
}

void remember_allocation(size_t call, int64_t bytes) {
  KnownAllocations& known = known_allocations();
  const std::scoped_lock lock(known.mutex);
  if (known.by_call.size() >= kMostRememberedCalls) known.by_call.clear();
  known.by_call[call] = bytes;
}

int64_t estimate_allocation(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                            c10::DeviceType device) {
  // A composite operator allocates through those that it calls.
  const bool has_kernel = op.hasKernelForDispatchKey(c10::computeDispatchKey(std::nullopt, at::kStrided, device));
  return has_kernel ? std::max<int64_t>(UnseenCall(op, arguments).bytes(), 0) : 0;
}

}  // namespace slimgrad::detail
