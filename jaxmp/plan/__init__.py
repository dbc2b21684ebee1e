"""What a run would hold and send, read from its traced step. Nothing is allocated or compiled."""
