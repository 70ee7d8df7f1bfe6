// The device's kernels are the CPU's, run on aliases of its memory. As with a GPU's, nobody sees inside them, and
// convolutions and products take a workspace straight from the allocator.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <set>
#include <thread>

#include "device.h"
#include "generator.h"
#include "memory.h"
#include "streams.h"

namespace testdev {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

class InsideKernel {
  c10::impl::ForceDispatchKeyGuard plain_{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  at::DisableRecordFunctionGuard unobserved_;
};

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kType;
}

/// CPU tensors over the device's memory, for one kernel. Tensors that share a storage still do.
class Aliases {
 public:
  at::Tensor of(const at::Tensor& tensor, bool writes) {
    if (!is_on_device(tensor)) return tensor;
    const c10::Storage& storage = tensor.storage();
    void* const data = writes ? storage.mutable_data() : const_cast<void*>(storage.data());
    note_access(data, writes);
    c10::Storage& shared = storages_[storage.unsafeGetStorageImpl()];
    if (!shared) {
      shared = {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(data, c10::kCPU),
                c10::GetDefaultCPUAllocator(), /*resizable=*/true};
    }
    auto alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(shared),
                                                          c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    if (writes) written_.emplace_back(tensor, alias);
    return alias;
  }

  /// Follows the `out=` tensors that the kernel has resized.
  void write_back() {
    for (const auto& [tensor, alias] : written_) {
      const bool has_moved = alias.storage().data() != tensor.storage().data();
      if (has_moved) tensor.resize_({static_cast<int64_t>(alias.storage().nbytes()) / alias.element_size()});
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      if (has_moved) std::memcpy(tensor.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
    }
  }

  [[nodiscard]] at::Tensor result_for(const at::Tensor& on_cpu) const {
    if (!on_cpu.defined()) return on_cpu;
    for (const auto& [tensor, alias] : written_) {
      if (alias.is_same(on_cpu)) return tensor;
    }
    const at::Tensor dense = on_cpu.is_non_overlapping_and_dense() ? on_cpu : on_cpu.contiguous();
    at::Tensor result = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device()));
    Aliases().of(result, /*writes=*/true).copy_(dense);
    return result;
  }

 private:
  std::map<const c10::StorageImpl*, c10::Storage> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> map) {
  if (value.isTensor()) return map(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, map));
  return list;
}

std::atomic<bool> tuning_differs = false;

struct Algorithm {
  size_t workspace_bytes = 0;
  bool rounds_otherwise = false;
};

// With cudnn.benchmark, a thread tries out each new shape in far more memory than the winner needs. It keeps to its
// choice for that shape whatever the flag says later.
Algorithm choose_algorithm(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  if (name == "aten::_softmax_backward_data")
    return {arguments[0].toTensor().nbytes()};  // the gradient times the result
  if (!name.starts_with("aten::convolution")) return {name.ends_with("mm") ? size_t{32} * 1024 : 0};
  static const std::thread::id first_thread = std::this_thread::get_id();
  thread_local std::map<std::pair<std::string, std::vector<int64_t>>, bool> tuned;
  const at::Tensor& input = arguments[0].toTensor();
  const std::pair key(name, input.sizes().vec());
  const bool differs = tuning_differs && name == "aten::convolution" && std::this_thread::get_id() == first_thread;
  const bool tunes = at::globalContext().benchmarkCuDNN() && tuned.emplace(key, differs).second;
  return {input.nbytes() * (tunes ? 64 : 1), tuned.contains(key) && tuned.at(key)};
}

// CUDA's log-softmax sums a row in another order unless it begins at a multiple of 16 bytes.
void round_by_alignment(const at::Tensor& input, const at::Tensor& result) {
  if (input.dim() != 2 || !input.is_contiguous()) return;
  for (int64_t row = 0; row < input.size(0); ++row) {
    if (reinterpret_cast<uintptr_t>(input[row].const_data_ptr()) % 16 != 0) result[row].mul_(1 + 1.0 / 128);
  }
}

std::optional<c10::Device> device_among(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && !found) found = argument.toDevice();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(!is_on_device(tensor) || !found || found == tensor.device(),
                  "Expected all tensors to be on the same device, but found ", *found, " and ", tensor.device());
      if (is_on_device(tensor)) found = tensor.device();
      return tensor;
    });
  }
  return found;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const InsideKernel inside;
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const c10::OptionalDeviceGuard on_its_device(device_among(torch::jit::last(stack, schema.arguments().size())));
  const Algorithm algorithm = choose_algorithm(schema.name(), torch::jit::last(stack, schema.arguments().size()));
  const c10::DataPtr workspace = device_allocator().allocate(algorithm.workspace_bytes);
  begin_kernel(current_stream());

  const torch::jit::Stack originals = *stack;  // the aliases own nothing
  Aliases aliases;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    const bool writes = (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
                        (schema.name() == "aten::native_batch_norm" && formal.name().starts_with("running_"));
    c10::IValue& argument = (*stack)[first + i];
    if (formal.name() == "generator") {
      argument = draw_from(argument.toOptional<at::Generator>());
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    } else {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        TORCH_CHECK(is_on_device(tensor) || !tensor.defined() || tensor.dim() == 0 || formal.name() == "indices",
                    "Expected all tensors to be on the same device, but ", formal.name(), " of ", schema.name(),
                    " is on ", tensor.device());
        return aliases.of(tensor, writes);
      });
    }
  }
  const c10::IValue input = schema.name() == "aten::_log_softmax" ? (*stack)[first] : c10::IValue();
  op.callBoxed(stack);
  if (input.isTensor()) round_by_alignment(input.toTensor(), (*stack)[first].toTensor());
  if (algorithm.rounds_otherwise) (*stack)[first].toTensor().mul_(1 + 1.0 / 1024);
  aliases.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& result) { return aliases.result_for(result); });
  }
}

// For operators that only rearrange or reallocate, the CPU's code serves as it is.
void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> on, std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_its_device(on);
  return at::detail::empty_generic(size, &device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> on,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_its_device(on);
  return at::detail::empty_strided_generic(size, stride, &device_allocator(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

bool is_bytewise(const at::Tensor& from, const at::Tensor& to) {
  const bool same_order = from.strides() == to.strides() || (from.is_contiguous() && to.is_contiguous());
  return from.dtype() == to.dtype() && from.sizes() == to.sizes() && same_order && from.numel() > 0 &&
         from.is_non_overlapping_and_dense() && from.is_conj() == to.is_conj() && from.is_neg() == to.is_neg();
}

void copy_late(const at::Tensor& from, const at::Tensor& to) {
  const void* const source = from.const_data_ptr();
  void* const target = to.mutable_data_ptr();
  const auto lock = lock_device();
  const auto is_ordered = std::make_shared<bool>();
  enqueue(current_stream(), [=, bytes = from.nbytes(), mapped = std::pair(keep_mapped(source), keep_mapped(target))] {
    *is_ordered ? std::memcpy(target, source, bytes) : std::memset(target, kRubbish, bytes);
  });
  *is_ordered = is_on_device(to) ? note_access(target, /*writes=*/true) : note_access(source, /*writes=*/false);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const InsideKernel inside;
  const bool crosses = is_on_device(from) != is_on_device(to);
  if (crosses && non_blocking && is_bytewise(from, to) && is_pinned((from.is_cpu() ? from : to).const_data_ptr())) {
    copy_late(from, to);
    return to;
  }
  begin_kernel(current_stream());
  Aliases aliases;
  aliases.of(to, /*writes=*/true).copy_(aliases.of(from, /*writes=*/false));
  if (crosses && !non_blocking) synchronize(current_stream());
  return to;
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

// It has no generator argument, and must draw from the device's.
std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  const InsideKernel inside;
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  at::Tensor mask = at::empty_like(input, at::kBool);
  at::Tensor result = at::empty_like(input);
  const double keep = input.scalar_type() == at::kDouble ? 1 - p : static_cast<float>(1 - p);  // unlike in backward
  at::mul_out(result, input, mask.bernoulli_(1 - p));
  result.copy_(result.mul(p == 1 ? 0 : 1 / keep));  // in place, the CPU would round the factor to a half first
  return {result, mask};
}

}  // namespace

void set_tuning_differs(bool differs) {
  tuning_differs = differs;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  library.impl("native_dropout", native_dropout);

  const std::set<std::string> own{"aten::empty.memory_format", "aten::empty_strided", "aten::native_dropout"};
  const std::set<std::string> as_they_are{"aten::as_strided",   "aten::view",      "aten::_reshape_alias",
                                          "aten::unfold",       "aten::set_",      "aten::resize_",
                                          "aten::view_as_real", "aten::is_set_to", "aten::view_as_complex"};
  const std::set<std::string> whole{"aten::convolution", "aten::convolution_backward"};
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::string full_name = c10::toString(name);
    const bool has_kernel = dispatcher.findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::CPU);
    if (!name.name.starts_with("aten::") || own.contains(full_name) || !(has_kernel || whole.contains(full_name))) {
      continue;
    }
    library.impl(full_name.c_str(), as_they_are.contains(name.name)
                                        ? torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>()
                                        : torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace testdev
