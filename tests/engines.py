"""What runs a graph in the tests that hold both the interpreter and the executor to a reference."""

ENGINES = ["numpy", "native"]
