import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
