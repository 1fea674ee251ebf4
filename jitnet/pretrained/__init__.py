"""ResNets and text encoders as ordinary modules, and the reading of their published weights."""
