"""The processes that torchrun started. Each takes a share of every batch, and only the first writes files."""

import os


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if size() > 1 else 0
