# xrun with Intel's GPU drivers and torch's XPU build. docs/container.md says how to run it.

# Debian 14 packages Intel's compute runtime 26.27, which knows the B70. Debian 13 has none.
FROM debian:forky-slim

# Level Zero runs the kernels, torch builds its attention through OpenCL, and g++ builds xrun's
# launcher on the first run. Versions are not pinned, since Debian drops those that it replaces.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ intel-opencl-icd libze-intel-gpu1 libze1 python3.14-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/xrun/bin:$PATH

# torch goes in first: left to itself, pip would choose a build that cannot see Intel GPUs.
# hadolint ignore=DL3013
RUN python3.14 -m venv /opt/xrun \
    && pip install --no-cache-dir --upgrade pip \
    && pip install --no-cache-dir --index-url https://download.pytorch.org/whl/xpu torch==2.13.0

# One COPY of the whole context keeps xrun/kernels, xrun/models and xrun/quant beside their targets.
COPY . /tmp/source
RUN pip install --no-cache-dir /tmp/source \
    && rm -rf /tmp/source

# The group's number differs between hosts. `docker run --group-add` gives it at run time too.
ARG RENDER_GID=992
RUN groupadd --non-unique --gid "$RENDER_GID" render \
    && useradd --create-home --uid 1000 --groups render xrun \
    && install --directory --owner xrun --group xrun /models /cache

ENV HF_HOME=/models XRUN_CACHE=/cache
VOLUME ["/models", "/cache"]
USER 1000
WORKDIR /home/xrun
EXPOSE 8000
ENTRYPOINT ["xrun"]
CMD ["--help"]
