"""Training as it is set up in practice, with adapters, quantised weights, fused kernels and experts.

For each setup it prints the peak and time of a checkpoint around every block, and slimgrad's with no budget and with
that peak as its budget. The QLoRA row needs bitsandbytes, and the diffusion row diffusers.
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from tasks import Task, level_the_field, peak_of_step, time_ratios
from torch import Tensor, nn

import slimgrad

SIZES: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}


def _llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def _mixture() -> Any:
    experts: dict[str, Any] = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **experts))


def _adapted(model: Any, target_modules: Any = "all-linear", **options: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=target_modules, **options))


def _next_token(model: Any, block: str = "LlamaDecoderLayer", length: int = 512, autocast: bool = False) -> Task:
    tokens = torch.randint(SIZES["vocab_size"], (1, length))

    def loss(run: Callable[..., Any]) -> Any:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            return run(input_ids=tokens, labels=tokens, use_cache=False).loss

    return Task(model.train(), loss, block)


def _four_bit_llama() -> Any:
    import bitsandbytes  # noqa: F401 - transformers' own error for a missing package is no ModuleNotFoundError

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:
        _llama().save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


class _SiluByPointer(torch.autograd.Function):
    """Like a Triton kernel, it writes its result where the dispatcher can't see."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y = torch.empty_like(x)
        y.numpy()[:] = nn.functional.silu(x).numpy()
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return torch.ops.aten.silu_backward(gradients[0], *ctx.saved_tensors)


def _llama_with_kernels() -> Any:
    model = _llama()
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = _SiluByPointer.apply
    return model


def _denoising() -> Task:
    import diffusers

    model = diffusers.DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=64, num_layers=12, sample_size=32)
    latents, labels = torch.randn(2, 4, 32, 32), torch.tensor([10, 900])
    model = _adapted(model, ["to_q", "to_k", "to_v", "to_out.0"])
    return Task(model, lambda run: run(latents, labels, labels).sample.square().mean(), "BasicTransformerBlock")


def _expert_adapters() -> Any:
    return _adapted(_mixture(), [], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


SETUPS: dict[str, Callable[[], Task]] = {
    "LoRA under autocast": lambda: _next_token(_adapted(_llama()), length=128, autocast=True),
    "QLoRA": lambda: _next_token(_adapted(_four_bit_llama(), lora_dropout=0.05)),
    "Custom kernels": lambda: _next_token(_llama_with_kernels()),
    "Mixture of experts": lambda: _next_token(_mixture(), "Qwen3MoeDecoderLayer"),
    "LoRA on the experts": lambda: _next_token(_expert_adapters(), "Qwen3MoeDecoderLayer"),
    "Diffusion with LoRA": _denoising,
}


def table_row(name: str, task: Task, rounds: int) -> str:
    blocks = task.checkpointed()
    plain_peak, blocks_peak = peak_of_step(task.plain), peak_of_step(blocks)
    scoped = [task.within(slimgrad.Scope(budget)) for budget in (None, blocks_peak)]
    peaks = [blocks_peak, *map(peak_of_step, scoped)]
    seconds, ratios = time_ratios(task.plain, [blocks, *scoped], rounds)
    cells = [f"{peak / plain_peak:.2f}, {ratio:.2f}" for peak, ratio in zip(peaks, ratios, strict=True)]
    return f"| {name} | {plain_peak / 2**20:,.0f} MiB, {seconds:.2f} s | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.setups) - set(SETUPS):
        parser.error(f"no setup is called {unknown.pop()}")

    level_the_field()
    print("| Setup | Plain | Checkpointed blocks | No budget | At the blocks' peak |")
    print("|---|---|---|---|---|")
    for name in args.setups:
        try:
            print(table_row(name, SETUPS[name](), args.rounds), flush=True)
        except ModuleNotFoundError as error:
            print(f"| {name} | skipped: {error} |")


if __name__ == "__main__":
    main()
