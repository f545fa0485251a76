# The `mqdelay` command. Build it from the project's root:
#
#   docker build -f docker/Dockerfile -t mqdelay .
ARG BASE=python:3.13-slim

FROM $BASE AS build
ARG EXTRAS=prometheus
# To build with no network, put wheels in the folder `wheels` and set this to 1.
ARG PIP_NO_INDEX=0
COPY . /source
RUN python3 -m venv /opt/mqdelay \
    && /opt/mqdelay/bin/pip install --find-links /source/wheels "/source[$EXTRAS]"

FROM $BASE
COPY --from=build /opt/mqdelay /opt/mqdelay
ENV PATH=/opt/mqdelay/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["mqdelay"]
