// Fashion-MNIST: 28 x 28 grey pictures of ten kinds of clothing.
#pragma once

#include <torch/data/example.h>
#include <torch/types.h>

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "idx.h"

inline constexpr int64_t kClasses = 10;
inline constexpr int64_t kSide = 28;

using Batch = torch::data::Example<>;

class FashionMnist {
 public:
  /// `split` is "train" or "t10k", as in the files' names.
  FashionMnist(const std::filesystem::path& folder, const std::string& split) {
    const auto images_path = find_idx(folder / (split + "-images-idx3-ubyte"));
    const auto labels_path = find_idx(folder / (split + "-labels-idx1-ubyte"));
    images_ = read_tensor(images_path, 3);
    labels_ = read_tensor(labels_path, 1).to(torch::kLong);
    require(images_.size(1) == kSide && images_.size(2) == kSide, images_path, " has images of ", images_.size(1),
            " x ", images_.size(2), ", not ", kSide, " x ", kSide);
    require(images_.size(0) == size(), images_path, " has ", images_.size(0), " images, but ", labels_path.string(),
            " has ", size(), " labels");
    require(size() > 0, images_path, " has no images");
    const auto highest = labels_.max().item<int64_t>();
    require(highest < kClasses, labels_path, " has the label ", highest, ", but labels go from 0 to ", kClasses - 1);
  }

  [[nodiscard]] int64_t size() const { return labels_.size(0); }

  /// The whole set in a new random order. Images stay bytes, of shape (batch, 1, 28, 28).
  [[nodiscard]] std::vector<Batch> shuffled_batches(int64_t batch_size) const {
    std::vector<Batch> batches;
    for (const torch::Tensor& rows : torch::randperm(size(), torch::kLong).split(batch_size)) {
      batches.emplace_back(images_.index_select(0, rows).unsqueeze(1), labels_.index_select(0, rows));
    }
    return batches;
  }

 private:
  static torch::Tensor read_tensor(const std::filesystem::path& path, size_t rank) {
    IdxArray array = read_idx(path, rank);
    return torch::from_blob(array.bytes.data(), array.sizes, torch::kByte).clone();
  }

  static void require(bool holds, const std::filesystem::path& path, const auto&... reason) {
    if (!holds) throw std::runtime_error(c10::str(path.string(), reason..., ". Check that it is Fashion-MNIST's."));
  }

  torch::Tensor images_;
  torch::Tensor labels_;
};
