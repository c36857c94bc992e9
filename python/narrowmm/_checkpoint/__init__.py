"""Reads MoE layers from safetensors checkpoints."""
