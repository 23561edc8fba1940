# From the project's root: docker build -f examples/scheduled/Dockerfile -t loadgen:0.2.0 .
FROM python:3.12-slim
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY loadgen loadgen
COPY profiles profiles
RUN pip install --no-cache-dir -c constraints.txt .
USER 1000
WORKDIR /data
# loadgen is process 1, so SIGTERM reaches it and it saves the run.
ENTRYPOINT ["loadgen"]
