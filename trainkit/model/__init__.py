"""The transformer's arithmetic, on flat activations of shape [tokens, hidden]."""
