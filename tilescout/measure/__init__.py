"""Build, check and time candidates, in workers that stay alive."""
