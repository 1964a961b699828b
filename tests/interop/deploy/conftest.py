"""Images are built once for all tests."""

import shutil

import pytest

from tests.interop.deploy import containers


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A function from the Dockerfile's build arguments to the image."""
    folder, built = tmp_path_factory.mktemp("images"), {}

    def image(EXTRAS="", PACKAGES="", PYTHON_VERSION=None):  # the base image is a stand-in with one Python
        if (EXTRAS, PACKAGES) not in built:
            arguments = {"EXTRAS": EXTRAS, "PACKAGES": PACKAGES}
            built[EXTRAS, PACKAGES] = containers.build(folder / str(len(list(folder.iterdir()))), arguments)
        return built[EXTRAS, PACKAGES]

    yield image
    shutil.rmtree(folder)
