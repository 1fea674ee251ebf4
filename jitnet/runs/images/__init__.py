"""Training on images and other arrays."""
