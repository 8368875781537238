# From the repository root: docker build --file deploy/Dockerfile --tag phonoprint:0.1.0 .
# The full image has the C compiler that PocketSphinx needs.
FROM python:3.15-trixie AS build
# COPY preserves the relative symbolic links in phonoprint/; pip installs their targets as files.
COPY . /src
# The versions are pyproject.toml's.
# hadolint ignore=DL3013
RUN python -m venv /opt/phonoprint \
    && /opt/phonoprint/bin/pip install --no-cache-dir "/src[postgres]"

FROM python:3.15-slim-trixie
RUN useradd --uid 10001 --user-group --home-dir /var/lib/phonoprint --shell /usr/sbin/nologin phonoprint \
    && install -d -o phonoprint -g phonoprint -m 0700 /var/lib/phonoprint /var/cache/phonoprint
COPY --from=build /opt/phonoprint /opt/phonoprint
# Numba compiles for the processor that it runs on, so its cache cannot be built into the image.
ENV PATH=/opt/phonoprint/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/phonoprint \
    PHONOPRINT_METRICS_HOST=0.0.0.0
USER 10001:10001
WORKDIR /var/lib/phonoprint
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('PHONOPRINT_METRICS_PORT', 9464))); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["phonoprint"]
CMD ["serve"]
