"""The 12a command: an image style on a diffusion model."""
