"""The back end of PyTorch operations, for any device.

A traced program has shared its dot products, gathered its factors and derived its backward pass, so it
takes far fewer passes than its formula does. `guards` and `terms` make its operations fewer, `routine` orders
them and reuses their memory, `narrowing` finds those that need no float64, and `kernel` runs them on one
block of points at a time.
"""
