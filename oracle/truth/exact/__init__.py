"""Each scalar op on a single value, in exact arithmetic."""
