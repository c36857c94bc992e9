"""compressed-tensors' settings: groups of modules, each with a scheme of its own."""

import re
from collections.abc import Callable

from narrowmm._checkpoint.schemes.fp8 import BLOCKS
from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import Declared

_METHOD = "compressed-tensors"
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
# Targets name the modules of the model that was quantised, which files may store otherwise.
_OTHER_NAMES = (
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.w2$", ".down_proj"),
    (r"(\.experts\.gate_up_proj|\.input_linear)$", ".experts.0.gate_proj"),
    (r"(\.experts\.down_proj|\.output_linear)$", ".experts.0.down_proj"),
    (r"\.experts\..*", ".experts"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"^language_model\.model\.", "model.language_model."),
)


class _Targets:
    """A list of module names, patterns and class names."""

    def __init__(self, section: Section, key: str) -> None:
        self._names = set(section.strings(key))
        try:
            self._patterns = [re.compile(n[3:]) for n in self._names if n.startswith("re:")]
        except re.error as error:
            section.refuse(key, f"which holds a broken pattern: {error}")
        self._has_experts = any(re.fullmatch(r"\w*(Experts|MoE)", name) for name in self._names)

    def closeness(self, stem: str) -> int:
        """0 if no target fits. A name fits better than a pattern, and that better than a class."""
        names = {stem}
        for old, new in _OTHER_NAMES:
            names |= {re.sub(old, new, name) for name in names}
        if self._names.intersection(names):
            return 4
        if any(pattern.match(name) for pattern in self._patterns for name in names):
            return 3
        return 2 if self._has_experts and ".experts." in stem else int("Linear" in self._names)


def _declare(config: Section) -> Callable[[str], Declared]:
    ignored = _Targets(config, "ignore")
    sections = config.section("config_groups")
    # A group that is only a list of targets is a preset, whose tensors speak for themselves.
    groups = [sections.section(k) for k, v in sections.values.items() if not isinstance(v, list)]
    targets = [_Targets(group, "targets") for group in groups]
    transforms = _transforms(config.section("transform_config").section("config_groups"))

    def declared(stem: str) -> Declared:
        for where, wanted, unwanted in transforms:
            if wanted.closeness(stem) and not unwanted.closeness(stem):
                raise ValueError(f"{where} rotates {stem}, which is not supported")
        fits = [each.closeness(stem) for each in targets]
        if not any(fits) or ignored.closeness(stem):
            return Declared(_METHOD)
        try:
            return _of_group(config, groups[fits.index(max(fits))])
        except ValueError as error:
            return Declared(_METHOD, objection=str(error))

    return declared


def _transforms(groups: Section) -> list[tuple[str, _Targets, _Targets]]:
    found = []
    for group in map(groups.section, groups.values):
        for use in group.get("apply", list) or [None]:
            if not isinstance(use, dict):
                group.refuse("apply", "expected a list of objects")
            lists = {
                key: [value] if isinstance(value, str) else value for key, value in use.items()
            }
            section = Section(group.name("apply"), lists)
            found.append((group.where, _Targets(section, "targets"), _Targets(section, "ignore")))
    return found


def _of_group(config: Section, group: Section) -> Declared:
    (group if "format" in group.values else config).choice("format", *_FORMATS)
    weights, tokens = group.section("weights"), group.section("input_activations")
    weights.choice("actorder", None, False, "weight", "static")
    block = weights.choice("block_structure", None, *BLOCKS)
    bits = weights.choice("num_bits", 4, 8)
    if weights.choice("type", None, "int", "float") == "float" or bits == 8:
        weights.choice("symmetric", None, True)
    details = {
        "bits": bits,
        "block": block,
        "group_size": weights.get("group_size", int),
        "is_symmetric": weights.get("symmetric", bool, True),
    }
    is_dynamic = tokens.values.get("dynamic") is True
    return Declared(_METHOD, bool(tokens.values), is_dynamic, details)


METHODS = {_METHOD: _declare, "compressed_tensors": _declare}
