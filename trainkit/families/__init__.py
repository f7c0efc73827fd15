"""The Hugging Face families that run natively. `registry` finds each `Family` in this package."""
