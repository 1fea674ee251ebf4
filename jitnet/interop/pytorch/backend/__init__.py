"""The TorchDynamo back end behind `jn.accelerate`. `docs/architecture.md` follows a call through these files."""
