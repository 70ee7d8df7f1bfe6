// Random numbers and dropout.
#include "rules/tables.h"

namespace slimgrad::detail {

std::span<const OpRow> random_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_",
       {.repeats_on = kAll, .work = Work::kRandom, .fills = true}},
      // These allocate and then fill. Unlike them, the fill takes a generator, so a replay can give it a private one.
      {"rand rand_like randint randint_like randn randn_like", {.is_wrapper = true}},
      {"slimgrad::dropout_mask", {kAll, Work::kRandom}},
      {"slimgrad::apply_mask slimgrad::apply_mask_",
       {.repeats_on = kAll, .work = Work::kTraffic, .compacts = Compacts::kMask}},
      {"dropout", {.substitute = with_options<substitute_dropout, /*in_place=*/false>}},
      {"dropout_", {.substitute = with_options<substitute_dropout, /*in_place=*/true>}},
      {"native_dropout", {.substitute = substitute_native_dropout}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
