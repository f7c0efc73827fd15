"""The operations that models compute with, each with a reference in plain torch."""
