"""The command line: parse arguments, call one function, show results and errors."""
