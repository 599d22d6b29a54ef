"""What made the vectors. See ../README.md."""
