"""Schedules for both kinds of target, and what the CPU and GPU schedules share."""
