"""Running a decoded entry: registers, state spaces, barriers and the scheduling of warps."""
