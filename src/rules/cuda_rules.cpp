// The differentiable operators that have a kernel for CUDA and none for the CPU. Those that a scope never replays
// come last, with the reason.
#include "rules/tables.h"

namespace slimgrad::detail {

std::span<const OpRow> cuda_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      // With dropout they draw from the global generator, and are kept. The log-sum-exp may have uninitialised padding,
      // and the seed and offset after it are uninitialised without dropout.
      {"_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention "
       "_scaled_dot_product_flash_attention",
       {.repeats_on = kAccelerators, .work = Work::kAttention, .undefined_results = 0b10, .first_state_result = 2}},
      // The reserve space comes after the mean and the inverse deviation.
      {"cudnn_batch_norm miopen_batch_norm",
       {.repeats_on = kAccelerators,
        .work = Work::kNormalization,
        .first_state_result = 3,
        .need = need_of_batch_norm}},
      {"_fused_rms_norm", {kAccelerators, Work::kNormalization}},
      {"_thnn_fused_gru_cell _thnn_fused_lstm_cell", {kAccelerators, Work::kTranscendental}},
      // The reserve space holds the gates, and so is most of what it saves. The flattened weights come after it.
      {"_cudnn_rnn",
       {.repeats_on = kAccelerators,
        .work = Work::kRecurrent,
        .undefined_results = 0b1000,
        .first_state_result = 4,
        .has_own_random_state = true}},
      {"_scaled_mm",
       {.repeats_on = kAccelerators, .work = Work::kProduct, .weight = 1, .result_size = ResultSize::kProduct}},
      {"cudnn_affine_grid_generator cudnn_grid_sampler", {kAccelerators, Work::kWindow}},

      // `convolution`, `dropout` and the three attentions above call these, and are recorded in their place. Called
      // directly with sequences of several lengths, attention leaves rows of its result uninitialised.
      {"_conv_depthwise2d conv_depthwise3d cudnn_convolution cudnn_convolution_transpose miopen_convolution "
       "miopen_convolution_transpose miopen_depthwise_convolution",
       {.repeats_on = kNone, .result_size = ResultSize::kConvolved}},
      {"_cudnn_attention_forward _efficient_attention_forward _flash_attention_forward _fused_dropout", {kNone}},
      // These are recorded only under `create_graph=True`, and sum with atomics or overwrite their reserve space.
      {"_cudnn_rnn_backward cudnn_batch_norm_backward cudnn_grid_sampler_backward miopen_batch_norm_backward "
       "miopen_rnn_backward",
       {kNone}},
      // These return their gradient beside the loss, summed with atomics unless the call asks otherwise.
      {"_cudnn_ctc_loss miopen_ctc_loss", {kNone}},
      // MIOpen doesn't say that it repeats.
      {"miopen_rnn", {.repeats_on = kNone, .has_own_random_state = true}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
