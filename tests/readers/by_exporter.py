"""Has megatron-core's exporter for TensorRT-LLM convert Megatron checkpoints, and compares ours with that.

python by_exporter.py (MEGATRON_EXPORT TENSORRT_EXPORT)...

Prints for each how many tensors were equal. Any difference is an error.
"""

import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.append(str(Path(sys.prefix, "readers")))
# TensorRT-LLM has no build for a CPU, and the exporter needs only these of it.
sys.modules["tensorrt_llm._utils"] = types.SimpleNamespace(
    pad_vocab_size=lambda size, ranks: -(-size // ranks) * ranks,
    str_dtype_to_torch=lambda name: getattr(torch, name),
)

from megatron.core.export.data_type import DataType  # noqa: E402
from megatron.core.export.export_config import ExportConfig  # noqa: E402
from megatron.core.export.trtllm.model_to_trllm_mapping import default_conversion_dict  # noqa: E402
from megatron.core.export.trtllm.trtllm_weights_converter import (  # noqa: E402
    single_device_trtllm_model_weights_converter as exporter,
)
from megatron.core.transformer import TransformerConfig  # noqa: E402


def stacked(tensors):
    """It takes a layer's experts as one tensor."""
    experts = {}
    for name in [name for name in tensors if ".local_experts." in name]:
        layer, rest = name.split(".local_experts.")
        experts.setdefault(f"{layer}.experts.{rest.split('.', 1)[1]}", []).append(tensors.pop(name))
    return tensors | {name: torch.stack(each) for name, each in experts.items()}


def compare(source, folder):
    saved = torch.load(source / "iter_0000001/mp_rank_00/model_optim_rng.pt", weights_only=False)
    own, args = json.loads((folder / "config.json").read_text()), saved["args"]
    ranks, stages = own["mapping"]["tp_size"], own["mapping"]["pp_size"]
    config = TransformerConfig(
        num_layers=args.num_layers,
        hidden_size=args.hidden_size,
        num_attention_heads=args.num_attention_heads,
        num_query_groups=getattr(args, "num_query_groups", None),
        kv_channels=args.kv_channels,
    )
    asked = ExportConfig(ranks, stages, use_parallel_embedding=own["use_parallel_embedding"])
    converter = exporter.SingleDeviceTRTLLMModelWeightsConverter(
        asked, config, DataType[own["dtype"]], activation="swiglu"
    )
    converter.convert(stacked(saved["model"]), default_conversion_dict.DEFAULT_CONVERSION_DICT)
    # As its helper does before it splits the head.
    head = converter.trtllm_model_weights["lm_head.weight"]
    padding = (0, 0, 0, converter.get_padded_vocab_size() - len(head))
    converter.trtllm_model_weights["lm_head.weight"] = torch.nn.functional.pad(head, padding)
    count, size = 0, args.num_layers // stages
    for rank in range(ranks * stages):
        stage = rank // ranks
        mapping = types.SimpleNamespace(
            tp_size=ranks,
            tp_rank=rank % ranks,
            pp_layers=lambda _, stage=stage: list(range(stage * size, (stage + 1) * size)),
            is_first_pp_rank=lambda stage=stage: stage == 0,
            is_last_pp_rank=lambda stage=stage: stage == stages - 1,
        )
        theirs, ours = (
            converter.get_local_model_weights_per_gpu(mapping, {}),
            load_file(folder / f"rank{rank}.safetensors"),
        )
        assert theirs.keys() == ours.keys(), (folder, theirs.keys() ^ ours.keys())
        for name, tensor in theirs.items():
            # TensorRT-LLM's own converter keeps a router in float32, as we do.
            assert torch.equal(ours[name].to(tensor.dtype) if "router" in name else ours[name], tensor), (
                folder,
                rank,
                name,
            )
        count += len(theirs)
    return count


paths = list(map(Path, sys.argv[1:]))
print("\n" + json.dumps([compare(*pair) for pair in zip(paths[::2], paths[1::2], strict=True)]))
