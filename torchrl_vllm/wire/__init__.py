"""What travels between ranks and engine hosts, and how: messages, snapshots, chunks, deltas and transports.

It decides nothing, and needs only torch.
"""
