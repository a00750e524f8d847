"""What plugs into the plain step: penalties, torch.compile, CUDA graphs and other borders."""
