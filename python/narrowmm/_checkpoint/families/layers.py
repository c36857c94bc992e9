"""Which of a model's layers config.json calls MoE layers."""

from narrowmm._checkpoint.settings import Settings

# One entry for each layer. Where a config has several of these, transformers follows the first.
_LISTS = ("mlp_layer_types", "layers_block_type", "hybrid_override_pattern", "moe_layer_freq")
_MOE_ENTRIES = ("sparse", "moe", "hash_moe", "E", 1)
_NUMBERS = ("moe_layers", "moe_layers_enum")
_STEPS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_every_n_layer")
_FIRST = ("first_k_dense_replace", "moe_layer_offset")
_SWITCHES = ("enable_moe_block", "use_moe")
LAYER_KEYS = {*_LISTS, *_NUMBERS, *_STEPS, *_FIRST, *_SWITCHES, "mlp_only_layers"}


def is_moe_layer(settings: Settings, layer: int) -> bool:
    """Draft layers, which follow the model's last, count as MoE layers."""
    if not all(settings.get(key, bool, True) for key in _SWITCHES):
        return False
    layers = settings.get("num_hidden_layers", int)
    if layers is not None and layer >= layers:
        return bool(layer < layers + settings.get("num_nextn_predict_layers", int, 0))
    for key in _LISTS:
        entries = settings.values.get(key)
        if isinstance(entries, list | str):
            return layer < len(entries) and entries[layer] in _MOE_ENTRIES
    for key in _NUMBERS:
        numbers = settings.values.get(key)
        if isinstance(numbers, str):
            return str(layer) in numbers.replace(" ", "").split(",")
        if numbers is not None:
            return layer in settings.get(key, list)
    return (
        all((layer + 1) % _step(settings, key) == 0 for key in _STEPS)
        and layer % _step(settings, "moe_layer_freq") == 0
        and all(layer >= settings.get(key, int, 0) for key in _FIRST)
        and layer not in settings.get("mlp_only_layers", list, [])
    )


def _step(settings: Settings, key: str) -> int:
    step: int = settings.get(key, int, 1)
    if step < 1:
        settings.refuse(key, "expected at least 1")
    return step
