"""What accy needs from the machine that it runs on: files, memory, extras and process state."""
