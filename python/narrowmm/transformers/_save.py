"""save_pretrained for a model that holds narrowmm's modules."""

import contextlib
import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.reader import Reader
from narrowmm._checkpoint.writing.folder import staged
from narrowmm._checkpoint.writing.writer import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Writer,
    size_in_bytes,
)
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._tensor.packing import plain
from narrowmm._tensor.precision import Precision, format_of
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm.transformers._modules import Experts, ModelLinear, stand_ins
from narrowmm.transformers._options import naming
from narrowmm.transformers._stored_model import StoredModel
from narrowmm.transformers._weights import first_projection, is_transposed

_ROLES = ("gate", "up", "down")


@torch.no_grad()
def save(
    model: Any,
    save_directory: str | os.PathLike[str],
    *,
    is_main_process: bool = True,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = True,
    **others: Any,
) -> None:
    """Writes quantised weights in the compressed-tensors layout, and the rest as transformers does.

    The folder is changed only once it is sure that load() opens the result.
    """
    with naming("save_pretrained"):
        for name in (name for name, value in others.items() if value not in (None, False)):
            raise ValueError(f"{name} is given, but has no meaning for a model that narrowmm runs")
        shard_bytes = size_in_bytes("max_shard_size", max_shard_size)
        if not is_main_process:
            return
        with staged(save_directory) as folder:
            writer = Writer(folder, shard_bytes)
            writer.notes["saved_by_transformers"] = True
            _write_tensors(model, writer)
            if not any((Path(save_directory) / name).exists() for name in TOKENIZER_FILES):
                _copy_tokenizer(model, writer)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
            config = copy.deepcopy(model.config)
            config.dtype, config.architectures = model.dtype, [type(model).__name__]
            writer.finish(json.loads(config.to_json_string()))
            with naming("the saved model could not be opened again"):
                reader = Reader.open(folder, function="load", device="cpu")
                StoredModel(reader).with_placeholders(model.dtype)


def refuse_foreign_layers(model: Any) -> None:
    """Those put in by hand, whose codes transformers would load as values, or not at all."""
    for name, module in model.named_modules():
        is_quantized = isinstance(module, Linear) and not module._is_float("weight")
        if is_quantized or isinstance(module, MoE):
            raise ValueError(
                f"save_pretrained: {name} is a narrowmm.{type(module).__name__}, which a "
                f"{type(model).__name__} could not load again; use narrowmm.convert, or torch.save"
            )


def _write_tensors(model: Any, writer: Writer) -> None:
    ours = stand_ins(model)
    state = _other_tensors(model, ours)
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    # It names and arranges tensors as the model's checkpoint did, and still has every parameter.
    skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
    for name, module in ours.items():
        original = skeleton.get_submodule(name)
        layer: Any = module.layer if isinstance(module, Experts) else module
        weight = layer._operand("up" if isinstance(module, Experts) else "weight")
        if layer.act_format not in (None, Precision().activations(format_of(weight))):
            writer.notes["act_formats"][name] = layer.act_format
        if isinstance(module, ModelLinear):
            state |= _write_linear(skeleton, name, module, writer)
        elif isinstance(weight, QTensor):
            down = next(iter(_as_stored(skeleton, {name + ".down_proj": original.down_proj})))
            _write_experts(down, layer, writer)
        else:
            _write(skeleton, {f"{name}.{k}": v for k, v in _fused(layer, original).items()}, writer)
    _write(skeleton, state, writer)
    # transformers looks for its own names, and the tied output layer has no tensor to name it.
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            writer.ignore(name)


def _other_tensors(model: Any, ours: dict[str, Experts | ModelLinear]) -> dict[str, Tensor]:
    """Read module by module, since the state of ours would be a second copy of the model."""
    state: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, MoE) and name not in ours:
            module._save_to_state_dict(state, name + "." if name else "", keep_vars=True)
    for name, source in model.all_tied_weights_keys.items():
        if name in state and state[name] is state.get(source):
            del state[name]
    for name, tensor in state.items():
        if tensor.is_meta or tensor.dtype == torch.float8_e4m3fn:
            raise ValueError(f"{name} is offloaded, or quantised by another library")
    return {name: tensor.detach() for name, tensor in state.items()}


def _as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    # transformers gives Kimi K2.5's layers the name that is meant for those of its vision tower.
    wrong, right = "language_model.model.blocks.", "language_model.model.layers."
    return {name.replace(wrong, right): tensor for name, tensor in stored.items()}


def _write(model: Any, tensors: dict[str, Tensor], writer: Writer) -> None:
    for name, tensor in _as_stored(model, tensors).items():
        writer.add(name, tensor)


def _write_linear(model: Any, name: str, linear: ModelLinear, writer: Writer) -> dict[str, Tensor]:
    """Returns the tensors that are not quantised."""
    rest = {} if linear.bias is None else {name + ".bias": linear.bias}
    weight = linear._operand("weight")
    if isinstance(weight, Tensor):
        return rest | {name + ".weight": weight.T if linear._flipped else weight}
    stand_in = torch.empty(weight.shape, device="meta")
    (stored, tensor), *more = _as_stored(model, {name + ".weight": stand_in}).items()
    if more or linear._flipped or tensor is not stand_in:
        raise ValueError(f"{name} is stored rearranged, which its scales do not allow; skip it")
    scale = linear._buffers.get("input_scale")
    writer.add_matrix(stored.removesuffix(".weight"), weight, linear.act_format, scale)
    return rest


def _write_experts(down: str, layer: MoE, writer: Writer) -> None:
    weights = dict(zip(_ROLES, layer.weights(), strict=True))
    stacks: dict[str, Operand] = {
        role: plain(w) if isinstance(w, QTensor) else w
        for role, w in weights.items()
        if w is not None
    }
    for name in (*(role + "_bias" for role in _ROLES), "input_scale", "intermediate_scale"):
        if (tensor := layer._buffers.get(name)) is not None:
            stacks[name] = tensor if tensor.ndim else tensor.expand(layer.num_experts)
    stacks = {name: stack.to("cpu") for name, stack in stacks.items()}
    for index in range(layer.num_experts):
        writer.add_expert(down, index, {k: v[index] for k, v in stacks.items()}, layer.act_format)


def _fused(layer: MoE, original: Any) -> dict[str, Tensor]:
    """The parameters that `original` would hold for these 16-bit experts."""
    gate, up, down = layer.weights()
    biases = [layer._buffers.get(role + "_bias") for role in _ROLES]
    dim = 1 if getattr(original, "is_concatenated", True) else 2

    def joined(*halves: Any) -> Tensor:
        return torch.stack([half.cpu() for half in halves if half is not None], dim).flatten(1, 2)

    first = first_projection(original)
    tensors = {first: joined(gate, up), "down_proj": joined(down)}
    if is_transposed(original):
        tensors = {name: tensor.mT for name, tensor in tensors.items()}
    if biases[2] is not None:
        tensors |= {first + "_bias": joined(*biases[:2]), "down_proj_bias": biases[2]}
    return tensors


def _copy_tokenizer(model: Any, writer: Writer) -> None:
    """From where the model came. The Hub is asked only about a model that is in its cache."""
    source, failures = model.name_or_path, []
    if not source:
        return
    if os.path.isdir(os.path.expanduser(source)):
        writer.copy_files(Files(source), TOKENIZER_FILES)
        return
    commit = getattr(model.config, "_commit_hash", None)
    hub = getattr(model, "_narrowmm_hub", {"revision": commit})
    with contextlib.suppress(FileNotFoundError):
        if Files(source, **hub | {"local_files_only": True}).find("config.json"):
            files = Files(source, **hub)
            files.find("config.json")  # once one file is found, others may be absent offline
            for name in TOKENIZER_FILES:
                try:
                    writer.copy_files(files, [name])
                except FileNotFoundError:
                    failures.append(name)
    if failures or not writer.has_any(VOCABULARY_FILES):
        warnings.warn(
            f"save_pretrained: {', '.join(failures) or 'the tokenizer'} could not be fetched from "
            f"{source}. Call the tokenizer's save_pretrained on the same folder.",
            stacklevel=5,
        )
