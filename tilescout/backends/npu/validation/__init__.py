"""Files of measurements, the schedules that their rows describe, and fitting a description to them."""
