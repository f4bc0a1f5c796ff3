"""The CUDA back end. Its modules need the `cuda` extra, so call `require_device` before importing them."""
