# CUDA's libraries come with torch's wheels and the driver comes from the host, so plain Debian is enough.
ARG BASE=debian:12.15-slim

FROM ${BASE} AS python
# Debian serves only the current revision of a package, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*


FROM python AS build
# 13 needs driver 580 on the host, and 12 driver 525.
ARG CUDA=13
ENV PATH=/opt/typica/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
# The dependencies first, so that a change to the sources downloads nothing.
COPY pyproject.toml constraints.txt constraints-cuda${CUDA}.txt ./
RUN python3 -m venv /opt/typica \
    && python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && pip install --constraint constraints.txt --constraint "constraints-cuda${CUDA}.txt" --requirement requirements.txt
COPY README.md ./
COPY server server
RUN pip install --no-deps .


FROM python
# Triton compiles its launchers with gcc and Python's headers. The CPU kernels run on libgomp.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 python3-dev tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home typica \
    && install --directory --owner typica --group typica /models /kernels
COPY --from=build /opt/typica /opt/typica
# Some hosts, such as GKE's, mount the driver under /usr/local/nvidia and tell the linker nothing.
ENV PATH=/opt/typica/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    HF_HOME=/models \
    NUMBA_CACHE_DIR=/kernels/numba \
    TRITON_CACHE_DIR=/kernels/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TYPICA_HOST=0.0.0.0
USER 10001:10001
WORKDIR /home/typica
EXPOSE 8000
# The first start downloads the model and compiles the kernels.
HEALTHCHECK --start-period=30m --interval=15s --timeout=5s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('TYPICA_PORT') or 8000)); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
# As process 1, the server would not get a SIGTERM that comes while the model is loading.
ENTRYPOINT ["tini", "--", "typica"]
CMD ["serve"]
