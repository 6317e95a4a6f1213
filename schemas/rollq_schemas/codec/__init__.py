"""MessagePack encodings of the records that Redis stores."""
