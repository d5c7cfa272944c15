"""A fleet under faults, judged by ledgers that are kept outside Redis. Run it with `python -m tests.chaos`."""
