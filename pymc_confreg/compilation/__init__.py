"""From a PyTensor graph for one draw to code that runs a block of draws.

Every value carries a last axis of *lanes*, one per trajectory, or of length 1 if all share it.
"""
