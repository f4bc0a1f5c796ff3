"""The packed 1-bit model: a graph of operations and the back end that runs it. No torch."""
