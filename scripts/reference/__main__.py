"""`make docs` writes docs/reference from the code, and a test checks that those pages are current.

Names, signatures, options and help texts come from the source. Where it has only a name, as for a Redis key, the
meaning is in a TOML file here, and a name that is only on one side is an error.
"""

from scripts.reference.pages import FOLDER, pages

for name, text in pages().items():
    (FOLDER / name).write_text(text)
