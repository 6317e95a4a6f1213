"""The routes of vLLM and of trainers' own servers that a fleet does not serve, each with its reason."""

_NOT_KEPT = "workers keep no responses; send the whole input each time"
_ONE_ENGINE = "it is about one engine, and a fleet has many"
_SCALING = "a fleet grows and heals by itself; start or stop workers"

REFUSED = {
    "/abort_requests": "an accepted job ends whole or not at all; close the request's connection, which cancels it",
    "/docs": "the gateway serves no pages; read /openapi.json",
    "/fetch_weights": "SkyRL's deltas would go around the checked load; use its nccl sync, or a folder",
    "/kv_event_sources": _ONE_ENGINE,
    "/release_kv_cache_memory": "a worker frees its memory as a whole; use /sleep, and /wake_up with tags",
    "/start_draft_weight_update": "an update holds the served model alone, and the draft model stays as it began",
    "/v1/realtime": "a job is one request and its answer, and cannot hold a WebSocket; use /v1/audio/transcriptions",
    "/weight_checker": "every load is checked already; `rollq verify` compares the weights with transformers",
    **dict.fromkeys(("/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel"), _NOT_KEPT),
    **dict.fromkeys(("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"), _ONE_ENGINE),
    **dict.fromkeys(("/scale_elastic_ep", "/is_scaling_elastic_ep"), _SCALING),
    **{f"{root}/fault_tolerance/{name}": _SCALING for root in ("", "/v1") for name in ("apply", "status")},
}
