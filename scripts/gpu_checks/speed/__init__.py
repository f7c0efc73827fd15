"""Speed and memory beside a peer, on the same batches."""
