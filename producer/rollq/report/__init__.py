"""Reading an archive back: its samples, their transcripts, and the report of a run as one web page."""
