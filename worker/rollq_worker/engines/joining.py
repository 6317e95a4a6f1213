from rollq_worker.engines.base import Tokenizer as Tokenizer  # SEAM: -> engines.base
