"""These tests take minutes, so they are collected only for scripts/test-models."""

import os

collect_ignore_glob = [] if "NARROWMM_MODELS_DIR" in os.environ else ["*.py"]
