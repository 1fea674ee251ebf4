"""A trained model on raw data."""
