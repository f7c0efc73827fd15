"""Takes a text apart into sentences for a translation model, and puts their translations back."""
