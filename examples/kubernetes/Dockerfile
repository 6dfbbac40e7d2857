# From the root of the repository: docker build -f examples/kubernetes/Dockerfile -t paceline .
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
# For a job of your own, also copy its file and install what it imports. To serve, install "/source[serve]".
RUN pip install --no-cache-dir -c /source/constraints.txt /source

# A number, so that Kubernetes can tell that the user is not root. Compiled kernels are cached in this user's home.
RUN useradd --create-home --uid 1000 paceline
USER 1000
WORKDIR /home/paceline

# With no shell between, SIGTERM reaches paceline, which saves a checkpoint.
ENTRYPOINT ["paceline"]
