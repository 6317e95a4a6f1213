"""The routes of vLLM's server that gateways and workers both treat in a way of their own."""

from typing import get_args

from rollq_schemas.jobs import Route

TOKEN_ROUTE: Route = "/inference/v1/generate"
ANTHROPIC_ROUTE: Route = "/v1/messages"
# These never reach the engine, so a worker answers them even while it takes no jobs.
WORKER_ROUTES = ("/version", "/server_info", "/tokenizer_info", "/inference/v1/render_fingerprint")
INFORMATION_ROUTES = (*WORKER_ROUTES, "/openapi.json")
TOKENIZER_ROUTES = tuple(path for path in get_args(Route) if path.endswith(("tokenize", "render", "count_tokens")))
