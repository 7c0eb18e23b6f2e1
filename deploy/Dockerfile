# From the repository's root: docker build --file deploy/Dockerfile --tag lazybridge-worker:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md requirements-dev.txt ./
COPY lazybridge_worker lazybridge_worker
# The lock file only pins versions here; none of its tools is installed.
RUN python -m venv /opt/lazybridge \
    && /opt/lazybridge/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[postgres]"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home lazybridge
COPY --from=build /opt/lazybridge /opt/lazybridge
ENV PATH=/opt/lazybridge/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
COPY deploy/pipeline.py ./
USER 10001:10001
ENTRYPOINT ["lazybridge-worker"]
CMD ["worker", "pipeline.py:brief"]
