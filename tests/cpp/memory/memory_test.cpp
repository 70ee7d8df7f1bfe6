#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <slimgrad/bytes.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <torch/autograd.h>
#include <torch/types.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <future>
#include <list>
#include <map>
#include <random>

#include "memory/cpu_allocator.h"
#include "memory/limit.h"
#include "memory/meter.h"
#include "memory/nested_counters.h"
#include "memory/page_pool.h"
#include "torch/parallel.h"

namespace slimgrad::detail {
namespace {

TEST(Bytes, AreReadAsPeopleTypeThem) {
  EXPECT_EQ(parse_bytes("2GiB"), 2_GiB);
  EXPECT_EQ(parse_bytes("2g"), 2_GiB);
  EXPECT_EQ(parse_bytes("4Gi"), 4_GiB);
  EXPECT_EQ(parse_bytes("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(parse_bytes(" 512m\n"), 512_MiB);
  EXPECT_EQ(parse_bytes(".5gib"), 0.5_GiB);
  EXPECT_EQ(parse_bytes("0.1kb"), 100);
  EXPECT_EQ(parse_bytes("4096"), 4_KiB);
  for (const char* text :
       {"", "GB", "1,5GB", "1.2.3GB", "-1", "0", "0.5", "2.000", "1e9", "2 G B", "2XB", "nan", "9999999TB"}) {
    EXPECT_THROW(parse_bytes(text), c10::ValueError) << text;
  }
}

TEST(Bytes, AreWrittenRoundedUp) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(245_MiB), "245 MiB");
  EXPECT_EQ(format_bytes(1.2_GiB), "1.20 GiB");
  for (int64_t bytes = 1; bytes < 1024_GiB; bytes = bytes * 3 + 1) {
    EXPECT_GE(parse_bytes(format_bytes(bytes)), bytes);
    EXPECT_LE(parse_bytes(format_bytes(bytes)), bytes + bytes / 99);
  }
}

TEST(Meter, CountsOnlyWhatIsAllocatedAfterItsStart) {
  auto earlier = torch::empty({1_MiB}, torch::kByte);
  const auto meter = Meter::start(at::kCPU);
  const auto kept = torch::empty({1000}, torch::kByte);
  torch::empty({1_MiB}, torch::kByte).zero_();
  earlier.reset();
  EXPECT_EQ(meter->live_bytes(), 1000);
  EXPECT_EQ(meter->take_peak_bytes(), 1_MiB + 1000);
  EXPECT_EQ(meter->take_peak_bytes(), 1000);
}

TEST(Meter, AsksForRoomBeforeAnAllocation) {
  struct Evictor final : PressureListener {
    at::Tensor held;
    void on_pressure(int64_t /*bytes*/) override { held.reset(); }
  };
  const auto evictor = std::make_shared<Evictor>();
  const auto meter = Meter::start(at::kCPU);
  meter->call_above(1500, evictor);
  evictor->held = torch::empty({1000}, torch::kByte);
  const auto fits = torch::empty({500}, torch::kByte);
  EXPECT_TRUE(evictor->held.defined());
  const auto pushes = torch::empty({600}, torch::kByte);
  EXPECT_EQ(meter->live_bytes(), 1100);
  EXPECT_EQ(meter->take_peak_bytes(), 1500);
}

TEST(MeterThreads, StrangersAreCountedOnRequestAndPyTorchsHelpersAlways) {
  const auto wide = Meter::start(at::kCPU, Meter::OtherThreads::kCounted);
  const auto narrow = Meter::start(at::kCPU, Meter::OtherThreads::kIgnored);
  const auto batch = std::async(std::launch::async, [] { return torch::empty({1_MiB}, torch::kByte); }).get();
  std::vector<at::Tensor> workspaces(8);
  parallel_for(8, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) workspaces[i] = torch::empty({1000}, torch::kByte);
  });
  const auto task = std::make_shared<std::promise<at::Tensor>>();
  auto result = task->get_future();
  at::launch([task] { task->set_value(torch::empty({500}, torch::kByte)); });
  result.wait();
  EXPECT_EQ(wide->live_bytes(), 1_MiB + 8500);
  EXPECT_EQ(narrow->live_bytes(), 8500);
}

TEST(MeterThreads, CountsALeafsHookInABackwardElsewhere) {
  const auto x = torch::ones({256}, torch::requires_grad());
  at::Tensor made_by_hook;
  x.register_hook([&](const at::Tensor& /*gradient*/) { made_by_hook = torch::empty({1_MiB}, torch::kByte); });
  const auto loss = x.sin().sum();
  const auto meter = Meter::start(at::kCPU, Meter::OtherThreads::kIgnored);
  std::async(std::launch::async, [&] { loss.backward(); }).get();
  EXPECT_EQ(meter->live_bytes(), 1_MiB + 1_KiB);  // with the gradient
}

TEST(MeterThreads, IgnoresWhatAThreadTrainsAfterRunningOurBackward) {
  const auto loss = torch::ones({256}, torch::requires_grad()).sin().sum();
  const auto meter = Meter::start(at::kCPU, Meter::OtherThreads::kIgnored);
  std::async(std::launch::async, [&] {
    loss.backward();
    torch::ones({1_MiB}, torch::requires_grad()).sin().sum().backward();
  }).get();
  EXPECT_LT(meter->take_peak_bytes(), 1_MiB);
}

TEST(PagePool, KeepsBlocksApartAndHoldsNoMoreThanWasLiveAtOnce) {
  PagePool pool;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::vector<std::pair<unsigned char*, size_t>> blocks;
  size_t live_bytes = 0;
  size_t most_bytes = 0;
  const auto free_one = [&] {
    std::swap(blocks[random() % blocks.size()], blocks.back());
    const auto [block, bytes] = blocks.back();
    for (size_t at = 0; at < bytes; at += 4_KiB) ASSERT_EQ(block[at], bytes / 64_KiB);
    pool.deallocate(block, bytes);
    live_bytes -= bytes;
    blocks.pop_back();
  };
  for (int turn = 0; turn < 600; ++turn) {
    while (blocks.size() > random() % 24) free_one();
    const size_t bytes = 64_KiB * (2 + random() % 60);
    blocks.emplace_back(static_cast<unsigned char*>(pool.allocate(bytes)), bytes);
    std::memset(blocks.back().first, static_cast<int>(bytes / 64_KiB), bytes);
    most_bytes = std::max(most_bytes, live_bytes += bytes);
    ASSERT_LE(live_bytes + pool.idle_bytes(), most_bytes);
  }
  while (!blocks.empty()) free_one();

  pool.trim_unused();
  pool.deallocate(pool.allocate(1_MiB), 1_MiB);
  pool.trim_unused();
  EXPECT_EQ(pool.idle_bytes(), 1_MiB);
  EXPECT_EQ(pool.allocate(size_t{1} << 60U), nullptr);
  EXPECT_EQ(pool.idle_bytes(), 0);
}

TEST(PagePool, LeavesMostMappingsToTheProcess) {
  PagePool pool;
  std::vector<void*> blocks;
  while (void* const block = blocks.size() < 20'000 ? pool.allocate(132_KiB) : nullptr) blocks.push_back(block);
  EXPECT_LT(blocks.size(), 10'000);
  void* const large = pool.allocate(8_MiB);
  ASSERT_NE(large, nullptr);
  pool.deallocate(large, 8_MiB);
  for (void* const block : blocks) pool.deallocate(block, 132_KiB);
}

TEST(PagePool, HandsOutNoBlockThatAFailedMoveMayHaveHoled) {
  PagePool pool;
  void* const idle = pool.allocate(1_MiB);
  pool.deallocate(idle, 1_MiB);
  munmap(idle, 1);  // mremap fails for a range whose first page is missing
  EXPECT_EQ(pool.allocate(2_MiB), nullptr);
  void* const block = pool.allocate(2_MiB);
  ASSERT_NE(block, nullptr);
  std::memset(block, 1, 2_MiB);
  pool.deallocate(block, 2_MiB);
}

TEST(PagePool, StaysEmptyInAForkedWorker) {
  const PagePoolLease lease;
  std::ignore = at::empty({1_MiB}, at::kByte);
  if (idle_pool_bytes() == 0) GTEST_SKIP() << "SLIMGRAD_PAGE_POOL=0";
  const pid_t child = fork();
  if (child == 0) {
    std::ignore = at::empty({1_MiB}, at::kByte);
    _exit(idle_pool_bytes() == 0 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_GT(idle_pool_bytes(), 0);
}

class FakeRoot : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  void TearDown() override { remove_tree(root); }

  // PyTorch 2.11's libtorch.so exports a std::filesystem::remove_all of its own, which crashes.
  static void remove_tree(const std::filesystem::path& path) {
    if (std::filesystem::is_directory(path)) {
      for (const auto& entry : std::filesystem::directory_iterator(path)) remove_tree(entry.path());
    }
    std::filesystem::remove(path);
  }

  void write(const std::string& path, const std::string& content) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content;
  }

  std::filesystem::path root = std::filesystem::temp_directory_path() / ("slimgrad-root-" + std::to_string(getpid()));
};

TEST_F(FakeRoot, AMachineWithoutLimitsHasItsAvailableMemory) {
  write("proc/self/cgroup", "0::/user\n");
  write("sys/fs/cgroup/user/memory.max", "max\n");
  EXPECT_EQ(available_host_bytes(root), 8000_KiB);
}

TEST_F(FakeRoot, AParentGroupsLimitBindsAndItsCacheIsFree) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "7000\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "3000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 600\nactive_file 400\n");
  EXPECT_EQ(available_host_bytes(root), 3000);
}

TEST_F(FakeRoot, AGroupEndsWhereItIsThrottled) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.high", "6000\n");
  write("sys/fs/cgroup/job/memory.current", "1000\n");
  EXPECT_EQ(available_host_bytes(root), 5000);
}

TEST_F(FakeRoot, AVersionOneGroupKnowsTheLimitOfParentsThatAreNotMounted) {
  write("proc/self/cgroup", "4:memory:/pod/job\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 5000\ntotal_active_file 500\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available_host_bytes(root), 4500);
}

TEST(RanksOnHost, AreCountedFromWhatTheLauncherSays) {
  const auto ranks_with = [](const std::map<const char*, const char*>& variables) {
    for (const auto& [name, value] : variables) setenv(name, value, 1);
    const int64_t ranks = ranks_on_host();
    for (const auto& [name, value] : variables) unsetenv(name);
    return ranks;
  };
  if (ranks_with({}) != 1) GTEST_SKIP() << "the tests run under a launcher";
  EXPECT_EQ(ranks_with({{"LOCAL_WORLD_SIZE", "4"}, {"WORLD_SIZE", "16"}}), 4);
  EXPECT_EQ(ranks_with({{"WORLD_SIZE", "2"}}), 2);
  EXPECT_EQ(ranks_with({{"WORLD_SIZE", "8"}, {"SLURM_STEP_NUM_NODES", "4"}}), 2);
  EXPECT_EQ(ranks_with({{"SLURM_STEP_TASKS_PER_NODE", "3(x2)"}}), 3);
}

TEST_F(FakeRoot, AVersionOneGroupIsMountedAsTheRoot) {
  write("proc/self/cgroup", "5:cpu:/docker/abc\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available_host_bytes(root), 4000);
}

TEST(NestedCounters, AgreeWithCountersThatAreUpdatedOneByOne) {
  struct Plain {
    NestedCounters::Counter counter;
    uint64_t serial = 0;
    int64_t live = 0;
    int64_t peak = 0;
    int64_t threshold = std::numeric_limits<int64_t>::max();
  };
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  const auto below = [&](uint64_t bound) { return static_cast<int64_t>(random() % bound); };
  NestedCounters counters;
  std::list<Plain> plain;
  uint64_t serial = 0;
  for (int event = 0; event < 20000; ++event) {
    const int64_t kind = plain.empty() ? 0 : below(event < 10000 ? 9 : 10);
    const auto picked = std::next(plain.begin(), plain.empty() ? 0 : below(plain.size()));
    if (kind == 0) {
      plain.push_back({.serial = ++serial});
      counters.open(plain.back().counter, serial);
    } else if (kind == 9 || (kind == 1 && event % 3 > 0)) {
      counters.close(picked->counter);
      plain.erase(picked);
    } else if (kind <= 2) {
      ASSERT_EQ(counters.live_bytes(picked->counter), picked->live);
      ASSERT_EQ(counters.take_peak_bytes(picked->counter), std::exchange(picked->peak, picked->live));
    } else if (kind == 3) {
      counters.set_threshold(picked->counter, picked->threshold = below(2000));
    } else if (kind == 4) {
      NestedCounters::Listeners pressed;
      counters.find_pressed(100, pressed);
      ASSERT_EQ(std::ssize(pressed),
                std::ranges::count_if(plain, [](const Plain& p) { return p.live + 100 > p.threshold; }));
    } else {
      const uint64_t up_to = kind == 5 ? serial : below(serial + 1);
      const int64_t bytes = below(400) - 200;
      counters.add(up_to, bytes, bytes);
      for (Plain& each : plain) {
        if (each.serial <= up_to) each.peak = std::max(each.peak, each.live += bytes);
      }
    }
  }
}

}  // namespace
}  // namespace slimgrad::detail
