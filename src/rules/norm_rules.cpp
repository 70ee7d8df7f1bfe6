// Normalisation, softmax and other operators that pass over their input several times.
#include "rules/batch_norm_shortcut.h"
#include "rules/tables.h"

namespace slimgrad::detail {

Need need_of_batch_norm(Arguments arguments, const at::Tensor& saved) {
  const c10::IValue& weight = arguments[1];
  const bool training = arguments[5].toBool();
  return training || is_differentiated(weight) ? Need::kValues : shape_of_input(arguments, saved);
}

std::span<const OpRow> norm_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"_log_softmax _safe_softmax _softmax linalg_vector_norm logsumexp native_group_norm native_layer_norm std var "
       "var_mean _weight_norm_interface slimgrad::eval_batch_norm",
       {kAll, Work::kNormalization}},
      {"native_batch_norm",
       {.repeats_on = kAll,
        .work = Work::kNormalization,
        .shortcut = normalize_with_statistics,
        .need = need_of_batch_norm}},
      {"batch_norm", {.explicit_substitute = substitute_batch_norm}},
      {"_fft_c2c _fft_c2r _fft_r2c", {kAll, Work::kSorting}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
