"""The HTTP server: OpenAI's routes, and `/translate`, over one `Generator` for each model."""
