"""The emulator's speed with every check on, beside its peers."""
