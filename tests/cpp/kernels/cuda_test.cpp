// The CUDA kernels without a GPU: the host runs their threads one by one, in the place of the CPU's own kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <torch/autograd.h>
#include <torch/utils.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kernels/bits.h"
#include "kernels/cuda/devices.h"
#include "kernels/same_bits.h"
#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail::cuda {
namespace {

using kernel_testing::awkward_values;
using kernel_testing::same_bits;

class HostLauncher final : public Launcher {
 public:
  const char* launch(const Job& job) override {
    ++launches[job.operation];
    if (error != nullptr) return error;
    Job altered = job;
    if (fault) fault(altered);
    dispatch<c10::Half, c10::BFloat16>(altered, *this);
    return nullptr;
  }

  bool may_wait() override { return !capturing; }

  template <Operation kOperation, typename T>
  void run(const Job& job) const {
    for (int64_t thread = 0; thread < job.threads() + 3; ++thread)
      run_thread<kOperation, T>(job, thread);  // as a block
  }

  static void hash(const Job& job) {
    constexpr int64_t kThreads = 7;
    for (int64_t thread = 0; thread < kThreads; ++thread) {
      *static_cast<uint64_t*>(job.result) += hash_share(job, thread, kThreads);
    }
  }

  std::map<Operation, int> launches;
  std::function<void(Job&)> fault;
  const char* error = nullptr;
  bool capturing = false;
};

class WarningLog final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
  std::vector<std::string> messages;
};

struct HostedKernels {
  /// Runs ReLU and fused dropout, forward and backward, beside PyTorch's.
  static void expect_exact(const at::Tensor& values, const at::Tensor& grad) {
    const at::Tensor x = values.detach().requires_grad_();
    const auto expect_same_gradient = [&](const at::Tensor& ours, const at::Tensor& theirs) {
      const at::Tensor actual = torch::autograd::grad({ours}, {x}, {grad})[0];
      const at::Tensor expected = torch::autograd::grad({theirs}, {x}, {grad})[0];
      EXPECT_TRUE(same_bits(actual, expected));
      EXPECT_EQ(actual.strides(), expected.strides());
    };
    expect_same_gradient(call_operator(operator_named("slimgrad::relu"), x)[0].toTensor(), at::relu(x));
    torch::manual_seed(1);
    torch::jit::Stack stack{x, 0.3, true};
    ASSERT_TRUE(substitute_native_dropout(stack));
    const at::Tensor dropped = stack[0].toTensor();
    torch::manual_seed(1);
    expect_same_gradient(dropped, std::get<0>(at::native_dropout(x, 0.3, true)));
  }

  static void expect_exact() { expect_exact(awkward_values({100}, at::kFloat), awkward_values({100}, at::kFloat)); }

  void expect_one_warning(const std::string& part) const {
    ASSERT_EQ(warnings.messages.size(), 1U);
    EXPECT_NE(warnings.messages[0].find(part), std::string::npos) << warnings.messages[0];
  }

  HostLauncher* host = new HostLauncher;
  CheckedKernels kernels{at::kCPU, std::unique_ptr<Launcher>(host)};
  StandInKernels stand_in{kernels};
  WarningLog warnings;
  c10::WarningUtils::WarningHandlerGuard guard{&warnings};
};

TEST(CudaKernels, PackAndUnpackAtEveryLengthAndAlignment) {
  HostedKernels hosted;
  ASSERT_TRUE(hosted.kernels.serve(at::kFloat));
  EXPECT_FALSE(hosted.kernels.serve(at::kLong));
  for (const auto dtype : {at::kBool, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const int64_t count : {0, 1, 7, 8, 9, 64, 1021}) {
      for (const int64_t offset : {0, 1, 4}) {
        hosted.host->launches.clear();
        const at::Tensor x = awkward_values({offset + count}, dtype).narrow(0, offset, count);
        const at::Tensor bits = pack_positive(x);
        EXPECT_TRUE(same_bits(bits, pack_positive_aten(x)));
        EXPECT_TRUE(same_bits(unpack_bits(bits, count, dtype), x.le(0).logical_not().to(dtype)));
        EXPECT_EQ(hosted.host->launches[Operation::kPack] + hosted.host->launches[Operation::kUnpack],
                  count > 0 ? 2 : 0);
      }
    }
  }
  EXPECT_TRUE(hosted.warnings.messages.empty());
}

TEST(CudaKernels, GivePyTorchsGradientsWhereTheLayoutsAgree) {
  HostedKernels hosted;
  ASSERT_TRUE(hosted.kernels.serve(at::kFloat));
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const auto input : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
      for (const auto gradient : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
        hosted.host->launches.clear();
        HostedKernels::expect_exact(awkward_values({2, 3, 5, 7}, dtype).contiguous(input),
                                    awkward_values({2, 3, 5, 7}, dtype).contiguous(gradient));
        EXPECT_EQ(hosted.host->launches[Operation::kSelect], input == gradient ? 1 : 0);
        EXPECT_EQ(hosted.host->launches[Operation::kScale], input == gradient ? 1 : 0);
      }
    }
  }
  EXPECT_TRUE(hosted.warnings.messages.empty());
}

TEST(CudaKernels, HashTellsAnyBitAndAnyOrderButNoAlignment) {
  HostedKernels hosted;
  const auto hash = [&](const at::Tensor& x) {
    const at::Tensor sum = at::zeros({}, at::kLong);
    EXPECT_TRUE(hosted.kernels.run(Operation::kHash, x.view(at::kByte), {}, sum));
    return sum.item<int64_t>();
  };
  const at::Tensor bytes = at::arange(101).to(at::kByte);
  std::set<int64_t> seen{hash(bytes)};
  for (int64_t bit = 0; bit < 8 * bytes.numel(); ++bit) {
    const at::Tensor changed = bytes.clone();
    changed[bit / 8].bitwise_xor_(static_cast<int64_t>(1U << static_cast<unsigned>(bit % 8)));
    EXPECT_TRUE(seen.insert(hash(changed)).second) << bit;
  }
  const at::Tensor words = at::arange(1, 65, at::kDouble);
  EXPECT_NE(hash(words), hash(words.neg()));
  EXPECT_NE(hash(words), hash(words.flip(0)));
  EXPECT_EQ(hash(bytes.slice(0, 3)), hash(bytes.slice(0, 3).clone()));
}

TEST(CudaKernels, WrongOnesStepAsideWithOneWarning) {
  const std::map<std::string, std::function<void(Job&)>> faults = {
      {"packing of Bool", [](Job& job) { job.count -= job.count % 8; }},
      {"unpacking of Double", [](Job& job) { job.count = job.element == Element::kDouble && !job.x ? 0 : job.count; }},
      {"packing of Half",
       [](Job& job) { job.element = job.element == Element::kHalf ? Element::kBFloat16 : job.element; }},
      // Multiplying differs from selecting only in NaNs and minus zeros.
      {"ReLU's backward",
       [](Job& job) { job.operation = job.operation == Operation::kSelect ? Operation::kScale : job.operation; }},
      {"its hash", [](Job& job) { job.count -= job.operation == Operation::kHash ? 1 : 0; }},
      {"dropout's backward of Double", [](Job& job) { job.scale = static_cast<float>(job.scale); }},
  };
  for (const auto& [name, fault] : faults) {
    HostedKernels hosted;
    hosted.host->fault = fault;
    HostedKernels::expect_exact();
    hosted.host->launches.clear();
    HostedKernels::expect_exact();
    EXPECT_TRUE(hosted.host->launches.empty());
    hosted.expect_one_warning(name);
  }
}

TEST(CudaKernels, StepAsideWhenALaunchFailsAtOnceOrLater) {
  for (const bool later : {false, true}) {
    HostedKernels hosted;
    if (later) HostedKernels::expect_exact();
    hosted.host->error = "no kernel image";
    hosted.host->launches.clear();
    HostedKernels::expect_exact();
    HostedKernels::expect_exact();
    ASSERT_EQ(hosted.host->launches.size(), 1U);
    EXPECT_EQ(hosted.host->launches.begin()->second, 1);
    hosted.expect_one_warning("a launch failed: no kernel image");
  }
}

TEST(CudaKernels, AreCheckedOnlyWhenResultsCanBeWaitedFor) {
  HostedKernels hosted;
  hosted.host->capturing = true;
  HostedKernels::expect_exact();
  EXPECT_TRUE(hosted.host->launches.empty());

  hosted.host->capturing = false;
  const at::Tensor random_state = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_TRUE(hosted.kernels.serve(at::kFloat));
  EXPECT_TRUE(torch::equal(at::detail::getDefaultCPUGenerator().get_state(), random_state));
  hosted.host->capturing = true;
  EXPECT_TRUE(hosted.kernels.serve(at::kFloat));
  EXPECT_TRUE(hosted.warnings.messages.empty());
}

}  // namespace
}  // namespace slimgrad::detail::cuda
