# In a clone: docker build --file conf/Dockerfile --tag ollama-sidecar .
# Another base needs Python 3.11 or later, with venv, and useradd.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/ollama-sidecar \
    && /opt/ollama-sidecar/bin/pip install --no-cache-dir '/source[valkey]'

FROM ${BASE}
# The file starts with no settings. It is there so that `keys` has somewhere to write.
RUN useradd --uid 10001 --user-group sidecar \
    && mkdir /etc/ollama-sidecar \
    && mkdir --mode 700 /var/lib/ollama-sidecar \
    && echo '{}' > /etc/ollama-sidecar/config.yaml \
    && chown --recursive sidecar: /etc/ollama-sidecar /var/lib/ollama-sidecar
COPY --from=build /opt/ollama-sidecar /opt/ollama-sidecar

ENV PATH=/opt/ollama-sidecar/bin:$PATH \
    STATE_DIRECTORY=/var/lib/ollama-sidecar \
    SIDECAR_LISTEN=0.0.0.0:11435 \
    SIDECAR_UPSTREAM=http://ollama:11434
USER 10001
VOLUME ["/etc/ollama-sidecar", "/var/lib/ollama-sidecar"]
EXPOSE 11435

# Not /sidecar/ready: while Ollama is away the sidecar holds requests, and a restart would drop them.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python3", "-c", "import http.client, os; \
address = open(os.environ['STATE_DIRECTORY'] + '/address').read().strip(); \
sidecar = http.client.HTTPConnection(address); \
sidecar.request('GET', '/sidecar/health'); \
assert sidecar.getresponse().status == 200"]

ENTRYPOINT ["ollama-sidecar"]
CMD ["serve", "--config", "/etc/ollama-sidecar/config.yaml"]
