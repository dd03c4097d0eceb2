# From the checkout's root:
#   docker build -f deploy/Dockerfile -t vigil .
#   docker build -f deploy/Dockerfile -t vigil --build-arg BASE_IMAGE=YOUR_ASCEND_IMAGE --build-arg EXTRAS=ascend .
# The base needs Python 3.11 or later. A torch and a torch_npu that it has are kept.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# Any of ascend, ray, valkey, datasystem, modelscope and tracing, with commas between.
ARG EXTRAS=""
USER 0

# The compiler builds the CPU kernels, and stays because Triton calls it at run time.
# Its version is whichever the base has.
# hadolint ignore=DL3008
RUN if ! command -v c++ >/dev/null; then \
      apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi

COPY . /tmp/vigil
RUN python3 -m pip install --no-cache-dir "/tmp/vigil${EXTRAS:+[$EXTRAS]}" \
    && install -m 755 /tmp/vigil/deploy/entrypoint.sh /usr/local/bin/vigil-entrypoint \
    && install -d -o 1000 -g 1000 /cache \
    && rm -rf /tmp/vigil

# The user has no entry in /etc/passwd, so libraries learn its name and home from here.
ENV USER=vigil HOME=/cache HF_HOME=/cache/huggingface
USER 1000:1000
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
  CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["vigil-entrypoint"]
CMD ["--host", "0.0.0.0"]
