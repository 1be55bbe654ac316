# JetPack 6.1's image, with TensorRT 10.3. For another JetPack, pass both arguments.
ARG BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0
FROM ${BASE}
ARG JETPACK=6

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        fonts-dejavu-core gstreamer1.0-plugins-bad gstreamer1.0-plugins-base gstreamer1.0-plugins-good \
        gstreamer1.0-tools python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/vitexport
COPY pyproject.toml README.md LICENSE ./
COPY calibration calibration
COPY vitexport vitexport
# Not by scripts/jetson-setup, which imports TensorRT: the board's drivers are absent during a build.
RUN python3 -m venv --system-site-packages .venv \
    && .venv/bin/pip install --no-cache-dir "pip>=24" \
    && if [ "$JETPACK" = 6 ]; then bindings=jetson; else bindings=jetpack7; fi \
    && .venv/bin/pip install --no-cache-dir ".[$bindings,mqtt,serve,tiff]" "numpy<2"

ENV PATH=/opt/vitexport/.venv/bin:$PATH
EXPOSE 8000
HEALTHCHECK --start-period=2m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["vitexport"]
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
