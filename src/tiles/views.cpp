// The expressions that only rearrange elements. Any view is a reshape and then a window, so no view operator needs a
// rule.
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <c10/util/FunctionRef.h>

#include <numeric>

#include "tiles/expression.h"

namespace slimgrad::detail::tiles {
namespace {

class Reshape final : public Expression {
 public:
  Reshape(const ExpressionPtr& input, at::IntArrayRef sizes) : Expression(Kind::kView, sizes, input->dtype, {input}) {
    const at::IntArrayRef from = input->sizes;
    for (size_t in = 0, out = 0; in < from.size() && out < sizes.size();) {
      Group group{in, in + 1, out, out + 1};
      for (int64_t in_count = from[in], out_count = sizes[out]; in_count != out_count;) {
        if (in_count < out_count) {
          in_count *= from[group.in_end++];
        } else {
          out_count *= sizes[group.out_end++];
        }
      }
      in = group.in_end;
      out = group.out_end;
      groups_.push_back(group);
    }
  }

  [[nodiscard]] Parts parts_for(const Box& box) const override {
    Parts parts;
    piece_together(box, [&](const Box& part, const Box& /*piece*/) {
      parts.push_back({0, part});
      return at::Tensor();
    });
    return parts;
  }

  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList parts) const override {
    const at::Tensor* next = parts.begin();
    return piece_together(box, [&](const Box& /*part*/, const Box& piece) { return next++->reshape(piece.size); });
  }

 private:
  /// Dimensions of the input, and those of the result that have the same elements.
  struct Group {
    size_t in_begin, in_end, out_begin, out_end;
  };

  /// The elements of a box in one group, in row-major order.
  struct Run {
    int64_t first = 0;
    int64_t count = 1;
    bool has_gaps = false;
    size_t outer_dim = 0;  ///< The first in which the box is longer than 1.
    int64_t outer_stride = 1;
  };

  [[nodiscard]] Run run_of(const Box& box, const Group& group) const {
    Run run;
    int64_t stride = 1;
    for (size_t dim = group.out_end; dim-- > group.out_begin; stride *= sizes[dim]) {
      run.first += box.begin[dim] * stride;
      if (box.size[dim] == 1) continue;
      run = {run.first, run.count * box.size[dim], run.has_gaps || run.count != stride, dim, stride};
    }
    return run;
  }

  /// Narrows `part` to `run` and returns 0, or else returns where to cut the run's outer dimension in two.
  [[nodiscard]] int64_t narrow_or_cut(const Run& run, const Group& group, const Box& box, Box& part) const {
    const int64_t half = box.size[run.outer_dim] / 2;
    if (run.has_gaps) return half;
    const at::IntArrayRef from = inputs[0]->sizes;
    int64_t stride = c10::multiply_integers(from.slice(group.in_begin, group.in_end - group.in_begin));
    for (size_t dim = group.in_begin; dim < group.in_end; ++dim) {
      stride /= from[dim];
      const int64_t before = run.first % stride;
      const int64_t after = (run.first + run.count) % stride;
      const bool is_aligned = before == 0 && after == 0;
      if (!is_aligned && before + run.count > stride) {
        const int64_t cut = before > 0 ? stride - before : run.count - after;
        return cut % run.outer_stride == 0 ? cut / run.outer_stride : half;
      }
      part = part.narrow(dim, run.first / stride % from[dim], is_aligned ? run.count / stride : 1);
      if (is_aligned) break;
    }
    return 0;
  }

  // A box of the result is seldom more than one box of the input, but may be.
  at::Tensor piece_together(const Box& box, c10::function_ref<at::Tensor(const Box&, const Box&)> take) const {
    Box part = inputs[0]->whole();
    for (const Group& group : groups_) {
      const Run run = run_of(box, group);
      const int64_t cut = narrow_or_cut(run, group, box, part);
      if (cut == 0) continue;
      const size_t dim = run.outer_dim;
      const at::Tensor first = piece_together(box.narrow(dim, 0, cut), take);
      const at::Tensor second = piece_together(box.narrow(dim, cut, box.size[dim] - cut), take);
      return first.defined() ? at::cat({first, second}, static_cast<int64_t>(dim)) : first;
    }
    return take(part, box);
  }

  std::vector<Group> groups_;
};

/// Slices, selects, permutes and expands.
class Window final : public Expression {
 public:
  /// `along` gives the input's dimension for each of the result's, or `kWhole` where it only repeats.
  Window(const ExpressionPtr& input, at::IntArrayRef sizes, DimMap along, at::DimVector corner)
      : Expression(Kind::kView, sizes, input->dtype, {input}), along_(std::move(along)), corner_(std::move(corner)) {}

  [[nodiscard]] Parts parts_for(const Box& box) const override {
    Box part{corner_, at::DimVector(corner_.size(), 1)};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (along_[dim] != kWhole) part = part.narrow(along_[dim], box.begin[dim], box.size[dim]);
    }
    return {{0, std::move(part)}};
  }

  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList parts) const override {
    at::DimVector order;
    at::DimVector unexpanded(sizes.size(), 1);
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (along_[dim] == kWhole) continue;
      order.push_back(along_[dim]);
      unexpanded[dim] = box.size[dim];
    }
    for (int64_t dim = 0; dim < parts[0].dim(); ++dim) {
      if (std::ranges::count(along_, dim) == 0) order.push_back(dim);
    }
    return parts[0].permute(order).reshape(unexpanded).expand(box.size);
  }

 private:
  DimMap along_;
  at::DimVector corner_;
};

class PickedRows final : public Expression {
 public:
  PickedRows(const ExpressionPtr& input, at::IntArrayRef sizes, std::vector<int64_t> rows)
      : Expression(Kind::kOperator, sizes, input->dtype, {input}), rows_(std::move(rows)) {}

  [[nodiscard]] Parts parts_for(const Box& box) const override {
    Parts parts;
    for (int64_t i = box.begin[0], end = 0; i < box.end(0); i = end) {
      end = end_of_stretch(i, box.end(0));
      parts.push_back({0, box.narrow(0, rows_[i] - box.begin[0], rows_[end - 1] - rows_[i] + 1)});
    }
    return parts;
  }

  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList parts) const override {
    std::vector<at::Tensor> pieces;
    for (int64_t i = box.begin[0], end = 0; i < box.end(0); i = end) {
      end = end_of_stretch(i, box.end(0));
      const at::Tensor& part = parts[pieces.size()];
      std::vector<int64_t> index(rows_.begin() + i, rows_.begin() + end);
      for (int64_t& row : index) row -= rows_[i];
      pieces.push_back(part.index_select(0, at::tensor(index).to(part.device())));
    }
    return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
  }

 private:
  // Rows that lie close together are computed in one go, with those between them.
  [[nodiscard]] int64_t end_of_stretch(int64_t i, int64_t last) const {
    constexpr int64_t kLongestStep = 4;
    int64_t end = i + 1;
    while (end < last && rows_[end] >= rows_[end - 1] && rows_[end] - rows_[end - 1] <= kLongestStep) ++end;
    return end;
  }

  std::vector<int64_t> rows_;
};

}  // namespace

ExpressionPtr reshaped(const ExpressionPtr& input, at::IntArrayRef sizes) {
  return std::make_shared<Reshape>(input, sizes);
}

// The base is reshaped to a grid that has a dimension for each of the view's strides, and one for what is left over.
ExpressionPtr strided(const ExpressionPtr& base, const at::Tensor& like) {
  int64_t outer_stride = c10::multiply_integers(base->sizes);
  if (like.numel() == 0) return nullptr;
  if (like.is_contiguous() && like.numel() == outer_stride) return reshaped(base, like.sizes());

  at::DimVector by_stride(like.dim());
  std::iota(by_stride.begin(), by_stride.end(), 0);
  std::ranges::stable_sort(by_stride, std::greater(), [&](int64_t dim) { return like.stride(dim); });
  at::DimVector grid;
  at::DimVector corner;
  DimMap along(like.dim(), kWhole);
  for (const int64_t dim : by_stride) {
    const int64_t stride = like.stride(dim);
    if (like.size(dim) == 1 || stride == 0) continue;
    if (outer_stride % stride != 0) return nullptr;
    along[dim] = std::ssize(grid);
    grid.push_back(outer_stride / stride);
    corner.push_back(like.storage_offset() % outer_stride / stride);
    if (corner.back() + like.size(dim) > grid.back()) return nullptr;
    outer_stride = stride;
  }
  grid.push_back(outer_stride);
  corner.push_back(like.storage_offset() % outer_stride);
  return std::make_shared<Window>(reshaped(base, grid), like.sizes(), std::move(along), std::move(corner));
}

ExpressionPtr picked_rows(const ExpressionPtr& input, std::vector<int64_t> rows) {
  at::DimVector sizes = input->sizes;
  sizes[0] = std::ssize(rows);
  return std::make_shared<PickedRows>(input, sizes, std::move(rows));
}

}  // namespace slimgrad::detail::tiles
