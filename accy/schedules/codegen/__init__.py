"""The parts from which every schedule writes its kernel."""
