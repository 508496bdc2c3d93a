"""Runs Megatron checkpoints in megatron-core, with a process for each rank and the arguments of launch.json.

python in_megatron.py (EXPECTED EXPORT)...

Prints for each how far its logits are from those of transformers, which EXPECTED holds.
"""

import contextlib
import json
import multiprocessing
import sys
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed as group

sys.path.append(str(Path(sys.prefix, "readers")))
# It asks for a GPU even where it has no use for one.
torch.cuda.current_device = lambda: "cpu"
torch.compile = lambda function=None, **_: function or (lambda inner: inner)

from megatron.core import parallel_state as state  # noqa: E402
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

moe_utils.te_general_gemm = None
tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)


def arguments(folder):
    """Each flag with its value, or with True."""
    words = json.loads((folder / "launch.json").read_text())["launch"]
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return {flag[2:]: value.startswith("--") or value for flag, value in pairs if flag.startswith("--")}


def settings(flags):
    def number(flag, usual=None):
        return int(flags[flag]) if flag in flags else usual

    stages, run = number("pipeline-model-parallel-size"), number("num-layers-per-virtual-pipeline-stage")
    sizes = [int(size) for size in flags.get("num-layer-list", "").split(",") if size] or [None]
    config = TransformerConfig(
        num_layers=number("num-layers"),
        hidden_size=number("hidden-size"),
        ffn_hidden_size=number("ffn-hidden-size"),
        num_attention_heads=number("num-attention-heads"),
        num_query_groups=number("num-query-groups"),
        kv_channels=number("kv-channels"),
        normalization=flags["normalization"],
        layernorm_epsilon=float(flags["norm-epsilon"]),
        gated_linear_unit=flags["swiglu"],
        activation_func=torch.nn.functional.silu,
        add_bias_linear="disable-bias-linear" not in flags,
        add_qkv_bias="add-qkv-bias" in flags,
        qk_layernorm="qk-layernorm" in flags,
        rotary_interleaved="use-glm-rope" in flags,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        tensor_model_parallel_size=number("tensor-model-parallel-size"),
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=run and number("num-layers") // stages // run,
        num_layers_in_first_pipeline_stage=sizes[0],
        num_layers_in_last_pipeline_stage=sizes[-1],
        expert_model_parallel_size=number("expert-model-parallel-size", 1),
        num_moe_experts=number("num-experts"),
        moe_router_topk=number("moe-router-topk", 2),
        moe_router_load_balancing_type="none",
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    model = {
        "vocab_size": number("padded-vocab-size"),
        "max_sequence_length": number("max-position-embeddings"),
        "position_embedding_type": flags["position-embedding-type"],
        "rotary_base": number("rotary-base"),
        "rotary_percent": float(flags.get("rotary-percent", 1)),
        "share_embeddings_and_output_weights": "untie-embeddings-and-output-weights" not in flags,
        "parallel_output": False,
    }
    return config, model


@torch.no_grad()
def rank(index, world, meeting, folder, expected, results):
    torch.set_num_threads(1)
    group.init_process_group("gloo", f"file://{meeting}", rank=index, world_size=world)
    config, model = settings(arguments(folder))
    stages, runs = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    experts = config.expert_model_parallel_size
    state.initialize_model_parallel(
        config.tensor_model_parallel_size, stages, runs, expert_model_parallel_size=experts
    )
    stage, name = (
        state.get_pipeline_model_parallel_rank(),
        f"mp_rank_{state.get_tensor_model_parallel_rank():02}",
    )
    name += f"_{stage:03}" * (stages > 1) + f"_{state.get_expert_model_parallel_rank():03}" * (experts > 1)
    step = int((folder / "latest_checkpointed_iteration.txt").read_text())
    saved = torch.load(folder / f"iter_{step:07}" / name / "model_optim_rng.pt", weights_only=False)
    assert saved["args"].tensor_model_parallel_size == config.tensor_model_parallel_size

    ids = torch.tensor([expected["ids"]])
    future = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
    layer = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    for run in range(runs or 1):
        first, last = (stage, run) == (0, 0), (stage + 1, run + 1) == (stages, runs or 1)
        # It would copy a tied embedding to the last stage by way of a GPU, but the checkpoint has both.
        GPTModel.setup_embeddings_and_output_layer = lambda _: None
        part = GPTModel(
            config, layer, **model, pre_process=first, post_process=last, vp_stage=runs and run
        ).eval()
        lacking, unknown = part.load_state_dict(saved[f"model{run}" if runs else "model"], strict=False)
        assert not unknown and all(name.endswith("_extra_state") for name in lacking), (lacking, unknown)
        if not first:
            hidden = torch.empty(ids.shape[1], 1, config.hidden_size)
            group.recv(hidden, state.get_pipeline_model_parallel_prev_rank())
            part.set_input_tensor(hidden)
        out = part(ids, None, future)
        if not last:
            group.send(out.contiguous(), state.get_pipeline_model_parallel_next_rank())
    if last:
        found = out[0, expected["positions"], : int(arguments(folder)["vocab-size"]) : expected["step"]]
        results.put((found - torch.tensor(expected["logits"])).abs().max().item())
    group.barrier()


def distance(expected, folder):
    world, forks = int(arguments(folder)["nproc_per_node"]), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as meeting:
        shared = (
            world,
            f"{meeting}/file",
            folder,
            json.loads(expected.read_text()),
            results := forks.Queue(),
        )
        ranks = [forks.Process(target=rank, args=(index, *shared), daemon=True) for index in range(world)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            assert process.exitcode == 0, folder
        return max(results.get() for _ in range(results.qsize()))


paths = list(map(Path, sys.argv[1:]))
print("\n" + json.dumps([distance(*pair) for pair in zip(paths[::2], paths[1::2], strict=True)]))
