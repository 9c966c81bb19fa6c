# Bakes locked kernels into a serving image. The build needs no GPU and no compiler.
#
#   python -m build --wheel --outdir . PATH/TO/kernelpkg
#   docker build --build-arg BASE=YOUR_SERVING_IMAGE .
ARG BASE=python:3.12-slim
FROM ${BASE}

COPY kernelpkg-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir /tmp/kernelpkg-*.whl

COPY kernelpkg.lock /opt/kernels/kernelpkg.lock
ENV KERNELPKG_LOCK=/opt/kernels/kernelpkg.lock
RUN KERNELPKG_CACHE=/opt/kernels/cache kernelpkg download-kernels --registry https://kernels.example.com --arch 9.0 --cuda 13.0

# At run time the baked cache is a read-only layer, and a miss is an error rather than a compile.
ENV KERNELPKG_PATH=/opt/kernels/cache
ENV KERNELPKG_ON_MISS=error
ENV KERNELPKG_OFFLINE=1
ENV KERNELPKG_FLASHINFER=1
USER 1000
RUN kernelpkg status --arch 9.0 --cuda 13.0
