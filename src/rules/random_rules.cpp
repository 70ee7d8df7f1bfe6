// Random numbers and dropout.
#include "rules/tables.h"

namespace slimgrad::detail {
namespace {

std::string_view unless_mask_gives_same_bits(Arguments arguments, c10::Device /*device*/) {
  return can_recompute_fused_dropout(arguments[0].toTensor(), arguments[2].toIntVector(), arguments[3].toDouble())
             ? ""
             : "its mask hasn't been seen to give the bits of this device's fused dropout";
}

}  // namespace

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
      {"slimgrad::fused_dropout_mask", {kNone}},  // PyTorch's kernel takes no generator
      {"slimgrad::apply_fused_mask",
       {.repeats_on = kAccelerators,
        .work = Work::kTraffic,
        .why_not_repeatable = unless_mask_gives_same_bits,
        .compacts = Compacts::kMask}},
      {"dropout", {.substitute = with_options<substitute_dropout, /*in_place=*/false>}},
      {"dropout_", {.substitute = with_options<substitute_dropout, /*in_place=*/true>}},
      {"native_dropout", {.substitute = substitute_native_dropout}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
