# A worker on vLLM's official image. docker-compose.yml names the CPU image for its `cpu` profile.
# With `rollq gateway` as its entrypoint, and a health check of its own, the same image is a gateway.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

COPY pyproject.toml README.md LICENSE /opt/rollq/
COPY schemas /opt/rollq/schemas
COPY producer /opt/rollq/producer
COPY worker /opt/rollq/worker
RUN uv pip install --no-cache --python "$(command -v python3)" '/opt/rollq[worker,gateway]' s3fs

HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["arq", "rollq_worker.WorkerSettings", "--check"]
ENTRYPOINT ["rollq", "worker"]
