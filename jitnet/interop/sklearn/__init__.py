"""What the estimators of `jitnet.sklearn` are built from."""
