"""python -m benchmarks.models --help lists the options."""

from benchmarks.models.run import main

main()
