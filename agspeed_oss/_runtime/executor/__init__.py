"""Links a program, and runs it in the C++ executor."""
