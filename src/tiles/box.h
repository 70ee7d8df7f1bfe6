// A rectangular part of a tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

namespace slimgrad::detail::tiles {

struct Box {
  at::DimVector begin;
  at::DimVector size;

  static Box whole(at::IntArrayRef sizes) { return {at::DimVector(sizes.size(), 0), at::DimVector(sizes)}; }

  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(size); }
  [[nodiscard]] int64_t end(size_t dim) const { return begin[dim] + size[dim]; }

  /// `start` counts from this box's beginning.
  [[nodiscard]] Box narrow(size_t dim, int64_t start, int64_t length) const {
    Box part = *this;
    part.begin[dim] += start;
    part.size[dim] = length;
    return part;
  }

  /// The same elements of a tensor that holds only `outer`.
  [[nodiscard]] Box within(const Box& outer) const {
    Box part = *this;
    for (size_t dim = 0; dim < size.size(); ++dim) part.begin[dim] -= outer.begin[dim];
    return part;
  }

  /// The least box that contains both.
  [[nodiscard]] Box joined_with(const Box& other) const {
    Box both = *this;
    for (size_t dim = 0; dim < size.size(); ++dim) {
      both.begin[dim] = std::min(begin[dim], other.begin[dim]);
      both.size[dim] = std::max(end(dim), other.end(dim)) - both.begin[dim];
    }
    return both;
  }

  /// A view, or `tensor` itself.
  [[nodiscard]] at::Tensor of(at::Tensor tensor) const {
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (size[dim] != tensor.size(dim)) tensor = tensor.narrow(dim, begin[dim], size[dim]);
    }
    return tensor;
  }

  bool operator==(const Box&) const = default;
};

}  // namespace slimgrad::detail::tiles
