"""Joins ranks into a job, watches over it, and divides a model among them."""
