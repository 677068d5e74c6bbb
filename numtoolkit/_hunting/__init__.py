"""Many cases through one kernel: hunts, sweeps, and the rate at which a test fails."""
