#include <gtest/gtest.h>
#include <slimgrad/profile.h>
#include <torch/nn.h>
#include <torch/optim.h>

#include "profile/growth.h"
#include "profile/holdings.h"
#include "profile/markup.h"
#include "profile/profiler.h"

namespace slimgrad {
namespace {

struct ProfiledNet {
  ProfiledNet() {
    torch::manual_seed(0);
    for (int block = 0; block < 12; ++block) {
      layers->push_back(torch::nn::Linear(32, 32));
      layers->push_back(torch::nn::Tanh());
    }
  }

  at::Tensor loss(int64_t batch) {
    const Label label("encoder");
    return layers->forward(torch::randn({batch, 64, 32})).square().mean();
  }

  void train(int64_t batch, torch::optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    loss(batch).backward();
    optimizer.step();
  }

  [[nodiscard]] at::Tensor weights() const { return torch::nn::utils::parameters_to_vector(layers->parameters()); }

  torch::nn::Sequential layers;
};

TEST(Profile, SplitsThePeakAndTrainsOneStep) {
  ProfiledNet plain;
  torch::optim::Adam plain_adam(plain.layers->parameters());
  plain.train(16, plain_adam);

  ProfiledNet net;
  torch::optim::Adam adam(net.layers->parameters());
  const Profile report = profile([&] { net.train(16, adam); }, {.model = net.layers.get(), .optimizer = &adam});
  EXPECT_TRUE(torch::equal(net.weights(), plain.weights()));
  EXPECT_EQ(report.weight_bytes, 12 * 33 * 32 * 4);
  EXPECT_EQ(report.optimizer_bytes, 2 * report.weight_bytes);
  EXPECT_EQ(report.saved_by_module(), (Profile::Totals{{"encoder", 13 * 128_KiB}}));  // the input and each tanh
  EXPECT_GT(report.activation_bytes, 12 * 128_KiB);

  std::vector<Profile::Phase> phases;
  for (const Profile::Moment& moment : report.timeline) {
    if (phases.empty() || phases.back() != moment.phase) phases.push_back(moment.phase);
  }
  using enum Profile::Phase;
  EXPECT_EQ(phases, (std::vector{kForward, kBackward, kOptimizer}));
  EXPECT_NE(c10::str(report).find("encoder"), std::string::npos);
  EXPECT_THROW(report.save_html("/dev/null/page.html"), std::filesystem::filesystem_error);
}

TEST(Profile, TrialRunsLeaveStepCountsAndGradients) {
  const auto train = [](bool profiled) {
    ProfiledNet net;
    torch::optim::Adam adam(net.layers->parameters());
    const auto make_step = [&](int64_t batch) { return [&, batch] { net.train(batch, adam); }; };
    const auto search = [&] {
      largest_batch(make_step, detail::residence_on(at::kCPU).now_bytes + 100_MiB, {.optimizer = &adam});
    };
    if (profiled) {
      search();
      EXPECT_TRUE(adam.state().empty());
      profile(make_step(4), {.optimizer = &adam});
      search();
    } else {
      net.train(4, adam);
    }
    adam.step();
    return net.weights();
  };
  EXPECT_TRUE(torch::equal(train(true), train(false)));
}

TEST(Profile, PredictsPeaksWithinFivePercent) {
  ProfiledNet net;
  const Profile report = profile([&] { net.loss(16).backward(); });
  ASSERT_GE(report.forecasts.size(), 3);
  for (const Profile::Forecast& forecast : report.forecasts) {
    const Scope scope({.budget_bytes = forecast.budget_bytes});
    for (int step = 0; step < 2; ++step) scope.run([&] { return net.loss(16); }).backward();
    EXPECT_LE(20 * std::abs(forecast.peak_bytes - scope.stats().peak_bytes), scope.stats().peak_bytes);
  }
}

TEST(Profile, TakesModuleNamesFromTheModel) {
  using namespace torch::nn;
  Sequential net({{"up", Linear(32, 128)}, {"tanh", Tanh()}, {"down", Linear(128, 64)}, {"sigmoid", Sigmoid()}});
  const at::Tensor batch = torch::randn({256, 32});
  const Scope scope;
  const auto forward = [&] { return net->forward(batch).sum(); };
  const Profile::Totals expected{{"up", 128_KiB}, {"down", 64_KiB}};
  EXPECT_EQ(profile([&] { forward().backward(); }, {.model = net.get()}).saved_by_module(), expected);
  EXPECT_EQ(profile([&] { scope.run(forward).backward(); }, {.model = net.get()}).saved_by_module(), expected);
}

TEST(Profile, EndsWithOptionsThatWork) {
  ProfiledNet net;
  const Profile report = profile([&] { net.loss(16).backward(); });
  const std::string advice = report.advice();
  const std::string start = "slimgrad::Scope scope({.budget_bytes = slimgrad::parse_bytes(\"";
  ASSERT_NE(advice.find(start), std::string::npos) << advice;
  const std::string rest = advice.substr(advice.find(start) + start.size());
  const Scope scope({.budget_bytes = parse_bytes(rest.substr(0, rest.find('"')))});
  scope.run([&] { return net.loss(16); }).backward();
  EXPECT_LT(scope.stats().peak_bytes, report.peak_bytes);
  EXPECT_EQ(scope.stats().over_budget_bytes, 0);
}

TEST(Profile, SuggestsTilesWhereTheStepSaysThatTheyReachLess) {
  using namespace detail;
  ProfiledNet net;
  StepLog log;
  StepObserver observer(log, at::kCPU, {});
  Scope({.budget_bytes = kMinBudget}).run([&] { return net.loss(16); }).backward();
  ObservedStep step = observer.finish({});
  const auto last_line = [&] {
    Profile report = describe_as_plain(step);
    add_predictions(report, step, {.recorded = &step}, {Audience::Kind::kCommand, "train.py"});
    return report.advice().substr(report.advice().rfind('\n') + 1);
  };
  EXPECT_EQ(last_line().find("--inexact"), std::string::npos);
  step.scoped.front().tiled_budget_bytes = 100_KiB;
  EXPECT_TRUE(last_line().starts_with("  slimgrad run --budget 115KiB --inexact train.py  # or --limit "))
      << last_line();
}

TEST(Profile, TheWordsInItsTableCanBeParsed) {
  EXPECT_EQ(parse_bytes(format_bytes(kMinBudget)), kMinBudget);
  EXPECT_EQ(parse_bytes(" Auto\n"), kAutoLimit);
  EXPECT_THROW(detail::parse_size("min"), c10::ValueError);
  EXPECT_THROW(Scope({.limit_bytes = parse_bytes("min")}), c10::ValueError);
}

TEST(Profile, EscapesTextAndAttributes) {
  using detail::Markup;
  EXPECT_EQ(Markup::element("p", {{"title", "\"'"}}, "<b>&").source(), "<p title=\"&#34;&#39;\">&#60;b&#62;&#38;</p>");
}

TEST(LargestBatch, FindsMoreRoomWithAScopeAndLeavesTheModel) {
  ProfiledNet net;
  torch::optim::SGD sgd(net.layers->parameters(), 0.1);
  const at::Tensor before = net.weights();
  const auto make_step = [&](int64_t batch) { return [&, batch] { net.train(batch, sgd); }; };
  const LargestBatch found = largest_batch(make_step, detail::residence_on(at::kCPU).now_bytes + 400_MiB);
  EXPECT_GT(found.plain, 0);
  EXPECT_GT(found.slim, found.plain);
  EXPECT_TRUE(torch::equal(net.weights(), before));
  EXPECT_FALSE(net.layers->parameters()[0].grad().defined());
  EXPECT_THROW(largest_batch(make_step, -1), c10::ValueError);
}

TEST(LargestBatch, FollowsEachOperatorsOwnGrowth) {
  const auto predict = [](int64_t (*second_peak)(int64_t)) {
    std::vector<detail::Trial> trials;
    for (const int64_t batch : {2, 4, 8, 16}) {
      trials.push_back({batch, {{.peak_bytes = 5000}, {.peak_bytes = second_peak(batch)}}});
    }
    return detail::predict_peak(trials, 1000);
  };
  EXPECT_EQ(predict([](int64_t batch) { return 10 * batch + 7; }), 10'007);
  EXPECT_EQ(predict([](int64_t batch) { return batch * batch + batch; }), 1'001'000);
  EXPECT_EQ(predict([](int64_t batch) { return 10 * batch + (batch >= 8 ? 100 : 0); }), 10'100);
}

}  // namespace
}  // namespace slimgrad
