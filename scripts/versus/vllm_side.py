"""Runs a job on vLLM, with random weights of the same distribution as ours."""

import json
import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from versus.jobs import CHUNK_SIZE, MAX_SEQ_LEN, Answer
from versus.order import Order

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}
_WEIGHT_STD = 0.02  # as in our `random_weights`


def vllm_environment() -> dict[str, str]:
    """Turns off only the kernel libraries that are not installed. The caller's own environment wins."""
    vllm = find_spec("vllm")
    is_bundled = vllm and vllm.origin and (Path(vllm.origin).parent / "third_party" / "deep_gemm").is_dir()
    missing = {
        "VLLM_USE_FLASHINFER_SAMPLER": not find_spec("flashinfer"),
        "VLLM_USE_DEEP_GEMM": not (is_bundled or find_spec("deep_gemm")),
    }
    return _ENVIRONMENT | {name: "0" for name, is_missing in missing.items() if is_missing} | os.environ


def vllm_engine(order: Order) -> Answer:
    os.environ.update(vllm_environment())
    import vllm

    in_use = {"FlashInfer": find_spec("flashinfer"), "DeepGEMM": os.environ.get("VLLM_USE_DEEP_GEMM") != "0"}
    libraries = " and ".join(f"{'with' if is_used else 'without'} {name}" for name, is_used in in_use.items())
    order.report(version=f"vLLM {vllm.__version__} {libraries}, on torch {version('torch')}")
    llm = vllm.LLM(**llm_arguments(order))
    try:
        llm.collective_rpc(Refill.refill_weights.__name__)
    except Exception as error:
        order.report(note=f"its dummy weights could not be refilled, so they may draw less power than ours: {error}")

    def answer(prompts: list[list[int]], tokens: list[int]) -> list[int]:
        params = [
            vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False) for count in tokens
        ]
        done = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        if [len(request.outputs[0].token_ids) for request in done] != tokens:
            raise RuntimeError("vLLM ended an answer early")
        return [count - 1 for count in tokens]  # prefill gives one token, and so does each step

    return answer


def llm_arguments(order: Order) -> dict[str, Any]:
    """Also writes the configs to which the arguments point."""

    def folder_with(name: str, config: dict[str, Any]) -> str:
        (order.folder / name).mkdir()
        (order.folder / name / "config.json").write_text(json.dumps(config))
        return str(order.folder / name)

    arguments = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": "bfloat16",
        "max_num_seqs": order.job.max_batch,
        "max_model_len": MAX_SEQ_LEN,
        "max_num_batched_tokens": CHUNK_SIZE,
        "kv_cache_memory_bytes": order.cache_bytes,
        "gpu_memory_utilization": 0.05,  # beside a cache of a given size, only what must be free at the start
        "enable_prefix_caching": False,
        "disable_log_stats": True,
        "worker_extension_cls": f"{__name__}.{Refill.__name__}",
    }
    if order.target["model_type"] == "qwen3_5_text":
        target = _multimodal(order.target)
        arguments["language_model_only"] = True
        if not find_spec("flashinfer"):
            arguments["gdn_prefill_backend"] = "triton"
    else:
        target = order.target | {"architectures": ["Qwen3ForCausalLM"]}
    if order.draft:
        drafts = order.draft["dflash_config"]["block_size"] - 1
        # vLLM takes these rows out of its chunks, to keep them for the drafter.
        arguments["max_num_batched_tokens"] += (drafts - 1) * order.job.max_batch
        arguments["speculative_config"] = {
            "model": folder_with("draft", order.draft),
            "method": "dflash",
            "num_speculative_tokens": drafts,
            # Every draft is verified and none is accepted, so an answer's length tells its steps.
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": 1.0,
        }
    return arguments | {"model": folder_with("target", target)}


def _multimodal(text: dict[str, Any]) -> dict[str, Any]:
    """vLLM loads Qwen3.5 only as it is published, beside a vision tower. That is left at its defaults and never run."""
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]} | text["rope_parameters"]
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text | {"dtype": "bfloat16", "mamba_ssm_dtype": "float32", "rope_parameters": rope},
        "vision_config": {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []},
    }


class Refill:
    """vLLM adds this to the bases of its GPU worker.

    Its dummy weights, norms included, lie within 0.001 of zero. GEMMs on such values draw less power, and so run at a
    higher clock.
    """

    @torch.inference_mode()
    def refill_weights(self: Any) -> None:
        """Writes in place, since the CUDA graphs hold the addresses."""
        torch.manual_seed(0)
        models = [model for model in (self.get_model(), self.get_draft_model()) if model is not None]
        for module in (module for model in models for module in model.modules()):
            kind, weights = type(module).__name__, dict(module.named_parameters(recurse=False))
            if any("scale" in name for name in weights):  # quantised, and repacked in a layout of vLLM's own
                continue
            for name, weight in weights.items():
                if name == "bias":
                    weight.zero_()
                elif "Norm" in kind:
                    weight.fill_(0 if "Gemma" in kind else 1)  # Gemma's norm adds 1 to its weight
                else:
                    weight.normal_(0, _WEIGHT_STD)
            if hasattr(module, "_fused_kv_weight"):  # the drafter's copies, with which it writes its context
                module._fused_kv_weight.normal_(0, _WEIGHT_STD)
                module._k_norm_weights.fill_(1)
        torch.accelerator.synchronize()
