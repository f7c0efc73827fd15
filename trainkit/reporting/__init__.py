"""Turns runs into one page that opens offline."""
