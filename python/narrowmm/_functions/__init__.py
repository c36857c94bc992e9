"""GEMM, routing and the layer as functions, on tensors that the caller owns."""
