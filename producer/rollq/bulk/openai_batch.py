"""OpenAI's Batch files: a request per line in, and a line per `custom_id` out."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.bulk.weights import weights_of
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.jobs import ApiRequest, Job
from rollq_schemas.limits import FORMAT, MAX_VERSION
from rollq_schemas.results import NO_TOKENS, Failure, Result

# This mark is a job's meta. It tells whoever collects the result which form the row takes.
MARK = "openai-batch"


def is_request(fields: dict[str, Any]) -> bool:
    return "custom_id" in fields and ("url" in fields or "body" in fields or "method" in fields)


def as_job(template: Job, id: str, fields: dict[str, Any]) -> Job:
    """Raises `ValueError`."""
    body = fields.get("body")
    if fields.get("method", "POST") != "POST" or not isinstance(body, dict):
        raise ValueError('a request needs the method "POST" and an object as its body')
    whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return replace(template, id=id, prompt=None, request=ApiRequest(fields.get("url", ""), whole), meta=[MARK])


def refusal(id: str, problem: str, tag: str) -> Result:
    """The result of a line that cannot become a job."""
    error = Failure("invalid_request", problem)
    return Result(id=id, status="failed", error=error, prompt_ids=NO_TOKENS, meta=[MARK], tag=tag)


def refusal_digest(id: str, problem: str, **fields: Any) -> str:
    """The first release made a stand-in job of such a line. Its outputs hold that job's digest, so this is it."""
    job = Job(id=id, prompt=[0], deadline=1e-9, min_version=MAX_VERSION, meta=[MARK, problem], **fields)
    return encode_job(job).digest


def is_marked(result: Result) -> bool:
    return (result.meta[:1] if isinstance(result.meta, list) else None) == [MARK]


def explained(result: Result) -> Result:
    """A queue may still hold a stand-in job of format 1, which has expired with its line's problem in its meta."""
    if is_marked(result) and len(result.meta) > 1:
        return replace(result, status="failed", error=Failure("invalid_request", str(result.meta[1])))
    return result


def as_row(result: Result, id: str, digest: str) -> dict[str, Any]:
    response = result.response
    return {
        "id": f"batch_req_{hashlib.sha256(result.id.encode()).hexdigest()[:24]}",
        "custom_id": id,
        "response": response
        and {"status_code": response.status, "request_id": result.id, "body": body_of(response.body)},
        "error": result.error,
        "rollq": {
            "status": result.status,
            "model": result.model,
            "versions": [version for version, _ in response.versions] if response else [],
            "weights": weights_of(result),
            "digest": digest,
            "format": FORMAT,
        },
    }


def as_plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """The fields by which a later command recognises a written row."""
    if not isinstance(row, dict) or not isinstance(row.get("rollq"), dict):
        return row
    return {**row["rollq"], "id": row.get("custom_id"), "error": row.get("error")}


def body_of(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return data.decode(errors="replace")
