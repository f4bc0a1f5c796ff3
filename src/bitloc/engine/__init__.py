"""The packed 1-bit model: a graph of operations and the back ends that run it. No torch."""
