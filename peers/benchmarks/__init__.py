"""Speed and memory, beside peers. scripts/peers.mk runs each."""
