#include "slimgrad/pipes.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Formatting.h>
#include <ATen/core/jit_type.h>

#include <limits>
#include <string_view>

#include "slimgrad/detail/map_tensors.h"

namespace slimgrad {
namespace {

c10::ArrayRef<c10::IValue> sequence_items(const c10::IValue& sequence) {
  return sequence.isTuple() ? sequence.toTupleRef().elements().asArrayRef() : sequence.toListRef();
}

// A running sum of bfloat16 ones stalls at 256, and one of bytes wraps there.
at::Tensor widened_for_sum(const at::Tensor& tensor) {
  if (c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) return tensor.to(at::kLong);
  if (tensor.scalar_type() == at::kComplexHalf) return tensor.to(at::kComplexFloat);
  return tensor.is_floating_point() && tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
}

c10::IValue add_to_total(std::string_view call, const c10::IValue& total, const c10::IValue& data) {
  TORCH_CHECK_TYPE(data.isTensor() || data.isInt() || data.isDouble() || data.isBool(), call, ": can't add up a ",
                   data.tagKind(), ". Pick one tensor or number first, with Select.");
  if (data.isTensor()) {
    const at::Tensor term = widened_for_sum(data.toTensor().detach());
    return total.isTensor() ? total.toTensor() + term : term + total.toScalar();
  }
  if (total.isTensor()) return total.toTensor() + data.toScalar();
  if (total.isDouble() || data.isDouble()) return total.toScalar().toDouble() + data.toScalar().toDouble();
  return total.toInt() + data.toScalar().toLong();
}

void print_for_log(std::ostream& stream, const c10::IValue& value) {
  if (value.isTuple() || value.isList()) {
    stream << (value.isTuple() ? '(' : '[');
    std::string_view separator;
    for (const c10::IValue& item : sequence_items(value)) {
      stream << std::exchange(separator, ", ");
      print_for_log(stream, item);
    }
    stream << (value.isTuple() ? ')' : ']');
  } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().dim() == 0 &&
             !value.toTensor().is_meta()) {
    print_for_log(stream, value.toTensor().item());
  } else if (value.isDouble()) {
    stream << value.toDouble();  // in the stream's precision
  } else {
    stream << value;
  }
}

}  // namespace

Select::Select(std::initializer_list<std::pair<std::string, int64_t>> selection) : selection_(selection) {
  TORCH_CHECK_VALUE(!selection_.empty(), R"(slimgrad::Select: nothing is selected. Write Select("loss", 0), say.)");
}

c10::IValue Select::forward(const c10::IValue& data) {
  TORCH_CHECK_TYPE(data.isTuple() || data.isList(), "slimgrad::Select: can't select from a ", data.tagKind(),
                   ". Return a tuple or a list from the step, or leave Select out.");
  const auto items = sequence_items(data);
  const auto size = static_cast<int64_t>(items.size());
  std::vector<c10::IValue> selected;
  for (const auto& [name, index] : selection_) {
    TORCH_CHECK_INDEX(-size <= index && index < size, "slimgrad::Select: ", name, "=", index, " is out of range for ",
                      size, " items. Check what the step returns.");
    selected.push_back(items[index < 0 ? index + size : index]);
  }
  if (selected.size() == 1) return selected.front();
  return c10::ivalue::Tuple::create(std::move(selected));
}

void Chain::append(const Chain& next) {
  stages_.insert(stages_.end(), next.stages_.begin(), next.stages_.end());
}

c10::IValue Chain::run_from(size_t first, c10::IValue data) const {
  for (size_t i = first; i < stages_.size(); ++i) {
    data = stages_[i]->forward(data);
    if (dynamic_cast<const Accumulator*>(stages_[i].get())) return {};
  }
  return data;
}

void Chain::reset() const {
  for (const auto& stage : stages_) {
    if (auto* accumulator = dynamic_cast<Accumulator*>(stage.get())) accumulator->reset();
  }
}

void Chain::finish() const {
  for (size_t i = 0; i + 1 < stages_.size(); ++i) {
    if (auto* accumulator = dynamic_cast<Accumulator*>(stages_[i].get())) {
      run_from(i + 1, accumulator->calculate());
      accumulator->reset();
    }
  }
}

void Producer::feed_branches(const c10::IValue& data) const {
  for (const Chain& branch : branches_) branch(data);
}

void Producer::reset_branches() const {
  for (const Chain& branch : branches_) branch.reset();
}

void Producer::finish_branches() const {
  for (const Chain& branch : branches_) branch.finish();
}

c10::IValue accumulators::List::forward(const c10::IValue& data) {
  items_.push_back(detail::map_tensors(data, [](const at::Tensor& tensor) { return tensor.detach(); }));
  return {};
}

c10::IValue accumulators::List::calculate() const {
  c10::List<c10::IValue> list(c10::AnyType::get());
  for (const c10::IValue& item : items_) list.push_back(item);
  return list;
}

c10::IValue accumulators::Sum::forward(const c10::IValue& data) {
  total_ = add_to_total("slimgrad::accumulators::Sum", total_, data);
  return {};
}

c10::IValue accumulators::Mean::forward(const c10::IValue& data) {
  total_ = add_to_total("slimgrad::accumulators::Mean", total_, data);
  ++count_;
  return {};
}

c10::IValue accumulators::Mean::calculate() const {
  if (count_ == 0) return std::numeric_limits<double>::quiet_NaN();
  if (total_.isTensor()) return total_.toTensor() / count_;
  return total_.toScalar().toDouble() / static_cast<double>(count_);
}

c10::IValue callbacks::Logger::forward(const c10::IValue& data) {
  *stream_ << name_ << ": ";
  print_for_log(*stream_, data);
  *stream_ << '\n' << std::flush;
  return data;
}

}  // namespace slimgrad
