#include <gtest/gtest.h>
#include <slimgrad/slimgrad.h>
#include <torch/nn.h>
#include <torch/optim.h>

#include <numeric>

#include "memory/resident.h"
#include "paging/home.h"
#include "paging/use_order.h"

namespace slimgrad {
namespace {

constexpr const char* kPagingFolder = "/var/tmp";

torch::nn::Sequential wide_net() {
  torch::manual_seed(0);
  torch::nn::Sequential net;
  for (int layer = 0; layer < 8; ++layer) {
    net->push_back(torch::nn::Linear(1024, 1024));
    net->push_back(torch::nn::Tanh());
  }
  return net;
}

void train_wide_net(torch::nn::Sequential& net, const Scope* scope) {
  torch::optim::AdamW optimizer(net->parameters());
  const auto loss = [&] { return net->forward(torch::randn({16, 1024})).square().mean(); };
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    (scope != nullptr ? scope->run(loss) : loss()).backward();
    torch::nn::utils::clip_grad_norm_(net->parameters(), 0.01);
    scope != nullptr ? scope->step(optimizer) : void(optimizer.step());
  }
}

TEST(Paging, AModelWithMoreStateThanRoomTrainsAsPlain) {
  torch::nn::Sequential plain = wide_net();
  train_wide_net(plain, nullptr);
  empty_cache();
  detail::trim_malloc();

  const int64_t start_bytes = detail::resident_bytes();
  torch::nn::Sequential net;
  {
    const Paged paged(kPagingFolder);
    net = wide_net();
  }
  const Scope scope({.limit_bytes = start_bytes + 112_MiB, .offload = kPagingFolder, .on_overflow = OnOverflow::kWarn});
  scope.manage(net.ptr());
  train_wide_net(net, &scope);
  EXPECT_GT(scope.stats().paged_bytes, 32_MiB);
  EXPECT_GT(scope.stats().paged_written_bytes, 32_MiB);
  for (size_t i = 0; i < net->parameters().size(); ++i) EXPECT_TRUE(net->parameters()[i].equal(plain->parameters()[i]));
}

TEST(Paging, APlaceThatIsOfNoUseIsRefused) {
  EXPECT_THROW(Paged("/proc/nowhere"), c10::ValueError);
  EXPECT_THROW(Paged(kPagingFolder, kPagingFolder), c10::ValueError);
  EXPECT_THROW(Scope({.limit_bytes = 1_GiB, .spill_folder = kPagingFolder}), c10::ValueError);
}

TEST(Paging, AHomeTakesThePlaceOfMemoryAndGivesItBack) {
  detail::Folder folder(kPagingFolder);
  std::vector<int> numbers(3'000'001);
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::vector<int> expected = numbers;
  {
    const detail::Home home(folder, std::span(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(int)));
    EXPECT_EQ(numbers, expected);
    numbers[1'000'000] = -1;
    const int64_t file_bytes = detail::resident_memory().in_files;
    home.drop();
    EXPECT_LT(detail::resident_memory().in_files, file_bytes - 8_MiB);
    EXPECT_EQ(numbers[1'000'000], -1);
  }
  EXPECT_EQ(numbers[1'000'000], 0);
  EXPECT_EQ(numbers.back(), expected.back());
}

TEST(Paging, TheRoomOfAFreedTensorIsUsedAgain) {
  detail::Folder folder(kPagingFolder);
  auto first = folder.take(4_MiB, /*is_huge=*/true);
  auto second = folder.take(6_MiB, /*is_huge=*/true);
  const auto last = folder.take(4_MiB, /*is_huge=*/true);
  first.reset();
  second.reset();
  EXPECT_EQ(folder.take(10_MiB, /*is_huge=*/true)->offset(), 0);
  EXPECT_EQ(last->file()->size_bytes(), 14_MiB);
}

TEST(Paging, ForwardAndBackwardAreForeseenApart) {
  using detail::TensorId;
  detail::UseOrder order;
  const auto use = [&](int64_t from, int64_t to) {
    for (int64_t id = from; id != to; id += from < to ? 1 : -1) order.note_use(TensorId{id});
  };
  const auto next = [&] {
    TensorId found = TensorId::kNone;
    order.for_each_expected([&](TensorId id) {
      found = id;
      return false;
    });
    return found;
  };
  use(1, 21);
  use(20, 0);
  use(1, 11);
  EXPECT_EQ(next(), TensorId{11});
  use(11, 21);
  use(20, 9);
  EXPECT_EQ(next(), TensorId{9});
}

}  // namespace
}  // namespace slimgrad
