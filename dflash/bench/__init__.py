"""The time of a decode step, beside what the hardware allows."""
