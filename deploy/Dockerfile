# One target for each service. Build from the repository's root: see docs/containers.md.
# Libraries come before our own code in each target, so that a change to the code rebuilds one small layer.

ARG BASE=docker.io/library/python:3.14-slim-bookworm

FROM ${BASE} AS python
# uv would make its .lock writable by all.
RUN python3 -m pip uninstall --yes pip \
    && python3 -m venv --without-pip /opt/histoaudit \
    && touch /opt/histoaudit/.lock \
    && groupadd --gid 10001 histoaudit \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp --shell /usr/sbin/nologin histoaudit
# Only /tmp need be writable. /store does not exist, so that a forgotten store is an error and not lost work.
ENV PATH=/opt/histoaudit/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin \
    LANG=C.UTF-8 \
    HOME=/tmp \
    HF_HOME=/tmp/huggingface \
    NUMBA_CACHE_DIR=/tmp/numba \
    PREFECT_HOME=/tmp/prefect \
    TORCH_HOME=/tmp/torch \
    DO_NOT_TRACK=1 \
    HISTOAUDIT_STORE=/store \
    HISTOAUDIT_HEALTH_LISTEN=127.0.0.1:50050
LABEL org.opencontainers.image.title=histoaudit org.opencontainers.image.licenses=Apache-2.0
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["histoaudit", "health"]
ENTRYPOINT ["histoaudit"]

# The installer is only ever mounted, so no image has one.
FROM python AS tools
RUN /usr/local/bin/python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-cache-dir uv==0.14.1
COPY pyproject.toml constraints.txt deploy/install-extras /opt/tools/

FROM tools AS code
COPY . /source
RUN /opt/tools/bin/uv pip install --python /opt/histoaudit --no-cache --compile-bytecode --no-deps /source

FROM python AS slides
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools /opt/tools/install-extras slides s3

# By default PyPI's torch, which brings CUDA's libraries along. Or one of PyTorch's own builds, such as "cpu".
FROM slides AS torch
ARG TORCH_BACKEND=
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools /opt/tools/install-extras models
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM python AS gateway
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools /opt/tools/install-extras gateway s3
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "gateway", "--listen", "0.0.0.0:50051"]

FROM slides AS tiling
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "tiling", "--listen", "0.0.0.0:50051"]

FROM slides AS statistics
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "statistics", "--listen", "0.0.0.0:50051"]

FROM torch AS training
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "training", "--listen", "0.0.0.0:50051"]

FROM torch AS inference
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "inference", "--listen", "0.0.0.0:50051"]

FROM torch AS attribution
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "attribution", "--listen", "0.0.0.0:50051"]

FROM torch AS segmentation
COPY --from=code /opt/histoaudit /opt/histoaudit
USER 10001:10001
CMD ["serve", "segmentation", "--listen", "0.0.0.0:50051"]

# It reads and tries a study's weights, which takes torch but no GPU.
FROM torch AS worker
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools /opt/tools/install-extras flows gateway
COPY --from=code /opt/histoaudit /opt/histoaudit
ENV HISTOAUDIT_DEVICE=cpu
USER 10001:10001
CMD ["serve", "worker", "--listen", "0.0.0.0:50051"]

FROM torch AS torchserve
RUN mkdir -p /usr/share/man/man1 \
    && apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /torchserve
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools /opt/tools/install-extras torchserve
COPY --from=code /opt/histoaudit /opt/histoaudit
ENV LOG_LOCATION=/tmp/logs METRICS_LOCATION=/tmp/logs
WORKDIR /torchserve
USER 10001:10001
# Its launcher has no handler for SIGTERM, which a container's first process then ignores.
STOPSIGNAL SIGINT
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["python", "-c", \
    "import pathlib, histoaudit.inference.torchserve.client as c; c.TorchServe(pathlib.Path()).check_ready()"]
ENTRYPOINT ["torchserve"]
CMD ["--start", "--foreground", "--ncs", "--ts-config", "config.properties"]

# The version that the worker has, with telemetry off.
FROM python AS prefect
RUN --mount=type=bind,from=tools,source=/opt/tools,target=/opt/tools \
    /opt/tools/bin/uv pip install --python /opt/histoaudit --no-cache --compile-bytecode --no-build \
    --constraints /opt/tools/constraints.txt prefect
ENV PREFECT_SERVER_API_HOST=0.0.0.0 \
    PREFECT_SERVER_API_PORT=4200 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT=false \
    PREFECT_UI_API_URL=/api \
    PREFECT_UI_STATIC_DIRECTORY=/tmp/ui
USER 10001:10001
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["python", "-c", \
    "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['PREFECT_SERVER_API_PORT'])); c.request('GET', '/api/ready'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["sh", "-c", ": ${PREFECT_SERVER_API_AUTH_STRING:?set it to USER:PASSWORD}; exec prefect \"$@\"", "prefect"]
CMD ["server", "start"]
