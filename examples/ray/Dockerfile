# From the project's root: docker build -f examples/ray/Dockerfile -t loadgen-ray:0.2.0 .
FROM rayproject/ray:2.61.0-py312
WORKDIR /tmp/src
COPY pyproject.toml README.md LICENSE ./
COPY loadgen loadgen
COPY profiles profiles
RUN pip install --no-cache-dir .
WORKDIR /home/ray
