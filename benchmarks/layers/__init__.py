"""`jitnet bench layers`"""
