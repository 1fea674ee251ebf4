"""What `jitnet train` does: configs, default models and the run folder."""
