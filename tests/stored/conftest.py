from tests.oracle.cli.conftest import run  # noqa: F401 (a fixture)

# A sample case's own test is part of the sample, and may fail by design.
collect_ignore_glob = ["v[0-9]*"]
