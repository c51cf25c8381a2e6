"""What is built on the library to look inside a model, and to measure it."""
