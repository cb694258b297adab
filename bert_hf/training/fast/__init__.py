"""What makes a step fast: lasting gradients, CUDA graphs, compiling and the fused optimiser."""
