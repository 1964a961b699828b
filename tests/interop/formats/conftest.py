"""The tools read only files that the tests wrote, so they are told to ask no server for anything."""

import os

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
