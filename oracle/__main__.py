"""`python -m oracle` is the `accy` command."""

from accy_startup.command import main

if __name__ == "__main__":
    main()
