#include "torch/unpacked_copy.h"

#include "torch/identity.h"

namespace slimgrad::detail {
namespace {

class CopyReportingImpl final : public c10::TensorImpl {
 public:
  CopyReportingImpl(const at::Tensor& tensor, std::function<void(const at::Tensor&)> on_copy)
      : TensorImpl(c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype()), on_copy_(std::move(on_copy)) {
    copy_tensor_metadata(tensor_id(tensor), this, version_counter_of(tensor), /*allow_tensor_metadata_change=*/true);
    refresh_numel();
  }

  using TensorImpl::shallow_copy_and_detach;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& counter,
                                                         bool may_change) const override {
    auto copy = TensorImpl::shallow_copy_and_detach(std::move(counter), may_change);
    on_copy_(at::Tensor(copy));
    return copy;
  }

 private:
  std::function<void(const at::Tensor&)> on_copy_;
};

}  // namespace

at::Tensor reporting_its_copy(const at::Tensor& tensor, std::function<void(const at::Tensor&)> on_copy) {
  return at::detail::make_tensor<CopyReportingImpl>(tensor, std::move(on_copy));
}

}  // namespace slimgrad::detail
