from collections.abc import Iterator

import msgspec

from rollq.files.records import BadRecord, Record


def read_records(source: str, prompt_field: str | None) -> Iterator[Record | BadRecord]:
    with open(source, "rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield Record(f"line {number}", msgspec.json.decode(line, type=dict))
                except msgspec.DecodeError as error:
                    yield BadRecord(f"line {number}", str(error))
