// Owning autograd's nodes. Older PyTorch holds them by shared_ptr, and newer by intrusive_ptr.
#pragma once

#include <c10/util/intrusive_ptr.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>

#include <memory>
#include <utility>

namespace slimgrad::detail {

using GraphNode = torch::autograd::Node;
using GraphEdge = torch::autograd::Edge;

#if __has_include(<torch/csrc/autograd/node.h>)

template <typename Node = GraphNode>
using NodePtr = c10::intrusive_ptr<Node>;
using WeakNodePtr = c10::weak_intrusive_ptr<GraphNode>;

template <typename Node, typename... Arguments>
NodePtr<Node> make_node(Arguments&&... arguments) {
  return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
}

inline bool refers_to(const WeakNodePtr& weak, const GraphNode& node) {
  return weak._unsafe_get_target() == &node;
}

#else

template <typename Node = GraphNode>
using NodePtr = std::shared_ptr<Node>;
using WeakNodePtr = std::weak_ptr<GraphNode>;

template <typename Node, typename... Arguments>
NodePtr<Node> make_node(Arguments&&... arguments) {
  // That deleter frees a long chain of nodes without recursion.
  return {new Node(std::forward<Arguments>(arguments)...), torch::autograd::deleteNode};
}

inline bool refers_to(const WeakNodePtr& weak, const GraphNode& node) {
  return weak.lock().get() == &node;
}

#endif

/// A node whose members refer to it weakly. Where nodes count their own references, a weak one puts off the destructor,
/// so such members must go with the last strong one.
template <typename Node = GraphNode>
class WeaklyOwnedNode : public Node {
  virtual void release_members() = 0;
};

template <typename Node>
  requires std::is_base_of_v<c10::intrusive_ptr_target, Node>
class WeaklyOwnedNode<Node> : public Node {
 public:
  void release_resources() override {
    Node::release_resources();
    release_members();
  }

 private:
  virtual void release_members() = 0;
};

}  // namespace slimgrad::detail
