"""False alarms and misses of the accuracy standard, beside the usual tolerances."""
