// Layers that are checkpointed or not by their index, with measured statistics.
#pragma once

#include <ATen/core/Tensor.h>
#include <slimgrad/layer_function.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <vector>

namespace slimgrad {

enum class CheckpointStrategy { EveryN, Selective, All, None };

/// Which layers are checkpointed. The default is every second one, from the first.
struct CheckpointConfig {
  CheckpointStrategy strategy = CheckpointStrategy::EveryN;
  std::vector<int64_t> checkpoint_layers = {};  ///< The indices that `Selective` selects.
  bool cpu_offload = false;                     ///< Whether stored inputs wait in host memory.
  int64_t interval = 2;                         ///< `EveryN` selects the indices that are divisible by it.

  static CheckpointConfig every_n(int64_t n = 2);
  static CheckpointConfig selective(std::vector<int64_t> indices);
  static CheckpointConfig all() { return {.strategy = CheckpointStrategy::All}; }
  static CheckpointConfig none() { return {.strategy = CheckpointStrategy::None}; }

  [[nodiscard]] bool should_checkpoint(int64_t layer_idx) const;

  bool operator==(const CheckpointConfig&) const = default;
};

struct CheckpointStats {
  int64_t num_checkpoints = 0;  ///< The forwards whose inputs are held now.
  int64_t recompute_count = 0;  ///< The second runs so far.

  /// Of the last checkpointed forward: the bytes that autograd would have kept, weights aside, less those of the input
  /// that is kept instead. Never negative.
  int64_t memory_saved_bytes = 0;

  bool operator==(const CheckpointStats&) const = default;
};

CheckpointStats operator+(const CheckpointStats& a, const CheckpointStats& b);
std::ostream& operator<<(std::ostream& stream, const CheckpointStats& stats);

namespace detail {

/// What a checkpointed layer remembers between calls, in either language. Any thread may call it.
class LayerState {
 public:
  LayerState();

  at::Tensor forward(const LayerFunction& function, const at::Tensor& input, int64_t layer_idx,
                     const CheckpointConfig& config);
  at::Tensor backward(const at::Tensor& grad_output);
  void clear();
  [[nodiscard]] CheckpointStats stats() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

void check_layer_index(int64_t layer_idx);

}  // namespace detail

/// A layer that is checkpointed if `config` selects `layer_idx`. A `forward_fn` that is a module becomes its child.
class CheckpointedLayerImpl : public torch::nn::Module {
 public:
  CheckpointedLayerImpl(LayerFunction forward_fn, int64_t layer_idx, CheckpointConfig config = {});

  /// Takes part in autograd like any layer. The layer holds the input until a backward or the next forward.
  at::Tensor forward(const at::Tensor& input);

  /// Differentiates the last forward by hand, and uses it up: returns the gradient of its input (undefined for an
  /// integer one), and accumulates those of the parameters. If the output has been dropped, the layer runs again.
  at::Tensor backward(const at::Tensor& grad_output) { return state_.backward(grad_output); }

  /// Lets go of the last forward.
  void clear() { state_.clear(); }

  [[nodiscard]] CheckpointStats get_stats() const { return state_.stats(); }

  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const override;

  int64_t layer_idx;
  CheckpointConfig config;

 private:
  LayerFunction function_;
  detail::LayerState state_;
};

class CheckpointedLayer : public torch::nn::ModuleHolder<CheckpointedLayerImpl> {
 public:
  using ModuleHolder::ModuleHolder;

  // The inherited constructors can't take braces.
  CheckpointedLayer(LayerFunction forward_fn, int64_t layer_idx, CheckpointConfig config = {})
      : ModuleHolder(std::make_shared<CheckpointedLayerImpl>(std::move(forward_fn), layer_idx, std::move(config))) {}
};

/// A chain of CheckpointedLayers, indexed by position. A layer that already is one keeps its index and its config.
class CheckpointedSequentialImpl : public torch::nn::Module {
 public:
  explicit CheckpointedSequentialImpl(const LayerList& layers = {}, CheckpointConfig config = {});

  void push_back(const LayerFunction& layer);

  at::Tensor forward(const at::Tensor& input);

  /// Each layer's `backward`, from the last to the first.
  at::Tensor backward(const at::Tensor& grad_output);

  /// Lets go of the last forward.
  void clear();

  /// The sum over the layers.
  [[nodiscard]] CheckpointStats get_stats() const;

  [[nodiscard]] const std::vector<CheckpointedLayer>& layers() const { return layers_; }

  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const override;

 private:
  CheckpointConfig config_;
  std::vector<CheckpointedLayer> layers_;
};

class CheckpointedSequential : public torch::nn::ModuleHolder<CheckpointedSequentialImpl> {
 public:
  using ModuleHolder::ModuleHolder;

  CheckpointedSequential(const LayerList& layers, CheckpointConfig config)
      : ModuleHolder(std::make_shared<CheckpointedSequentialImpl>(layers, std::move(config))) {}
};

}  // namespace slimgrad
