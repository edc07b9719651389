# The server with its locked dependencies, and no compiler. docs/deploy.md says how to run it.
# The base is Debian 12 or newer. The GPU's driver comes from the host, CUDA's libraries with torch.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
# OFF leaves the CUDA kernels out.
ARG CUDA=ON
# More options for pip, such as the place of a CPU build of torch.
ARG PIP_OPTIONS=""
ENV PATH=/tools/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements requirements
RUN python3 -m venv --without-pip /opt/appliance && python3 -m venv /tools \
    && pip install $PIP_OPTIONS -r requirements/build.txt \
    && pip --python /opt/appliance/bin/python install $PIP_OPTIONS -r requirements/run.txt
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY appliance appliance
RUN if [ "$CUDA" = ON ]; then CUDACXX=$(python csrc/cuda/find_nvcc.py --fetch) && export CUDACXX; fi \
    && pip wheel --no-build-isolation --no-deps --config-settings cmake.define.APPLIANCE_CUDA=$CUDA . \
    && pip --python /opt/appliance/bin/python install --no-deps appliance-*.whl

FROM python
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /nonexistent appliance \
    && install -d -m 1777 /run/appliance \
    && install -d -m 755 /var/lib/appliance \
    && install -d -m 770 -o appliance -g root /var/lib/appliance/store
COPY --from=build /opt/appliance /opt/appliance
COPY config/prod.toml /etc/appliance/prod.toml
# Nothing outside a container reaches its loopback. The published port decides who can connect.
RUN sed -i 's/^host = .*/host = "0.0.0.0"/' /etc/appliance/prod.toml
ENV PATH=/opt/appliance/bin:$PATH RUNTIME_DIRECTORY=/run/appliance TMPDIR=/run/appliance \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The only places that the server writes to.
VOLUME /run/appliance /var/lib/appliance/store
USER 10001:10001
EXPOSE 8000
# For plain HTTP on port 8000, as in prod.toml.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python", "-I", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["appliance"]
CMD ["start", "--config", "/etc/appliance/prod.toml"]
