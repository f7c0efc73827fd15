"""The `transformers` back end: any text model of that library, behind the `Model` interface."""
