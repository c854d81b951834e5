"""`accy emulate`: a whole program run on the emulator, and its journal as a report."""
