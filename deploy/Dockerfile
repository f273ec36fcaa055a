# From the repository's root: docker build -f deploy/Dockerfile -t model-monitor .
FROM python:3.11-slim-bookworm AS base

FROM base AS build
WORKDIR /source
COPY README.md constraints.txt pyproject.toml ./
COPY monitor monitor
COPY dashboards/json dashboards/json
COPY docs/runbook.md docs/runbook.md
# The last two steps delete what the monitor never loads: Arrow Flight, zstandard's backend for PyPy, tests and headers.
RUN python -m venv --without-pip /opt/model-monitor \
    && python -m pip --python /opt/model-monitor/bin/python install --no-cache-dir -c constraints.txt \
        '.[avro,confluent,msk,postgres,protobuf]' \
    && find /opt/model-monitor -type f \( -path '*/pyarrow/*_flight.*' -o -path '*/zstandard/_cffi.*' \) -delete \
    && find /opt/model-monitor -type d \( -name tests -o -path '*/pyarrow/include' \) -prune -exec rm -r {} +

FROM base
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/model-monitor monitor \
    && install -d -o monitor -g monitor /var/lib/model-monitor
COPY --from=build /opt/model-monitor /opt/model-monitor
ENV PATH=/opt/model-monitor/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/model-monitor
EXPOSE 8077
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8077/-/healthy', timeout=4)"]
ENTRYPOINT ["model-monitor"]
CMD ["run", "/etc/model-monitor/monitor.yml"]
