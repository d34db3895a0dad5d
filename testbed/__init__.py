"""A softphone and a server process, shared by the tests and the benchmarks."""
