"""What config.json says about a model's MoE blocks. To add a family, add a row to `table.py`."""
