"""`jitnet bench online`"""
