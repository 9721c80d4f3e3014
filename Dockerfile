# docker build -t compiler-lab .
# docker run --rm -it --gpus all -p 127.0.0.1:8888:8888 compiler-lab
#
# PyTorch's wheels bring the CUDA libraries and Triton, so the host needs only NVIDIA's driver and container toolkit.

FROM node:22-bookworm-slim AS node

FROM python:3.11-bookworm AS wheel
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules /usr/local/lib/node_modules
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim-bookworm
# g++ builds the kernels for the CPU, and gcc the frame hook.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(ls /wheel/*.whl)[tour]"
RUN useradd --create-home learner
USER learner
WORKDIR /home/learner
COPY --chown=learner notebooks notebooks
COPY --chown=learner docs docs
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8888
# It prints a link with a token.
CMD ["jupyter", "lab", "--ip=0.0.0.0", "--no-browser", "--LabApp.default_url=/lab/tree/notebooks/tour.ipynb"]
