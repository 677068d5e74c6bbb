"""Speed beside a peer and a floor. Run `python -m benchmarks` in the checkout."""
