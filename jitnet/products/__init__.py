"""Matrix products and convolutions as calls in a plan, with a file for each method."""
