# One image for the dispatcher, the workers and the example.
# Functions travel as bytecode, so PYTHON_VERSION must be the trainer's.
ARG PYTHON_VERSION=3.11
FROM python:${PYTHON_VERSION}-slim

# The project's extras, joined by commas, and other packages that your functions import, joined by spaces.
ARG EXTRAS=""
ARG PACKAGES=""

COPY pyproject.toml README.md LICENSE /src/
COPY dataset_client /src/dataset_client
COPY dataset_core /src/dataset_core
COPY dispatcher /src/dispatcher
COPY worker /src/worker
RUN python -m venv /venv \
    && /venv/bin/pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" $PACKAGES \
    && rm -r /src

COPY examples/digits.py deploy/share_token.py /app/
# A new volume takes the mode of its mount point. This one suits whichever user the container is given.
RUN mkdir -m 1777 /state /example && chmod -R a+rX /app

ENV PATH=/venv/bin:$PATH HOME=/tmp USER=dataset PYTHONUNBUFFERED=1
USER 1000:1000
CMD ["dataset-worker"]
