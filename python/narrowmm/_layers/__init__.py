"""Linear and MoE: modules that hold weights."""
