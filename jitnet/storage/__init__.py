"""Arrays plus JSON in one safetensors file."""
