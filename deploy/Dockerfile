# From the project's root: docker build -f deploy/Dockerfile -t batchgate:local .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY gateway ./gateway
RUN python -m venv --without-pip /opt/batchgate
# pip compiles the bytecode now, which a read-only root could not do later.
RUN python -m pip --python /opt/batchgate/bin/python install --no-cache-dir '.[postgres]'
RUN mkdir jobs

FROM ${BASE}
COPY --from=build /opt/batchgate /opt/batchgate
# A new volume that is mounted here takes this owner, so a SQLite job store can be made in it.
COPY --from=build --chown=10001:10001 /build/jobs /var/lib/batchgate
ENV PATH=/opt/batchgate/bin:$PATH
ENV BATCHGATE_LISTEN=0.0.0.0:8790
ENV BATCHGATE_ADMIN_LISTEN=0.0.0.0:8791
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8790 8791
# http.client, because urllib would send the probe to HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s \
  CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['BATCHGATE_ADMIN_LISTEN'].rpartition(':')[2]), timeout=4); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["batchgate"]
