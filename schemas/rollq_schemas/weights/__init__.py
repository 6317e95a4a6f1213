"""The formats and protocols that both ends of a weight update share."""
