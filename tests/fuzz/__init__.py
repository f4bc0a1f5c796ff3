"""Reading damaged copies of valid files, for `test_fuzzing.py` and `benchmarks/fuzzing.py`."""
